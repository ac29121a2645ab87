"""The plain model of `runpp`: a grid's base case, and exact answers for `Scenarios`."""

from dataclasses import replace

import numpy as np
from numpy import ndarray as Array

from gridgnn.caching import derived
from gridgnn.errors import GridError
from gridgnn.grid import Grid
from gridgnn.grid.dispatching import USUAL_LOSSES, balanced
from gridgnn.grid.flat_start import flat_angles
from gridgnn.grid.limits import Limits
from gridgnn.grid.scenarios import Injections, Scenarios, intact_scenario
from gridgnn.grid.topology import SLACK, Topologies, seats_of
from gridgnn.powerflow import judge
from gridgnn.powerflow.acceptance import finest_tolerance_mva
from gridgnn.powerflow.generators import PLAIN
from gridgnn.powerflow.pattern import Pattern, pattern_of
from gridgnn.powerflow.solver import Readings, Setup, Solver, state_of, voltages_of
from gridgnn.powerflow.tables import changes_of, tables_of, tasks_of
from gridgnn.powerflow.tile import SOLVED, STAGE, State, TaskTables

# float32 serves while its rounding of every node's admittances, all in one direction, moves no voltage by more.
_MOST_ROUNDING = 0.1
_LOAD_LEVELS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)
_OTHER_LOSSES = (1.025, 1.035)  # a slack behind a weak line cannot make up for a poor guess


def scenario_tables(grid: Grid, scenarios: Scenarios, has_own_starts: bool = False) -> TaskTables:
    """Each scenario is its own step and its own topology."""
    every = np.arange(len(scenarios))
    seats = seats_of(grid).node
    seat_node = np.full((len(seats) + 1, len(every)), -1)
    seat_node[:-1] = np.where(scenarios.role[seats] == SLACK, seats[:, None], -1)
    unit_on = np.ones((len(grid.units), 1), bool)
    left = Topologies(
        scenarios.role, np.zeros((0, 0), np.uint16), scenarios.branch_on, unit_on, seat_node, seat_node[-1]
    )
    injections = Injections(scenarios.p, scenarios.q, scenarios.vm_set)
    tasks = tasks_of(every, every, every if has_own_starts else 0)
    return tables_of(grid, tasks, injections, left, np.ones(len(every), bool), changes=changes_of(grid, scenarios))


def _solved(grid: Grid, setup: Setup, tables: TaskTables) -> tuple[Array, Array]:
    state = Solver(grid, setup, PLAIN, finest_tolerance_mva(grid)).solve(tables, setup.start, ("vm", "va")).state
    vm, va = voltages_of(grid, state)
    is_unsolved = state.progress[STAGE] != SOLVED
    vm[:, is_unsolved] = va[:, is_unsolved] = np.nan
    return vm, va


def solve_newton(grid: Grid, scenarios: Scenarios) -> tuple[Array, Array]:
    """vm and va, each [nodes, scenarios]: 0 at a node without supply, and NaN throughout without a solution."""
    return _solved(grid, setup_of(grid), scenario_tables(grid, scenarios))


def readings_of(grid: Grid, limits: Limits, scenarios: Scenarios, vm: Array, va: Array) -> Readings:
    """What these voltages [nodes, scenarios] mean for the user's branches and buses, right or wrong."""
    solver = Solver(grid, setup_of(grid), PLAIN, np.inf, limits, corrects=False)
    readings = solver.new_readings(len(scenarios))
    solver.solve(scenario_tables(grid, scenarios, has_own_starts=True), state_of(grid, vm, va), (), readings)
    return readings


def _with_turning(pattern: Pattern, may_turn: Array | bool) -> Pattern:
    nodes = pattern.nodes.copy()
    nodes["may_turn"][:-1] = may_turn
    return pattern._replace(nodes=nodes)


def _column(grid: Grid, voltage: Array) -> State:
    return state_of(grid, np.abs(voltage)[:, None], np.angle(voltage)[:, None])


def _flat_start(grid: Grid) -> Array:
    return intact_scenario(grid).vm_set[:, 0] * np.exp(1j * flat_angles(grid))


@derived
def precision_of(grid: Grid) -> type:
    return np.float32 if judge.rounding_gain(grid) * np.finfo(np.float32).eps < _MOST_ROUNDING else np.float64


@derived
def stored_solution(grid: Grid) -> Array | None:
    """[nodes] the intact grid's complex voltages at its stored dispatch, if that has a solution."""
    intact = intact_scenario(grid)
    stored = grid.nodes.stored_voltage
    pattern = _with_turning(pattern_of(grid), True)
    tables = scenario_tables(grid, intact)
    for guess in (judge.dc_start(grid, intact, stored), stored):
        start = _column(grid, guess)
        vm, va = _solved(grid, Setup(pattern, start, start, precision_of(grid)), tables)
        voltage = judge.complex_voltage(vm, va)
        if judge.is_solution(grid, intact, voltage)[0] and judge.is_on_upper_branch(grid, intact, voltage)[0]:
            return voltage[:, 0]
    return None


@derived
def _rebalanced(grid: Grid, losses: float = USUAL_LOSSES) -> Grid | None:
    """At the highest load that solves with all generators equally far up their range."""
    candidates = (balanced(grid, level, losses) for level in _LOAD_LEVELS)
    return next((own for own in candidates if stored_solution(own) is not None), None)


def with_solvable_dispatch(grid: Grid) -> Grid:
    """The grid itself, or else with another dispatch, to draw scenarios around."""
    if stored_solution(grid) is not None:
        return grid
    from_flat = replace(grid, nodes=replace(grid.nodes, stored_voltage=_flat_start(grid)))
    further = (_rebalanced(from_flat, losses) for losses in _OTHER_LOSSES)
    if (rebalanced := _rebalanced(grid) or next(filter(None, further), None)) is None:
        cause = (
            f"The stored dispatch of {grid.name} does not converge, and neither does a balanced one at half the load."
        )
        raise GridError(" ".join([*grid.notes, cause, "Give the grid a dispatch that solves."]))
    return rebalanced


@derived
def base_case(grid: Grid) -> Array:
    """[nodes] where solvers and models start: the stored dispatch's solution, another's, or else the flat start."""
    if (voltage := stored_solution(grid)) is not None:
        return voltage
    if (rebalanced := _rebalanced(grid)) is not None:
        return base_case(rebalanced)
    return _flat_start(grid)


@derived
def setup_of(grid: Grid) -> Setup:
    """From the base case. The careful start has its angles, and no magnitude below 1 p.u."""
    start = _column(grid, base_case(grid))
    restart = start._replace(vm=np.maximum(start.vm, 1.0))
    setup = Setup(_with_turning(pattern_of(grid), True), start, restart, precision_of(grid))
    solved = grid if stored_solution(grid) is not None else _rebalanced(grid)
    if solved is None:
        return setup._replace(pattern=_with_turning(setup.pattern, False))
    tables = scenario_tables(grid, intact_scenario(solved))
    is_negative = Solver(grid, setup, PLAIN, np.inf).negative_pivots(tables)
    return setup._replace(pattern=_with_turning(setup.pattern, is_negative))
