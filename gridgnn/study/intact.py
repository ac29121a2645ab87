"""The intact grid at each time step: where its outages start from, and what they are compared with."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.grid import Grid
from gridgnn.grid.contingencies import Contingencies
from gridgnn.grid.limits import Limits, monitored
from gridgnn.grid.profiles import Switching
from gridgnn.grid.scenarios import Dispatch, Injections, LostSupply, injections
from gridgnn.grid.topology import Topologies, topologies
from gridgnn.powerflow.generators import Physics, within_reactive_range
from gridgnn.powerflow.plain import setup_of
from gridgnn.powerflow.results import Results
from gridgnn.powerflow.solver import Readings, Solver
from gridgnn.powerflow.tables import AS_STORED, StepSettings, given_at_steps, outage_changes, tables_of, tasks_of
from gridgnn.powerflow.tile import ATTEMPT, SOLVED, STAGE, State, TaskTables, is_unlimited
from gridgnn.study.supply import Supply


@dataclass(frozen=True, eq=False)
class Answers:
    """Some solved scenarios, with what was given for them."""

    left: Topologies
    tables: TaskTables
    results: Results

    @cached_property
    def step(self) -> Array:
        return self.tables.tasks["step"].astype(np.intp)

    @cached_property
    def topology(self) -> Array:
        return self.tables.tasks["topology"].astype(np.intp)

    @cached_property
    def has_outage(self) -> Array:
        return self.tables.has_outage.take(self.topology)

    @cached_property
    def is_solved(self) -> Array:
        return self.results.state.progress[STAGE] == SOLVED

    @cached_property
    def is_taken_over(self) -> Array:
        return (self.left.successor >= 0).take(self.topology)

    @cached_property
    def is_unlimited(self) -> Array:
        """Solved only without reactive limits."""
        return self.is_solved & is_unlimited(self.results.state.progress[ATTEMPT])


class Coverage(NamedTuple):
    """How many branches in service have a limit, and how many have none: without an outage, and after one."""

    checked: Array
    unchecked: Array


class Period(NamedTuple):
    """What is given for some time steps."""

    dispatch: Dispatch
    injections: Injections
    supply: Supply  # of the intact grid
    switching: Switching | None = None
    settings: StepSettings = AS_STORED
    positions: Array = np.zeros((0, 0))  # [tap changers, steps]
    is_hunting: Array = np.zeros(0, bool)  # [steps] a tap controller has not settled


def period_tables(grid: Grid, period: Period, supply: Supply, start: Array | int = 0) -> TaskTables:
    tasks = tasks_of(supply.step, supply.topology, start)
    changes = outage_changes(grid, supply.failing)
    given = supply.left, supply.has_outage, period.dispatch, changes, period.settings
    return tables_of(grid, tasks, period.injections, *given)


@dataclass(frozen=True, eq=False)
class IntactGrid:
    grid: Grid
    limits: Limits
    solver: Solver
    left: Topologies

    @classmethod
    def of(cls, grid: Grid, physics: Physics, tolerance_mva: float, limits: Limits) -> IntactGrid:
        solver = Solver(grid, setup_of(grid), physics, tolerance_mva, limits)
        return cls(grid, limits, solver, topologies(grid, Contingencies.none(), None, physics.has_one_reference))

    @cached_property
    def coverage(self) -> Coverage:
        is_checked = np.isfinite([self.limits.overload.normal, self.limits.overload.emergency])
        in_service = monitored(self.grid).in_service
        return Coverage((in_service & is_checked).sum(axis=1), (in_service & ~is_checked).sum(axis=1))

    @cached_property
    def place_labels(self) -> list[Array]:
        """For each kind of limit: nothing, and then its rows."""
        return [np.r_[[""], limit.labels] for limit in self.limits]

    @cached_property
    def violation_labels(self) -> Array:
        """What can be in violation: the rows of loadings, then the buses, then the units."""
        return np.concatenate([self.limits.overload.labels, self.grid.buses.labels, self.grid.units.labels])

    def period(self, dispatch: Dispatch) -> Period:
        if self.solver.physics.enforce_q_lims:
            dispatch = within_reactive_range(self.grid, dispatch)
        count = dispatch.p_mw.shape[1]
        lost = LostSupply(np.zeros(count), *np.zeros((2, count), bool))
        supply = Supply(
            Contingencies.none(), self.left, np.zeros(count, int), np.arange(count), np.zeros(1, bool), lost
        )
        return Period(dispatch, injections(self.grid, dispatch), supply)

    @cached_property
    def stored_period(self) -> Period:
        return self.period(Dispatch.stored(self.grid))

    @cached_property
    def stored(self) -> Answers:
        """At the stored dispatch."""
        return self._solve(self.stored_period, self.solver.setup.start, None, State._fields)

    @property
    def reported(self) -> tuple[str, ...]:
        """The fields of the state that results need."""
        physics = self.solver.physics
        needs_shares = physics.slack == "distributed" or (physics.enforce_q_lims and len(self.grid.curves) > 0)
        return ("slack_p", *["reactive"] * physics.enforce_q_lims, *["extra"] * needs_shares)

    @cached_property
    def start(self) -> State:
        """Every step starts from the stored dispatch's solution, so that none depends on another."""
        return self.stored.results.state._replace(progress=np.zeros((0, 0)))

    def solve(self, period: Period, final: Readings | None = None, kept: Collection[str] = State._fields) -> Answers:
        """With `final`, the answers go into those readings, and are not meant to start from."""
        return self._solve(period, self.start, final, kept)

    @cached_property
    def _stored_tables(self) -> TaskTables:
        return period_tables(self.grid, self.stored_period, self.stored_period.supply)

    def tables(self, period: Period) -> TaskTables:
        if period.switching is not None:
            return period_tables(self.grid, period, period.supply)
        given = given_at_steps(tasks_of(period.supply.step, 0), period.injections, period.dispatch, period.settings)
        return self._stored_tables._replace(**given)

    def _solve(self, period: Period, start: State, final: Readings | None, kept: Collection[str]) -> Answers:
        """A step without a solution is left with the base case as its state, for outages to start from."""
        tables = self.tables(period)
        answers = Answers(period.supply.left, tables, self.solver.solve(tables, start, kept, final))
        if final is None and not (is_solved := answers.is_solved).all():
            for own, base in zip(answers.results.state[:-1], self.solver.setup.start, strict=False):
                own[:, ~is_solved] = base if len(base) else 0
        return answers
