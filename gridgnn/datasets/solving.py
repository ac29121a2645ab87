"""From drawn scenarios to their voltages: with or without reactive limits, and up to voltage collapse."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.datasets.sampling import Draw
from gridgnn.grid import Grid
from gridgnn.grid.scenarios import LostSupply, Scenarios, injections, lost_supply
from gridgnn.grid.topology import DEAD, PQ, Topologies, topologies
from gridgnn.powerflow.acceptance import finest_tolerance_mva
from gridgnn.powerflow.generators import Physics, generators_of, within_reactive_range
from gridgnn.powerflow.pattern import elimination_of, regulators_of
from gridgnn.powerflow.plain import setup_of, solve_newton
from gridgnn.powerflow.solver import Solver, voltages_of
from gridgnn.powerflow.tables import changes_of, tables_of, tasks_of
from gridgnn.powerflow.tile import ATTEMPT, SOLVED, STAGE, is_unlimited

COLLAPSE_MARGIN = 0.01  # *near collapse* is within this share of the largest load that has a solution
_HIGHEST_FACTOR = 64.0
_BISECTIONS = 14  # of the logarithm, which leaves 0.03 %


class SolvedDraw(NamedTuple):
    draw: Draw
    # A generator's node is a load node where it is at a reactive limit. One that holds another bus has the voltage
    # that this takes as its set-point.
    scenarios: Scenarios
    lost: LostSupply
    vm: Array  # [nodes, scenarios]; NaN without a solution
    va: Array
    side: Array | None  # [nodes, scenarios] 1 at the upper reactive limit, -1 at the lower; None without limits


def solve_draw(grid: Grid, draw: Draw, enforce_q_lims: bool) -> SolvedDraw:
    if enforce_q_lims:
        draw = draw._replace(dispatch=within_reactive_range(grid, draw.dispatch))
    every = np.arange(len(draw.contingencies))
    left = topologies(grid, draw.contingencies)
    given = injections(grid, draw.dispatch, left.unit_on)
    scenarios = Scenarios(*given, left.role.copy(), left.supplied_branches(grid), draw.impedance_factor)
    lost = lost_supply(grid, draw.contingencies, left, draw.dispatch.p_mw, every, every)
    scenarios.role[:, lost.is_slack_lost] = DEAD
    if not (enforce_q_lims or grid.has_remote_control):
        return SolvedDraw(draw, scenarios, lost, *solve_newton(grid, scenarios), None)
    physics = Physics(enforce_q_lims, holds_remote_buses=True)
    vm, va, side, reactive = _with_controls(grid, physics, draw, left, scenarios)
    regulating = regulators_of(grid)[:, 0]
    scenarios.vm_set[regulating] = np.where(vm[regulating] > 0, vm[regulating], scenarios.vm_set[regulating])
    is_limited = (side != 0) & (scenarios.role != DEAD)
    scenarios.role[is_limited] = PQ
    scenarios.q[is_limited] += reactive[is_limited]
    return SolvedDraw(draw, scenarios, lost, vm, va, side)


def _with_controls(
    grid: Grid, physics: Physics, draw: Draw, left: Topologies, scenarios: Scenarios
) -> tuple[Array, Array, Array, Array]:
    """vm, va, the side and the generators' reactive power, each [nodes, scenarios]."""
    every = np.arange(len(scenarios))
    setup = setup_of(grid)
    tables = tables_of(
        grid,
        tasks_of(every, every),
        injections(grid, draw.dispatch),
        left,
        np.ones(len(every), bool),
        draw.dispatch,
        changes_of(grid, scenarios),
    )
    solver = Solver(grid, setup, physics, finest_tolerance_mva(grid))
    state = solver.solve(tables, setup.start, ("vm", "va", "side", "reactive")).state
    vm, va = voltages_of(grid, state)
    is_unsolved = (state.progress[STAGE] != SOLVED) | is_unlimited(state.progress[ATTEMPT])
    vm[:, is_unsolved] = va[:, is_unsolved] = np.nan
    site_nodes = elimination_of(grid).order[generators_of(grid, physics).sites["node"][:-1]]
    side, reactive = np.zeros((2, *vm.shape))
    side[site_nodes], reactive[site_nodes] = state.side, state.reactive
    return vm, va, side, reactive


def towards_collapse(grid: Grid, draw: Draw, enforce_q_lims: bool, rng: np.random.Generator) -> Draw:
    """Raises the load and generation of the scenarios tagged `near_collapse` until that is true of them.

    One that does not collapse, or has no solution to begin with, stays as it is and loses the tag.
    """
    chosen = np.flatnonzero(draw.tags["near_collapse"])
    if not len(chosen):
        return draw
    own = draw.take(chosen)
    solvable = np.ones(len(chosen))
    unsolvable = np.full(len(chosen), _HIGHEST_FACTOR)
    for _ in range(_BISECTIONS):
        middle = np.sqrt(solvable * unsolvable)
        solves = np.isfinite(solve_draw(grid, own.scaled(grid, middle), enforce_q_lims).vm[0])
        solvable, unsolvable = np.where(solves, middle, solvable), np.where(solves, unsolvable, middle)
    collapses = (solvable > 1) & (unsolvable < _HIGHEST_FACTOR)
    factor = np.ones(len(draw.contingencies))
    factor[chosen] = np.where(collapses, rng.uniform((1 - COLLAPSE_MARGIN) * unsolvable, solvable), 1)
    draw.tags["near_collapse"][chosen] = collapses
    return draw.scaled(grid, factor)
