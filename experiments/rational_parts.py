"""What the rational model owes to grounding, to the fractional power and to learned shifts, against one resolvent."""

from functools import partial

import gridgnn
from experiments.common import Experiment
from experiments.models import BATCH, PASSES, STEPS
from gridgnn.datasets.recipe import WIDE

VARIANTS = {
    "one-resolvent-ungrounded": {"shifts": 1, "grounding": "none"},
    "one-resolvent": {"shifts": 1},
    "one-resolvent-unshifted": {"shifts": 1, "shift_range": (1e-6, 1e-6)},
    "fractional-ungrounded": {"grounding": "none"},
    "fractional": {},
    "learned-shifts": {"learn_shifts": True, "learn_weights": True},
}

if __name__ == "__main__":
    experiment = Experiment.from_arguments("rational_parts", __doc__)
    grid = "case14" if experiment.quick else "case118"
    runs = [
        run
        for name, options in VARIANTS.items()
        for run in experiment.train(name, partial(gridgnn.RationalGNN, **options), grid, STEPS, BATCH, WIDE)
    ]
    experiment.compare(grid, runs, grid, wide=True, passes=PASSES // 2)
