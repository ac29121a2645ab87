"""Newton's method as the textbook has it: a fixed number of full steps, each with a new Jacobian."""

from numpy import ndarray as Array

from gridgnn.compiled import announcing
from gridgnn.grid import Grid
from gridgnn.grid.scenarios import Scenarios
from gridgnn.lanes import WIDTH, as_lanes, no_lane
from gridgnn.powerflow.equations import mismatch
from gridgnn.powerflow.filling import load_scenarios, load_state
from gridgnn.powerflow.generators import PLAIN, Generators, generators_of
from gridgnn.powerflow.jacobian import factor, substitute
from gridgnn.powerflow.pattern import Pattern, pattern_of
from gridgnn.powerflow.plain import precision_of, scenario_tables
from gridgnn.powerflow.solver import state_of, voltages_of
from gridgnn.powerflow.tile import State, TaskTables, Tile, new_tile, solver_kernel


def newton_steps(grid: Grid, scenarios: Scenarios, vm: Array, va: Array, steps: int) -> tuple[Array, Array]:
    """From these voltages [nodes, scenarios], with no damping and no test: the answer may be far off, or NaN."""
    pattern = pattern_of(grid)
    generators = generators_of(grid, PLAIN)
    state = state_of(grid, vm, va)
    tile = new_tile(pattern, generators, 0, 0, precision_of(grid))
    with announcing(_take_steps, "Compiling the Newton baselines for this machine. That happens once."):
        _take_steps(pattern, generators, scenario_tables(grid, scenarios), state, tile, steps)
    return voltages_of(grid, state)


@solver_kernel
def _take_steps(
    pattern: Pattern, generators: Generators, tables: TaskTables, state: State, tile: Tile, steps: int
) -> None:
    vm, va, step = as_lanes(tile.state.vm), as_lanes(tile.state.va), as_lanes(tile.step)
    for first in range(0, len(tables.tasks), WIDTH):
        count = min(len(tables.tasks) - first, WIDTH)
        for lane in range(WIDTH):
            tile.columns[lane] = first + min(lane, count - 1)
            tile.tasks[lane] = tables.tasks[tile.columns[lane]]
        load_state(state, tile)
        load_scenarios(pattern, generators, tables, tile)
        for _ in range(steps):
            mismatch(pattern, tile)
            factor(pattern, tile, no_lane())
            substitute(pattern, tile, step)
            for node in range(len(step)):
                va[node] += step[node, 0]
                vm[node] += step[node, 1] * vm[node]
        for node in range(len(step)):
            for lane in range(count):
                state.vm[node, first + lane] = tile.state.vm[node, lane]
                state.va[node, first + lane] = tile.state.va[node, lane]
