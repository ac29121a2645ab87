"""The refiner: a GNN that gates the sweeps of a fast-decoupled power flow."""

from collections import deque
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor

from gridgnn.errors import require, require_positive
from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.models.decoupled import decoupled
from gridgnn.models.diagnostics import StackedModel, Trace
from gridgnn.models.encoder import Encoder
from gridgnn.models.extrapolation import COMBINED_ANSWERS, better_of, extrapolated
from gridgnn.models.features import BASE_FEATURES, EDGE_FEATURES, base_features, scenario_features
from gridgnn.models.gates import BRANCH_GATES, Gates, gates_per_node
from gridgnn.models.grid_tensors import GridTensors
from gridgnn.models.stack import BlockKind, mlp
from gridgnn.models.sweeps import fast_decoupled, gated_sweeps, with_magnitudes_corrected
from gridgnn.nn.linalg.resolvent import Resolvent

DEFAULT_SWEEPS = 4
STIFF = 4.0  # a branch this many times stiffer than the median ties its nodes' gates together
Context = Literal["base", "scenario"]


class Refiner(StackedModel):
    """`RefinerGNN` documents the arguments. Untrained, its sweeps are the fast-decoupled method's."""

    def __init__(
        self,
        block: BlockKind = "consensus",
        width: int = 32,
        layers: int = 2,
        sweeps: int = DEFAULT_SWEEPS,
        shifts: int = 1,
        context: Context = "base",
        magnitudes_first: bool = True,
        extrapolate: bool = True,
        **block_options: Any,
    ) -> None:
        super().__init__()
        require_positive(sweeps=sweeps, shifts=shifts)
        require(context in ("base", "scenario"), f"context is 'base' or 'scenario', not {context!r}.")
        self.settings = {"block": block, "width": width, "layers": layers, "sweeps": sweeps, "shifts": shifts}
        self.settings |= {"context": context, "magnitudes_first": magnitudes_first, "extrapolate": extrapolate}
        self.settings |= block_options
        self.sweeps = sweeps
        self.shifts = shifts
        self.sees_scenarios = context == "scenario"
        self.encoder = Encoder(block, width, layers, self.sees_scenarios, **block_options)
        self.node_head = mlp(width + BASE_FEATURES, width, gates_per_node(sweeps, shifts), starts_at_zero=True)
        self.edge_head = mlp(2 * width + EDGE_FEATURES, width, BRANCH_GATES, starts_at_zero=True)

    @property
    def blocks(self) -> torch.nn.ModuleList:  # type: ignore[override]
        return self.encoder.blocks

    @torch.compiler.disable
    def forward(self, batch: GridBatch, sweeps: int | None = None, start: Voltages | None = None) -> Voltages:
        return self.for_grid(batch.tensors)(batch, sweeps=sweeps, start=start)

    def for_grid(self, tensors: GridTensors) -> BoundRefiner:
        is_unknown = not self.training and tensors.grid.signature not in self.trained_on
        gates = None if self.sees_scenarios else self.gates(base_features(tensors).batch)
        return BoundRefiner(self, gates, guarded=is_unknown)

    def first_guess(self, batch: GridBatch, start: Voltages | None = None) -> Voltages:
        start = start or batch.base_start()
        return with_magnitudes_corrected(batch, start) if self.settings["magnitudes_first"] else start

    def trace(self, batch: GridBatch) -> Trace:
        return self.encoder.trace(*self._encoder_inputs(batch))

    def _encoder_inputs(self, batch: GridBatch) -> tuple[GridBatch, Tensor | None]:
        if not self.sees_scenarios:
            return base_features(batch.tensors).batch, None
        return batch, scenario_features(batch, batch.base_start())[0]

    def gates(self, batch: GridBatch) -> Gates:
        seen, features = self._encoder_inputs(batch)
        h = self.encoder(seen, features)  # [nodes, scenarios or 1, width]
        most_stiffness = STIFF * base_features(batch.tensors).typical_weight
        stiffness = torch.minimum(decoupled(batch.tensors).stiffness, most_stiffness)
        return Gates.of(self._at_nodes(seen, h), self._at_branches(seen, h), self.sweeps, stiffness)

    def _at_nodes(self, batch: GridBatch, h: Tensor) -> Tensor:
        """[gates, nodes, scenarios or 1]."""
        features = base_features(batch.tensors).nodes.expand(-1, h.shape[1], -1)
        outputs = self.node_head(torch.cat([h, features], dim=-1)).float()  # mixed precision ends here
        return _shared_over_stiff_branches(batch, outputs.transpose(1, 2)).transpose(0, 1)

    def _at_branches(self, batch: GridBatch, h: Tensor) -> Tensor:
        """[gates, branches, scenarios or 1]: the mean of what a branch's two ends say."""
        other, at = batch.edge_index
        features = base_features(batch.tensors).edges.unsqueeze(1).expand(-1, h.shape[1], -1)
        outputs = self.edge_head(torch.cat([h[at], h[other], features], dim=-1)).float()
        from_ends, to_ends = outputs.chunk(2)
        return ((from_ends + to_ends) / 2).permute(2, 0, 1)


@dataclass(frozen=True)
class BoundRefiner:
    """A refiner on one grid. On a grid that it was not trained on it is `guarded`: each scenario also takes the
    untrained sweeps, and keeps the answer with the lower mismatch."""

    model: Refiner
    gates: Gates | None  # None if they depend on the scenario
    guarded: bool

    def __call__(self, batch: GridBatch, sweeps: int | None = None, start: Voltages | None = None) -> Voltages:
        sweeps = sweeps or self.model.sweeps
        gates = self.gates or self.model.gates(batch)
        answers = gated_sweeps(batch, gates, self.model.first_guess(batch, start))
        last = deque(islice(answers, sweeps), COMBINED_ANSWERS)
        learned = extrapolated(batch, list(last)) if self.model.settings["extrapolate"] else last[-1]
        return better_of(batch, learned, fast_decoupled(batch, sweeps, start)) if self.guarded else learned


def _shared_over_stiff_branches(batch: GridBatch, gates: Tensor) -> Tensor:
    """One more shifted solve, on gates [nodes, any, scenarios].

    Unequal gates at the ends of a very short line would turn a common step into a large flow through it.
    """
    tensors, on = batch.tensors, batch.branch_on
    weight = base_features(tensors).edge_weight[: len(on)] * on / STIFF
    everywhere = torch.ones_like(batch.node_mask)
    return Resolvent.factored(tensors.schedule, tensors.ends, weight, everywhere.float(), everywhere)(gates)
