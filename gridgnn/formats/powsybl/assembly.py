"""A pypowsybl network's tables as a `Grid`. Its buses are those of PowSyBl's bus-breaker view."""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from gridgnn.errors import GridError
from gridgnn.formats.powsybl.branches import wiring_of
from gridgnn.formats.powsybl.nodes import BASE_MVA, NodeMap, identity
from gridgnn.formats.powsybl.psse import PsseExtras
from gridgnn.formats.powsybl.tables import PowsyblTables
from gridgnn.formats.powsybl.units import units_of
from gridgnn.grid.islands import components, firsts
from gridgnn.grid.model import Grid
from gridgnn.grid.tables import Buses, Nodes, Sections, Shunts, Units


def grid_of(name: str, tables: PowsyblTables, extras: PsseExtras, apart: tuple[str, ...]) -> Grid:
    if not len(tables.bus_breaker_view_buses):
        raise GridError(f"{name} has no bus.")
    node_map = NodeMap(tables, apart)
    elements, branches, ratings, boundary = wiring_of(tables, node_map, extras)
    units, curves = units_of(tables, node_map, boundary)
    island = components(branches.ends, node_map.count)
    units, of_slacks = _with_slacks(tables, node_map, units, island)
    is_supplied = np.isin(island, island[units.node[units.slack]])
    units, of_set_points = _with_one_set_point(name, node_map, units)
    shunts = _shunts(tables, node_map)
    sections = tables.busbar_sections
    buses = _buses(tables, node_map, extras, np.isin(island, island[units.node[units.node >= 0]]))
    on_bus = node_map.bus(sections)
    is_on = buses.in_service[on_bus] & (on_bus >= 0)
    grid = Grid(
        name,
        BASE_MVA,
        buses,
        elements,
        units,
        _nodes(tables, node_map, shunts, island, units.node[units.slack]),
        branches,
        notes=(*of_slacks, *of_set_points, *_notes_on_controls(tables)),
        curves=curves,
        shunts=shunts,
        sections=Sections.of(**identity(sections, "busbar_section"), in_service=is_on, bus=on_bus).rows(on_bus >= 0),
        ratings=ratings,
    )
    return grid.only(is_supplied, np.ones(len(branches), bool)).with_ties().checked()


def _buses(tables: PowsyblTables, node_map: NodeMap, extras: PsseExtras, has_units: Array) -> Buses:
    """One whose island has no unit at all, such as a spare bar, is out of service."""
    table = tables.bus_breaker_view_buses
    levels = tables.voltage_levels.loc[table.voltage_level_id]
    high, low = (levels[f"{end}_voltage_limit"].to_numpy(float) / node_map.bus_kv for end in ("high", "low"))
    limits = np.c_[high, low, np.full((len(table), 2), np.nan)]
    for row, (bus, level) in enumerate(table.voltage_level_id.items() if extras.voltage_limits else ()):
        number = bus[1:] if bus[1:] in extras.voltage_limits else level.removeprefix("VL")
        limits[row] = extras.voltage_limits.get(number, limits[row])
    limits[~(limits > 0)] = np.nan
    names = ("max_vm_pu", "min_vm_pu", "emergency_max_vm_pu", "emergency_min_vm_pu")
    return Buses.of(
        **identity(table, "bus"),
        in_service=has_units[node_map.node_of_bus],
        node=node_map.node_of_bus,
        **dict(zip(names, limits.T, strict=True)),
        position=np.full((len(table), 2), np.nan),
        kv=node_map.bus_kv,
        area=_areas(tables, levels),
    )


def _areas(tables: PowsyblTables, levels: pd.DataFrame) -> Array:
    """Control areas by their names, and without those, countries."""
    areas, listed = tables.areas, tables.areas_voltage_levels.voltage_level_id
    areas = areas[areas.area_type == "ControlArea"] if (areas.area_type == "ControlArea").any() else areas
    listed = listed[listed.index.isin(areas.index)].drop_duplicates()
    if not len(listed):
        return tables.substations.country.reindex(levels.substation_id).fillna("").to_numpy(str)
    names = areas.name.str.strip()
    names = names if names.is_unique and names.ne("").all() else areas.index.to_series()
    return pd.Series(names[listed.index].to_numpy(), listed).reindex(levels.index).fillna("").to_numpy(str)


