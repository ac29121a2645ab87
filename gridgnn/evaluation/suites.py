"""The scenarios of a report: the test set, generator outages, shifted conditions, and rising load."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gridgnn.datasets.labels import Labeller, ScenarioColumns
from gridgnn.datasets.recipe import SPLITS, WIDE, Recipe
from gridgnn.datasets.sampling import failable_generators
from gridgnn.datasets.store import Dataset
from gridgnn.grid import Grid

LOAD_STEP = 1.15
MOST_LOAD_STEPS = 24
LAST_SOLVED_SHARE = 0.1  # the load stops rising once Newton solves less than this
_VALUES_PER_BATCH = 60_000
# Each is a suite, in which these options replace the test set's.
SHIFTS: dict[str, dict[str, Any]] = {
    "shifted operating points": {
        "load_range": WIDE["load_range"],
        "independent_q": True,
        "merit_order": 1.0,
        "setpoint_range_pu": WIDE["setpoint_range_pu"],
        "profile": None,
    },
    "shifted impedances": {"impedance_spread": 0.5},
}


@dataclass
class Suites:
    """`counts` fills as the chunks are read."""

    grid: Grid
    recipe: Recipe
    dataset: Dataset | None = None  # its test set is read, rather than drawn again
    seen: ArrayLike = ()  # fingerprints to leave out of another tool's dataset, of which every split is read
    counts: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.size = self.recipe.sizes(self.grid)["test"]
        # A stored test set needs its profile no more, and the other suites then take load_range.
        recipe = replace(self.recipe, load_profile=None) if self.dataset else self.recipe
        self.test = recipe.labeller(self.grid, "test")

    @property
    def is_imported(self) -> bool:
        return self.dataset is not None and self.dataset.origin is not None

    def __iter__(self) -> Iterator[tuple[str, ScenarioColumns]]:
        """Batches, each with its suite's name."""
        step = max(_VALUES_PER_BATCH // len(self.grid.nodes), 32)
        suites = {"test": self._test()}
        if not self.is_imported:
            shifted = {name: self._one_chunk(name, **changes) for name, changes in SHIFTS.items()}
            suites |= {"generators": self._generators(), **shifted, "load": self._rising_load()}
        for suite, chunks in suites.items():
            for chunk in chunks:
                for first in range(0, chunk["vm"].shape[1], step):
                    yield suite, {name: array[..., first : first + step].copy() for name, array in chunk.items()}

    def _test(self) -> Iterable[ScenarioColumns]:
        if self.dataset is None:
            yield from self.test.chunks(self.size)
            counts = dict(self.test.counts)
        elif not self.is_imported:
            yield from self.dataset.splits["test"].chunks(2048)
            counts = self.dataset.counts["test"]
        else:
            rows = np.flatnonzero(~np.isin(self.dataset.fingerprints(*SPLITS), self.seen))
            yield from (self.dataset.across_splits(rows[first : first + 2048]) for first in range(0, len(rows), 2048))
            counts = self.dataset.counts["test"] | {"kept": len(rows)}
        self.counts.append({"suite": "test", **counts})

    def _variant(self, name: str, audits: bool, **changes: Any) -> Labeller:
        """With as many branch outages as in training, so that one thing changes at a time."""
        most = min(self.recipe.outages, self.test.sampling.outages[1])
        sampling = replace(
            self.test.sampling, outages=(0, most), generator_outages=0.0, bus_outages=0.0, near_collapse=0.0
        )
        return Labeller(self.grid, name, replace(sampling, **changes), self.recipe.seed, audits=audits)

    def _one_chunk(self, suite: str, **changes: Any) -> Iterable[ScenarioColumns]:
        labeller = self._variant(suite, audits=True, **changes)
        yield labeller.attempt(min(max(self.size // 6, 20), 2000))
        self.counts.append({"suite": suite, **labeller.counts})

    def _generators(self) -> Iterable[ScenarioColumns]:
        return self._one_chunk("generators", generator_outages=1.0) if len(failable_generators(self.grid)) else ()

    def _rising_load(self) -> Iterable[ScenarioColumns]:
        low = self.recipe.load_range[1]
        attempts = min(max(self.size // 30, 20), 500)
        for step in range(MOST_LOAD_STEPS if low else 0):
            levels = low * LOAD_STEP**step, low * LOAD_STEP ** (step + 1)
            # Not audited: near collapse runpp gives up earlier, and voltages hang on the last digit of the mismatch.
            labeller = self._variant(f"load {step}", audits=False, load_range=levels, profile=None)
            yield labeller.attempt(attempts)
            self.counts.append({"suite": "load", "load_from": levels[0], "load_to": levels[1], **labeller.counts})
            if labeller.counts["kept"] < LAST_SOLVED_SHARE * attempts:
                return
