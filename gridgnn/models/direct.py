"""The first guesses, and the single read-out around a solved base case."""

from typing import Any, Literal, get_args

import torch

from gridgnn.errors import require
from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.models.diagnostics import StackedModel, Trace
from gridgnn.models.encoder import Encoder
from gridgnn.models.features import scenario_features
from gridgnn.models.stack import BlockKind, mlp
from gridgnn.models.sweeps import fast_decoupled

Start = Literal["flat", "intact", "base"]


def check_start(start: Start) -> None:
    require(start in get_args(Start), f"start is 'flat', 'intact' or 'base', not {start!r}.")


def first_guess(batch: GridBatch, start: Start) -> Voltages:
    """None of them knows of a branch outage."""
    if start == "flat":
        return batch.flat_start()
    if start == "base":
        return batch.base_start()
    return fast_decoupled(batch.without_outages(), sweeps=1)


class DirectModel(StackedModel):
    """A first guess plus one learned correction, with the base case's flows among the inputs. See `DirectTask`."""

    def __init__(
        self, block: BlockKind, width: int = 32, layers: int = 6, start: Start = "intact", **block_options: Any
    ) -> None:
        super().__init__()
        check_start(start)
        self.settings = {"block": block, "width": width, "layers": layers, "start": start, **block_options}
        self.encoder = Encoder(block, width, layers, sees_scenarios=True, **block_options)
        self.head = mlp(width, width, 2, starts_at_zero=True)

    @property
    def blocks(self) -> torch.nn.ModuleList:  # type: ignore[override]
        return self.encoder.blocks

    @torch.compiler.disable
    def forward(self, batch: GridBatch) -> Voltages:
        guess = first_guess(batch, self.settings["start"])
        features, size = scenario_features(batch, guess)
        vm_step, va_step = (self.head(self.encoder(batch, features)).float() * size.unsqueeze(-1)).unbind(-1)
        vm_free, va_free = batch.unknowns()
        return Voltages(guess.vm + torch.where(vm_free, 0.1 * vm_step, 0), guess.va + torch.where(va_free, va_step, 0))

    def trace(self, batch: GridBatch) -> Trace:
        return self.encoder.trace(batch, scenario_features(batch, first_guess(batch, self.settings["start"]))[0])