def _shunts(tables: PowsyblTables, node_map: NodeMap) -> Shunts:
    table = tables.shunt_compensators
    admittance = (table.g.fillna(0) + 1j * table.b).to_numpy(complex) * node_map.kv(table) ** 2 / BASE_MVA
    node = node_map.node(table)
    place = {"in_service": node >= 0, "node": node, "bus": node_map.bus(table)}
    return Shunts.of(**identity(table, "shunt"), **place, admittance=admittance)


def _nodes(tables: PowsyblTables, node_map: NodeMap, shunts: Shunts, island: Array, slack_nodes: Array) -> Nodes:
    """Every slack's angle is zero, as in PowSyBl's results."""
    shunt = np.zeros(node_map.count, complex)
    on = shunts.rows(shunts.node >= 0)
    np.add.at(shunt, on.node, on.admittance)
    table = tables.bus_breaker_view_buses
    voltage = np.ones(node_map.count, complex)
    stored = table.v_mag.to_numpy(float) / node_map.bus_kv * np.exp(1j * np.radians(table.v_angle.to_numpy(float)))
    is_known = np.abs(stored) > 0
    voltage[node_map.node_of_bus[is_known]] = stored[is_known]
    turn = np.zeros(node_map.count)
    turn[island[slack_nodes]] = np.angle(voltage[slack_nodes])
    return Nodes(shunt, voltage * np.exp(-1j * turn[island]))


def _with_slacks(
    tables: PowsyblTables, node_map: NodeMap, units: Units, island: Array
) -> tuple[Units, tuple[str, ...]]:
    """In each island, the generators of one bus: the file's slack bus or reference, or else the largest's."""
    candidates = np.flatnonzero((units.kind == "gen") & (units.node >= 0) & np.isfinite(units.vm_pu))
    own = units.rows(candidates)
    is_named = tables.bus_breaker_view_buses.bus_id.isin(tables.extensions["slackTerminal"].bus_id).to_numpy()[own.bus]
    priority = tables.extensions["referencePriorities"].priority.reindex(own.index).to_numpy(float)
    priority = np.where(priority > 0, priority, np.inf)
    order = np.lexsort((own.index, -np.nan_to_num(own.max_p_mw, nan=np.inf), priority, ~is_named))
    chosen = order[np.unique(island[own.node[order]], return_index=True)[1]]
    is_slack = np.zeros(len(units), bool)
    is_slack[candidates] = np.isin(own.bus, own.bus[chosen])
    guessed = own.labels[chosen[~is_named[chosen] & np.isinf(priority[chosen])]]
    note = (
        f"The file names no slack at a generator that holds a voltage, so it is the largest: {', '.join(guessed[:5])}."
    )
    return replace(units, slack=is_slack), (note,) * bool(len(guessed))


def _with_one_set_point(name: str, node_map: NodeMap, units: Units) -> tuple[Units, tuple[str, ...]]:
    """Where units disagree on a bus's voltage, the first counts."""
    holders = np.flatnonzero((units.node >= 0) & np.isfinite(units.vm_pu))
    own = units.rows(holders)
    held = node_map.joint[np.where(own.regulated_bus >= 0, own.regulated_bus, own.bus)]
    held = np.where(own.bus >= 0, held, -1 - holders)
    for row in np.flatnonzero(held != held[firsts(own.node)]):
        other = own.labels[firsts(own.node)[row]]
        raise GridError(f"{name}: {other} and {own.labels[row]} stand at one bus and hold two, which is not supported.")
    vm_pu = units.vm_pu.copy()
    vm_pu[holders] = own.vm_pu[firsts(held)]
    differing = own.labels[np.abs(vm_pu[holders] - own.vm_pu) > 1e-6]
    note = f"Units hold a bus at the first one's set-point, and not their own: {', '.join(differing[:5])}."
    return replace(units, vm_pu=vm_pu), (note,) * bool(len(differing))


def _notes_on_controls(tables: PowsyblTables) -> tuple[str, ...]:
    taps = sum(int(table.regulating.sum()) for table in (tables.ratio_tap_changers, tables.phase_tap_changers))
    shunts = int(tables.shunt_compensators.regulating.sum())
    if not (len(tables.ratio_tap_changers) or len(tables.phase_tap_changers) or shunts):
        return ()
    note = "Taps and switched shunts do not regulate. They stay as stored, unless a profile sets them."
    return (note + f" The file has {taps + shunts:,} that would." * bool(taps + shunts),)
