"""The lines and transformers of a pypowsybl network, and their limits."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from gridgnn.formats.powsybl.nodes import BASE_MVA, NodeMap, identity
from gridgnn.formats.powsybl.psse import PsseExtras
from gridgnn.formats.powsybl.tables import PowsyblTables
from gridgnn.grid.tables import ACTIVE_POWER, APPARENT_POWER, CURRENT, Branches, Elements, Ratings

_NO_IMPEDANCE_PU = 1e-8  # as in PowSyBl's load flow
_NO_LIMIT = 1e30
_MEASURES = {"CURRENT": CURRENT, "APPARENT_POWER": APPARENT_POWER, "ACTIVE_POWER": ACTIVE_POWER}
_SIDES = {"1": "ONE", "2": "TWO", "3": "THREE", "": "NONE"}


class Wiring(NamedTuple):
    elements: Elements
    branches: Branches
    ratings: Ratings
    boundary: pd.Series  # the far node of each boundary line without a partner


class _Collected:
    """Elements and branches, and for each terminal the branch end that its limits apply to."""

    def __init__(self, node_map: NodeMap) -> None:
        self.node_map = node_map
        self.elements: list[Elements] = []
        self.branches: list[Branches] = []
        self.terminals: list[pd.DataFrame] = []

    def add_elements(self, table: pd.DataFrame, kind: str, terminals: list[tuple[pd.DataFrame, str]]) -> Array:
        """Returns their rows. One that is connected at only one of its ends is out of service, yet still charged."""
        buses = np.full((len(table), 3), -1)
        for place, (own, side) in enumerate(terminals):
            buses[:, place] = self.node_map.bus(own, side)
        is_on = sum(self.node_map.is_connected(own, side) for own, side in terminals) >= min(len(terminals), 2)
        limits = dict.fromkeys(("limit_percent", "emergency_limit_percent", "rate_c_limit_percent"), 100.0)
        first = sum(map(len, self.elements))
        self.elements.append(
            Elements.of(
                **identity(table, kind), in_service=is_on, rated=False, **limits, buses=buses, stays_charged=True
            )
        )
        return first + np.arange(len(table))

    def add_branches(
        self, element: Array, ends: list[Array], kv: list[Array], z: Any, y: list[Any], ratio: Any = 1
    ) -> int:
        """In ohms and siemens, behind an ideal transformer that multiplies the from end's voltage by `ratio`."""
        base_ohm = kv[1] ** 2 / BASE_MVA
        first = sum(map(len, self.branches))
        z = np.asarray(z) / base_ohm
        ratio = np.asarray(ratio) * kv[0] / kv[1]
        self.branches.append(
            Branches.of(
                len(element),
                ends=np.stack(ends, axis=1),
                impedance=np.stack([z, z], axis=1),
                charging=np.stack([np.asarray(own) * base_ohm for own in y], axis=1).astype(complex),
                tap=1 / np.abs(ratio),
                shift=0.0 - np.angle(ratio),
                element=element,
                rating=np.full((len(element), 2), np.inf),
                rated_by_current=True,
                is_tie=np.abs(z) < _NO_IMPEDANCE_PU,
            )
        )
        return first

    def add_terminals(self, table: pd.DataFrame, side: str, first_branch: int, end: int) -> None:
        branch = first_branch + np.arange(len(table))
        kv = self.node_map.kv(table, side)
        terminals = {
            "element_id": table.index.astype(str),
            "side": _SIDES[side],
            "branch": branch,
            "end": end,
            "kv": kv,
        }
        self.terminals.append(pd.DataFrame(terminals))

    def add_two_ports(self, table: pd.DataFrame, kind: str, z: Any, y: list[Any], ratio: Any = 1) -> None:
        element = self.add_elements(table, kind, [(table, "1"), (table, "2")])
        ends, kv = ([read(table, side) for side in "12"] for read in (self.node_map.end, self.node_map.kv))
        first = self.add_branches(element, ends, kv, z, y, ratio)
        self.add_terminals(table, "1", first, 0)
        self.add_terminals(table, "2", first, 1)

    def add_legs(self, element: Array, table: pd.DataFrame, side: str, far: Array, far_kv: Array, *model: Any) -> None:
        """Branches from a terminal to a node inside the element. `model` is z, y at the terminal, and the ratio."""
        z, y, ratio = model
        ends, kv = [self.node_map.end(table, side), far], [self.node_map.kv(table, side), far_kv]
        self.add_terminals(table, side, self.add_branches(element, ends, kv, z, [y, 0 * y], ratio), 0)


def _complex(table: pd.DataFrame, real: str, imag: str) -> Array:
    return table[real].to_numpy(float) + 1j * table[imag].to_numpy(float)


def _at_current_tap(table: pd.DataFrame, side: str = "") -> tuple[Array, Array, Array]:
    z, y = (_complex(table, f"{a}{side}_at_current_tap", f"{b}{side}_at_current_tap") for a, b in ("rx", "gb"))
    return z, y, table[f"rho{side}"].to_numpy(float) * np.exp(1j * np.radians(table[f"alpha{side}"].to_numpy(float)))


