"""Errors by number of outages, summed exactly across batches and processes."""

import pandas as pd
import torch
from torch import Tensor
from torchmetrics import Metric

from gridgnn.models.accuracy import QUANTITIES, scenario_errors
from gridgnn.models.batch import GridBatch, Voltages

MOST_OUTAGES = 16  # scenarios with more are counted with these


class OutageErrors(Metric):
    """Mean errors, overall and as `k=…/` by number of outages.

    Scenarios with islands stand apart as `islanded/`, and those close to voltage collapse as `near_collapse/`.

    An answer that is not finite is counted under `failures`, and makes its means NaN.
    """

    full_state_update = False
    sums: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.names = (*QUANTITIES, "loss", "failures", "scenarios")
        zeros = torch.zeros(MOST_OUTAGES + 3, len(self.names), dtype=torch.float64)
        self.add_state("sums", zeros, dist_reduce_fx="sum")

    def update(self, batch: GridBatch, voltages: Voltages, loss: Tensor) -> None:
        errors = scenario_errors(batch, voltages)
        failed = ~errors.isfinite().all(0)
        values = torch.cat([errors, torch.stack([loss.double(), failed.double(), torch.ones_like(errors[0])])])
        group = torch.where(batch.islanded, MOST_OUTAGES + 1, (batch.failed >= 0).sum(0).clamp_max(MOST_OUTAGES))
        if "near_collapse" in batch:
            group = torch.where(batch.near_collapse, MOST_OUTAGES + 2, group)
        self.sums = self.sums.index_add(0, group, values.T)  # a tensor made in inference mode cannot change

    def compute(self) -> dict[str, Tensor]:
        prefixes = ["", *(f"k={k}/" for k in range(MOST_OUTAGES + 1)), "islanded/", "near_collapse/"]
        return {
            prefix + name: value if name in ("failures", "scenarios") else value / sums[-1]
            for prefix, sums in zip(prefixes, [self.sums.sum(0), *self.sums], strict=True)
            if sums[-1] > 0
            for name, value in zip(self.names, sums, strict=True)
        }


def errors_table(errors: dict[str, float]) -> str:
    """What `OutageErrors` computed, for the terminal."""
    groups = dict.fromkeys(name.partition("/")[0] for name in errors if "/" in name)
    rows = {
        group: {name: f"{errors[f'{group}/{name}']:.2e}" for name in QUANTITIES}
        | {name: f"{errors[f'{group}/{name}']:.0f}" for name in ("failures", "scenarios")}
        for group in groups
    }
    return f"{pd.DataFrame(rows).T.to_string()}\nk counts the branches that are out, and not the generators."
