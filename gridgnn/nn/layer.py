"""What both layers share: their two layouts, their place among PyG's tools, and their last output's disagreement."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from gridgnn.errors import UnsupportedError, require
from gridgnn.nn.active_graph import ActiveGraph, BoundLayer
from gridgnn.nn.lazy import LazyWidths

_PYG_STEPS = ("message", "aggregate", "update")
_PYG_HOOKS = tuple(
    f"_{step}_forward{when}_hooks" for step in ("propagate", "message", "aggregate") for when in ("", "_pre")
)


class GraphLayer(MessagePassing, LazyWidths):
    explain_message: Callable[..., Tensor]  # PyG's, as is the next
    propagate: Callable[..., Tensor]

    def __init__(self) -> None:
        super().__init__(aggr="sum", node_dim=0)
        self._last: tuple[ActiveGraph, Tensor] | None = None

    def reset_parameters(self) -> None:
        for part in () if self.is_lazy else self.modules():
            if part is not self and hasattr(part, "reset_parameters"):
                part.reset_parameters()  # type: ignore[operator]

    def changes_messages(self) -> bool:
        """Whether a subclass or a hook takes part in PyG's `propagate`."""
        ours = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("gridgnn."))
        steps = (name in vars(self) or getattr(type(self), name) is not getattr(ours, name) for name in _PYG_STEPS)
        return any(steps) or any(len(getattr(self, hooks)) for hooks in _PYG_HOOKS)

    def is_as_shipped(self) -> bool:
        """Whether kernels may stand for its methods and parts."""
        has_hooks = any(part._forward_hooks or part._forward_pre_hooks for part in self.modules() if part is not self)
        is_ours = type(self).__module__.startswith("gridgnn.")
        return is_ours and not (has_hooks or self.explain or self.changes_messages())

    def explained(self, graph: ActiveGraph) -> Tensor:
        """`edge_on`, times the mask of a PyG explainer if one is at work."""
        return self.explain_message(graph.edge_on, len(graph.node_on)) if self.explain else graph.edge_on

    def __prepare_scriptable__(self) -> NoReturn:
        raise UnsupportedError(f"{type(self).__name__} does not support TorchScript. Use torch.compile.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"

    def _enter(self, x: Tensor, graph: ActiveGraph, is_masked: bool) -> Tensor:
        width = getattr(self, next(iter(self.widths)))
        require(x.shape[-1] == width, f"{type(self).__name__} takes {width} channels, and x has {x.shape[-1]}.")
        h = x if x.dim() == 3 else x.unsqueeze(1)
        return torch.where(graph.node_on.unsqueeze(-1) > 0, h, 0) if is_masked else h  # inactive nodes may hold NaN

    def _leave(self, h: Tensor, x: Tensor, graph: ActiveGraph) -> Tensor:
        # Beside a detached view of itself, a compiled graph's output can lose its gradient.
        kept = h.detach().clone() if torch.compiler.is_compiling() else h.detach()
        self.__dict__["_last"] = graph, kept  # a module's own way to set attributes is slow
        return h if x.dim() == 3 else h.squeeze(1)

    def _recording(self, step: BoundLayer, graph: ActiveGraph) -> BoundLayer:
        return RecordedStep(self, step, graph)

    def step_diagnostics(self, h: Tensor, graph: ActiveGraph) -> dict[str, Tensor]:
        """What is particular to this layer, after a call on h."""
        return {}

    @property
    def disagreement(self) -> Tensor | None:
        """[graphs, scenarios] for the last output. It is computed when read, so training does not pay for it."""
        return None if self._last is None else self._last[0].disagreement(self._last[1])


@dataclass
class RecordedStep:
    """A layer on one graph, which keeps its last output for `disagreement`."""

    layer: GraphLayer
    step: BoundLayer
    graph: ActiveGraph

    def __call__(self, h: Tensor) -> Tensor:
        return self.layer._leave(self.step(h), h, self.graph)
