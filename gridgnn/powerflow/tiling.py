"""The solver's one kernel: it takes any number of scenarios through a tile."""

import numpy as np

from gridgnn.compiled import inlined
from gridgnn.lanes import WIDTH, as_lanes, count_lanes, larger, where
from gridgnn.powerflow.equations import mismatch
from gridgnn.powerflow.filling import copy_scenario, hold_reference_angles, load_scenarios, load_state
from gridgnn.powerflow.gauges import Gauges
from gridgnn.powerflow.generators import Generators
from gridgnn.powerflow.newton import Settings, advance, new_round, no_round
from gridgnn.powerflow.pattern import Pattern
from gridgnn.powerflow.reactive import impose_sides
from gridgnn.powerflow.remote import regulate, weigh_regulators
from gridgnn.powerflow.results import Results, finish
from gridgnn.powerflow.sharing import impose_shares
from gridgnn.powerflow.tile import (
    ATTEMPT,
    CAREFUL_UNLIMITED,
    DIVERGED,
    FACTORS,
    FAILED,
    LIMITING,
    MISMATCH,
    OPEN,
    QUICK,
    QUICK_UNLIMITED,
    SOLVED,
    STAGE,
    STEPS,
    VACANT,
    Queue,
    State,
    TaskTables,
    Tile,
    is_unlimited,
    solver_kernel,
)


@inlined
def _take_fresh(tables: TaskTables, starts: State, tile: Tile, first: int, count: int) -> None:
    """A start that is solved stays so in a scenario without an outage."""
    progress = tile.state.progress
    for lane in range(WIDTH):
        tile.tasks[lane] = tables.tasks[first + min(lane, count - 1)]
        tile.columns[lane] = tile.tasks[lane].start
    load_state(starts, tile)
    for lane in range(WIDTH):
        if tables.has_outage[tile.tasks[lane].topology] or progress[STAGE, lane] != SOLVED:
            is_hard = progress[STAGE, lane] == SOLVED and is_unlimited(progress[ATTEMPT, lane])
            progress[ATTEMPT, lane] = QUICK_UNLIMITED if is_hard else QUICK
            progress[STAGE, lane] = OPEN
            progress[STEPS, lane] = 0


@inlined
def _take_waiting(queue: Queue, tile: Tile, first: int, count: int) -> None:
    for lane in range(WIDTH):
        tile.columns[lane] = first + min(lane, count - 1)
        tile.tasks[lane] = queue.tasks[tile.columns[lane]]
    load_state(queue.state, tile)


@inlined
def _park(tile: Tile, restart: State, queue: Queue, waiting: int) -> int:
    """Queues the lanes that are not finished. Returns how many wait now."""
    progress = tile.state.progress
    for lane in range(WIDTH):
        stage = progress[STAGE, lane]
        is_provisional = stage == SOLVED and is_unlimited(progress[ATTEMPT, lane]) and progress[FACTORS, lane] > 0
        if stage > FAILED and not is_provisional:
            continue
        copy_scenario(restart if stage == FAILED else tile.state, 0 if stage == FAILED else lane, queue.state, waiting)
        if stage != OPEN:
            for row in range(len(progress)):
                queue.state.progress[row, waiting] = 0
            queue.state.progress[ATTEMPT, waiting] = LIMITING if is_provisional else CAREFUL_UNLIMITED
            queue.state.progress[STEPS, waiting] = progress[STEPS, lane] + 1
        queue.tasks[waiting] = tile.tasks[lane]
        waiting += 1
    return waiting


@inlined
def _iterate(
    pattern: Pattern,
    generators: Generators,
    gauges: Gauges,
    tables: TaskTables,
    settings: Settings,
    tile: Tile,
    fewest: int,
) -> None:
    """Until fewer than `fewest` lanes are open after a factor's steps."""
    progress = as_lanes(tile.state.progress)
    now = no_round()
    while True:
        if generators.shares_active or len(generators.curve_points):
            impose_shares(generators, tables, tile)
        if settings.corrects and (generators.limits_reactive or now.steps == 0):
            impose_sides(generators, tile)
        progress[MISMATCH] = mismatch(pattern, tile)
        if len(generators.regulators):
            progress[MISMATCH] = larger(progress[MISMATCH], regulate(pattern, generators, tile))
        if not settings.corrects:
            verdict = where(progress[MISMATCH] < np.inf, SOLVED, DIVERGED)
            progress[STAGE] = where(progress[STAGE] == OPEN, verdict, progress[STAGE])
        if not count_lanes(now.is_moving):
            if not count_lanes(progress[STAGE] == OPEN):
                return
            now = new_round(pattern, tile)
        now = advance(pattern, generators, gauges, tables, settings, tile, now)
        if not count_lanes(now.is_moving) and count_lanes(progress[STAGE] == OPEN) < fewest:
            return


@solver_kernel
def solve_tasks(
    pattern: Pattern,
    generators: Generators,
    gauges: Gauges,
    tables: TaskTables,
    settings: Settings,
    starts: State,
    restart: State,
    tile: Tile,
    queue: Queue,
    results: Results,
) -> None:
    """`restart` has one column: the careful attempts' start, with the slacks' angles."""
    taken = waiting = 0
    while taken < len(tables.tasks) or waiting:
        if waiting >= WIDTH or taken == len(tables.tasks):
            count = min(waiting, WIDTH)
            waiting -= count
            _take_waiting(queue, tile, waiting, count)
            is_run = False
        else:
            count = min(len(tables.tasks) - taken, WIDTH)
            _take_fresh(tables, starts, tile, taken, count)
            taken += count
            is_run = count == WIDTH == tile.tasks[WIDTH - 1].column - tile.tasks[0].column + 1  # columns ascend
        for lane in range(count, WIDTH):
            tile.state.progress[STAGE, lane] = VACANT
        load_scenarios(pattern, generators, tables, tile)
        weigh_regulators(pattern, generators, tables, tile)
        if settings.corrects:
            hold_reference_angles(generators, tile, restart.va)
        is_last = taken == len(tables.tasks) and not waiting
        _iterate(pattern, generators, gauges, tables, settings, tile, 1 if is_last else settings.lanes_per_factor)
        finish(pattern, generators, gauges, tables, tile, results, is_run)
        waiting = _park(tile, restart, queue, waiting)
