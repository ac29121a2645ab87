"""Gated message passing with a consensus correction."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from gridgnn.errors import require, require_positive
from gridgnn.nn.active_graph import ActiveGraph, BoundLayer
from gridgnn.nn.linalg.backend import at_least_single
from gridgnn.nn.linalg.laplacian import laplacian_product
from gridgnn.nn.linear import apply_linear, apply_weight
from gridgnn.nn.messages import MessageConv, MessageOperands

POWER_ITERATIONS = 5
Correction = Literal["mean", "laplacian", "none"]


class ConsensusConv(MessageConv):
    """h ← LayerNorm(h + g·W_m·m + α·W_c·c), with a scalar gate g = sigmoid(a(h, m)).

    The correction c is h̄ − h, with h̄ the mean over a graph's active nodes, or −L·h. The step α is a softplus,
    clipped for each active graph to `clip` / λmax of its unweighted Laplacian.

    The idea derives from arXiv:2608.25784.

    After a call, `step_size` (α after the clip), `lambda_max`, `disagreement` and, on request, `jacobian_norm`
    hold detached [graphs, scenarios] values. `unclipped_step_size` is α before the clip.

    Args:
        channels: The width of x, or -1 to take it from the first input.
        edge_dim: The same for `edge_attr`, if there is one.
        correction: `mean` contracts disagreement by (1 − α)², and `laplacian` by at least (1 − α·λ₂)².
            `none` holds α at zero, which leaves the gate alone.
        step_size: Where α starts.
        clip: The bound on α·λmax. None leaves α free.
        aggr: How messages are aggregated. The mean is over active edges.
        norm: Whether LayerNorm ends the layer.
        estimate_jacobian: Also estimate the norm of the gated messages' Jacobian, which the contraction laws
            take to be small.
    """

    gate_state: nn.Linear
    gate_message: nn.Linear
    lin_consensus: nn.Linear

    def __init__(
        self,
        channels: int,
        edge_dim: int | None = None,
        correction: Correction = "mean",
        step_size: float = 0.05,
        clip: float | None = 0.9,
        aggr: Literal["sum", "mean"] = "sum",
        norm: bool = True,
        estimate_jacobian: bool = False,
    ) -> None:
        require(correction in get_args(Correction), f"correction is 'mean', 'laplacian' or 'none', not {correction!r}.")
        require_positive(step_size=step_size, clip=clip)
        super().__init__(channels, edge_dim, aggr, norm=norm)
        self.correction, self.clip, self.estimate_jacobian = correction, clip, estimate_jacobian
        self.raw_step_size = nn.Parameter(torch.empty(()))
        self._initial_step_size = step_size
        self.step_size: Tensor | None = None
        self.lambda_max: Tensor | None = None
        self.jacobian_norm: Tensor | None = None
        self.reset_parameters()

    def make_parts(self, channels: int, edge_dim: int | None) -> dict[str, nn.Module | None]:  # type: ignore[override]
        return super().make_parts(channels, edge_dim) | {
            "gate_state": nn.Linear(channels, 1),
            "gate_message": nn.Linear(channels, 1, bias=False),
            "lin_consensus": nn.Linear(channels, channels, bias=False),  # W_c
        }

    def _shown(self) -> dict[str, Any]:
        return {"correction": self.correction, "clip": self.clip}

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if not self.is_lazy:
            nn.init.eye_(self.lin_consensus.weight)  # so that the correction starts as the one that the laws describe
        nn.init.constant_(self.raw_step_size, math.log(math.expm1(self._initial_step_size)))

    @property
    def unclipped_step_size(self) -> Tensor:
        return nn.functional.softplus(self.raw_step_size.detach())

    def bound(self, graph: ActiveGraph, edge_attr: Tensor | None, lambda_max: Tensor | float | None) -> BoundLayer:
        lambda_max = graph.lambda_max(POWER_ITERATIONS) if lambda_max is None else graph.per_graph(lambda_max)
        operands = self.compute_operands(graph, edge_attr, lambda_max)
        assert operands.step_size is not None and operands.gate_weight is not None
        self.step_size, self.lambda_max = operands.step_size.detach(), lambda_max.detach()
        if self.estimate_jacobian:
            return self._recording(partial(self._transform_and_estimate, operands), graph)
        fused = None
        if self.correction != "laplacian":
            state, bias = self.gate_state.weight, self.gate_state.bias
            gate = torch.cat([state, operands.gate_weight, (bias / state.numel()).expand_as(state)])
            fused = self._fused(operands, gate=gate, consensus=self.lin_consensus.weight.T)
        return self._recording(fused or partial(self.transform, operands), graph)

    def compute_operands(self, graph: ActiveGraph, edge_attr: Tensor | None, lambda_max: Any) -> MessageOperands:
        """`lambda_max` is [graphs, scenarios]."""
        step_size = nn.functional.softplus(self.raw_step_size).expand_as(lambda_max)
        if self.clip is not None:
            step_size = torch.minimum(step_size, self.clip / lambda_max.clamp_min(1e-6))
        graph, edge_attr, node_weight, update_weight, _, _ = super().compute_operands(graph, edge_attr, lambda_max)
        gate_weight = (self.gate_message.weight.view(-1, 1) * self.lin_message.weight).sum(0, keepdim=True)
        step_size = step_size * (self.correction != "none")
        return MessageOperands(graph, edge_attr, node_weight, update_weight, gate_weight, step_size)

    def transform(self, operands: MessageOperands, h: Tensor) -> Tensor:
        assert operands.step_size is not None
        graph = operands.graph
        target, source, projected = self._project_nodes(operands, h)
        alpha = graph.graphs.at_nodes(operands.step_size).unsqueeze(-1).to(self.raw_step_size.dtype)
        correction = self.consensus(projected, graph)  # W_c·c, as c is linear in h and acts on each channel alike
        return self.norm(h + alpha * correction + self._compute_gated_update(operands, h, target, source))

    def _list_node_maps(self) -> list[nn.Linear]:
        return [self.lin_target, self.lin_source, self.lin_consensus]

    def consensus(self, h: Tensor, graph: ActiveGraph) -> Tensor:
        """The correction c, in front of W_c."""
        if self.correction != "laplacian":
            return graph.graphs.at_nodes(graph.mean(graph.masked(at_least_single(h)))).to(h.dtype) - h
        return laplacian_product(graph.edge_index, -self.explained(graph).unsqueeze(-1).to(h.dtype) / 2, h)

    def step_diagnostics(self, h: Tensor, graph: ActiveGraph) -> dict[str, Tensor]:
        """`contraction_correction` is that of h + α·W_c·c alone. The law's prediction takes W_c to be the identity."""
        assert self.step_size is not None and self.lambda_max is not None
        corrected = h + self.step_size.unsqueeze(-1) * self.lin_consensus(self.consensus(h, graph))
        rate = graph.lambda_2 if self.correction == "laplacian" else 1.0
        found = {
            "alpha_unclipped": self.unclipped_step_size,
            "alpha": self.step_size,
            "contraction_correction": graph.disagreement(corrected) / graph.disagreement(h).clamp_min(1e-30),
            "contraction_predicted": (1 - self.step_size * rate) ** 2,
            "jacobian_norm": self.jacobian_norm,
            "alpha_clip": None if self.clip is None else self.clip / self.lambda_max,
        }
        return {name: value for name, value in found.items() if value is not None}

    def _compute_gated_update(self, operands: MessageOperands, h: Tensor, target: Tensor, source: Tensor) -> Tensor:
        """Return g·W_m·m."""
        assert operands.gate_weight is not None
        hidden = self.hidden_messages(operands, target, source)
        gate = torch.sigmoid(apply_linear(self.gate_state, h) + apply_weight(hidden, operands.gate_weight))
        return gate * apply_weight(hidden, operands.update_weight)

    def _transform_and_estimate(self, operands: MessageOperands, h: Tensor) -> Tensor:
        self.jacobian_norm = self._jacobian_norm(operands, h)
        return self.transform(operands, h)

    @torch.compiler.disable
    @torch.inference_mode(False)
    @torch.enable_grad()
    def _jacobian_norm(self, operands: MessageOperands, h: Tensor) -> Tensor:
        """A lower estimate of ‖∂(g·W_m·m)/∂h‖₂ by power iteration on J·Jᵀ, with J·v by a finite difference."""
        # Autograd cannot save tensors that were made in inference mode.
        graph = operands.graph
        graph = replace(
            graph, edge_index=graph.edge_index.clone(), edge_on=graph.edge_on.clone(), node_on=graph.node_on.clone()
        )
        tensors: list[Any] = [None if value is None else value.detach().clone() for value in operands[1:]]
        operands = MessageOperands(graph, *tensors)
        h = h.detach().clone().requires_grad_()

        def messages(state: Tensor) -> Tensor:
            target, source, _ = self._project_nodes(operands, state)
            return self._compute_gated_update(operands, state, target, source)

        def normalised(v: Tensor) -> tuple[Tensor, Tensor]:
            length = graph.graphs.sum(graph.masked(v).square().sum(-1)).sqrt()
            return graph.masked(v) / graph.graphs.at_nodes(length).clamp_min(1e-12).unsqueeze(-1), length

        output = messages(h)
        distance = torch.finfo(h.dtype).eps ** (1 / 3)
        image = output.detach()
        for _ in range(POWER_ITERATIONS):
            direction, norm = normalised(torch.autograd.grad(output, h, normalised(image)[0], retain_graph=True)[0])
            with torch.no_grad():
                image = messages(h + distance * direction) - output
        return norm
