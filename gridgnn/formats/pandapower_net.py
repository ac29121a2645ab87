"""A pandapower network as a `Grid`. The only module that touches pandapower's private tables.

pandapower compiles switches, taps and wards into bus and branch matrices. Starting from those, rather than
from its element tables, is what makes the two models the same.
"""

import copy
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray as Array
from pandapower.auxiliary import _add_auxiliary_elements, _init_runpp_options
from pandapower.pd2ppc import _pd2ppc
from pandapower.pypower import idx_brch as br
from pandapower.pypower import idx_bus as bu

from gridgnn.errors import GridError
from gridgnn.formats.pandapower_cells import EMERGENCY_COLUMNS
from gridgnn.formats.pandapower_checks import (
    ELEMENT_KINDS,
    USED_TABLES,
    notes_on,
    numbers,
    refuse_unsupported,
    unused_parts,
)
from gridgnn.formats.pandapower_controllers import tap_controllers
from gridgnn.grid.model import PLACEHOLDER_RATING_MVA, Edits, Grid
from gridgnn.grid.tables import (
    NO_CURVES,
    NO_SHUNTS,
    NO_SWITCHES,
    Branches,
    Buses,
    Curves,
    Elements,
    Nodes,
    Shunts,
    Switches,
    Units,
)

# A switch's `et`, its element's table, and for each bus of that: the block of branches, and the ends that count.
_SWITCHED = (
    ("l", "line", (("from_bus", 0, (1, 1)), ("to_bus", 0, (1, 1)))),
    ("t", "trafo", (("hv_bus", 0, (1, 0)), ("lv_bus", 0, (0, 1)))),
    ("t3", "trafo3w", (("hv_bus", 0, (1, 0)), ("mv_bus", 1, (0, 1)), ("lv_bus", 2, (0, 1)))),
)
_TERMINALS = {"trafo": ("hv_bus", "lv_bus"), "trafo3w": ("hv_bus", "lv_bus", "mv_bus")}
_TIE_OHM = 1e-30  # marks the switches that become ties
_OTHER_DEMANDS: dict[str, Callable[[pd.DataFrame], pd.Series]] = {
    "motor": lambda own: own.pn_mech_mw * own.loading_percent / own.efficiency_percent * own.scaling,
    "ward": lambda own: own.ps_mw,
    "xward": lambda own: own.ps_mw,
    "asymmetric_load": lambda own: (own.p_a_mw + own.p_b_mw + own.p_c_mw) * own.scaling,
}


def from_pandapower(source: Any, name: str) -> Grid:
    try:
        source = _own_copy(source)
        refuse_unsupported(source, name)
        net, matrices, branch_on = _compiled(source)
    except GridError:
        raise
    except Exception as error:  # pandapower raises UserWarning, KeyError, IndexError, …
        raise GridError(f"pandapower cannot build a power flow from {name}: {error}") from error
    bus = matrices["bus"].real
    node_of = np.where(bus[:, bu.BUS_TYPE] == bu.NONE, -1, np.arange(len(bus)))
    elements, branches = _branches(net, matrices)
    units = _units(net, bus, node_of, own_generators=len(source.gen))
    grid = Grid(
        name=name,
        base_mva=float(net.sn_mva),
        buses=_buses(net),
        elements=elements,
        units=units,
        nodes=Nodes(
            shunt=(bus[:, bu.GS] + 1j * bus[:, bu.BS]) / net.sn_mva,
            stored_voltage=bus[:, bu.VM] * np.exp(1j * np.radians(bus[:, bu.VA])),
        ),
        branches=branches,
        switches=_switches(net, bus[branches.ends, bu.BASE_KV]),
        curves=_curves(source, units, name),
        shunts=_shunts(net, node_of),
        controllers=tap_controllers(source, elements),
        net=source,
        reread=partial(_reread, source, name),
        notes=notes_on(source),
        unused=unused_parts(source),
    )
    return grid.only(node_of >= 0, branch_on).with_ties().checked()


