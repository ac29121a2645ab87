"""What injects power or holds a voltage in a pypowsybl network, by the rules of PowSyBl's load flow."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from gridgnn.formats.powsybl.nodes import NodeMap, identity
from gridgnn.formats.powsybl.tables import PowsyblTables
from gridgnn.grid.tables import Curves, Units

_NO_LIMIT = 1e9
_IDLE_MW = 1e-4
_PLAUSIBLE_RANGE_MVAR = 1, 10_000


def _limit(values: Any) -> Array:
    values = np.asarray(values, float)
    return np.where(np.abs(values) < _NO_LIMIT, values, np.nan)


def _at_terminals(node_map: NodeMap, table: pd.DataFrame, kind: str, factor: float = 1.0, /, **columns: Any) -> Units:
    node = node_map.node(table)
    place = identity(table, kind) | {"in_service": node >= 0, "node": node, "bus": node_map.bus(table)}
    return Units.fixed(**place, factor=factor, **columns)


def _regulates(table: pd.DataFrame, mode: str) -> Array:
    return (table.regulating & (table.regulation_mode == mode)).to_numpy(bool)


def _voltage_control(node_map: NodeMap, table: pd.DataFrame, q_mvar: Any, may_hold: Any = True) -> dict[str, Any]:
    """A unit whose remote bus is not connected holds nothing."""
    own = node_map.bus(table)
    held = node_map.rows(table.regulated_bus_breaker_bus_id)
    is_remote = (held >= 0) & (node_map.joint[held] != node_map.joint[own])
    holds = _regulates(table, "VOLTAGE") & may_hold & ~(is_remote & (table.regulated_bus_id == "").to_numpy())
    kv = np.where(is_remote, node_map.bus_kv[held], node_map.kv(table))
    return {
        "vm_pu": np.where(holds, table.regulation_value.fillna(table.local_target_v).to_numpy(float) / kv, np.nan),
        "q_mvar": np.where(holds, 0.0, np.nan_to_num(np.asarray(q_mvar, float))),
        "regulated_bus": np.where(holds & is_remote, held, -1),
    }


def _reactive_limits(table: pd.DataFrame) -> dict[str, Array]:
    return {f"{end}_q_mvar": _limit(table[f"{end}_q"].fillna(table[f"{end}_q_at_target_p"])) for end in ("min", "max")}


def _generators(tables: PowsyblTables, node_map: NodeMap) -> Units:
    """One at zero that cannot run at zero is not started: out of service, but for its reactive power."""
    table = tables.generators
    is_started = ~((table.target_p.abs() < _IDLE_MW) & (table.min_p > _IDLE_MW) & ~table.condenser).to_numpy()
    control = tables.extensions["activePowerControl"].reindex(table.index)
    generators = _at_terminals(
        node_map,
        table,
        "gen",
        p_mw=table.target_p,
        **_voltage_control(node_map, table, table.local_target_q, is_started),
        **_reactive_limits(table),
        dispatchable=is_started & control.participate.ne(False).to_numpy(),
        min_p_mw=_limit(table.min_p),
        max_p_mw=_limit(table.max_p),
    )
    return replace(generators, in_service=generators.in_service & is_started)


def _compensators(tables: PowsyblTables, node_map: NodeMap) -> Units:
    """Their limits are those at 1 p.u."""
    table = tables.static_var_compensators
    q_mvar = -table.regulation_value.fillna(table.local_target_q) * _regulates(table, "REACTIVE_POWER")
    limits = {f"{end}_q_mvar": _limit(table[f"b_{end}"] * node_map.kv(table) ** 2) for end in ("min", "max")}
    return _at_terminals(node_map, table, "svc", p_mw=0.0, **_voltage_control(node_map, table, q_mvar), **limits)


def _converter_powers(tables: PowsyblTables) -> pd.Series:
    """What each station injects. The set power is the rectifier's on its AC side."""
    stations = [own for own in (tables.vsc_converter_stations, tables.lcc_converter_stations) if len(own)]
    kept = {index: 1 - loss / 100 for own in stations for index, loss in own.loss_factor.items()}
    powers = {}
    for line in tables.hvdc_lines.query("connected1 and connected2").itertuples():
        order = 1 if line.converters_mode == "SIDE_1_RECTIFIER_SIDE_2_INVERTER" else -1
        rectifier, inverter = (line.converter_station1_id, line.converter_station2_id)[::order]
        direct_mw = line.target_p * kept[rectifier]
        powers[rectifier] = -line.target_p
        powers[inverter] = (direct_mw - line.r * (direct_mw / line.nominal_v) ** 2) * kept[inverter]
    return pd.Series(powers, dtype=float)


