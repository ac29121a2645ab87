"""The last look at a tile's answers, and the tables that they go into."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.compiled import inlined
from gridgnn.grid.topology import DEAD
from gridgnn.lanes import WIDTH, Lanes, Mask, as_lanes, at_lane, double, smaller, store, where
from gridgnn.powerflow.equations import wrapped
from gridgnn.powerflow.gauges import Gauges, measure_loadings, survey
from gridgnn.powerflow.generators import Generators
from gridgnn.powerflow.newton import can_be_settled
from gridgnn.powerflow.pattern import Pattern
from gridgnn.powerflow.tile import (
    DOUBTS,
    HOLDERS,
    LOADING_ERROR,
    MUST_STEP,
    OPEN,
    SCHEDULED_Q,
    SOLVED,
    STAGE,
    VACANT,
    VOLTAGE_ERROR,
    State,
    TaskTables,
    Tile,
)

# The rows of `Results.totals`. Each kind of limit has its most extreme value, and the row of that.
EXTREME, PLACE = (0, 1, 2), (3, 4, 5)
REDISPATCH = 6
FROM_OTHER_SLACKS = 7  # the power of those that hold no angle, where the slack is distributed
AT_REACTIVE_LIMIT = 8
TOTALS = 9


class Results(NamedTuple):
    """Scenarios are the last axis. A table with fewer rows than it could have gets only those."""

    state: State
    totals: Array
    is_breached: tuple[Array, Array, Array]  # by kind of limit and row: the groups of WIDTH columns that may violate it
    loading_percent: Array  # by the user's rows; NaN without a rating or an answer
    vm_pu: Array  # by bus; NaN without supply or an answer
    va_degree: Array
    first_column: int  # in those three, which may be shared with other calls


@inlined
def _write(tile: Tile, table: Array, row: int, first: int, values: Lanes, is_run: bool) -> None:
    """In a run, the lanes are neighbouring columns. Those that are not finished are written again later."""
    if is_run:
        store(table, row, first + tile.tasks[0].column, values)
        return
    for lane in range(WIDTH):
        if tile.columns[lane] >= 0:
            table[row, first + tile.columns[lane]] = at_lane(values, lane)


@inlined
def _write_rows(tile: Tile, table: Array, first: int, bounds: Array, values: Array, is_run: bool) -> None:
    for row in range(len(table)):
        source = bounds[row].source
        _write(tile, table, row, first, values[source] if source >= 0 else double(np.nan), is_run)


@inlined
def _read_generators(
    generators: Generators, tables: TaskTables, tile: Tile, results: Results
) -> tuple[Lanes, Lanes, Lanes]:
    """Completes the state. Returns the last three totals."""
    state = tile.state
    sites = as_lanes(tile.sites)
    wanted = as_lanes(tile.wanted)
    residual = as_lanes(tile.residual)
    redispatch = from_slacks = at_limit = double(0.0)
    for site in range(len(results.state.reactive)):
        node = generators.sites[site].node
        side = as_lanes(state.side)[site]
        given = wanted[node, 1] - sites[site, SCHEDULED_Q]
        as_lanes(state.reactive)[site] = where(side == 0, -residual[node, 1], given)
        at_limit += where(side == 0, 0.0, sites[site, HOLDERS])
    for sharer in range(len(state.extra)):
        if generators.units[generators.sharers[sharer]].is_slack:
            from_slacks += as_lanes(state.extra)[sharer]
        else:
            redispatch += as_lanes(state.extra)[sharer]
    for seat in range(0 if generators.shares_active else len(state.slack_p)):
        for lane in range(WIDTH):
            node = tables.seat_node[seat, tile.tasks[lane].topology]
            state.slack_p[seat, lane] = -tile.residual[node, 0, lane] if node >= 0 else 0.0
    return redispatch, from_slacks, at_limit


@inlined
def _has_outage(tables: TaskTables, tile: Tile) -> Mask:
    for lane in range(WIDTH):
        tile.per_lane[0, lane] = tables.has_outage[tile.tasks[lane].topology]
    return as_lanes(tile.per_lane)[0] > 0


@inlined
def finish(
    pattern: Pattern,
    generators: Generators,
    gauges: Gauges,
    tables: TaskTables,
    tile: Tile,
    results: Results,
    is_run: bool,
) -> None:
    """Writes the finished lanes. One with a value closer to a limit than its error is opened again."""
    progress, role, shown = as_lanes(tile.state.progress), as_lanes(tile.role), as_lanes(tile.shown)
    vm, va, loading = as_lanes(tile.state.vm), as_lanes(tile.state.va), as_lanes(tile.loading)
    is_solved = progress[STAGE] == SOLVED
    has_outage = _has_outage(tables, tile)
    measure_loadings(pattern, gauges, tables, tile, is_solved)
    for node in range(len(shown) if len(results.vm_pu) else 0):
        shown[node] = where(is_solved & (role[node] != DEAD), vm[node], np.nan)
    surveys = (
        survey(tile, is_run, loading, role[:0], gauges.bounds[0], 1.0, has_outage, results.is_breached[0]),
        survey(tile, is_run, shown, role, gauges.bounds[1], -1.0, has_outage, results.is_breached[1]),
        survey(tile, is_run, shown, role, gauges.bounds[2], 1.0, has_outage, results.is_breached[2]),
    )
    error = progress[VOLTAGE_ERROR]
    loading_error = progress[LOADING_ERROR] + 2 * error * surveys[0].extreme  # both ends may also move together
    is_close = (surveys[0].margin < loading_error) | (smaller(surveys[1].margin, surveys[2].margin) < error)
    is_doubted = is_solved & is_close & can_be_settled(tile, error)
    progress[STAGE] = where(is_doubted, OPEN, progress[STAGE])
    progress[DOUBTS] += where(is_doubted, 1.0, 0.0)
    progress[MUST_STEP] = where(is_doubted, 1.0, progress[MUST_STEP])

    for lane in range(WIDTH):
        tile.columns[lane] = tile.tasks[lane].column if SOLVED <= tile.state.progress[STAGE, lane] < VACANT else -1
    first = results.first_column
    _write_rows(tile, results.loading_percent, first, gauges.bounds[0], loading, is_run)
    _write_rows(tile, results.vm_pu, first, gauges.bounds[1], shown, is_run)
    for node in range(len(shown) if len(results.va_degree) else 0):
        shown[node] = wrapped(va[node]) * (180 / np.pi) + 0 * shown[node]  # NaN where the magnitude is
    _write_rows(tile, results.va_degree, first, gauges.bounds[1], shown, is_run)
    redispatch, from_slacks, at_limit = _read_generators(generators, tables, tile, results)
    for field in range(len(results.state)):
        for row in range(len(results.state[field])):
            _write(tile, results.state[field], row, 0, as_lanes(tile.state[field])[row], is_run)
    for kind in range(len(surveys)):
        _write(tile, results.totals, EXTREME[kind], 0, surveys[kind].extreme, is_run)
        _write(tile, results.totals, PLACE[kind], 0, surveys[kind].place, is_run)
    _write(tile, results.totals, REDISPATCH, 0, redispatch, is_run)
    _write(tile, results.totals, FROM_OTHER_SLACKS, 0, from_slacks, is_run)
    _write(tile, results.totals, AT_REACTIVE_LIMIT, 0, at_limit, is_run)