def _reread(source: Any, name: str, edits: Edits) -> Grid:
    """The result keeps the unedited network, which has no ties."""
    net = _own_copy(source)
    for kind, index in edits.switched_in:
        net[kind].loc[index, "in_service"] = True
    for kind, index, position in edits.taps:
        least, most = (numbers(net[kind].loc[[index]], column)[0] for column in ("tap_min", "tap_max"))
        if position < least or position > most:
            raise GridError(f"{name}: {kind} {index} has no tap_pos {position:g}. It has {least:g} to {most:g}.")
        net[kind]["tap_pos"] = numbers(net[kind], "tap_pos")
        net[kind].loc[index, "tap_pos"] = position
    switch = net.switch
    is_fusing = (switch.et == "b") & ~(numbers(switch, "z_ohm") > 0)
    switch.loc[is_fusing & (switch.bus.isin(edits.apart) | switch.element.isin(edits.apart)), "z_ohm"] = _TIE_OHM
    return replace(from_pandapower(net, name), net=source, reread=partial(_reread, source, name))


def _own_copy(source: Any) -> Any:
    """Of all that a power flow reads, as the user may go on to edit theirs."""
    net = copy.copy(source)
    net.update({name: source[name].copy() for name in USED_TABLES if name in source})
    net["user_pf_options"] = copy.deepcopy(source.get("user_pf_options", {}))
    return net


def _compiled(source: Any) -> tuple[Any, dict[str, Any], Array]:
    """What `runpp` does before it solves, on a copy."""
    net = copy.copy(source)
    if len(net.dcline):
        net.gen = net.gen.copy()  # each end of a DC line becomes a generator
    kept = {key: value for key, value in net.user_pf_options.items() if not key.startswith("init")}
    net.user_pf_options = kept | {"numba": False, "lightsim2grid": False, "check_connectivity": True}
    _init_runpp_options(
        net,
        algorithm="nr",
        calculate_voltage_angles=True,
        init="flat",
        max_iteration="auto",
        tolerance_mva=1e-8,
        trafo_model="t",
        trafo_loading="current",
        enforce_p_lims=False,
        enforce_q_lims=False,
        check_connectivity=True,
        voltage_depend_loads=False,
        passed_parameters={},
    )
    _add_auxiliary_elements(net)
    tables = ("bus", "bus_dc", "ext_grid", "gen", "branch", "branch_dc")
    net._pd2ppc_lookups = {table: np.array([], dtype=np.int64) for table in tables}
    matrices, in_service = _pd2ppc(net)
    return net, matrices, in_service["internal"]["branch_is"]


def _identity(table: pd.DataFrame, kind: str) -> dict[str, Any]:
    names = table["name"].to_numpy(object, na_value="") if "name" in table else [""] * len(table)
    identity = {"count": len(table), "kind": kind, "index": table.index.to_numpy(np.int64)}
    return identity | {
        "name": np.array(list(map(str, names)), dtype=str),
        "in_service": table.in_service.to_numpy(bool),
    }


def _buses(net: Any) -> Buses:
    def limit(name: str) -> Array:
        values = numbers(net.bus, name)
        return np.where(values > 0 if name.startswith("min") else values < 2, values, np.nan)  # 0 and 2 are "no limit"

    return Buses.of(
        **_identity(net.bus, "bus"),
        node=np.where(net.bus.in_service.to_numpy(bool), net._pd2ppc_lookups["bus"][net.bus.index], -1),
        min_vm_pu=limit("min_vm_pu"),
        max_vm_pu=limit("max_vm_pu"),
        emergency_min_vm_pu=limit("min_vm_nminus1_pu"),
        emergency_max_vm_pu=limit("max_vm_nminus1_pu"),
        position=np.array([_position(geo) for geo in net.bus.get("geo", [None] * len(net.bus))]),
        kv=numbers(net.bus, "vn_kv"),
        area=_areas(net.bus),
    )


def _areas(bus: pd.DataFrame) -> Array | str:
    column = next((bus[name] for name in ("area", "zone") if name in bus and bus[name].notna().any()), None)
    if column is None:
        return ""
    return np.array([str(area).removesuffix(".0") for area in column.to_numpy(object, na_value="")])


def _bus_rows(net: Any, table: pd.DataFrame, column: str = "bus") -> Array:
    return net.bus.index.get_indexer(table[column].to_numpy(np.int64))


