"""The operator A^-exponent as a short sum of shifted solves, where A = L + τI."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from gridgnn.errors import require, require_positive
from gridgnn.nn.active_graph import ActiveGraph, per_scenario
from gridgnn.nn.linalg.backend import at_least_single
from gridgnn.nn.linalg.conjugate_gradients import ConjugateGradients
from gridgnn.nn.linalg.rational import EXPONENT_KNOTS, fit_table
from gridgnn.nn.linalg.resolvent import Resolvent
from gridgnn.nn.linalg.rounds import RoundSchedule
from gridgnn.nn.linalg.schedule import Schedule
from gridgnn.nn.linalg.solvers import CompiledSolver, Method, check_weights
from gridgnn.nn.shifted_systems import ShiftedSystems, Spectrum

POWER_ITERATIONS = 10
MAX_SHIFTS = 32
_HEADROOM = 4 / 3  # power iteration approaches λmax from below
_SOFTPLUS_OF_ONE = math.log(math.e - 1)


class FractionalFilter(nn.Module):
    """Σ w_j·(A + μ_j·I)⁻¹ ≈ A^-exponent, with positive shifts μ_j and weights w_j fitted to each graph's spectrum.

    The idea derives from arXiv:2608.01932.

    Args:
        shifts: Their number, m.
        exponent: Between 0 and 1. A larger one reaches further.
        tau: What makes A positive definite.
        learn_exponent: Learn it through a sigmoid. The fitted weights follow it.
        learn_shifts: Learn a positive factor on each shift.
        learn_weights: Learn a positive factor on each weight.
        shift_range: The first and last shift as multiples of λmax. Default: across each graph's own spectrum.
        solver: `auto` factorises unless the factor would fill in too much, and then takes `cg`.
        gradient: `unrolled` differentiates through every iteration of `cg`.
        tolerance: The relative residual at which `cg` stops.
        max_iterations: Beyond these, `cg` raises a `ConvergenceError`.
    """

    shift_table: Tensor
    weight_table: Tensor

    def __init__(
        self,
        shifts: int = 4,
        exponent: float = 0.5,
        tau: float = 1e-3,
        learn_exponent: bool = False,
        learn_shifts: bool = False,
        learn_weights: bool = False,
        shift_range: tuple[float, float] | None = None,
        solver: Literal["auto", "factor", "cg"] = "auto",
        gradient: Literal["implicit", "unrolled"] = "implicit",
        tolerance: float = 1e-5,
        max_iterations: int = 5000,
    ) -> None:
        super().__init__()
        require(1 <= shifts <= MAX_SHIFTS, f"shifts must be between 1 and {MAX_SHIFTS}, not {shifts}.")
        require(0 < exponent < 1, f"exponent must be between 0 and 1, not {exponent}.")
        require_positive(tau=tau, tolerance=tolerance, max_iterations=max_iterations)
        require(shift_range is None or 0 < shift_range[0] <= shift_range[1], "shift_range must be positive and rise.")
        require(solver in ("auto", "factor", "cg"), f"solver is 'auto', 'factor' or 'cg', not {solver!r}.")
        require(gradient in ("implicit", "unrolled"), f"gradient is 'implicit' or 'unrolled', not {gradient!r}.")
        require((solver, gradient) != ("factor", "unrolled"), "Only the solver 'cg' has iterations to unroll.")
        self.tau, self.gradient, self.initial_exponent = tau, gradient, exponent
        self.method = Method("cg" if gradient == "unrolled" else solver, tolerance, max_iterations)
        self.raw_exponent = nn.Parameter(torch.empty(()), requires_grad=learn_exponent)
        self.raw_shift_factors = nn.Parameter(torch.empty(shifts), requires_grad=learn_shifts)
        self.raw_weight_factors = nn.Parameter(torch.empty(shifts), requires_grad=learn_weights)
        relative = None if shift_range is None else (shift_range[0] / _HEADROOM, shift_range[1] / _HEADROOM)
        for name, table in zip(("shift_table", "weight_table"), fit_table(shifts, relative), strict=True):
            # As bits, which `.half()` leaves alone: the values span more than its range.
            self.register_buffer(name, torch.tensor(table, dtype=torch.float32).view(torch.int32), persistent=False)
        self.lambda_max: Tensor | None = None
        self._spectrum: tuple[Tensor, Tensor] | None = None
        self._iterative: list[ConjugateGradients] = []
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.raw_exponent, math.log(self.initial_exponent / (1 - self.initial_exponent)))
        nn.init.constant_(self.raw_shift_factors, _SOFTPLUS_OF_ONE)
        nn.init.constant_(self.raw_weight_factors, _SOFTPLUS_OF_ONE)

    def extra_repr(self) -> str:
        start = f"shifts={len(self.raw_shift_factors)}, exponent={self.initial_exponent}"
        return f"{start}, tau={self.tau}, solver={self.method.solver!r}"

    @property
    def iterations(self) -> list[int]:
        """What each solve of the last call took, if it used conjugate gradients."""
        return [solver.iterations for solver in self._iterative]

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_iterative": []}  # solvers may hold tensors of an autograd graph

    def forward(
        self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None, grounded: Tensor | None = None
    ) -> Tensor:
        """The operator alone, on x [nodes, channels] of one graph."""
        systems = self.prepare_systems(ActiveGraph.of(x, edge_index), edge_weight, grounded)
        self.record(systems)
        return systems.solve(x.unsqueeze(1), self.compute_weights(systems.spectrum)).sum(2).squeeze(1)

    def prepare_systems(
        self,
        graph: ActiveGraph,
        edge_weight: Tensor | None = None,
        grounded: Tensor | None = None,
        lambda_max: Tensor | float | None = None,
        schedule: Schedule | RoundSchedule | None = None,
    ) -> ShiftedSystems:
        """Bound each graph's spectrum, choose its shifts, and factorize.

        Filters with equal shifts can share the result. A caller that passes the graph's `schedule` also guarantees
        that no `edge_weight` is negative.
        """
        nodes, scenarios = graph.node_on.shape
        free = graph.node_on > 0
        weight = graph.edge_on
        if edge_weight is not None:
            weight = torch.where(weight > 0, per_scenario(edge_weight, len(weight), scenarios, "edge_weight"), 0)
            weight = weight.to(graph.edge_on.dtype)
        if grounded is not None:
            free = free & ~per_scenario(grounded.bool(), nodes, scenarios, "grounded")
        if schedule is None and not torch.compiler.is_compiling():
            check_weights(weight)
            schedule = self.method.schedule(graph.edge_index, nodes)
        if self.method.solver == "cg":
            schedule = None

        half = weight / 2  # each edge stands in both directions
        lambda_max = graph.lambda_max(POWER_ITERATIONS, weight) if lambda_max is None else graph.per_graph(lambda_max)
        lowest = torch.full_like(lambda_max, self.tau)
        unshifted = None
        if grounded is not None:
            with torch.no_grad():  # A⁻¹ is non-negative, so its largest row sum bounds its norm
                unshifted = self._build_resolvent(graph, half.detach(), half.new_zeros(()), free, schedule)
                row_sums = unshifted(half.new_ones(nodes, 1, scenarios))[:, 0]
                lowest = 1 / graph.graphs.max(row_sums).clamp_min(1e-12)
        spectrum = Spectrum.from_bounds(lowest, _HEADROOM * (lambda_max + self.tau))
        shifts = graph.graphs.at_nodes(self._compute_shifts(spectrum))
        if schedule is None:  # conjugate gradients need fewer iterations for larger shifts, so each runs on its own
            shifted = [self._build_resolvent(graph, half, shift, free, None) for shift in shifts.unbind(-1)]
        else:
            half, free = (values.unsqueeze(-1).expand(-1, -1, shifts.shape[-1]).flatten(1) for values in (half, free))
            shifted = [self._build_resolvent(graph, half, shifts.flatten(1), free, schedule)]
        return ShiftedSystems(graph, lambda_max.detach(), spectrum, shifted, unshifted)

    def record(self, systems: ShiftedSystems) -> None:
        """Keep what `lambda_max`, `iterations` and `regularisation` report."""
        self.lambda_max = systems.lambda_max
        self._spectrum = systems.spectrum.lowest.detach(), systems.spectrum.highest.detach()
        self._iterative = systems.list_iterative_solvers()

    def fitted(self, lowest: Tensor, highest: Tensor) -> tuple[Tensor, Tensor]:
        """Shifts and weights, each […, m], for spectra of A within these bounds."""
        spectrum = Spectrum.from_bounds(lowest, highest)
        return self._compute_shifts(spectrum), self.compute_weights(spectrum)

    def _compute_shifts(self, spectrum: Spectrum) -> Tensor:
        shifts = self.shift_table.view(torch.float32)[spectrum.table_row]
        return shifts * spectrum.centre * nn.functional.softplus(self.raw_shift_factors)

    def compute_weights(self, spectrum: Spectrum) -> Tensor:
        """Return the weights […, m] at the present exponent, interpolated linearly between the table's knots."""
        exponent = torch.sigmoid(at_least_single(self.raw_exponent))
        position = exponent * EXPONENT_KNOTS + 0.5
        knot = position.detach().nan_to_num(0.0).long().view(1)
        table, row = self.weight_table.view(torch.float32), spectrum.table_row.unsqueeze(-1)
        below, above = table[row, knot].squeeze(-2), table[row, knot + 1].squeeze(-2)
        weights = below + (position - knot) * (above - below)
        return weights * spectrum.centre ** (1 - exponent) * nn.functional.softplus(self.raw_weight_factors)

    def regularisation(self) -> Tensor:
        """The mean squared relative error against λ^-exponent, at frequencies that the fit did not use.

        Add it to the loss to hold learned shifts and weights to a fractional power. It covers the last call's graphs.
        """
        require(self._spectrum is not None, "Call the layer before asking for its regularisation.")
        assert self._spectrum is not None
        lowest, highest = (bound.flatten().unsqueeze(1) for bound in self._spectrum)
        lowest = torch.minimum(lowest, highest)
        frequencies = lowest * (highest / lowest) ** torch.linspace(0.013, 0.987, 23, device=lowest.device)
        shifts, weights = self.fitted(lowest, highest)
        approximation = (weights / (frequencies.unsqueeze(-1) + shifts)).sum(-1)
        return (approximation * frequencies ** torch.sigmoid(self.raw_exponent) - 1).square().mean()

    def _build_resolvent(
        self, graph: ActiveGraph, weight: Tensor, shift: Tensor, free: Tensor, schedule: Schedule | RoundSchedule | None
    ) -> Resolvent:
        ends, ground = graph.edge_index, (shift + self.tau).expand_as(free)
        if schedule is None and torch.compiler.is_compiling() and self.gradient == "implicit":
            system = ends, weight.detach(), ground.detach(), free, graph.graphs.batch
            return Resolvent(ends, weight, ground, CompiledSolver(self.method, *system))
        solver = self.method.ready(schedule, ends, weight, ground, free, graph.graphs)
        return Resolvent(ends, weight, ground, solver, is_unrolled=self.gradient == "unrolled")
