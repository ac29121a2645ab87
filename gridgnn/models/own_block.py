"""Any PyG convolution as a block of the feedback skeleton."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from gridgnn.errors import ModelError, require
from gridgnn.models.graphs import Layout
from gridgnn.models.own import copy_of, signature_of
from gridgnn.nn.active_graph import ActiveGraph, BoundLayer
from gridgnn.nn.rational import activation_named


class BlockOperands(NamedTuple):
    layout: Layout
    keyword_arguments: dict[str, Tensor]


class OwnBlock(nn.Module):
    """h ← LayerNorm(h + σ(conv(h))), on the active graphs of a batch. `FeedbackGNN` documents the arguments."""

    def __init__(
        self, conv: nn.Module, width: int, activation: str | None = "silu", residual: bool = True, norm: bool = True
    ) -> None:
        super().__init__()
        self.name = type(conv).__name__
        require(not getattr(conv, "cached", False), f"{self.name} must not be cached: every batch has other outages.")
        self.conv = copy_of(conv)
        if hasattr(self.conv, "reset_parameters"):
            self.conv.reset_parameters()  # type: ignore[operator]
        self.activation = activation_named(activation)
        self.residual = residual
        self.norm = nn.LayerNorm(width) if norm else nn.Identity()
        self.inputs = _inputs_of(conv)

    def bound(self, layout: Layout, edge_attr: Tensor, edge_weight: Tensor) -> BoundLayer:
        """For the attributes and weights of the layout's edges."""
        return partial(self.transform, self.compute_operands(layout, edge_attr, edge_weight))

    def compute_operands(self, layout: Layout, edge_attr: Tensor, edge_weight: Tensor) -> BlockOperands:
        available = {"edge_attr": edge_attr, "edge_weight": edge_weight, "batch": layout.nodes[1]}
        return BlockOperands(layout, {name: available[name] for name in self.inputs})

    def transform(self, operands: BlockOperands, h: Tensor) -> Tensor:
        node, scenario = operands.layout.nodes
        rows = node * h.shape[1] + scenario
        flat = h.flatten(0, 1)
        x = flat.index_select(0, rows)
        new = self.activation(self._convolved(x, operands.layout.edge_index, operands.keyword_arguments))
        return flat.index_copy(0, rows, self.norm(x + new if self.residual else new).to(h.dtype)).view_as(h)

    def _convolved(self, x: Tensor, edge_index: Tensor, given: dict[str, Tensor]) -> Tensor:
        new = self.conv(x, edge_index, **given)
        if not isinstance(new, Tensor) or new.shape != x.shape:
            found = list(new.shape) if isinstance(new, Tensor) else type(new).__name__
            raise ModelError(
                f"{self.name} returned {found}, and a block must keep [nodes, width], here {list(x.shape)}. "
                f"Give it {x.shape[1]} output channels, over all its heads, or give the model another width."
            )
        return new

    def step_diagnostics(self, h: Tensor, graph: ActiveGraph) -> dict[str, Any]:
        return method() if callable(method := getattr(self.conv, "diagnostics", None)) else {}


def _inputs_of(conv: nn.Module) -> list[str]:
    """What it gets beside x and edge_index. PyG's layers take attributes only if they were told their width."""
    parameters = signature_of(conv.forward).parameters
    has_no_attributes = any(getattr(conv, size, 1) in (None, 0) for size in ("edge_dim", "in_edge_channels", "dim"))
    names = [name for name in ("edge_attr", "edge_weight", "batch") if name in parameters]
    if has_no_attributes and "edge_attr" in names and parameters["edge_attr"].default is None:
        names.remove("edge_attr")
    try:
        bound = signature_of(conv.forward).bind("x", "edge_index", **dict.fromkeys(names))
    except TypeError:
        bound = None
    if bound is None or bound.arguments.get("edge_index", "edge_index") != "edge_index":
        raise ModelError(
            f"{type(conv).__name__}.forward takes ({', '.join(parameters)}). A block gets x and edge_index, and by "
            "name edge_attr, edge_weight and batch. Wrap it in a module that takes those."
        )
    return names
