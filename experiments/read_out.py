"""The single read-out: what the gate and the correction each add, with and without a mismatch term in the loss."""

from functools import partial

import gridgnn
from experiments.common import SINGLE_READ_OUT, Experiment

STEPS, BATCH = 1000, 32
BLOCKS = {
    "residual": gridgnn.ResidualGNN,
    "gate-alone": partial(gridgnn.ConsensusGNN, correction="none"),
    "consensus": gridgnn.ConsensusGNN,
}
LOSSES = {"voltages": 0.0, "with-mismatch": 0.1}

if __name__ == "__main__":
    experiment = Experiment.from_arguments("read_out", __doc__)
    for grid in ("case14",) if experiment.quick else ("case14", "case118"):
        variants = {
            f"{block}-{loss}": partial(make, **SINGLE_READ_OUT | {"mismatch_weight": weight})
            for block, make in BLOCKS.items()
            for loss, weight in LOSSES.items()
        }
        runs = [run for name, make in variants.items() for run in experiment.train(name, make, grid, STEPS, BATCH)]
        experiment.compare(grid, runs, grid)
