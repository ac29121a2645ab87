"""MATPOWER's tables, straight into a `Grid`: buses keep their numbers, branches and generators their rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from gridgnn.errors import GridError
from gridgnn.grid.islands import zones
from gridgnn.grid.model import PLACEHOLDER_RATING_MVA, Edits, Grid
from gridgnn.grid.tables import NO_CURVES, Branches, Buses, Curves, Elements, Nodes, Shunts, Units

# What pandapower's `to_mpc` stores beside mpc.branch: iron losses, and what the to end differs by.
BRANCH_EXTRAS = ("branch_g", "branch_r_asym", "branch_x_asym", "branch_g_asym", "branch_b_asym")
_PV, _REFERENCE, _ISOLATED = 2, 3, 4
_RATINGS = ("RATE_A", "RATE_B", "RATE_C")
_FINITE = {
    "bus": ("BUS_I", "BUS_TYPE", "PD", "QD", "GS", "BS", "VM", "VA"),
    "gen": ("GEN_BUS", "PG", "QG", "VG", "GEN_STATUS"),
    "branch": ("F_BUS", "T_BUS", "BR_R", "BR_X", "BR_B", "TAP", "SHIFT", "BR_STATUS"),
    "dcline": ("F_BUS", "T_BUS", "BR_STATUS", "PF", "QF", "QT", "VF", "VT", "LOSS0", "LOSS1"),
}
_IS_POSSIBLE: dict[str, Callable[[Array], Array]] = {
    "BUS_I": lambda values: (values == values.round()) & (np.abs(values) < 2**53),
    "BR_STATUS": lambda values: np.isin(values, (0, 1)),
    "BUS_TYPE": lambda values: np.isin(values, (1, _PV, _REFERENCE, _ISOLATED)),
}


@dataclass(frozen=True)
class Case:
    """Tables with MATPOWER's columns. `bus` and `gen` may have a column NAME too."""

    name: str
    base_mva: float
    bus: pd.DataFrame
    gen: pd.DataFrame
    branch: pd.DataFrame
    dcline: pd.DataFrame | None = None
    rows_from: int = 1  # branches and generators are numbered by their rows
    unused: tuple[str, ...] = ()

    def grid(self, edits: Edits | None = None) -> Grid:
        return replace(_grid_of(self if edits is None else self._edited(edits)), reread=self.grid)

    def _edited(self, edits: Edits) -> Case:
        gen, branch = self.gen.copy(), self.branch.copy()
        for kind, index in edits.switched_in:
            if kind not in ("gen", "branch"):
                raise GridError(f"{self.name}: {kind} {index} is at an isolated bus, and cannot be switched in.")
            table, status = (gen, "GEN_STATUS") if kind == "gen" else (branch, "BR_STATUS")
            table.loc[index - self.rows_from, status] = 1.0
        for _, index, ratio in edits.taps:
            branch.loc[index - self.rows_from, "TAP"] = ratio
        return replace(self, gen=gen, branch=branch)


def _grid_of(case: Case) -> Grid:
    name, base_mva, rows_from = case.name, case.base_mva, case.rows_from
    bus, gen, branch, dcline = case.bus, case.gen, case.branch, case.dcline
    _check_cells(name, {"bus": bus, "gen": gen, "branch": branch, "dcline": dcline})
    numbers = pd.Index(bus.BUS_I.astype(np.int64))
    if numbers.has_duplicates:
        raise GridError(f"{name}: bus {numbers[numbers.duplicated()][0]} stands twice in mpc.bus.")
    if not 0 < base_mva < np.inf:
        raise GridError(f"{name}: mpc.baseMVA must be above zero.")

    def nodes_at(column: pd.Series, key: str) -> Array:
        nodes = numbers.get_indexer(column)
        for row in np.flatnonzero(nodes < 0):
            raise GridError(f"{name}: {key} {row + rows_from} is at bus {column[row]:g}, which mpc.bus lacks.")
        return nodes

    alive = bus.BUS_TYPE.to_numpy() != _ISOLATED
    ends = np.stack([nodes_at(branch.F_BUS, "branch"), nodes_at(branch.T_BUS, "branch")], axis=1)
    for column in _RATINGS:
        for row in np.flatnonzero(branch[column] < 0):
            raise GridError(f"{name}: branch {row + rows_from} has a negative {column}. Zero stands for no rating.")
    branch_on = (branch.BR_STATUS.to_numpy() > 0) & alive[ends].all(axis=1)
    gen_bus = nodes_at(gen.GEN_BUS, "gen")
    gen_node = np.where((gen.GEN_STATUS > 0) & alive[gen_bus], gen_bus, -1)
    is_slack, notes = _slack_nodes(name, bus, gen_node)
    buses = Buses.of(
        len(bus),
        kind="bus",
        index=numbers,
        name=_names(bus),
        in_service=alive,
        node=np.arange(len(bus)),
        min_vm_pu=bus.VMIN.where(bus.VMIN > 0),
        max_vm_pu=bus.VMAX.where(bus.VMAX > 0),
        emergency_min_vm_pu=np.nan,
        emergency_max_vm_pu=np.nan,
        position=np.full((len(bus), 2), np.nan),
        kv=bus.BASE_KV.where(bus.BASE_KV > 0) if "BASE_KV" in bus else np.nan,
        area=np.char.mod("%.10g", bus.BUS_AREA.to_numpy()) if "BUS_AREA" in bus else "",
    )
    elements, branches = _branches(case, buses, ends, branch_on)
    nodes = Nodes.of(
        len(bus), shunt=(bus.GS + 1j * bus.BS) / base_mva, stored_voltage=bus.VM * np.exp(1j * np.radians(bus.VA))
    )
    units = _units(bus, gen, gen_bus, gen_node, is_slack, rows_from)
    if dcline is not None and (dcline.BR_STATUS > 0).any():
        terminals = np.stack([nodes_at(dcline.F_BUS, "dcline"), nodes_at(dcline.T_BUS, "dcline")])
        is_on = (dcline.BR_STATUS.to_numpy() > 0) & alive[terminals].all(axis=0)
        units = Units.stacked([units, _terminals(dcline, np.where(is_on, terminals, -1), units, rows_from)])
        notes += ("DC lines carry their PF less its losses. MATPOWER's runpf does that only after toggle_dcline.",)
    grid = Grid(
        name,
        base_mva,
        buses,
        elements,
        units,
        nodes,
        branches,
        notes,
        curves=_curves(gen),
        shunts=_shunts(buses, nodes),
        unused=case.unused,
    )
    supplied = zones(branches.ends, branch_on[:, None], is_slack[:, None])[:, 0] > 0
    return grid.only(supplied, branch_on).checked()


