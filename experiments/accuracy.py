"""The mean mismatch of trained models on fresh wide scenarios of one grid, by how hard those are."""

import time
from dataclasses import replace

import pandas as pd
import torch

import gridgnn
from experiments.common import Experiment
from gridgnn.datasets.recipe import WIDE, Recipe
from gridgnn.grid import Grid
from gridgnn.models.batch import GridBatch
from gridgnn.models.grid_tensors import tensors_of
from gridgnn.models.power import mean_mismatch_mva
from gridgnn.powerflow.plain import with_solvable_dispatch

SEED = 2  # training draws from seed 0
BATCH = 128
# With their numbers of scenarios. Islands and generator outages are among all of them.
SETS = {
    "0 to 2 outages": (6000, {"outages": (0, 2), "near_collapse": 0.0}),
    "4 and 5": (2000, {"outages": (4, 5), "near_collapse": 0.0}),
    "near collapse": (500, {"outages": (0, 2), "near_collapse": 1.0}),
}


def batches_of(grid: Grid, size: int, changes: dict[str, object]) -> list[GridBatch]:
    labeller = Recipe(**WIDE, seed=SEED).labeller(grid, "test")
    labeller = replace(labeller, sampling=replace(labeller.sampling, **changes))
    return [
        GridBatch.of(
            tensors_of(grid), {name: values[..., first : first + BATCH].copy() for name, values in chunk.items()}
        )
        for chunk in labeller.chunks(size)
        for first in range(0, chunk["vm"].shape[1], BATCH)
    ]


@torch.no_grad()
def measured(source: str, passes: int | None, sets: dict[str, list[GridBatch]]) -> dict[str, float]:
    model = gridgnn.load_model(source)
    first = next(iter(sets.values()))[0]
    if passes and hasattr(model, "passes"):
        model.passes = passes
    predict = model.for_grid(first.tensors)
    row = {}
    predict(first)  # which keeps compilation out of the timing
    for name, batches in sets.items():
        started = time.thread_time()
        answers = [predict(batch) for batch in batches]
        seconds = time.thread_time() - started
        errors = torch.cat([*map(mean_mismatch_mva, batches, answers, strict=True)]).nan_to_num(torch.inf)
        row[name] = errors.mean().item()
        if batches[0] is first:
            row |= {"median": errors.median().item(), "µs": 1e6 * seconds / len(errors)}
    return row


if __name__ == "__main__":
    parser = Experiment.parser("accuracy", __doc__)
    parser.add_argument("models", nargs="*", default=["rational-general", "consensus-general", "general", "newton-8"])
    parser.add_argument("--grid", default="case14")
    parser.add_argument("--passes", type=int, help="for the models that take them")
    options = parser.parse_args()
    experiment = Experiment.of("accuracy", options)
    torch.set_num_threads(1)
    grid = with_solvable_dispatch(gridgnn.load_grid(options.grid))
    sets = {name: batches_of(grid, 20 if options.quick else size, changes) for name, (size, changes) in SETS.items()}
    rows = {source: measured(source, options.passes, sets) for source in options.models}
    experiment.table("mismatch_mva", pd.DataFrame(rows).T)
