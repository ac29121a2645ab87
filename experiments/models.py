"""Seven models with equal training on wide data of case14 and of case118, each tested on both grids."""

from functools import partial
from pathlib import Path

import pandas as pd
import torch

import gridgnn
from experiments.common import Experiment
from gridgnn.datasets.recipe import WIDE

STEPS, BATCH = 600, 16
PASSES = 4  # with more, most answers end at float64's rounding, and only the hardest scenarios tell models apart
MODELS = {
    "standard": gridgnn.StandardGNN,
    "residual": gridgnn.ResidualGNN,
    "gate-alone": partial(gridgnn.ConsensusGNN, correction="none"),
    "consensus-mean": gridgnn.ConsensusGNN,
    "consensus-laplacian": partial(gridgnn.ConsensusGNN, correction="laplacian"),
    "rational": gridgnn.RationalGNN,
    "refiner": gridgnn.RefinerGNN,
}


@torch.no_grad()
def last_disagreement(run: Path, grid: str, samples: int) -> pd.Series:
    """Of the last layer in the first pass, by number of outages. A refiner sees the base case alone."""
    model = gridgnn.load_model(run)
    parts = []
    for batch in gridgnn.GridDataModule(grid, samples=16, test_samples=samples, **WIDE).test_dataloader():
        graph, _, states = model.trace(batch)
        disagreement = graph.disagreement(states[-1][1])[0].expand(batch.num_scenarios)
        is_usual = ~(batch.islanded | batch.near_collapse)
        parts.append(pd.Series(disagreement[is_usual], index=(batch.failed >= 0).sum(0)[is_usual].numpy()))
    return pd.concat(parts).groupby(level=0).mean()


if __name__ == "__main__":
    experiment = Experiment.from_arguments("models", __doc__)
    grids = ("case14", "case9" if experiment.quick else "case118")
    for grid, other in [grids] if experiment.quick else [grids, grids[::-1]]:
        runs = {name: experiment.train(name, make, grid, STEPS, BATCH, WIDE) for name, make in MODELS.items()}
        every_run = [run for group in runs.values() for run in group]
        experiment.compare(grid, every_run, grid, wide=True, passes=PASSES)
        experiment.compare(f"{grid}_on_{other}", every_run, other, wide=True, passes=PASSES)
        by_seed = {
            name: pd.concat([last_disagreement(run, grid, 60 if experiment.quick else 600) for run in group], axis=1)
            for name, group in runs.items()
        }
        means = pd.DataFrame({name: table.mean(axis=1) for name, table in by_seed.items()})
        spread = pd.Series({name: table.mean().std() for name, table in by_seed.items()})
        experiment.table(f"{grid}_disagreement", means.T.assign(deviation_between_seeds=spread))
        experiment.plot(f"{grid}_disagreement", means, "Branches out", "Disagreement after the last layer")