def _converters(tables: PowsyblTables, node_map: NodeMap) -> list[Units]:
    """What stops with the DC line is a unit of kind `hvdc`. A VSC's reactive power goes on, as a `converter`."""
    powers = _converter_powers(tables)
    vsc = tables.vsc_converter_stations
    lcc = tables.lcc_converter_stations
    vsc_mw, lcc_mw = (powers.reindex(own.index, fill_value=0.0).to_numpy() for own in (vsc, lcc))
    control = _voltage_control(node_map, vsc, vsc.local_target_q)
    lcc_mvar = -np.abs(lcc_mw * np.tan(np.arccos(lcc.power_factor.to_numpy(float))))
    return [
        _at_terminals(node_map, vsc, "converter", p_mw=0.0, **control, **_reactive_limits(vsc)),
        _at_terminals(node_map, vsc, "hvdc", p_mw=vsc_mw, q_mvar=0.0),
        _at_terminals(node_map, lcc, "hvdc", p_mw=lcc_mw, q_mvar=lcc_mvar),
    ]


def _rows(units: Units, kinds: tuple[str, ...], ids: Any) -> Array:
    """-1 for an id that none of these kinds has."""
    rows = np.flatnonzero(np.isin(units.kind, kinds))
    return np.append(rows, -1)[pd.Index(units.index[rows]).get_indexer(ids)]


def _boundaries(tables: PowsyblTables, node_map: NodeMap, far_node: pd.Series) -> Units:
    """What lies beyond each boundary line, as one injection. It is no load of this grid."""
    table = tables.boundary_lines.loc[far_node.index]
    generation = tables.boundary_lines_generation.reindex(table.index)
    holds = generation.voltage_regulator_on.eq(True).to_numpy()
    is_on = node_map.is_connected(table)
    return Units.fixed(
        **identity(table, "boundary"),
        in_service=is_on,
        node=np.where(is_on, far_node, -1),
        factor=1.0,
        p_mw=generation.target_p.astype(float).fillna(0) - table.p0,
        q_mvar=generation.target_q.astype(float).fillna(0) * ~holds - table.q0,
        vm_pu=np.where(holds, generation.target_v.to_numpy(float) / node_map.kv(table), np.nan),
    )


def _batteries(tables: PowsyblTables, node_map: NodeMap) -> Units:
    """As pandapower's storage, they count what they draw."""
    table = tables.batteries
    vm_pu = np.where(_regulates(table, "VOLTAGE"), table.local_target_v.to_numpy(float) / node_map.kv(table), np.nan)
    powers = {"p_mw": -table.target_p, "q_mvar": -table.local_target_q.fillna(0) * np.isnan(vm_pu)}
    return _at_terminals(node_map, table, "storage", -1.0, **powers, vm_pu=vm_pu, **_reactive_limits(table))


def units_of(tables: PowsyblTables, node_map: NodeMap, far_node: pd.Series) -> tuple[Units, Curves]:
    loads = _at_terminals(node_map, tables.loads, "load", -1.0, p_mw=tables.loads.p0, q_mvar=tables.loads.q0)
    others = _batteries(tables, node_map), _compensators(tables, node_map), *_converters(tables, node_map)
    units = Units.stacked([_generators(tables, node_map), loads, *others, _boundaries(tables, node_map, far_node)])
    points = tables.reactive_capability_curve_points.reset_index()
    unit = _rows(units, ("gen", "storage"), points.id)
    p_mw = points.p.to_numpy(float) * units.factor[unit]
    curves = Curves(unit, p_mw, points.min_q.to_numpy(float), points.max_q.to_numpy(float)).rows(unit >= 0)
    curves = curves.rows(np.lexsort((curves.p_mw, curves.unit)))
    first, second = (_rows(units, ("hvdc",), tables.hvdc_lines[f"converter_station{side}_id"]) for side in "12")
    units.partner[first], units.partner[second] = second, first
    return replace(units, regulation_weight=_regulation_weights(tables, node_map, units, curves)), curves


def _regulation_weights(tables: PowsyblTables, node_map: NodeMap, units: Units, curves: Curves) -> Array:
    """For the units that hold one bus: their stated shares if all have one, else their reactive ranges, else 1."""
    stated = tables.extensions["coordinatedReactiveControl"].q_percent.reindex(units.index).to_numpy(float)
    widest = units.max_q_mvar - units.min_q_mvar
    np.fmax.at(widest, curves.unit, curves.max_q_mvar - curves.min_q_mvar)
    least, most = _PLAUSIBLE_RANGE_MVAR
    held = np.where(units.regulated_bus >= 0, node_map.node_of_bus[units.regulated_bus], units.node)
    holds = np.isfinite(units.vm_pu) & (units.node >= 0)
    weight = np.ones(len(units))
    for values, is_usable in ((widest, (widest >= least) & (widest <= most)), (stated, stated > 0)):
        weight = np.where(holds & ~np.isin(held, held[holds & ~is_usable]), values, weight)
    return weight
