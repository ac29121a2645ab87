"""A study: every contingency at every time step, cut into jobs."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gridgnn.caching import derived
from gridgnn.cores import available_cores
from gridgnn.errors import TableError, require
from gridgnn.formats import GridSource, load_grid
from gridgnn.formats.catalogue import catalogue_of
from gridgnn.formats.contingency_lists import read_contingencies
from gridgnn.formats.profile_columns import check_setpoints
from gridgnn.formats.profiles import read_profiles
from gridgnn.grid import Grid
from gridgnn.grid.contingencies import Contingencies
from gridgnn.grid.limits import Limits, limits_of, monitored
from gridgnn.grid.model import Edits
from gridgnn.grid.profiles import Profiles
from gridgnn.lanes import WIDTH
from gridgnn.powerflow.acceptance import default_tolerance_mva, rounding_floor_mva
from gridgnn.study.intact import IntactGrid
from gridgnn.study.options import Options
from gridgnn.study.tap_plan import TapPlan

if TYPE_CHECKING:
    from gridgnn.models.predictor import Predictor

MAX_SCENARIOS = 1_000_000_000
_VALUES_PER_SUMMARY_ROW = 40
_SMALLEST_JOB = 16 * WIDTH  # scenarios
_NODES_WITH_A_MODEL = 240_000  # times scenarios, per job: its layers hold far more per node
_WORTH_A_THREAD = 60_000  # nodes times scenarios


class Job(NamedTuple):
    """Some contingencies at some steps: all of them at the first step come first."""

    steps: range
    contingencies: range

    @property
    def size(self) -> int:
        return len(self.steps) * len(self.contingencies)

    @property
    def opens_its_steps(self) -> bool:
        """A step can have several jobs. The first reports on the intact grid."""
        return self.contingencies.start == 0


@dataclass(frozen=True, eq=False)
class Study:
    grid: Grid  # with all that any step switches in, and with a node of its own for each bus that fails
    options: Options
    contingencies: Contingencies
    profiles: Profiles
    taps: TapPlan | None
    tolerance_mva: float
    backup_slack: int | None  # a row of the grid's units

    @classmethod
    def of(cls, net: GridSource, options: Options) -> Study:
        """All input is checked before any scenario is solved."""
        grid = load_grid(net)
        profiles = read_profiles(grid, options.profiles)
        edits = grid.switching_in(profiles.switched_in()) if profiles.in_service is not None else Edits()
        switched = _edited(grid, edits)
        contingencies = read_contingencies(switched, options.outages, options.outage_region)
        count = len(contingencies) * len(profiles)
        require(count <= MAX_SCENARIOS, f"That is {count:,} scenarios, and the limit is {MAX_SCENARIOS:,}.")
        edits = edits._replace(apart=_joined_buses(switched, contingencies))
        if (edited := _edited(grid, edits)) is not grid:
            contingencies = replace(contingencies, members=switched.renumbered(contingencies.members, edited))
            _check_switched_in(profiles, edited)
            grid = edited
            profiles = profiles.on(edited)
            check_setpoints("profiles", profiles)
        taps = TapPlan.of(grid, edits, profiles.taps, options.regulate_taps and options.verify)
        options = replace(options, outages=None, profiles=None)  # a result keeps its study, but not the user's tables
        backup_slack = None if options.backup_slack is None else _backup_slack(grid, options.backup_slack)
        study = cls(
            grid, options, contingencies, profiles, taps, _tolerance_mva(grid, options.tolerance_mva), backup_slack
        )
        _ = study.intact, study.predictor  # which check the limits and the model
        if not options.verify:
            _check_raw_answers(study)
        return study

    @cached_property
    def intact(self) -> IntactGrid:
        options = self.options
        overrides = options.max_loading_percent, options.min_vm_pu, options.max_vm_pu, options.emergency_rating
        return _recent_intact_grids(self.grid)(
            options.physics, self.tolerance_mva, *overrides, options.monitored_region
        )

    @cached_property
    def predictor(self) -> Predictor | None:
        if not (options := self.options).uses_model:
            return None
        from gridgnn.models.predictor import Predictor

        return Predictor.of(options.model, self.grid, options.sweeps, options.passes, options.network)

    def __getstate__(self) -> dict[str, Any]:
        """Without the executor, and without what can be derived again."""
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        return state | {"options": replace(self.options, executor=None)}

    def portable(self) -> Study:
        """For another machine: without the user's files and objects, and with the model itself."""
        grid = replace(self.grid, net=None, reread=None)
        model = None if self.predictor is None else self.predictor.model
        options = replace(self.options, model=model, network=None)
        return replace(self, grid=grid, options=options, profiles=replace(self.profiles, grid=grid))

    @property
    def varies(self) -> bool:
        """Whether the intact grid is other than stored."""
        return self.profiles.is_given or self.taps is not None

    @property
    def notes(self) -> tuple[str, ...]:
        """What the readers decided, and what they passed over."""
        return (*self.grid.notes, *self.grid.notes_on_unused, *self.contingencies.notes, *self.profiles.notes)

    def __len__(self) -> int:
        return len(self.contingencies) * len(self.profiles)

    @property
    def limits(self) -> Limits:
        return self.intact.limits

    @property
    def threads(self) -> int:
        worthwhile = len(self) * len(self.grid.nodes) // _WORTH_A_THREAD
        return 1 if worthwhile < 2 else min(int(self.options.threads or available_cores()), worthwhile)

    @property
    def workers(self) -> int:
        """One thread is the caller's own."""
        return self.threads if self.threads > 1 else 0

    def jobs(self, most_values: int) -> Iterator[Job]:
        """In the order of the results' rows, and of about equal size."""
        steps = len(self.profiles)
        count = len(self.contingencies)
        threads = self.threads
        largest = max(most_values // values_per_scenario(self.grid), _SMALLEST_JOB)
        if self.predictor is not None:
            largest = max(_NODES_WITH_A_MODEL // len(self.grid.nodes), WIDTH)
        jobs = threads * -(-len(self) // (largest * threads))
        if jobs <= steps:
            return (Job(own, range(count)) for own in _pieces(steps, jobs))
        parts = list(_pieces(count, min(-(-jobs // steps), count)))
        return (Job(range(step, step + 1), own) for step in range(steps) for own in parts)

    def first_row(self, job: Job) -> int:
        return job.steps.start * len(self.contingencies) + job.contingencies.start


def values_per_scenario(grid: Grid) -> int:
    """In the tables of results."""
    return 2 * len(grid.buses) + len(monitored(grid).rated) + _VALUES_PER_SUMMARY_ROW


def _pieces(length: int, count: int) -> Iterator[range]:
    return (range(length * piece // count, length * (piece + 1) // count) for piece in range(count))


def _edited(grid: Grid, edits: Edits) -> Grid:
    return grid if edits == Edits() else _recent_edits(grid)(edits)


@derived
def _recent_edits(grid: Grid) -> Callable[[Edits], Grid]:
    return lru_cache(maxsize=4)(grid.edited)


def _joined_buses(grid: Grid, contingencies: Contingencies) -> tuple[Any, ...]:
    """The buses that fail, and share their node with others."""
    if contingencies.members.max(initial=0) < grid.first_bus:
        return ()
    buses = np.unique(contingencies.failed_buses(grid)[1])
    node = grid.buses.node
    return tuple(grid.buses.index[buses[np.bincount(node[node >= 0])[node[buses]] > 1]].tolist())


def _check_switched_in(profiles: Profiles, edited: Grid) -> None:
    members = profiles.grid.renumbered(profiles.switched_in(), edited)
    for member in members[~edited.member_in_service[members]]:
        raise TableError(f"The profile switches in {edited.labels[member]}, whose bus is out of service.")


def _check_raw_answers(study: Study) -> None:
    """A model sees injections and masks, and nothing else."""
    grid, switched = study.grid, study.profiles.in_service
    members = np.r_[study.contingencies.members, () if switched is None else switched.rows]
    has_shunts = ((members >= grid.first_shunt) & (members < grid.first_bus)).any()
    require(study.taps is None and not has_shunts, "A model's raw answer knows no other taps or shunts. Verify it.")


@derived
def _recent_intact_grids(grid: Grid) -> Callable[..., IntactGrid]:
    """Calls with the same options share their tables, and the intact grid's solution."""
    return lru_cache(maxsize=8)(
        lambda physics, tolerance_mva, *overrides: IntactGrid.of(
            grid, physics, tolerance_mva, limits_of(grid, *overrides)
        )
    )


def _backup_slack(grid: Grid, reference: int | str) -> int:
    try:
        unit = catalogue_of(grid).find("gen", reference, ("gen",)) - len(grid.elements)
    except TableError as error:
        raise TableError(f"backup_slack: {error}") from None
    require(grid.holders[unit], f"backup_slack: {grid.units.labels[unit]} is out of service, or holds no voltage.")
    return unit


def _tolerance_mva(grid: Grid, given: float | None) -> float:
    if given is None:
        return default_tolerance_mva(grid)
    floor = 2 * rounding_floor_mva(grid)
    if given < floor:
        warnings.warn(f"float64 cannot resolve {given:g} MVA on {grid.name}: using {floor:.1e}.", stacklevel=4)
    return float(max(given, floor))
