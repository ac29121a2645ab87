"""Filling a tile with scenarios, and taking them out again."""

from numpy import ndarray as Array

from gridgnn.compiled import inlined
from gridgnn.grid.topology import DEAD, PV, SLACK
from gridgnn.lanes import WIDTH, Lanes, as_lanes, double, gather, like, load, where
from gridgnn.powerflow.generators import Generators
from gridgnn.powerflow.pattern import Pattern
from gridgnn.powerflow.reactive import gather_holders
from gridgnn.powerflow.tile import (
    GIVEN_ROLE,
    HOLDERS,
    LEAST_Q,
    MOST_Q,
    SCHEDULED_P,
    SCHEDULED_Q,
    SET_POINT,
    State,
    TaskTables,
    Tile,
)


@inlined
def copy_scenario(source: State, column: int, target: State, target_column: int) -> None:
    for field in range(len(target)):
        given, filled = source[field], target[field]
        for row in range(len(filled)):
            filled[row, target_column] = given[row, column] if row < len(given) else 0.0


@inlined
def _stride(columns: Array) -> int:
    """0 if all are the same, 1 if they are neighbours, and else -1."""
    are_equal = are_neighbours = True
    for lane in range(WIDTH):
        are_equal &= columns[lane] == columns[0]
        are_neighbours &= columns[lane] == columns[0] + lane
    return 0 if are_equal else 1 if are_neighbours else -1


@inlined
def _read(table: Array, row: int, columns: Array, stride: int) -> Lanes:
    if stride == 0:
        return double(table[row, columns[0]])
    return load(table, row, columns[0]) if stride == 1 else gather(table, row, columns)


@inlined
def load_state(source: State, tile: Tile) -> None:
    """From the tile's `columns`. Rows that the source lacks become zero."""
    stride = _stride(tile.columns)
    for field in range(len(source)):
        given = source[field]
        filled = as_lanes(tile.state[field])
        for row in range(len(given)):
            filled[row] = _read(given, row, tile.columns, stride)
        for row in range(len(given), len(filled)):
            filled[row] = double(0.0)


@inlined
def _load_nodes(pattern: Pattern, generators: Generators, tables: TaskTables, tile: Tile) -> None:
    role = as_lanes(tile.role)
    wanted = as_lanes(tile.wanted)
    sites = as_lanes(tile.sites)
    steps = tile.columns
    for lane in range(WIDTH):
        steps[lane] = tile.tasks[lane].step
    stride = _stride(steps)
    for node in range(len(wanted)):
        role[node] = like(role, pattern.nodes[node].role)
        wanted[node, 0] = _read(tables.p, pattern.nodes[node].original, steps, stride)
        wanted[node, 1] = _read(tables.q, pattern.nodes[node].original, steps, stride)
    for site in range(len(sites)):
        own = generators.sites[site]
        sites[site, SET_POINT] = _read(tables.vm_set, pattern.nodes[own.node].original, steps, stride)
        if generators.limits_reactive:
            sites[site, LEAST_Q] = double(own.least_q)
            sites[site, MOST_Q] = double(own.most_q)
            sites[site, HOLDERS] = double(generators.sites[site + 1].first_holder - own.first_holder)


@inlined
def _change_roles(tables: TaskTables, tile: Tile, lane: int) -> None:
    topology = tile.tasks[lane].topology
    for change in range(tables.first_role[topology], tables.first_role[topology + 1]):
        node = tables.node[change]
        tile.role[node, lane] = tables.role[change]
        if tables.role[change] == DEAD:
            tile.state.vm[node, lane] = tile.state.va[node, lane] = 0.0


@inlined
def _take_out_units(generators: Generators, tables: TaskTables, tile: Tile, lane: int) -> None:
    """Those that fail, and the one that takes over: as a slack, it has no schedule."""
    task = tile.tasks[lane]
    for place in range(tables.first_unit[task.topology], tables.first_unit[task.topology + 1]):
        row = tables.unit[place]
        unit = generators.units[row]
        if not unit.is_slack:
            tile.wanted[unit.node, 0, lane] -= tables.unit_p_mw[row, task.step] * unit.factor
            tile.wanted[unit.node, 1, lane] -= tables.unit_q_mvar[row, task.step] * unit.factor
        if unit.sharer >= 0 and not tables.unit_on[row, task.topology]:
            tile.state.extra[unit.sharer, lane] = 0.0
        if unit.site >= 0:
            gather_holders(generators, tables, tile, unit.site, lane)