def _check_cells(name: str, tables: dict[str, pd.DataFrame | None]) -> None:
    for key, table in tables.items():
        if table is None:
            continue
        for column in _FINITE[key]:
            values = table[column].to_numpy()
            is_usable = np.isfinite(values) & _IS_POSSIBLE.get(column, np.isfinite)(values)
            is_on = table.GEN_STATUS.to_numpy() > 0 if key == "gen" and column in ("PG", "QG", "VG") else True
            for row in np.flatnonzero(~is_usable & is_on):
                raise GridError(f"{name}: row {row + 1} of mpc.{key} has an impossible {column}, {values[row]:g}.")


def _slack_nodes(name: str, bus: pd.DataFrame, gen_node: Array) -> tuple[Array, tuple[str, ...]]:
    """MATPOWER's rule: without a generator at a reference bus, the first generator bus takes over."""
    has_generator = np.isin(np.arange(len(bus)), gen_node)
    is_slack = (bus.BUS_TYPE.to_numpy() == _REFERENCE) & has_generator
    candidates = np.flatnonzero((bus.BUS_TYPE == _PV) & has_generator)
    if is_slack.any() or not len(candidates):
        return is_slack, ()
    is_slack[candidates[0]] = True
    old = bus.BUS_I[bus.BUS_TYPE == _REFERENCE]
    cause = f"Reference bus {old.iloc[0]:.0f} has no generator in service" if len(old) else "No bus is the reference"
    note = f"{cause}, so bus {bus.BUS_I[candidates[0]]:.0f} is the slack, as in MATPOWER."
    return is_slack, (note,)


def _names(table: pd.DataFrame) -> Array | str:
    return np.char.strip(table.NAME.to_numpy(str)) if "NAME" in table else ""


def _branch_names(buses: Buses, ends: Array) -> list[str]:
    """Such as `4-7, 138/69 kV`: a row number alone tells a planner nothing."""
    names = []
    for (first, second), levels in zip(buses.index[ends].tolist(), buses.kv[ends].tolist(), strict=True):
        kv = "/".join(dict.fromkeys(f"{level:g}" for level in levels))
        names.append(f"{first}-{second}" if "nan" in kv else f"{first}-{second}, {kv} kV")
    return names


def _shunts(buses: Buses, nodes: Nodes) -> Shunts:
    """Each goes by its bus's number."""
    rows = np.flatnonzero(nodes.shunt)
    identity = {"kind": "shunt", "index": buses.index[rows], "name": "", "in_service": buses.in_service[rows]}
    return Shunts.of(len(rows), **identity, node=rows, bus=rows, admittance=nodes.shunt[rows])