def wiring_of(tables: PowsyblTables, node_map: NodeMap, extras: PsseExtras) -> Wiring:
    found = _Collected(node_map)
    lines = tables.lines
    trafos = tables.trafos
    trafos3w = tables.trafos3w
    found.add_two_ports(lines, "line", _complex(lines, "r", "x"), [_complex(lines, f"g{n}", f"b{n}") for n in "12"])
    z, y, ratio = _at_current_tap(trafos)
    found.add_two_ports(trafos, "trafo", z, [y, 0 * y], ratio)
    element = found.add_elements(trafos3w, "trafo3w", [(trafos3w, side) for side in "123"])
    star = node_map.new_nodes(len(trafos3w)), trafos3w.rated_u0.to_numpy(float)
    for side in "123":
        found.add_legs(element, trafos3w, side, *star, *_at_current_tap(trafos3w, side))

    def add_halves(table: pd.DataFrame, kind: str, halves: list[pd.DataFrame]) -> Array:
        element = found.add_elements(table, kind, [(half, "") for half in halves])
        far = node_map.new_nodes(len(table)), node_map.kv(halves[0])
        for half in halves:
            found.add_legs(element, half, "", *far, _complex(half, "r", "x"), _complex(half, "g", "b"), 1)
        return far[0]

    ties = tables.tie_lines
    single = tables.boundary_lines.query("~paired")
    add_halves(ties, "tie_line", [tables.boundary_lines.loc[ties[f"boundary_line{side}_id"]] for side in "12"])
    boundary = pd.Series(add_halves(single, "boundary_line", [single]), single.index)
    ones = np.ones(len(node_map.ties))
    found.add_branches(np.full(len(ones), -1), list(node_map.ties.T), [ones, ones], 0j * ones, [0 * ones, 0 * ones])
    return Wiring(*_with_limits(found, tables.loading_limits, extras), boundary)


def _with_limits(found: _Collected, limits: pd.DataFrame, extras: PsseExtras) -> tuple[Elements, Branches, Ratings]:
    """100 % is the permanent limit. After an outage the longest temporary one holds, or with rating C the next."""
    elements, branches = Elements.stacked(found.elements), Branches.stacked(found.branches)
    terminals = pd.concat([own for own in found.terminals if len(own)] or found.terminals)
    limits = limits.reset_index().query("0 < value < @_NO_LIMIT").astype({"element_id": str, "side": str})
    limits = limits.merge(terminals, on=["element_id", "side"])
    place = ["branch", "end", "type"]
    permanent = limits.query("acceptable_duration < 0").set_index(place)
    per_unit = permanent.value / BASE_MVA
    per_unit *= np.where(permanent.index.get_level_values("type") == "CURRENT", np.sqrt(3) * permanent.kv / 1000, 1)
    rating = per_unit.unstack("end").reindex(columns=[0, 1]).fillna(np.inf)
    branch, measure = (rating.index.get_level_values(level) for level in ("branch", "type"))
    ratings = Ratings(branch.to_numpy(np.int64), rating.to_numpy(float), measure.map(_MEASURES).to_numpy(np.int64))
    elements.rated[branches.element[ratings.branch]] = True

    temporary = limits.query("acceptable_duration > 0").sort_values("acceptable_duration", ascending=False)
    allowed = permanent.value
    for turn, column in enumerate((elements.emergency_limit_percent, elements.rate_c_limit_percent)):
        allowed = temporary.groupby(place).nth(turn).set_index(place).value.reindex(permanent.index).fillna(allowed)
        element = branches.element[permanent.index.get_level_values("branch").to_numpy(np.int64)]
        percent = (100 * allowed / permanent.value).groupby(element).min()
        column[percent.index] = percent
    _add_psse_ratings(elements, extras)

    is_own = (ratings.measure != ACTIVE_POWER) & ~branch.duplicated(keep="last")
    branches.rating[ratings.branch[is_own]] = ratings.rating[is_own]
    branches.rated_by_current[ratings.branch[is_own]] = ratings.measure[is_own] == CURRENT
    return elements, branches, ratings.rows(~is_own)


def _add_psse_ratings(elements: Elements, extras: PsseExtras) -> None:
    """PowSyBl keeps only the first of each branch's ratings. A missing one is replaced by the one before it."""
    for row, index in enumerate(elements.index.tolist() if extras.ratings else ()):
        ratings = np.array(extras.ratings.get(index.replace(" ", ""), np.zeros((0, 3))))
        first, second, third = ratings[np.isfinite(ratings[:, 0])].T
        if len(first):
            second = np.where(np.isnan(second), first, second)
            elements.emergency_limit_percent[row] = 100 * (second / first).min()
            elements.rate_c_limit_percent[row] = 100 * (np.where(np.isnan(third), second, third) / first).min()
