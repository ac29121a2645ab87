"""Solves with implicit gradients: the backward pass is one more solve with the same factor."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gridgnn.nn.linalg.backend import needs_grad
from gridgnn.nn.linalg.conjugate_gradients import ConjugateGradients
from gridgnn.nn.linalg.factor import Factor, factorize
from gridgnn.nn.linalg.laplacian import across
from gridgnn.nn.linalg.operators import first_order
from gridgnn.nn.linalg.round_factor import RoundFactor
from gridgnn.nn.linalg.rounds import RoundSchedule
from gridgnn.nn.linalg.schedule import Schedule
from gridgnn.nn.linalg.solvers import CompiledSolver


@dataclass
class Resolvent:
    """(L(weight) + diag(ground))⁻¹ on the free nodes, differentiable in the right-hand side, weight and ground."""

    ends: Tensor  # [2, edges]
    weight: Tensor  # [edges, systems]
    ground: Tensor  # [nodes, systems]
    solver: Factor | RoundFactor | ConjugateGradients | CompiledSolver
    is_unrolled: bool = False  # autograd follows the iterations of conjugate gradients instead

    @classmethod
    def factored(
        cls, schedule: Schedule | RoundSchedule, ends: Tensor, weight: Tensor, ground: Tensor, free: Tensor
    ) -> Resolvent:
        ground = ground.expand_as(free)
        return Resolvent(ends, weight, ground, factorize(schedule, weight, ground, free))

    def __call__(self, rhs: Tensor) -> Tensor:
        """rhs [nodes, channels, systems]."""
        if self.is_unrolled or not needs_grad(rhs, self.weight, self.ground):
            return self.solver.solve(rhs)
        return _ImplicitSolve.apply(rhs, self.weight, self.ground, self.ends, self.solver)


class _ImplicitSolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rhs: Tensor, weight: Tensor, ground: Tensor, ends: Tensor, solver: Any) -> Tensor:
        x = solver.solve(rhs)
        ctx.save_for_backward(x, ends)
        ctx.solver = solver
        return x

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, ends = ctx.saved_tensors
        adjoint = ctx.solver.solve(gradient)
        by_weight = -(across(ends, adjoint) * across(ends, x)).sum(1) if ctx.needs_input_grad[1] else None
        by_ground = -(adjoint * x).sum(1) if ctx.needs_input_grad[2] else None
        return adjoint, by_weight, by_ground, None, None
