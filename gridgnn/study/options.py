"""The options that `solve` and `screen` share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from gridgnn.errors import SettingError, require, require_positive
from gridgnn.formats.contingency_lists import OutageSource
from gridgnn.formats.profiles import ProfileSource
from gridgnn.grid.limits import Rating
from gridgnn.grid.regions import Region
from gridgnn.powerflow.generators import PLAIN, Physics, Slack

type ModelOption = Any  # a `ModelSource`, whose import would load torch
type Areas = Any  # one, several separated by commas, or a list

MAX_SWEEPS = 1000
MAX_THREADS = 1024


@dataclass(frozen=True)
class Options:
    """What to solve, with which physics, and against which limits. `solve` and `screen` take these as keywords.

    Args:
        outages: n-1, n-1-branches, n-1-generators, n-1-buses, n-2, a label such as 'line 3', or a file. In Python
            also a list of contingencies, each a label or a list of (element, index): [[('line', 3), ('gen', 0)]].
        profiles: A CSV or Excel file, or simbench. In Python also {(element, column): table}.
        model: A trained model or a baseline, whose answer is Newton's start. Default: none, or with sweeps or without
            verify the best shipped model for this grid.
        network: The class of your own network or block, such as mine.MyNet, if the model is a checkpoint of one.
        sweeps: The model's answer takes this many. Default: as trained.
        passes: The same for a model with feedback. Without a model, that is rational-general.
        verify: False gives the model's raw answer, which knows no limits of generators.
        tolerance_mva: The largest mismatch at any bus. Default: 2.5e-5 of the base case's load, at most 0.1.
        threads: Default: all cores.
        max_loading_percent: Overrides every branch's limit, also after an outage.
        min_vm_pu: Overrides every bus's lower limit.
        max_vm_pu: Overrides every bus's upper limit.
        emergency_rating: Which of MATPOWER's ratings holds after an outage: A, B or C.
        enforce_q_lims: Hold generators within their reactive limits.
        slack: Who takes the imbalance. limited: the slack up to its limits, and then the other generators.
            distributed: all generators. single: the slack alone.
        backup_slack: The index or name of a generator that takes over in scenarios that lose the slack.
        regulate_taps: pandapower's tap controllers act in the intact grid at each step. Taps stay there in outages.
        outage_min_kv: Only what has a bus at this voltage or above fails.
        outage_max_kv: The same, at this voltage or below.
        outage_areas: Only what has a bus in these areas fails. Separate them by commas.
        monitor_min_kv: Only branches and buses at this voltage or above are checked.
        monitor_max_kv: The same, at this voltage or below.
        monitor_areas: Only branches and buses in these areas are checked.
        executor: Runs the jobs in place of threads: any concurrent.futures.Executor, or a Dask Client.
        scheduler: The address of a Dask cluster that runs the jobs.
    """

    outages: OutageSource = "n-1"
    profiles: ProfileSource = None
    model: ModelOption = None
    network: ModelOption = None
    sweeps: int | None = None
    passes: int | None = None
    verify: bool = True
    tolerance_mva: float | None = None
    threads: int | None = None
    max_loading_percent: float | None = None
    min_vm_pu: float | None = None
    max_vm_pu: float | None = None
    emergency_rating: Rating = "B"
    enforce_q_lims: bool = True
    slack: Slack = "limited"
    backup_slack: int | str | None = None
    regulate_taps: bool = True
    outage_min_kv: float | None = None
    outage_max_kv: float | None = None
    outage_areas: Areas = None
    monitor_min_kv: float | None = None
    monitor_max_kv: float | None = None
    monitor_areas: Areas = None
    executor: Any = None
    scheduler: str | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Options:
        for name in given.keys() - _NAMES:
            raise SettingError(f"There is no option {name!r}. The options are {', '.join(_NAMES)}.")
        return cls(**given)

    def __post_init__(self) -> None:
        threads, sweeps = self.threads, self.sweeps
        is_possible = threads is None or threads in range(1, MAX_THREADS + 1)
        require(is_possible, f"threads must be 1 to {MAX_THREADS}, not {threads}.")
        require(sweeps is None or sweeps in range(1, MAX_SWEEPS + 1), f"sweeps is 1 to {MAX_SWEEPS}, not {sweeps}.")
        require(self.network is None or self.model is not None, "network opens a checkpoint. Give that as the model.")
        levels = (f"{part}_{end}_kv" for part in ("outage", "monitor") for end in ("min", "max"))
        positive = ("tolerance_mva", "max_loading_percent", "max_vm_pu", *levels)
        require_positive(**{name: getattr(self, name) for name in positive})
        low = self.min_vm_pu
        high = self.max_vm_pu or 2
        is_possible = low is None or (isinstance(low, Real) and 0 <= low < high)
        require(is_possible, f"min_vm_pu must be a number from 0 to below {high}, not {low!r}.")
        for name in ("verify", "regulate_taps"):
            require(getattr(self, name) in (True, False), f"{name} is true or false, not {getattr(self, name)!r}.")
        require(self.executor is None or self.scheduler is None, "Give an executor or a scheduler, not both.")

    @property
    def physics(self) -> Physics:
        physics = Physics(self.enforce_q_lims, self.slack, holds_remote_buses=True)
        return physics if self.verify else PLAIN

    @property
    def outage_region(self) -> Region:
        return Region(self.outage_min_kv, self.outage_max_kv, _areas(self.outage_areas))

    @property
    def monitored_region(self) -> Region:
        return Region(self.monitor_min_kv, self.monitor_max_kv, _areas(self.monitor_areas))

    @property
    def has_executor(self) -> bool:
        return self.executor is not None or self.scheduler is not None

    @property
    def uses_model(self) -> bool:
        return self.model is not None or self.sweeps is not None or self.passes is not None or not self.verify


def _areas(given: Areas) -> tuple[str, ...]:
    if given is None:
        return ()
    areas = given.split(",") if isinstance(given, str) else given if isinstance(given, Iterable) else [given]
    names = tuple(str(area).strip().removesuffix(".0") for area in areas)
    require(names, "A list of areas is empty. Leave it out to take all.")
    return names


_NAMES = [field.name for field in fields(Options)]