@inlined
def _slot_for(pattern: Pattern, tile: Tile, index: int) -> int:
    """Gives this admittance a value per lane, unless it has them."""
    if tile.slot[index] < 0:
        slot = tile.changed_list[0]
        tile.slot[index] = slot
        tile.changed_list[0] += 1
        tile.changed_list[slot + 1] = index
        as_lanes(tile.changed)[slot, 0] = double(pattern.admittances[index].real)
        as_lanes(tile.changed)[slot, 1] = double(pattern.admittances[index].imag)
    return tile.slot[index]


@inlined
def _change_branch(pattern: Pattern, tile: Tile, row: int, admittances: Array, lane: int) -> None:
    branch = pattern.branches[row]
    for which in range(4):
        new = admittances[which]
        own = _slot_for(pattern, tile, branch.first_admittance + which)
        in_matrix = _slot_for(pattern, tile, branch.in_matrix[which])
        tile.changed[in_matrix, 0, lane] += new.real - tile.changed[own, 0, lane]
        tile.changed[in_matrix, 1, lane] += new.imag - tile.changed[own, 1, lane]
        tile.changed[own, 0, lane] = new.real
        tile.changed[own, 1, lane] = new.imag


@inlined
def _change_admittances(pattern: Pattern, tables: TaskTables, tile: Tile) -> None:
    """The step's taps, and then the topology's changes."""
    for slot in range(tile.changed_list[0]):
        tile.slot[tile.changed_list[slot + 1]] = -1
    tile.changed_list[0] = 0
    for lane in range(WIDTH):
        task = tile.tasks[lane]
        for place in range(len(tables.tapped)):
            _change_branch(pattern, tile, tables.tapped[place], tables.tap_admittances[place, task.step], lane)
        for change in range(tables.first_change[task.topology], tables.first_change[task.topology + 1]):
            _change_branch(pattern, tile, tables.branch[change], tables.admittances[change], lane)


@inlined
def _load_loading_gain(tables: TaskTables, tile: Tile) -> None:
    for lane in range(WIDTH):
        largest = 1.0
        for place in range(len(tables.rerated)):
            largest = max(largest, tables.loading_gain[place, tile.tasks[lane].step])
        tile.loading_gain[0, lane] = largest


@inlined
def load_scenarios(pattern: Pattern, generators: Generators, tables: TaskTables, tile: Tile) -> None:
    """What is given for the tile's tasks. Their state must be in place."""
    _load_nodes(pattern, generators, tables, tile)
    for lane in range(WIDTH):
        _change_roles(tables, tile, lane)
        _take_out_units(generators, tables, tile, lane)
    _change_admittances(pattern, tables, tile)
    _load_loading_gain(tables, tile)
    role, wanted, sites = as_lanes(tile.role), as_lanes(tile.wanted), as_lanes(tile.sites)
    side = as_lanes(tile.state.side)
    for site in range(len(sites)):
        node = generators.sites[site].node
        sites[site, GIVEN_ROLE] = double(role[node])
        sites[site, SCHEDULED_P] = wanted[node, 0]
        sites[site, SCHEDULED_Q] = wanted[node, 1]
        side[site] = where(role[node] == PV, side[site], 0.0)


@inlined
def hold_reference_angles(generators: Generators, tile: Tile, reference: Array) -> None:
    role, va = as_lanes(tile.role), as_lanes(tile.state.va)
    for site in range(len(generators.sites) - 1):
        node = generators.sites[site].node
        for place in range(generators.sites[site].first_follower, generators.sites[site + 1].first_follower):
            follower = generators.followers[place]
            va[follower] += where((role[node] == SLACK) & (role[follower] != SLACK), reference[node, 0] - va[node], 0.0)
        va[node] = where(role[node] == SLACK, reference[node, 0], va[node])
