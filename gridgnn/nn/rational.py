"""A graph convolution whose filter is a fractional power of the Laplacian."""

from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric.nn.resolver import activation_resolver

from gridgnn.errors import SettingError, UnsupportedError
from gridgnn.nn.active_graph import ActiveGraph, BoundLayer, per_scenario
from gridgnn.nn.fractional import FractionalFilter
from gridgnn.nn.fused.rational import RationalWeights, fused_rational
from gridgnn.nn.fused.rows import can_fuse_layer
from gridgnn.nn.layer import GraphLayer
from gridgnn.nn.linear import apply_linear, apply_weight, concatenate_weights
from gridgnn.nn.shifted_systems import ShiftedSystems


class RationalOperands(NamedTuple):
    """What a layer needs beside the node states. It is computed once per batch."""

    systems: ShiftedSystems
    shift_weights: Tensor  # [graphs, scenarios, shifts] w_j
    term_weight: Tensor | None  # every W_j, side by side


class RationalFractionalConv(GraphLayer):
    """h ← LayerNorm(x + σ(x·W_0 + Σ w_j·(A + μ_j·I)⁻¹·x·W_j)), where A = L + τI.

    The idea derives from arXiv:2608.01932.

    After a call, `lambda_max` and `disagreement` hold detached [graphs, scenarios] values. `exponent` is the
    present one.

    Args:
        in_channels: The width of x, or -1 to take it from the first input.
        out_channels: The width of the result.
        shared_projection: One W for all shifts, which isolates the effect of A^-exponent.
        activation: σ, by its name in `torch.nn`, or None.
        residual: Add x back, through a linear map if the widths differ.
        norm: Whether LayerNorm ends the layer. A single output channel has none, as it would be constant.
        **filter_options: Those of `FractionalFilter`: shifts, exponent, tau, solver and more.
    """

    widths: ClassVar = {"in_channels": "lin_root.weight"}
    lin_root: nn.Linear
    lin_terms: nn.ModuleList
    skip: nn.Module | None
    norm: nn.Module

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        shared_projection: bool = False,
        activation: str | None = "silu",
        residual: bool = True,
        norm: bool = True,
        **filter_options: Any,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.filter = FractionalFilter(**filter_options)
        self.activation = activation_named(activation)
        self.is_shared = shared_projection
        self.has_residual = residual
        self.has_norm = norm and out_channels > 1
        self.add_parts()

    def make_parts(self, in_channels: int) -> dict[str, nn.Module | None]:  # type: ignore[override]
        out_channels = self.out_channels
        count = 1 if self.is_shared else len(self.filter.raw_shift_factors)
        parts: dict[str, nn.Module | None] = {
            "lin_root": nn.Linear(in_channels, out_channels),  # W_0
            "lin_terms": nn.ModuleList(nn.Linear(in_channels, out_channels, bias=False) for _ in range(count)),  # W_j
            "skip": nn.Identity() if self.has_residual else None,
            "norm": nn.LayerNorm(out_channels) if self.has_norm else nn.Identity(),
        }
        if self.has_residual and (self.is_lazy or in_channels != out_channels):
            parts["skip"] = nn.Linear(in_channels, out_channels, bias=False)
        return parts

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {self.filter.extra_repr()}"

    @property
    def exponent(self) -> Tensor:
        return torch.sigmoid(self.filter.raw_exponent.detach())

    @property
    def lambda_max(self) -> Tensor | None:
        return self.filter.lambda_max

    def step_diagnostics(self, h: Tensor, graph: ActiveGraph) -> dict[str, Tensor]:
        return {"exponent": self.exponent}

    def regularisation(self) -> Tensor:
        """See `FractionalFilter.regularisation`."""
        return self.filter.regularisation()

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
        edge_mask: Tensor | None = None,
        node_mask: Tensor | None = None,
        *,
        lambda_max: Tensor | float | None = None,
        grounded: Tensor | None = None,
    ) -> Tensor:
        """`grounded` marks nodes that the solves hold at zero."""
        graph = ActiveGraph.of(x, edge_index, batch, edge_mask, node_mask)
        if self.is_lazy:
            self.materialise(in_channels=x.shape[-1])
        if self.explain:
            mask = self.explained(graph)
            edges, scenarios = mask.shape
            edge_weight = (
                mask if edge_weight is None else mask * per_scenario(edge_weight, edges, scenarios, "edge_weight")
            )
        systems = self.filter.prepare_systems(graph, edge_weight, grounded, lambda_max)
        h = self.bound(systems)(self._enter(x, graph, node_mask is not None))
        return self._leave(h if node_mask is None else graph.masked(h), x, graph)

    def bound(self, systems: ShiftedSystems) -> BoundLayer:
        """The layer as a function of h [nodes, scenarios, channels]."""
        if self.changes_messages():
            raise UnsupportedError(
                f"{type(self).__name__} solves systems, and passes no messages to override or to hook into. "
                "Give it other edge weights instead."
            )
        self.filter.record(systems)
        operands = self.compute_operands(systems)
        return self._recording(self._fused(operands) or partial(self.transform, operands), systems.graph)

    def compute_operands(self, systems: ShiftedSystems) -> RationalOperands:
        """Do the work of `transform` that does not depend on the node states."""
        term_weight = concatenate_weights(list(self.lin_terms), dim=1)  # type: ignore[arg-type]
        return RationalOperands(systems, self.filter.compute_weights(systems.spectrum), term_weight)

    def transform(self, operands: RationalOperands, h: Tensor) -> Tensor:
        """Return the new node states for h [nodes, scenarios, channels]. This is the layer's definition."""
        terms = operands.systems.solve(h, operands.shift_weights)
        if self.is_shared:
            terms = terms.sum(2, keepdim=True)
        if operands.term_weight is None:
            mixed = sum(linear(term) for linear, term in zip(self.lin_terms, terms.unbind(2), strict=True))
        else:
            mixed = apply_weight(terms.flatten(2), operands.term_weight)
        new = self.activation(apply_linear(self.lin_root, h) + mixed)
        return self.norm(new if self.skip is None else self.skip(h) + new)

    def _fused(self, operands: RationalOperands) -> BoundLayer | None:
        is_usual = isinstance(self.activation, nn.SiLU) and isinstance(self.skip, nn.Identity)
        if not (is_usual and can_fuse_layer(operands.systems.graph, self.norm) and self.is_as_shipped()):
            return None
        factor = operands.systems.get_constant_factor()
        if factor is None or operands.term_weight is None:
            return None
        shift_weights = operands.shift_weights[0]
        terms = operands.term_weight.T.repeat(shift_weights.shape[1] // len(self.lin_terms), 1)
        norm = torch.stack([*self.norm.parameters()])
        weights = RationalWeights(self.lin_root.bias.unsqueeze(0), norm, self.lin_root.weight.T, terms)
        return fused_rational(factor, weights, shift_weights)


def activation_named(name: str | None) -> nn.Module:
    try:
        return nn.Identity() if name is None else activation_resolver(name)
    except (ValueError, TypeError) as error:
        raise SettingError(f"activation names a module of torch.nn, such as silu or relu, not {name!r}.") from error
