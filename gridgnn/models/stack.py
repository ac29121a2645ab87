"""A stack of blocks of one kind, and how it is tied to the graphs of a batch."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gridgnn.caching import derived
from gridgnn.errors import require, require_positive
from gridgnn.grid.topology import PV, SLACK
from gridgnn.models.batch import GridBatch
from gridgnn.models.graphs import Layout
from gridgnn.models.grid_tensors import GridTensors
from gridgnn.models.own_block import OwnBlock
from gridgnn.nn import ActiveGraph, ConsensusConv, MessageConv, RationalFractionalConv, consensus, fractional
from gridgnn.nn.active_graph import BoundLayer
from gridgnn.nn.linalg.rounds import RoundSchedule
from gridgnn.nn.linalg.schedule import Schedule

BlockKind = Literal["standard", "residual", "consensus", "rational"]
Grounding = Literal["alternate", "slack", "none"]


def mlp(inputs: int, width: int, outputs: int, starts_at_zero: bool = False) -> nn.Sequential:
    last = nn.Linear(width, outputs)
    if starts_at_zero:
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), last)


def active_graph(batch: GridBatch) -> ActiveGraph:
    return ActiveGraph.of(batch.p.unsqueeze(-1).float(), batch.edge_index, None, batch.edge_mask, batch.node_mask)


@derived
@torch.inference_mode(False)
def _intact_lambda_max(tensors: GridTensors) -> Tensor:
    return ActiveGraph.of(tensors.flat_va.float(), tensors.edge_index).lambda_max(consensus.POWER_ITERATIONS)


class Stack(nn.ModuleList):
    """`options` are those of the block's layer. The models' constructors document the rest."""

    def __init__(
        self,
        block: BlockKind | nn.Module,
        width: int,
        layers: int,
        edge_features: int,
        cache_lambda_max: bool = False,
        grounding: Grounding = "alternate",
        **options: Any,
    ) -> None:
        require_positive(width=width, layers=layers)
        makers: dict[str, Callable[..., nn.Module]] = {
            "standard": partial(MessageConv, width, edge_features, residual=False),
            "residual": partial(MessageConv, width, edge_features),
            "consensus": partial(ConsensusConv, width, edge_features),
            "rational": partial(RationalFractionalConv, width, width),
        }
        is_own = isinstance(block, nn.Module)
        require(is_own or block in makers, f"block is one of {', '.join(makers)}, not {block!r}.")
        is_known = grounding in ("alternate", "slack", "none")
        require(is_known, f"grounding is alternate, slack or none, not {grounding!r}.")
        make = partial(OwnBlock, block, width) if isinstance(block, nn.Module) else makers[block]
        super().__init__(make(**options) for _ in range(layers))
        self.block = "own" if is_own else block
        self.cache_lambda_max = cache_lambda_max
        self.grounding = grounding
        self.shares_shifts = self.block == "rational" and not options.get("learn_shifts")
        if self.shares_shifts:  # one frozen parameter, so that the layers' shifts cannot differ
            blocks: list[Any] = list(self)
            for layer in blocks[1:]:
                layer.filter.raw_shift_factors = blocks[0].filter.raw_shift_factors

    def lambda_max(self, batch: GridBatch, graph: ActiveGraph, edge_weight: Tensor) -> Tensor:
        """Once per batch for all layers; or once per grid, as no outage raises it."""
        if self.block == "rational":
            return graph.lambda_max(fractional.POWER_ITERATIONS, edge_weight)
        cached = self.get_cached_lambda_max(batch)
        return graph.lambda_max(consensus.POWER_ITERATIONS) if cached is None else cached

    def steps(self, batch: GridBatch, graph: ActiveGraph, edges: Tensor, edge_weight: Tensor) -> list[BoundLayer]:
        """The blocks with all work done that does not depend on the node states."""
        layers: list[Any] = list(self)
        inputs = self.prepare_inputs(batch, graph, edges, edge_weight, batch.tensors.edge_schedule)
        return [layer.bound(*arguments) for layer, arguments in zip(layers, inputs, strict=True)]

    def prepare_inputs(
        self,
        batch: GridBatch,
        graph: ActiveGraph,
        edges: Tensor,
        edge_weight: Tensor,
        schedule: Schedule | RoundSchedule,
        lambda_max: Tensor | None = None,
    ) -> list[tuple[Any, ...]]:
        """Return each layer's arguments for its `bound` and its `compute_operands`.

        Compiled code passes the grid's `schedule` as rounds, and a cached `lambda_max`, as it can build neither.
        """
        if self.block == "own":
            layout = Layout.of(batch)
            return [(layout, edges[layout.edges], edge_weight[layout.edges])] * len(self)
        if lambda_max is None and self.block in ("consensus", "rational"):
            lambda_max = self.lambda_max(batch, graph, edge_weight)
        if self.block != "rational":
            return [(graph, edges, lambda_max)] * len(self)
        # Angles spread out from the slack, and magnitudes from every held node: by default the layers take turns.
        lowest_roles = {"alternate": [SLACK, PV], "slack": [SLACK], "none": []}[self.grounding]
        groundings: list[Tensor | None] = [batch.role >= role for role in lowest_roles] or [None]
        layers: list[Any] = list(self)
        inputs: list[tuple[Any, ...]] = []
        for index, layer in enumerate(layers):
            if self.shares_shifts and index >= len(groundings):
                inputs.append(inputs[index - len(groundings)])
            else:
                grounded = groundings[index % len(groundings)]
                inputs.append((layer.filter.prepare_systems(graph, edge_weight, grounded, lambda_max, schedule),))
        return inputs

    def get_cached_lambda_max(self, batch: GridBatch) -> Tensor | None:
        """Return the intact grid's λmax for each scenario, if `cache_lambda_max` is set."""
        return _intact_lambda_max(batch.tensors).expand(1, batch.num_scenarios) if self.cache_lambda_max else None
