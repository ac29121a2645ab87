"""An embedding of the solved base case, and one run through a stack of blocks."""

from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor, nn

from gridgnn.errors import require_positive
from gridgnn.models.batch import GridBatch
from gridgnn.models.diagnostics import Trace
from gridgnn.models.features import BASE_FEATURES, EDGE_FEATURES, SCENARIO_FEATURES, base_features
from gridgnn.models.stack import BlockKind, Stack, active_graph, mlp
from gridgnn.nn import ActiveGraph


class Encoder(nn.Module):
    """Node states [nodes, scenarios, width] on each scenario's active graph."""

    def __init__(self, block: BlockKind, width: int, layers: int, sees_scenarios: bool, **options: Any) -> None:
        super().__init__()
        require_positive(width=width)
        self.embed_base = mlp(BASE_FEATURES, width, width)
        self.embed_scenario = nn.Linear(SCENARIO_FEATURES, width, bias=False) if sees_scenarios else None
        self.blocks = Stack(block, width, layers, EDGE_FEATURES, **options)

    def forward(self, batch: GridBatch, features: Tensor | None) -> Tensor:
        return self._states(batch, active_graph(batch), features)[-1]

    def trace(self, batch: GridBatch, features: Tensor | None) -> Trace:
        graph = active_graph(batch)
        lambda_max = self.blocks.lambda_max(batch, graph, base_features(batch.tensors).edge_weight)
        return Trace(graph, lambda_max, list(pairwise(self._states(batch, graph, features))))

    def _states(self, batch: GridBatch, graph: ActiveGraph, features: Tensor | None) -> list[Tensor]:
        """The embedding, then each block's output."""
        base = base_features(batch.tensors)
        h = self.embed_base(base.nodes)
        if self.embed_scenario is not None:
            h = h + self.embed_scenario(features)
        steps = self.blocks.steps(batch, graph, base.edges, base.edge_weight)
        return list(accumulate(steps, lambda state, step: step(state), initial=h))
