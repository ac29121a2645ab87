"""Streams of solved and audited scenarios."""

import zlib
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, fields
from itertools import count
from typing import Literal, NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.cores import available_cores
from gridgnn.datasets.runpp import solve_runpp
from gridgnn.datasets.sampling import Sampling, draw
from gridgnn.datasets.solving import SolvedDraw, solve_draw, towards_collapse
from gridgnn.errors import DatasetError, require
from gridgnn.grid import Grid
from gridgnn.grid.scenarios import Scenarios
from gridgnn.grid.topology import DEAD
from gridgnn.powerflow import judge
from gridgnn.powerflow.acceptance import finest_tolerance_mva

SolverName = Literal["newton", "lightsim2grid", "runpp"]
ScenarioColumns = dict[str, Array]  # `Scenarios`' fields, the labels vm and va, and tags; scenarios on the last axis

AUDIT_SIZE = 6
AUDIT_TOLERANCE_PU = 1e-6
_SAME_SOLUTION_PU = 1e-7
_VALUES_PER_CHUNK = 500_000
_REJECTIONS_AT_FIRST = 200  # with the next, how many may be rejected before a stream gives up
_REJECTIONS_PER_KEPT = 20


def scenarios_of(columns: ScenarioColumns) -> Scenarios:
    return Scenarios(**{column.name: columns[column.name] for column in fields(Scenarios) if column.name in columns})


class _Attempt(NamedTuple):
    solved: SolvedDraw
    voltage: Array  # NaN where there is no label
    columns: ScenarioColumns


