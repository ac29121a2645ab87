"""Which node each terminal of a pypowsybl network is at."""

from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from gridgnn.formats.powsybl.tables import PowsyblTables
from gridgnn.grid.islands import components

BASE_MVA = 100.0


def identity(table: pd.DataFrame, kind: str) -> dict[str, Any]:
    """The columns of `Named`, but for `in_service`. A name that only repeats the id is none."""
    ids = table.index.to_numpy(str)
    names = np.array([" ".join(name.split()) for name in table.name], dtype=str)
    return {"count": len(table), "kind": kind, "index": ids, "name": np.where(names == ids, "", names)}


class NodeMap:
    """Closed switches fuse buses into nodes. Those of the buses that stay `apart` become ties."""

    def __init__(self, tables: PowsyblTables, apart: tuple[str, ...]) -> None:
        self._buses, self._levels = tables.bus_breaker_view_buses.index, tables.voltage_levels
        self.bus_kv = self.kv(tables.bus_breaker_view_buses)
        closed = tables.switches.query("~open")
        ends = np.c_[self.bus(closed, "1"), self.bus(closed, "2")]
        ends = ends[(ends >= 0).all(axis=1)]
        is_tie = np.isin(ends, self._buses.get_indexer(list(apart))).any(axis=1)
        self.joint = components(ends, len(self._buses))  # of each bus, as if none stayed apart
        self.node_of_bus = components(ends[~is_tie], len(self._buses))
        self.ties = self.node_of_bus[ends[is_tie]]
        self.count = int(self.node_of_bus.max()) + 1

    def new_nodes(self, count: int) -> Array:
        self.count += count
        return np.arange(self.count - count, self.count)

    def rows(self, ids: pd.Series) -> Array:
        """Of buses, or -1."""
        return self._buses.get_indexer(ids)

    def bus(self, table: pd.DataFrame, side: str = "") -> Array:
        return self.rows(table[f"bus_breaker_bus{side}_id"])

    def kv(self, table: pd.DataFrame, side: str = "") -> Array:
        return self._levels.nominal_v[table[f"voltage_level{side}_id"]].to_numpy(float)

    def is_connected(self, table: pd.DataFrame, side: str = "") -> Array:
        return table[f"connected{side}"].to_numpy(bool) & (self.bus(table, side) >= 0)

    def node(self, table: pd.DataFrame, side: str = "") -> Array:
        """-1 for a terminal that is not connected."""
        return np.where(self.is_connected(table, side), self.node_of_bus[self.bus(table, side)], -1)

    def end(self, table: pd.DataFrame, side: str = "") -> Array:
        """A branch that is open at this end has a node of its own there."""
        node = self.node(table, side)
        node[node < 0] = self.new_nodes(int((node < 0).sum()))
        return node
