"""The solver as Python sees it."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.caching import derived
from gridgnn.compiled import announcing
from gridgnn.grid import Grid
from gridgnn.grid.limits import Limits, monitored
from gridgnn.grid.topology import PQ, seats_of
from gridgnn.lanes import WIDTH
from gridgnn.powerflow.gauges import Gauges, gauges_of
from gridgnn.powerflow.generators import Physics, generators_of
from gridgnn.powerflow.newton import Settings
from gridgnn.powerflow.pattern import Pattern, elimination_of
from gridgnn.powerflow.results import TOTALS, Results
from gridgnn.powerflow.tile import (
    IMPRECISE,
    REPORTED,
    STAGE,
    Queue,
    State,
    TaskTables,
    Tile,
    new_queue,
    new_tile,
    state_rows,
)
from gridgnn.powerflow.tiling import solve_tasks

_COMPILING = "Compiling the solver for this machine. That happens once, and takes up to a minute."
_NO_ROWS = np.zeros((0, 0))


class Readings(NamedTuple):
    """Tables by the user's own rows, with scenarios on the last axis. A call fills them from `first_column` on."""

    loading_percent: Array
    vm_pu: Array
    va_degree: Array
    first_column: int = 0


class Setup(NamedTuple):
    """What every solve of a grid starts from."""

    pattern: Pattern
    start: State  # one column
    restart: State  # one column, for a more careful attempt
    precision: Any  # of the Jacobian


class Workspace(NamedTuple):
    tile: Tile
    queue: Queue


def state_of(grid: Grid, vm: Array, va: Array) -> State:
    """A start from voltages [nodes, scenarios]: every generator holds its voltage and its schedule."""
    order = elimination_of(grid).order
    voltages = (np.ascontiguousarray(values.take(order, axis=0), dtype=float) for values in (vm, va))
    return State(*voltages, *[_NO_ROWS] * (len(State._fields) - 2))


def voltages_of(grid: Grid, state: State) -> tuple[Array, Array]:
    """vm and va, each [nodes, scenarios] in the grid's own order."""
    place = elimination_of(grid).step_of_node
    return state.vm.take(place, axis=0), state.va.take(place, axis=0)


@dataclass(frozen=True, eq=False)
class Solver:
    """Threads may share one."""

    grid: Grid
    setup: Setup
    physics: Physics
    tolerance_mva: float
    limits: Limits | None = None  # None measures no loading, and settles no doubt at a limit
    corrects: bool = True  # False takes the starts as the answers

    @cached_property
    def gauges(self) -> Gauges:
        return gauges_of(self.grid, self.limits)

    @cached_property
    def settings(self) -> Settings:
        pattern = self.setup.pattern
        fill = len(pattern.updates) / len(pattern.column)  # the more, the dearer a factor is beside a step
        may_turn = pattern.nodes["may_turn"].any() or (self.grid.branches.impedance.imag < 0).any()
        return Settings(
            tolerance=self.tolerance_mva / self.grid.base_mva,
            steps_per_factor=2 if fill < 0.6 else 3 if fill < 4 else 4,
            lanes_per_factor=5 if fill < 0.5 else 9,
            has_negative_reactance=bool(may_turn),
            corrects=self.corrects,
        )

    @cached_property
    def _rows(self) -> dict[str, int]:
        seats = len(seats_of(self.grid).node) + 1
        return state_rows(self.setup.pattern, generators_of(self.grid, self.physics), seats) | {"progress": REPORTED}

    def new_readings(self, count: int) -> Readings:
        loadings, buses = len(self.gauges.bounds[0]), len(self.gauges.bounds[1])
        return Readings(np.empty((loadings, count)), np.empty((buses, count)), np.empty((buses, count)))

    def solve(
        self, tables: TaskTables, starts: State, kept: Collection[str], readings: Readings | None = None
    ) -> Results:
        """`kept` names the fields of the state to return, besides the progress."""
        results = self._new_results(len(tables.tasks), kept, readings)
        with self._workspace(self.setup.precision) as workspace:
            self._run(tables, starts, workspace, results)
        if (is_imprecise := results.state.progress[STAGE] == IMPRECISE).any() and self.setup.precision != np.float64:
            with self._workspace(np.float64) as workspace:
                self._run(tables._replace(tasks=tables.tasks[is_imprecise]), starts, workspace, results)
        return results

    def negative_pivots(self, tables: TaskTables) -> Array:
        """[nodes] of the first scenario's last factor, in the order of elimination."""
        with self._workspace(self.setup.precision) as workspace:
            self._run(tables, self.setup.start, workspace, self._new_results(len(tables.tasks), (), None))
            a, b, c, d = workspace.tile.blocks[: len(self.grid.nodes), :, 0].T.astype(float)
            return np.where(workspace.tile.role[:, 0] == PQ, a * d - b * c, a) < 0

    def _new_results(self, count: int, kept: Collection[str], readings: Readings | None) -> Results:
        state = State(*(np.empty((rows * (name in (*kept, "progress")), count)) for name, rows in self._rows.items()))
        groups = -(-count // WIDTH)
        overloaded, low, high = (np.zeros((len(bounds), groups), bool) for bounds in self.gauges.bounds)
        readings = readings or self.new_readings(count)
        return Results(state, np.empty((TOTALS, count)), (overloaded, low, high), *readings)

    def _run(self, tables: TaskTables, starts: State, workspace: Workspace, results: Results) -> None:
        grid_tables = self.setup.pattern, generators_of(self.grid, self.physics), self.gauges
        solve_tasks(*grid_tables, tables, self.settings, starts, self.setup.restart, *workspace, results)

    @contextmanager
    def _workspace(self, precision: Any) -> Iterator[Workspace]:
        """One that an earlier call has left, or a new one. Only a new one can need the kernel compiled."""
        spare = _spare_workspaces(self.grid, self.physics, precision)
        with ExitStack() as stack:
            try:
                workspace = spare.pop()
            except IndexError:
                workspace = self._new_workspace(precision)
                stack.enter_context(announcing(solve_tasks, _COMPILING))
            yield workspace
        spare.append(workspace)

    def _new_workspace(self, precision: Any) -> Workspace:
        generators = generators_of(self.grid, self.physics)
        rated = np.count_nonzero(monitored(self.grid).rated)
        tile = new_tile(self.setup.pattern, generators, self._rows["slack_p"], int(rated), precision)
        return Workspace(tile, new_queue(tile))


@derived
def _spare_workspaces(grid: Grid, physics: Physics, precision: Any) -> list[Workspace]:
    return []