def _shunts(net: Any, node_of: Array) -> Shunts:
    table = net.shunt
    if not len(table):
        return NO_SHUNTS
    bus = _bus_rows(net, table)
    power = (numbers(table, "p_mw") - 1j * numbers(table, "q_mvar")) * numbers(table, "step")
    for row in np.flatnonzero(numbers(table, "step_dependency_table", 0) > 0):
        steps = net.shunt_characteristic_table
        own = table.iloc[row]
        found = steps[(steps.id_characteristic == own.id_characteristic_table) & (steps.step == own.step)]
        power[row] = found.p_mw.sum() - 1j * found.q_mvar.sum()
    bus_kv = numbers(net.bus, "vn_kv")[bus]
    node = np.where(net._is_elements["shunt"], node_of[net._pd2ppc_lookups["bus"][table.bus.to_numpy(np.int64)]], -1)
    admittance = power * (bus_kv / numbers(table, "vn_kv", bus_kv)) ** 2 / net.sn_mva
    return Shunts.of(**_identity(table, "shunt"), node=node, bus=bus, admittance=admittance)


def _position(geo: Any) -> tuple[float, float]:
    try:
        x, y = (json.loads(geo) if isinstance(geo, str) else geo)["coordinates"][:2]
        return float(x), float(y)
    except TypeError, ValueError, KeyError:
        return np.nan, np.nan


def _branches(net: Any, matrices: dict[str, Any]) -> tuple[Elements, Branches]:
    branch = matrices["branch"].real
    ends = branch[:, [br.F_BUS, br.T_BUS]].astype(np.int64)
    end_kv = matrices["bus"].real[ends, bu.BASE_KV]
    element, rating_mva = np.full(len(branch), -1), np.full(ends.shape, np.inf)
    by_current = np.ones(len(branch), dtype=bool)
    parts: list[Elements] = []
    for kind in ELEMENT_KINDS:
        table = net[kind]
        rows = slice(*net._pd2ppc_lookups["branch"].get(kind, (0, 0)))
        if not len(table):
            continue
        element[rows] = sum(map(len, parts)) + np.arange(rows.stop - rows.start) % len(table)
        by_current[rows] = kind == "line" or net._options["trafo_loading"] == "current"
        rating_mva[rows] = _rating_mva(table, kind, end_kv[rows], bool(by_current[rows.start]))
        limit = _loading_limit(table, "max_loading_percent", 100.0)
        # pandapower's contingency module reads both spellings. Where both are set, the stricter one counts.
        emergency = np.fmin(*(_loading_limit(table, name, np.nan) for name in EMERGENCY_COLUMNS))
        buses = np.full((len(table), 3), -1)
        for place, column in enumerate(_TERMINALS.get(kind, ("from_bus", "to_bus"))):
            buses[:, place] = _bus_rows(net, table, column)
        parts.append(
            Elements.of(
                **_identity(table, kind),
                rated=np.isfinite(rating_mva[rows]).any(axis=1).reshape(-1, len(table)).any(axis=0),
                limit_percent=limit,
                emergency_limit_percent=np.where(np.isnan(emergency), limit, emergency),
                rate_c_limit_percent=np.nan,
                buses=buses,
                stays_charged=kind == "line",
            )
        )
    if not parts:
        raise GridError("The grid has no line, transformer or impedance.")

    def at_both_ends(real: int, imag: int, extra_real: int, extra_imag: int) -> Array:
        value = branch[:, real] + 1j * branch[:, imag]
        return np.stack([value, value + branch[:, extra_real] + 1j * branch[:, extra_imag]], axis=1)

    return Elements.stacked(parts), Branches(
        ends=ends,
        impedance=at_both_ends(br.BR_R, br.BR_X, br.BR_R_ASYM, br.BR_X_ASYM),
        charging=at_both_ends(br.BR_G, br.BR_B, br.BR_G_ASYM, br.BR_B_ASYM) / 2,
        tap=np.where(branch[:, br.TAP] == 0, 1.0, branch[:, br.TAP]),
        shift=np.radians(branch[:, br.SHIFT]),
        element=element,
        rating=rating_mva / net.sn_mva,
        rated_by_current=by_current,
        is_tie=(element < 0) & (np.abs(branch[:, br.BR_X]) + np.abs(branch[:, br.BR_R]) < np.sqrt(_TIE_OHM)),
    )


