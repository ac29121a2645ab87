"""`solve`: every voltage and loading of a study, in memory."""

import warnings
from collections import deque
from dataclasses import dataclass, field
from functools import cached_property, partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from gridgnn.caching import derived
from gridgnn.cores import in_order
from gridgnn.errors import SettingError, require
from gridgnn.formats import GridSource
from gridgnn.formats.contingency_lists import OutageSource
from gridgnn.formats.profiles import ProfileSource
from gridgnn.grid import Grid
from gridgnn.grid.limits import monitored
from gridgnn.grid.tables import Named
from gridgnn.powerflow.solver import Readings
from gridgnn.powerflow.tile import State
from gridgnn.study.executors import run_jobs
from gridgnn.study.jobs import solve_job
from gridgnn.study.options import ModelOption, Options
from gridgnn.study.periods import notes_on_hunting
from gridgnn.study.powers import GENERATOR_KINDS, flows_mva, unit_outputs
from gridgnn.study.rows import summary_rows, violation_rows
from gridgnn.study.study import Job, Study, values_per_scenario
from gridgnn.study.violations import find_violations, joined
from gridgnn.tables import Columns, frame, stacked

MAX_VALUES = 600_000_000  # 4.8 GB
MAX_VIOLATIONS = 10_000_000  # 0.5 GB, and as much again as a table
_VALUES_AT_WORK = 20_000_000  # in all threads' jobs. Each can become a violation.


@dataclass(frozen=True, repr=False)
class Result:
    """What `solve` returns: tables with a row per scenario. Every outage at the first time step comes first.

    Attributes:
        summary: Each scenario's status, extremes and lost load.
        vm_pu: By the grid's own bus index. NaN without supply.
        va_degree: The same for the angles.
        loading_percent: By (element, index). NaN without a rating.
        tolerance_mva: The largest mismatch that was accepted.
        notes: What the readers decided, and what they passed over.
    """

    summary: pd.DataFrame
    vm_pu: pd.DataFrame
    va_degree: pd.DataFrame
    loading_percent: pd.DataFrame
    tolerance_mva: float
    notes: tuple[str, ...]
    _found: list[Array] | None = field(repr=False)  # None beyond MAX_VIOLATIONS
    _study: Study = field(repr=False)

    @cached_property
    def violations(self) -> pd.DataFrame:
        """A row per violated limit. `scenario` is the row in the other tables."""
        if self._found is None:
            raise SettingError(
                f"There are {self.summary.violations.sum():,} violations, and solve lists at most {MAX_VIOLATIONS:,}. "
                "Its other tables are whole. Use screen, which streams them to a file."
            )
        return frame(violation_rows(self._study.intact.violation_labels, joined(self._found)))

    @property
    def p_from_mw(self) -> pd.DataFrame:
        """Into each branch at its from end, by (element, index). The first use of a power solves the study again."""
        return self._powers["p_from_mw"]

    @property
    def q_from_mvar(self) -> pd.DataFrame:
        """The same for reactive power."""
        return self._powers["q_from_mvar"]

    @property
    def p_to_mw(self) -> pd.DataFrame:
        """Into each branch at its to end."""
        return self._powers["p_to_mw"]

    @property
    def q_to_mvar(self) -> pd.DataFrame:
        """The same for reactive power."""
        return self._powers["q_to_mvar"]

    @property
    def gen_p_mw(self) -> pd.DataFrame:
        """What every gen, sgen and ext_grid gives, by (element, index)."""
        return self._powers["gen_p_mw"]

    @property
    def gen_q_mvar(self) -> pd.DataFrame:
        """The same for reactive power."""
        return self._powers["gen_q_mvar"]

    @cached_property
    def _powers(self) -> dict[str, pd.DataFrame]:
        return power_tables(self._study)

    def to_pandapower(self, row: int) -> Any:
        """The scenario in this row of the tables as a new pandapower network, on which `runpp` finds our answer."""
        from gridgnn.study.exporting import scenario_as_net

        count = len(self._study)
        is_row = isinstance(row, Integral) and -count <= row < count
        require(is_row, f"The rows of this result run from 0 to {count - 1:,}, and {row!r} is none of them.")
        return scenario_as_net(self._study, int(row) % count)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {status}" for status, count in self.summary.status.value_counts().items())
        if unchecked := self.summary.unchecked_branches.max():
            counts += f"; unchecked branches: {unchecked:,}"
        return "\n".join([f"Result({len(self.summary):,} scenarios: {counts})", *self.notes])


def most_scenarios(grid: Grid) -> int:
    """What `solve` holds in memory for this grid."""
    return MAX_VALUES // values_per_scenario(grid)


