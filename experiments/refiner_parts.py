"""What each part of the refiner buys, by leaving it out or adding it."""

from functools import partial

import gridgnn
from experiments.common import Experiment

STEPS = 1000
VARIANTS = {
    "default": {},
    "angles-first": {"magnitudes_first": False},
    "no-extrapolation": {"extrapolate": False},
    "no-consensus": {"block": "residual"},
    "three-shifts": {"shifts": 3},
    "scenario-context": {"context": "scenario"},
}

if __name__ == "__main__":
    experiment = Experiment.from_arguments("refiner_parts", __doc__)
    grid = "case14" if experiment.quick else "case118"
    runs = [
        experiment.train(name, partial(gridgnn.RefinerGNN, **options), grid, STEPS)
        for name, options in VARIANTS.items()
    ]
    tables = experiment.evaluate([run for group in runs for run in group], grid)
    errors = tables["breakdowns"].query("breakdown == 'outages' and quantity == 'mismatch_mva'")
    experiment.table("mismatch_mva", errors.pivot(index="model", columns="group", values="mean"))
    experiment.table("differences", tables["differences"].query("quantity == 'mismatch_mva'"))