@dataclass
class Labeller:
    """Draws and solves one named stream of scenarios. Streams of different names share no random number."""

    grid: Grid
    name: str
    sampling: Sampling
    seed: int = 0
    solver: SolverName = "newton"
    threads: int | None = None
    audits: bool = True

    def __post_init__(self) -> None:
        self.sampling.check(self.grid)
        require(self.seed >= 0, f"The seed must not be negative, and is {self.seed}.")
        require(
            self.solver != "runpp" or self.grid.net is not None,
            f"runpp can only solve pandapower networks, and {self.grid.name} is not one.",
        )
        require(
            self.solver != "lightsim2grid" or not (self.sampling.impedance_spread or self.sampling.enforce_q_lims),
            "The solver lightsim2grid takes neither impedance_spread nor enforce_q_lims. Use the solver newton.",
        )
        self.counts = Counter(kept=0, no_solution=0, slack_lost=0, audited=0)
        self._chunk_numbers = count()

    def chunks(self, total: int) -> Iterator[ScenarioColumns]:
        """Exactly `total` solved scenarios. Those without a solution are counted, and others drawn for them."""
        full = 64 if self.solver == "runpp" else max(64, _VALUES_PER_CHUNK // len(self.grid.nodes))
        threads = self.threads or available_cores()
        ahead = deque[Future[_Attempt]]()
        with ThreadPoolExecutor(threads) as pool:
            while (missing := total - self.counts["kept"]) > 0:
                self._require_progress()
                # Only chunks that are certain to be needed start early, so the data does not depend on the threads.
                certain = min(missing // full, threads + 1) if self.counts["kept"] and threads > 1 else 0
                while len(ahead) < certain:
                    ahead.append(pool.submit(self._solved, next(self._chunk_numbers), full))
                if ahead:
                    attempt = ahead.popleft().result()
                else:
                    attempt = self._solved(next(self._chunk_numbers), self._next_size(missing, full))
                chunk = self._accepted(attempt, missing)
                if chunk["vm"].size:
                    yield chunk

    @property
    def _rejected(self) -> int:
        return self.counts["no_solution"] + self.counts["slack_lost"]

    def _require_progress(self) -> None:
        kept = self.counts["kept"]
        if self._rejected > _REJECTIONS_AT_FIRST + _REJECTIONS_PER_KEPT * kept:
            raise DatasetError(
                f"Only {kept} of {self._rejected + kept} scenarios of {self.grid.name} have a solution. "
                "Narrow the options that draw scenarios, such as load_range, or take fewer outages."
            )

    def _next_size(self, missing: int, full: int) -> int:
        """With spares for those that will be rejected, so that the last few need no rounds of their own."""
        kept = self.counts["kept"]
        spares = missing * 2 * self._rejected // max(kept, 1)
        return min(missing + spares, full if kept else 256)

    def attempt(self, size: int) -> ScenarioColumns:
        """Draw `size` scenarios, and return those that have a solution."""
        return self._accepted(self._solved(next(self._chunk_numbers), size), size)

    def _solved(self, number: int, size: int) -> _Attempt:
        grid = self.grid
        rng = np.random.default_rng([self.seed, zlib.crc32(self.name.encode()), number])
        drawn = draw(grid, self.sampling, size, rng)
        is_limited = self.sampling.enforce_q_lims
        if self.sampling.near_collapse:
            drawn = towards_collapse(grid, drawn, is_limited, rng)
        solved = solve_draw(grid, drawn, is_limited)
        vm, va = solved.vm, solved.va
        voltage = ours = judge.complex_voltage(vm, va)
        is_solved = judge.is_solution(grid, solved.scenarios, ours)
        if self.solver != "newton":
            voltage = self._by_other_solver(solved, voltage)
            vm = np.abs(voltage)
            va = va + np.angle(voltage * np.exp(-1j * va))
            # Beside a very short line, the last digits of the same solution can leave a large mismatch.
            is_solved &= np.abs(voltage - ours).max(axis=0) < _SAME_SOLUTION_PU
            is_solved |= judge.is_solution(grid, solved.scenarios, voltage)
        voltage[:, ~is_solved] = np.nan
        labels = {"islanded": solved.lost.is_islanded, "vm": vm, "va": va}
        return _Attempt(solved, voltage, solved.scenarios.columns() | drawn.tags | labels)

    def _accepted(self, attempt: _Attempt, enough: int) -> ScenarioColumns:
        """The first `enough` scenarios that have a solution, counted and audited."""
        columns, is_slack_lost = attempt.columns, attempt.solved.lost.is_slack_lost
        size = len(is_slack_lost)
        kept = np.flatnonzero(np.isfinite(attempt.voltage[0]) & ~is_slack_lost)[:enough]
        drawn = int(kept[-1]) + 1 if len(kept) == enough else size
        can_audit = self.audits and self.grid.net is not None and self.solver != "runpp"
        if can_audit and len(kept) and not self.counts["audited"]:
            self._audit(attempt, kept[np.argsort(~columns["islanded"][kept], kind="stable")])
        lost = int(is_slack_lost[:drawn].sum())
        self.counts.update(kept=len(kept), slack_lost=lost, no_solution=drawn - len(kept) - lost)
        return columns if len(kept) == size else {name: array.take(kept, axis=-1) for name, array in columns.items()}

    def _by_other_solver(self, solved: SolvedDraw, ours: Array) -> Array:
        """Ours fills in pandapower's auxiliary nodes, and the scenarios that lightsim2grid leaves unsolved."""
        scenarios = solved.scenarios
        if self.solver == "lightsim2grid":
            from gridgnn.datasets.lightsim import solve_lightsim

            theirs = solve_lightsim(self.grid, scenarios)
            theirs[:, ~judge.is_solution(self.grid, scenarios, theirs)] = np.nan
            is_usable = np.isfinite(theirs + ours).all(axis=0) & judge.is_on_upper_branch(self.grid, scenarios, theirs)
            return np.where(is_usable, theirs, ours)
        theirs = np.full_like(ours, np.nan)
        powered = np.flatnonzero((scenarios.role != DEAD).any(axis=0))
        theirs[:, powered] = self._by_runpp(solved, powered)
        is_usable = np.isfinite(theirs).any(axis=0) & np.isfinite(ours).all(axis=0)
        return np.where(is_usable, np.where(np.isnan(theirs), ours, theirs), np.nan)

    def _by_runpp(self, solved: SolvedDraw, which: Array) -> Array:
        return solve_runpp(self.grid, solved.draw.take(which), None if solved.side is None else solved.side[:, which])

    def _audit(self, attempt: _Attempt, candidates: Array) -> None:
        """Compare a sample with runpp, from both ends of `candidates`: with islands, and without."""
        sample = np.unique(np.r_[candidates[: AUDIT_SIZE // 3], candidates[AUDIT_SIZE // 3 - AUDIT_SIZE :]])
        theirs = self._by_runpp(attempt.solved, sample)
        difference = np.abs(theirs - attempt.voltage[:, sample])
        # A grid at its limits can have two solutions. One that balances our equations too is no fault of the model.
        mismatch = judge.largest_mismatch_mva(self.grid, attempt.solved.scenarios.take(sample), theirs)
        balances = mismatch < 10 * finest_tolerance_mva(self.grid)
        compared = np.isfinite(difference) & ~(balances & (difference.max(axis=0) > 0.01))
        if compared.any() and (worst := difference[compared].max()) > AUDIT_TOLERANCE_PU:
            raise DatasetError(
                f"The audit failed: labels of {self.grid.name} differ from pandapower's runpp by {worst:.1e} p.u. "
                "It holds something that gridgnn models otherwise."
            )
        if not compared.any() and len(sample) == AUDIT_SIZE:
            raise DatasetError(f"The audit failed: runpp solves none of {AUDIT_SIZE} scenarios of {self.grid.name}.")
        self.counts["audited"] = int(compared.any(axis=0).sum())