def _loading_limit(table: pd.DataFrame, name: str, default: float) -> Array:
    values = numbers(table, name)
    return np.where(values > 0, values, default)  # pandapower writes 0 for "not set"


def _switches(net: Any, end_kv: Array) -> Switches:
    """As `res_switch` has them: with a line's larger current, a transformer's on its side, or its own."""
    is_rated = (numbers(net.switch, "in_ka") > 0) & net.switch.closed.to_numpy(bool)
    if not is_rated.any():
        return NO_SWITCHES
    table, first_branch = net.switch[is_rated], net._pd2ppc_lookups["branch"]
    branch = np.full(len(table), -1)
    counts = np.ones((len(table), 2), dtype=bool)
    for code, kind, sides in _SWITCHED:
        rows = np.flatnonzero(table.et == code)
        position = net[kind].index.get_indexer(table.element.iloc[rows])
        for column, block, ends in sides if len(rows) else ():
            is_here = net[kind][column].to_numpy()[position] == table.bus.to_numpy()[rows]
            branch[rows[is_here]] = first_branch[kind][0] + block * len(net[kind]) + position[is_here]
            counts[rows[is_here]] = ends
    if "switch" in first_branch:
        own_branch = np.full(len(net.switch), -1)
        own_branch[np.asarray(net._impedance_bb_switches)] = np.arange(*first_branch["switch"])
        branch = np.maximum(branch, np.where(numbers(table, "z_ohm") == _TIE_OHM, -1, own_branch[is_rated]))
    rating = np.sqrt(3) * numbers(table, "in_ka")[:, None] * end_kv[branch] / net.sn_mva
    identity = _identity(table.assign(in_service=True), "switch")
    return Switches.of(**identity, branch=branch, rating=np.where(counts, rating, np.inf))


def _curves(net: Any, units: Units, name: str) -> Curves:
    parts = [NO_CURVES]
    points = net.get("q_capability_curve_table", pd.DataFrame({"id_q_capability_curve": []}))
    for kind in ("gen", "sgen"):
        has_curve = numbers(net[kind], "reactive_capability_curve", 0) > 0
        identifiers = numbers(net[kind], "id_q_capability_characteristic")[has_curve]
        for unit, identifier in zip(np.flatnonzero(units.kind == kind)[has_curve], identifiers, strict=True):
            own = points[points.id_q_capability_curve == identifier]
            values = np.stack([numbers(own, column) for column in ("p_mw", "q_min_mvar", "q_max_mvar")])
            if not values.size or not np.isfinite(values).all():
                raise GridError(f"{name}: q_capability_curve_table has no whole curve for {units.labels[unit]}.")
            parts.append(Curves(np.full(len(own), unit), *values[:, np.argsort(values[0], kind="stable")]))
    return Curves.stacked(parts)


def _rating_mva(table: pd.DataFrame, kind: str, end_kv: Array, by_current: bool) -> Array:
    """[branches, 2] the power at 1 p.u. voltage that loads each end to 100 %."""
    nominal = np.full(end_kv.shape, np.inf)
    winding_kv = end_kv.copy()
    if kind == "line":
        nominal = np.sqrt(3) * numbers(table, "max_i_ka")[:, None] * end_kv
    elif kind == "trafo":
        nominal[:] = numbers(table, "sn_mva")[:, None]
        winding_kv = table[["vn_hv_kv", "vn_lv_kv"]].to_numpy(float)
    elif kind == "trafo3w":
        for block, (side, end) in enumerate((("hv", 0), ("mv", 1), ("lv", 1))):
            rows = slice(block * len(table), (block + 1) * len(table))
            nominal[rows, end] = numbers(table, f"sn_{side}_mva")
            winding_kv[rows, end] = numbers(table, f"vn_{side}_kv")
    is_real = (nominal > 0) & (nominal < 0.999 * PLACEHOLDER_RATING_MVA)
    rating = nominal * end_kv / winding_kv if by_current else nominal
    if kind in ("line", "trafo"):
        rating = rating * (numbers(table, "df", 1.0) * numbers(table, "parallel", 1.0))[:, None]
    return np.where(is_real.all(axis=1, keepdims=True) if kind == "line" else is_real, rating, np.inf)


