"""Masked edge messages: the part that the standard, residual and consensus layers share."""

from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

from gridgnn.errors import require
from gridgnn.nn.active_graph import ActiveGraph, BoundLayer
from gridgnn.nn.fused.messages import MessageWeights, fused_messages
from gridgnn.nn.fused.rows import can_fuse_layer
from gridgnn.nn.layer import GraphLayer
from gridgnn.nn.linalg.backend import has_kernels, needs_grad
from gridgnn.nn.linalg.message_sum import message_sum
from gridgnn.nn.linear import apply_linear, apply_weight, concatenate_weights

_OPEN_GATE = 2.0  # per channel: the sigmoid of their sum is 1 in float32


class MessageOperands(NamedTuple):
    """What a layer needs beside the node states. It is computed once per batch."""

    graph: ActiveGraph
    edge_attr: Tensor | None  # [edges, scenarios or 1, edge_dim]
    node_weight: Tensor | None  # those of `_list_node_maps`, stacked
    update_weight: Tensor  # W_m, with φ's last map
    gate_weight: Tensor | None = None  # [1, channels] on φ's hidden layer; this and the next are `ConsensusConv`'s
    step_size: Tensor | None = None  # [graphs, scenarios] α after the clip


class MessageConv(GraphLayer):
    """h ← LayerNorm(h + W_m·m), where m aggregates φ(h_i, h_j, e_ij) over active edges and φ is a two-layer MLP.

    φ's first map is applied per node and its last after the aggregation. That gives the same result as an MLP
    over concatenated inputs, and leaves only a sum and a ReLU per edge.

    Args:
        channels: The width of x, or -1 to take it from the first input.
        edge_dim: The same for `edge_attr`, if there is one.
        aggr: How messages are aggregated. The mean is over active edges.
        residual: Whether h is added back. Without it, a linear map of h takes its place, under a ReLU.
        norm: Whether LayerNorm ends the layer.
    """

    widths: ClassVar = {"channels": "lin_target.weight", "edge_dim": "lin_edge.weight"}
    lin_target: nn.Linear
    lin_source: nn.Linear
    lin_edge: nn.Linear | None
    lin_message: nn.Linear
    lin_update: nn.Linear
    lin_root: nn.Linear | None
    norm: nn.Module

    def __init__(
        self,
        channels: int,
        edge_dim: int | None = None,
        aggr: Literal["sum", "mean"] = "sum",
        residual: bool = True,
        norm: bool = True,
    ) -> None:
        require(aggr in ("sum", "mean"), f"aggr is 'sum' or 'mean', not {aggr!r}.")
        super().__init__()
        self.channels = channels
        self.edge_dim = edge_dim or None
        self.averages = aggr == "mean"
        self.has_residual = residual
        self.has_norm = norm
        self.add_parts()

    def make_parts(self, channels: int, edge_dim: int | None) -> dict[str, nn.Module | None]:  # type: ignore[override]
        return {
            "lin_target": nn.Linear(channels, channels),
            "lin_source": nn.Linear(channels, channels, bias=False),
            "lin_edge": nn.Linear(edge_dim, channels, bias=False) if edge_dim else None,
            "lin_message": nn.Linear(channels, channels, bias=False),  # φ's last map
            "lin_update": nn.Linear(channels, channels, bias=False),  # W_m
            "lin_root": None if self.has_residual else nn.Linear(channels, channels),
            "norm": nn.LayerNorm(channels) if self.has_norm else nn.Identity(),
        }

    def extra_repr(self) -> str:
        shown = {"edge_dim": self.edge_dim, "aggr": "mean" if self.averages else "sum"} | self._shown()
        return ", ".join([str(self.channels), *(f"{name}={value!r}" for name, value in shown.items())])

    def _shown(self) -> dict[str, Any]:
        return {"residual": self.has_residual}

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        edge_mask: Tensor | None = None,
        node_mask: Tensor | None = None,
        *,
        lambda_max: Tensor | float | None = None,
    ) -> Tensor:
        graph = ActiveGraph.of(x, edge_index, batch, edge_mask, node_mask)
        if self.is_lazy:
            self._require_fitting(edge_attr)
            edge_dim = None if edge_attr is None else 1 if edge_attr.dim() == 1 else edge_attr.shape[-1]
            self.materialise(channels=x.shape[-1], edge_dim=edge_dim)
        h = self.bound(graph, edge_attr, lambda_max)(self._enter(x, graph, node_mask is not None))
        return self._leave(h if node_mask is None else graph.masked(h), x, graph)

    def _require_fitting(self, edge_attr: Tensor | None) -> None:
        require((edge_attr is None) == (self.lin_edge is None), "Give edge_attr if, and only if, edge_dim is set.")

    def bound(self, graph: ActiveGraph, edge_attr: Tensor | None, lambda_max: Tensor | float | None) -> BoundLayer:
        """The layer on this graph, for a stack that runs it often.

        Inactive nodes may hold any finite value, before and after.
        """
        operands = self.compute_operands(graph, edge_attr, lambda_max)
        return self._recording(self._fused(operands) or partial(self.transform, operands), graph)

    def compute_operands(
        self, graph: ActiveGraph, edge_attr: Tensor | None, lambda_max: Tensor | float | None
    ) -> MessageOperands:
        """Do the work of `transform` that does not depend on the node states."""
        self._require_fitting(edge_attr)
        if edge_attr is not None and edge_attr.dim() == 1:
            edge_attr = edge_attr.unsqueeze(1)
        if edge_attr is not None and edge_attr.dim() == 2:
            edge_attr = edge_attr.unsqueeze(1)
        node_weight = concatenate_weights(self._list_node_maps(), dim=0)
        return MessageOperands(graph, edge_attr, node_weight, self.lin_update.weight @ self.lin_message.weight)

    def transform(self, operands: MessageOperands, h: Tensor) -> Tensor:
        """Return the new node states for h [nodes, scenarios, channels]. This is the layer's definition."""
        target, source, *root = self._project_nodes(operands, h)
        update = apply_weight(self.hidden_messages(operands, target, source), operands.update_weight)
        return self.norm(torch.relu(root[0] + update) if root else h + update)

    def _list_node_maps(self) -> list[nn.Linear]:
        """Return the linear maps of h."""
        maps = [self.lin_target, self.lin_source]
        return maps if self.lin_root is None else [*maps, self.lin_root]

    def _project_nodes(self, operands: MessageOperands, h: Tensor) -> list[Tensor]:
        """Apply each of `_list_node_maps`, as one matrix product."""
        maps = self._list_node_maps()
        if operands.node_weight is None:
            return [linear(h) for linear in maps]
        products = apply_weight(h, operands.node_weight).chunk(len(maps), dim=-1)
        pairs = zip(products, maps, strict=True)
        return [
            product if linear.bias is None else product + linear.bias.to(product.dtype) for product, linear in pairs
        ]

    def _fused(self, operands: MessageOperands, **parts: Tensor) -> BoundLayer | None:
        """The whole layer as one kernel, if its options allow that. `parts` are the gate and W_c."""
        graph, edge_attr = operands.graph, operands.edge_attr
        if edge_attr is None or self.lin_edge is None or self.lin_root is not None or self.averages:
            return None
        edges, scenarios = graph.edge_on.shape
        features = self.lin_edge.in_features
        fits = edge_attr.shape in ((edges, 1, features), (edges, scenarios, features))
        if not (fits and can_fuse_layer(graph, self.norm) and self.is_as_shipped()) or needs_grad(edge_attr):
            return None
        zeros = torch.zeros_like(self.lin_source.weight)
        weights = MessageWeights(
            target=self.lin_target.weight.T,
            source=self.lin_source.weight.T,
            update=operands.update_weight.T,
            consensus=parts.get("consensus", zeros),
            target_bias=self.lin_target.bias.unsqueeze(0),
            gate=parts.get("gate", torch.cat([zeros[:2], zeros[:1] + _OPEN_GATE])),
            norm=torch.stack([*self.norm.parameters()]),
            edge=self.lin_edge.weight.T,
        )
        alpha = zeros.new_zeros(scenarios) if operands.step_size is None else operands.step_size[0]
        return fused_messages(graph, edge_attr, weights, alpha)

    def hidden_messages(self, operands: MessageOperands, target: Tensor, source: Tensor) -> Tensor:
        """φ's hidden layer, aggregated over the active edges into each node."""
        graph = operands.graph
        if operands.edge_attr is None or self.lin_edge is None:
            edge_term = target.new_zeros(len(graph.edge_on), 1, target.shape[-1])
        else:
            edge_term = apply_linear(self.lin_edge, operands.edge_attr)
        if has_kernels(target) and self.is_as_shipped():
            hidden = message_sum(target, source, edge_term, graph.edge_index, graph.edge_on)
        else:
            on = graph.edge_on.unsqueeze(-1)
            # PyG's generated `propagate` knows no explainer, and in a subclass it fails to bring the plain one back.
            propagate = partial(MessagePassing.propagate, self) if self.explain else self.propagate
            hidden = propagate(graph.edge_index, target=target, source=source, edge_term=edge_term, on=on)
        return hidden / graph.degree().clamp_min(1).unsqueeze(-1).to(hidden.dtype) if self.averages else hidden

    def message(self, target_i: Tensor, source_j: Tensor, edge_term: Tensor, on: Tensor) -> Tensor:
        return torch.where(on > 0, target_i + source_j + edge_term, 0).relu()