def solve(
    net: GridSource,
    outages: OutageSource = None,
    profiles: ProfileSource = None,
    model: ModelOption = None,
    sweeps: int | None = None,
    verify: bool = True,
    tolerance_mva: float | None = None,
    threads: int | None = None,
    **options: Any,
) -> Result:
    """Solve every outage at every time step, and check each answer against the AC equations.

    The `Result` holds every voltage and loading in memory. For larger studies, there is `screen`.

    Args:
        net: Any grid that `load_grid` takes.
        outages: What fails, as in `Options`. Default: nothing.
        profiles: The time steps. This and the next five are as in `Options`.
        model: A trained model, whose answer is Newton's start.
        sweeps: For a refiner.
        verify: False gives the model's raw answer.
        tolerance_mva: The largest mismatch at any bus.
        threads: Default: all cores.
        **options: The other arguments of `Options`.
    """
    options |= {"outages": outages, "profiles": profiles, "model": model, "sweeps": sweeps, "verify": verify}
    study = Study.of(net, Options.of(options | {"tolerance_mva": tolerance_mva, "threads": threads}))
    grid = study.grid
    count = len(study)
    require(
        count <= most_scenarios(grid),
        f"That is {count:,} scenarios, and solve holds at most {most_scenarios(grid):,} of {grid.name} in memory. "
        "Use screen, which streams its results to files.",
    )
    for note in (*study.contingencies.notes, *study.profiles.notes):
        warnings.warn(note, stacklevel=2)
    readings = study.intact.solver.new_readings(count)

    parts: list[Columns] = []
    found: list[Array] = []
    violations = 0
    hunting = 0
    work = partial(_rows_of_job, None if study.options.has_executor else readings)
    for job, part, records, unsettled, own in run_jobs(work, study, study.jobs(_VALUES_AT_WORK // study.threads)):
        for table, values in zip(readings[:-1], own, strict=False):
            table[:, study.first_row(job) :][:, : values.shape[1]] = values
        hunting += unsettled
        parts.append(part)
        violations += sum(map(len, records))
        found += records
        if violations > MAX_VIOLATIONS:
            found.clear()
    for note in (of_taps := notes_on_hunting(hunting)):
        warnings.warn(note, stacklevel=2)
    rows = pd.RangeIndex(count)
    buses, elements = _column_indices(grid)
    return Result(
        pd.DataFrame(stacked(parts), rows, copy=False),
        pd.DataFrame(readings.vm_pu.T, rows.view(), buses.view(), copy=False),
        pd.DataFrame(readings.va_degree.T, rows.view(), buses.view(), copy=False),
        pd.DataFrame(readings.loading_percent.T, rows.view(), elements.view(), copy=False),
        study.tolerance_mva,
        (*study.notes, *of_taps),
        found if violations <= MAX_VIOLATIONS else None,
        study,
    )


class _JobRows(NamedTuple):
    job: Job
    summary: Columns
    found: list[Array]
    hunting: int
    readings: tuple[Array, ...]  # none, if they were written in place


def _rows_of_job(shared: Readings | None, study: Study, job: Job) -> _JobRows:
    first_row = study.first_row(job)
    readings = study.intact.solver.new_readings(job.size) if shared is None else shared._replace(first_column=first_row)
    solved = solve_job(study, job, readings)
    found, tally = find_violations(study, solved.answers, solved.intact)
    for part in found if first_row else ():
        part["scenario"] += first_row
    return _JobRows(
        job, summary_rows(study, solved, tally), found, solved.hunting_steps, readings[:-1] * (shared is None)
    )


def power_tables(study: Study) -> dict[str, pd.DataFrame]:
    """By their names in `Result`."""
    grid = study.grid
    count = len(study)
    is_generator = np.isin(grid.units.kind, GENERATOR_KINDS)
    values = 4 * len(grid.elements) + 2 * np.count_nonzero(is_generator)
    require(
        count * values <= MAX_VALUES, f"Powers are kept for up to {MAX_VALUES // values:,} scenarios of {grid.name}."
    )
    flows, outputs = np.empty((4, len(grid.elements), count)), np.empty((2, is_generator.sum(), count))

    def fill(job: Job) -> None:
        answers = solve_job(study, job, study.intact.solver.new_readings(job.size), State._fields).answers
        columns = slice(study.first_row(job), study.first_row(job) + job.size)
        own = flows_mva(grid, answers)
        flows[::2, :, columns], flows[1::2, :, columns] = own.real, own.imag
        outputs[..., columns] = [powers[is_generator] for powers in unit_outputs(study, answers)]

    deque(in_order(fill, study.jobs(_VALUES_AT_WORK // 10), study.workers), maxlen=0)
    tables: dict[str, pd.DataFrame] = {}
    for names, powers, rows in (
        (("p_from_mw", "q_from_mvar", "p_to_mw", "q_to_mvar"), flows, grid.elements),
        (("gen_p_mw", "gen_q_mvar"), outputs, grid.units.rows(is_generator)),
    ):
        tables |= {
            name: pd.DataFrame(own.T, None, _by_element(rows), copy=False)
            for name, own in zip(names, powers, strict=True)
        }
    return tables


def _by_element(rows: Named) -> pd.Index:
    return pd.MultiIndex.from_arrays([rows.kind.astype(object), rows.index], names=["element", "index"])


@derived
def _column_indices(grid: Grid) -> tuple[pd.Index, pd.Index]:
    return pd.Index(grid.buses.index, name="bus"), _by_element(monitored(grid))
