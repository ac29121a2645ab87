"""What happens inside a stack, layer by layer."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gridgnn.errors import require
from gridgnn.models.batch import GridBatch
from gridgnn.models.interface import PowerFlowModel
from gridgnn.nn import ActiveGraph


class Trace(NamedTuple):
    """What went into each block and what came out."""

    graph: ActiveGraph
    lambda_max: Tensor
    states: list[tuple[Tensor, Tensor]]


class StackedModel(PowerFlowModel):
    """A model with a stack of blocks."""

    blocks: nn.ModuleList

    def trace(self, batch: GridBatch) -> Trace:
        raise NotImplementedError

    @torch.compiler.disable
    @torch.no_grad()
    def diagnostics(self, batch: GridBatch) -> list[dict[str, float]]:
        """`contraction_measured` is the whole layer's ratio of disagreements."""
        graph, lambda_max, states = self.trace(batch)
        rows = []
        for block, (before, after) in zip(self.blocks, states, strict=True):
            entering = graph.disagreement(before).clamp_min(1e-30)
            leaving = graph.disagreement(after)
            row = {"disagreement": leaving, "contraction_measured": leaving / entering, "lambda_max": lambda_max}
            rows.append(means(row) | means(block.step_diagnostics(before, graph)))  # type: ignore[operator]
        return rows


def means(row: Mapping[str, Any]) -> dict[str, float]:
    """Of numbers or tensors, which a user's module may have given."""
    is_named = isinstance(row, Mapping) and all(
        str(name).isidentifier() and isinstance(value, Real | Tensor) for name, value in row.items()
    )
    require(
        is_named and not {"model", "layer"} & row.keys(),
        "A network's diagnostics are a list with a dict for each layer, and a block's are one dict. Its values are "
        "numbers or tensors, and its keys Python names other than model and layer.",
    )
    return {name: float(torch.as_tensor(value).float().mean()) for name, value in row.items()}