def _units(net: Any, bus: Array, node_of: Array, own_generators: int) -> Units:
    lookups = net._pd2ppc_lookups
    parts: list[Units] = []
    explained = np.zeros(len(bus), dtype=complex)
    for kind, sign in (("ext_grid", 1), ("gen", 1), ("xward", 1), ("sgen", 1), ("load", -1), ("storage", -1)):
        table = net[kind]
        holds_voltage = kind in ("ext_grid", "gen", "xward")
        if not len(table):
            continue
        at = lookups["aux"]["xward"] if kind == "xward" else table.bus.to_numpy(np.int64)
        identity = _identity(table, kind)
        identity["in_service"] = identity["in_service"] & net.bus.in_service[table.bus].to_numpy(bool)
        if kind == "gen":
            identity["kind"] = np.where(np.arange(len(table)) < own_generators, "gen", "dcline")
            terminal = np.arange(len(table)) - own_generators  # each line's two follow one another
            identity["partner"] = np.where(terminal >= 0, sum(map(len, parts)) + own_generators + (terminal ^ 1), -1)
        part = Units.fixed(
            **identity,
            bus=_bus_rows(net, table),
            node=np.where(net._is_elements[kind], node_of[lookups["bus"][at]], -1),
            p_mw=0.0 if kind in ("ext_grid", "xward") else numbers(table, "p_mw"),
            q_mvar=0.0 if holds_voltage else numbers(table, "q_mvar"),
            factor=sign * (numbers(table, "scaling") if "scaling" in table else 1.0),
            vm_pu=numbers(table, "vm_pu") if holds_voltage else np.nan,
            slack=table.slack.to_numpy(bool) if kind == "gen" else kind == "ext_grid",
            dispatchable=np.isin(identity["kind"], ("gen", "ext_grid"))
            | (kind == "sgen") & (numbers(table, "controllable", 0) > 0),
            slack_weight=numbers(table, "slack_weight", 0.0),
            **{limit: numbers(table, limit) for limit in ("min_p_mw", "max_p_mw", "min_q_mvar", "max_q_mvar")},
        )
        parts.append(part)
        if not holds_voltage:
            on = part.rows(part.node >= 0)
            np.add.at(explained, on.node, -(on.p_mw + 1j * on.q_mvar) * on.factor)
    # Motors, wards and asymmetric loads: whatever else pandapower put on a node.
    rest = bus[:, bu.PD] + 1j * bus[:, bu.QD] - explained
    nodes = np.flatnonzero(~(np.abs(rest) <= 1e-12 * np.abs(explained)) & (node_of >= 0))
    powers = {"p_mw": rest[nodes].real, "q_mvar": rest[nodes].imag, "factor": -1.0}
    bus_of_node = np.full(len(bus), -1)
    bus_of_node[lookups["bus"][net.bus.index]] = np.arange(len(net.bus))
    place = {"index": nodes, "node": nodes, "bus": bus_of_node[nodes]}
    others = Units.fixed(len(nodes), kind="other", name="", in_service=True, **place, **powers)
    return Units.stacked([*parts, others, _without_supply(net, node_of)])


def _without_supply(net: Any, node_of: Array) -> Units:
    """The demand of the motors, wards and asymmetric loads that pandapower leaves out, as lost load."""
    p_mw = []
    for kind in (kind for kind in _OTHER_DEMANDS if len(net[kind])):
        at = net[kind].bus.to_numpy(np.int64)
        is_on = net[kind].in_service.to_numpy(bool) & net.bus.in_service[at].to_numpy(bool)
        p_mw += _OTHER_DEMANDS[kind](net[kind])[is_on & (node_of[net._pd2ppc_lookups["bus"][at]] < 0)].tolist()
    index = len(node_of) + np.arange(len(p_mw))
    powers = {"p_mw": np.array(p_mw, float), "q_mvar": 0.0, "factor": -1.0}
    return Units.fixed(len(p_mw), kind="other", index=index, name="", in_service=True, node=-1, **powers)