def _branches(case: Case, buses: Buses, ends: Array, on: Array) -> tuple[Elements, Branches]:
    branch = case.branch
    given = branch[list(_RATINGS)]
    ratings = given.where((given > 0) & (given != PLACEHOLDER_RATING_MVA) & np.isfinite(given))
    first_rating = ratings.bfill(axis=1).RATE_A  # what 100 % of loading means
    percent = 100 * ratings.div(first_rating, axis=0)
    limit = percent.RATE_A.fillna(np.inf)
    rows = np.arange(len(branch))

    def twice(column: pd.Series) -> Array:
        return np.stack([column, column], axis=1)

    def at_to_end(real: str, imag: str) -> Array:
        return np.outer(np.broadcast_to(branch.get(real, 0.0) + 1j * branch.get(imag, 0.0), len(branch)), [0, 1])

    shunt = branch.get("branch_g", 0.0) + 1j * branch.BR_B
    elements = Elements.of(
        len(branch),
        kind="branch",
        index=rows + case.rows_from,
        name=np.array(_branch_names(buses, ends), dtype=str),
        in_service=on,
        rated=first_rating.notna(),
        limit_percent=limit,
        emergency_limit_percent=percent.RATE_B.fillna(limit),
        rate_c_limit_percent=percent.RATE_C,
        buses=np.c_[ends, np.full(len(ends), -1)],
        stays_charged=False,
    )
    branches = Branches.of(
        len(branch),
        ends=ends,
        impedance=twice(branch.BR_R + 1j * branch.BR_X) + at_to_end("branch_r_asym", "branch_x_asym"),
        charging=(twice(shunt) + at_to_end("branch_g_asym", "branch_b_asym")) / 2,
        tap=branch.TAP.where(branch.TAP != 0, 1.0),
        shift=np.radians(branch.SHIFT),
        element=rows,
        rating=twice(first_rating.fillna(np.inf) / case.base_mva),
        rated_by_current=False,
        is_tie=False,
    )
    return elements, branches


def _curves(gen: pd.DataFrame) -> Curves:
    """Each limit is a line through its values at PC1 and PC2, and never goes beyond QMIN or QMAX."""
    parts = [NO_CURVES]
    for row in gen[gen.PC2 > gen.PC1].itertuples() if "QC2MAX" in gen else ():
        at_first = np.array([row.QC1MIN, row.QC1MAX])
        slope = (np.array([row.QC2MIN, row.QC2MAX]) - at_first) / (row.PC2 - row.PC1)
        with np.errstate(divide="ignore", invalid="ignore"):
            corners = row.PC1 + (np.array([[row.QMIN], [row.QMAX]]) - at_first) / slope
        p_mw = np.r_[row.PC1, row.PC2, row.PMIN, row.PMAX, corners.ravel()]
        p_mw = np.unique(p_mw[np.isfinite(p_mw)])
        least, most = np.clip(at_first[:, None] + slope[:, None] * (p_mw - row.PC1), row.QMIN, row.QMAX)
        parts.append(Curves(np.full(len(p_mw), row.Index), p_mw, np.minimum(least, most), most))
    return Curves.stacked(parts)


def _units(bus: pd.DataFrame, gen: pd.DataFrame, gen_bus: Array, gen_node: Array, is_slack: Array, first: int) -> Units:
    holds_voltage = bus.BUS_TYPE.isin((_PV, _REFERENCE)).to_numpy()[gen_node]
    generators = Units.fixed(
        len(gen),
        kind="gen",
        index=np.arange(len(gen)) + first,
        name=_names(gen),
        bus=gen_bus,
        in_service=gen_node >= 0,
        node=gen_node,
        p_mw=gen.PG,
        q_mvar=gen.QG.where(~holds_voltage, 0.0),
        factor=1.0,
        vm_pu=gen.VG.where(holds_voltage),
        slack=is_slack[gen_node] & (gen_node >= 0),
        dispatchable=True,
        min_p_mw=gen.PMIN,
        max_p_mw=gen.PMAX,
        min_q_mvar=gen.QMIN,
        max_q_mvar=gen.QMAX,
    )
    loads = Units.fixed(
        len(bus),
        kind="load",
        index=bus.BUS_I.astype(np.int64),
        name="",
        in_service=bus.BUS_TYPE != _ISOLATED,
        node=np.arange(len(bus)),
        bus=np.arange(len(bus)),
        p_mw=bus.PD,
        q_mvar=bus.QD,
        factor=-1.0,
    )
    return Units.stacked([generators, loads])


def _terminals(dcline: pd.DataFrame, nodes: Array, others: Units, first: int) -> Units:
    """All from ends, and then all to ends. One holds its voltage unless a generator there does."""
    node = nodes.ravel()
    holds_voltage = ~np.isin(node, others.node[np.isfinite(others.vm_pu)])
    return Units.fixed(
        len(node),
        kind="dcline",
        index=np.arange(len(node)) + first,
        name="",
        in_service=node >= 0,
        node=node,
        partner=len(others) + np.roll(np.arange(len(node)), len(dcline)),
        p_mw=np.r_[-dcline.PF, dcline.PF - dcline.LOSS0 - dcline.LOSS1 * dcline.PF],
        q_mvar=np.where(holds_voltage, 0.0, np.r_[dcline.QF, dcline.QT]),
        factor=1.0,
        vm_pu=np.where(holds_voltage, np.r_[dcline.VF, dcline.VT], np.nan),
        min_q_mvar=np.r_[dcline.QMINF, dcline.QMINT],
        max_q_mvar=np.r_[dcline.QMAXF, dcline.QMAXT],
    )
