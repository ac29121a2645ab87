"""What a dataset is made of."""

import warnings
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np
from numpy import ndarray as Array

from gridgnn.datasets.labels import Labeller, SolverName
from gridgnn.datasets.sampling import Sampling
from gridgnn.errors import require, require_positive
from gridgnn.formats.profiles import read_profiles
from gridgnn.grid import Grid

MAX_SAMPLES = 100_000_000
SPLITS = ("train", "val", "test")
# What configs/wide.yaml sets.
WIDE: dict[str, Any] = {
    "load_range": (0.6, 1.1),
    "independent_q": True,
    "merit_order": 0.5,
    "setpoint_range_pu": (0.98, 1.06),
    "impedance_spread": 0.2,
    "generator_outages": 0.2,
    "most_generators_out": 3,
    "near_collapse": 0.05,
}


@dataclass(frozen=True)
class Recipe:
    """How a dataset's scenarios are drawn and solved. `generate` and the datasets take these as options.

    Args:
        samples: Training scenarios. Default: 50,000, and fewer on grids above 120 buses.
        val_samples: Validation scenarios. Default: a tenth of the training scenarios.
        test_samples: Test scenarios. Default: 6,000, and fewer on large grids or beside a small training set.
        outages: The most branches that fail in a training or validation scenario.
        test_outages: The most that fail in a test scenario. Default: 5.
        generator_outages: The share of scenarios in which generators fail too, if there is one besides the slack.
        most_generators_out: In those, one to this many fail.
        bus_outages: The share of scenarios in which a bus fails too, with all that is connected to it.
        load_range: The range of the factor on total load and generation.
        spread: How far each load and generator varies beyond that, as a share.
        setpoint_spread_pu: How far voltage set-points vary.
        setpoint_range_pu: Draw set-points from this range instead, whatever the grid's own are.
        independent_q: Draw each load's Q apart from its P.
        merit_order: The share of scenarios in which generators are dispatched by a shuffled merit order.
        impedance_spread: How far each branch's r and x vary between scenarios, as a share.
        near_collapse: The share of scenarios whose load is raised to within a hundredth of voltage collapse.
        load_profile: A file of profiles, as `screen` takes them. Its time steps replace load_range.
        enforce_q_lims: Label with generators within their reactive limits.
        seed: The same seed gives the same dataset.
        solver: What computes the labels.
    """

    samples: int | None = None
    val_samples: int | None = None
    test_samples: int | None = None
    outages: int = Sampling.outages[1]
    test_outages: int | None = None
    generator_outages: float = Sampling.generator_outages
    load_range: tuple[float, float] = Sampling.load_range
    spread: float = Sampling.spread
    setpoint_spread_pu: float = Sampling.setpoint_spread_pu
    seed: int = 0
    solver: SolverName = "newton"
    most_generators_out: int = Sampling.most_generators_out
    setpoint_range_pu: tuple[float, float] | None = Sampling.setpoint_range_pu
    independent_q: bool = Sampling.independent_q
    merit_order: float = Sampling.merit_order
    impedance_spread: float = Sampling.impedance_spread
    near_collapse: float = Sampling.near_collapse
    load_profile: str | None = None
    enforce_q_lims: bool = Sampling.enforce_q_lims
    bus_outages: float = Sampling.bus_outages

    @classmethod
    def of(cls, given: dict[str, Any]) -> Recipe:
        names = [field.name for field in fields(cls)]
        for name in given:
            require(name in names, f"There is no option {name!r}. Scenarios are drawn by {', '.join(names)}.")
        return cls(**given)

    def plain(self) -> dict[str, Any]:
        """As JSON and YAML give it back."""
        return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}

    def sizes(self, grid: Grid) -> dict[str, int]:
        require_positive(samples=self.samples, val_samples=self.val_samples, test_samples=self.test_samples)
        train = self.samples or min(50_000, max(1_000, 6_000_000 // len(grid.nodes)))
        test = min(6_000, max(300, 720_000 // len(grid.nodes)), max(train, 60))
        sizes = {"train": train, "val": self.val_samples or max(train // 10, 16), "test": self.test_samples or test}
        require(max(sizes.values()) <= MAX_SAMPLES, f"A split holds at most {MAX_SAMPLES:,} scenarios.")
        return sizes

    def labeller(self, grid: Grid, split: str, threads: int | None = None) -> Labeller:
        shared = {field.name: getattr(self, field.name) for field in fields(Sampling) if hasattr(self, field.name)}
        shared["outages"] = 0, self.outages
        sampling = Sampling(**shared)
        if self.load_profile is not None:
            profiles = read_profiles(grid, self.load_profile)
            require(
                not profiles.changes_the_grid,
                f"{self.load_profile} switches, or sets taps or ratings. Datasets take only its powers and "
                "set-points: remove the other columns.",
            )
            for note in profiles.notes if split == SPLITS[0] else ():
                warnings.warn(note, stacklevel=2)
            steps = split_apart(len(profiles), self.seed)[split]
            require(len(steps), f"{self.load_profile} needs a time step for each of the {len(SPLITS)} splits.")
            sampling = replace(sampling, profile=(profiles, steps))
        if split == "test":
            most = min(5, int(grid.elements.in_service.sum())) if self.test_outages is None else self.test_outages
            sampling = replace(sampling, outages=(0, most), with_held_out=True)
        return Labeller(grid, split, sampling, self.seed, self.solver, threads)


def split_apart(count: int, seed: int = 0) -> dict[str, Array]:
    """Numbers below `count` by split: a tenth each for testing and validation, but at least one while they last."""
    tenth = max(count // 10, 1)
    test, val, train = np.split(np.random.default_rng(abs(seed)).permutation(count), [tenth, 2 * tenth])
    return {"train": train, "val": val, "test": test}
