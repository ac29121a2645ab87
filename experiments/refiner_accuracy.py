"""The shipped refiners against fast-decoupled on fresh scenarios: by sweeps, by time, and from a flat start."""

import time
from collections.abc import Callable, Iterable

import pandas as pd
import torch

import gridgnn
from experiments.common import Experiment
from gridgnn.datasets.recipe import WIDE
from gridgnn.models import Refiner
from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.models.power import mean_mismatch_mva

SWEEPS = 4


@torch.no_grad()
def measured(
    predict: Callable[..., Voltages], batches: Iterable[GridBatch], sweeps: int, flat: bool = False
) -> pd.DataFrame:
    parts = []
    for batch in batches:
        start = batch.flat_start() if flat else None
        started = time.thread_time()
        voltages = predict(batch, sweeps=sweeps, start=start)
        microseconds = 1e6 * (time.thread_time() - started) / batch.num_scenarios
        columns = {
            "mismatch": mean_mismatch_mva(batch, voltages).nan_to_num(torch.inf),
            "k": (batch.failed >= 0).sum(0),
        }
        columns |= {"islanded": batch.islanded, "microseconds": microseconds}
        parts.append(pd.DataFrame(columns))
    return pd.concat(parts)


def compare(model: str, grid: str, samples: int) -> pd.DataFrame:
    def test_set(**options: float) -> Iterable[GridBatch]:
        return gridgnn.GridDataModule(grid, batch_size=250, samples=16, seed=2, **options).test_dataloader()

    usual = test_set(test_samples=samples)
    generators = test_set(test_samples=samples // 6, test_outages=2, generator_outages=1)
    wide = test_set(test_samples=samples // 6, test_outages=2, **WIDE | {"near_collapse": 0.0})
    ours = gridgnn.load_model(model).for_grid(next(iter(usual)).tensors)
    classical = gridgnn.load_model("fast-decoupled")
    untrained = Refiner().for_grid(next(iter(usual)).tensors)
    methods = [(model, ours, 3), (model, ours, SWEEPS), ("untrained", untrained, SWEEPS)]
    methods += [("fast-decoupled", classical, sweeps) for sweeps in (SWEEPS, 5, 6)]
    rows = {}
    for name, predict, sweeps in methods:
        table, flat = measured(predict, usual, sweeps), measured(predict, usual, sweeps, flat=True)
        rows[grid, name, sweeps] = {
            "0 to 2 outages": table.query("k <= 2 and not islanded").mismatch.mean(),
            "median": table.query("k <= 2 and not islanded").mismatch.median(),
            "4 and 5": table.query("k >= 4 and not islanded").mismatch.mean(),
            "islanding": table.query("islanded").mismatch.mean(),
            "generator out": measured(predict, generators, sweeps).query("not islanded").mismatch.mean(),
            "flat start": flat.query("k <= 2 and not islanded").mismatch.mean(),
            "wide": measured(predict, wide, sweeps).mismatch.mean(),
            "µs": table.microseconds.median(),
        }
    return pd.DataFrame(rows).T


if __name__ == "__main__":
    experiment = Experiment.from_arguments("refiner_accuracy", __doc__)
    torch.set_num_threads(1)
    pairs = [("case14", "case14")] + ([] if experiment.quick else [("case118", "case118"), ("general", "case118")])
    experiment.table("mismatch_mva", pd.concat(compare(*pair, 120 if experiment.quick else 30_000) for pair in pairs))
