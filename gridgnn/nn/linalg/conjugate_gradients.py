"""Preconditioned conjugate gradients, for graphs whose factor would fill in too much."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from gridgnn.errors import ConvergenceError
from gridgnn.lanes import WIDTH, aligned
from gridgnn.nn.linalg.adjacency import Adjacency, adjacency_of
from gridgnn.nn.linalg.backend import array, has_kernels, needs_grad
from gridgnn.nn.linalg.iteration_kernels import System, Vectors, fill_system, solve_lanes
from gridgnn.nn.linalg.laplacian import Graphs, degree, laplacian_product
from gridgnn.nn.linalg.threads import shares_of, side_by_side


@dataclass
class ConjugateGradients:
    """The same systems as `Factor`, with positive weights. Autograd can follow `solve` through every iteration."""

    ends: Tensor
    weight: Tensor
    ground: Tensor
    free: Tensor
    graphs: Graphs
    tolerance: float
    max_iterations: int
    iterations: int = 0  # of the last solve

    @torch.compiler.disable  # its loop depends on the values
    def solve(self, rhs: Tensor) -> Tensor:
        """rhs [nodes, channels, systems]. Each graph, channel and system has its own steps and its own stop."""
        takes_kernels = has_kernels(rhs) and rhs.numel() and not needs_grad(rhs, self.weight, self.ground)
        x, self.iterations = self._by_kernels(rhs) if takes_kernels else self._in_torch(rhs)
        if self.iterations > self.max_iterations:
            raise ConvergenceError(
                f"Conjugate gradients did not reach {self.tolerance:g} in {self.max_iterations} iterations. "
                "Raise max_iterations or tau, or use the solver 'factor'."
            )
        return x

    def _in_torch(self, rhs: Tensor) -> tuple[Tensor, int]:
        """Preconditioned by the diagonal, which needs no sequence of rows."""
        weight, ground, free = (tensor.unsqueeze(1) for tensor in (self.weight, self.ground, self.free))
        total, at_nodes = self.graphs.sum, self.graphs.at_nodes
        preconditioner = free / torch.where(free, degree(self.ends, weight, len(rhs)) + ground, 1)
        # Scaled to one, so that a tiny right-hand side, as gradients are, does not underflow when squared.
        scale = at_nodes(self.graphs.max(rhs.detach().abs()).clamp_min(torch.finfo(rhs.dtype).tiny))
        x = torch.zeros_like(rhs)
        residual = rhs * free / scale
        direction = preconditioner * residual
        energy = total(residual * direction)
        goal = self.tolerance**2 * total(residual.square())
        iterations = 0
        while iterations <= self.max_iterations and (is_going := total(residual.square()) > goal).any():
            image = (laplacian_product(self.ends, weight, direction) + ground * direction) * free
            step = at_nodes(is_going * energy / torch.where(is_going, total(direction * image), 1))
            x = x + step * direction
            residual = residual - step * image
            smoothed = preconditioner * residual
            last_energy = energy
            energy = total(residual * smoothed)
            direction = smoothed + at_nodes(is_going * energy / torch.where(is_going, last_energy, 1)) * direction
            iterations += 1
        return x * scale, iterations

    @cached_property
    def _adjacency(self) -> Adjacency:
        return adjacency_of(self.ends, len(self.free))

    @cached_property
    def _systems(self) -> list[System]:
        """The backward pass takes them again."""
        graph = self._adjacency
        rows = len(graph.order)
        lengths = len(graph.neighbours) + 1, rows, rows, rows, len(graph.component_starts) - 1
        systems = []
        for weight, ground, free in zip(array(self.weight.T), array(self.ground.T), array(self.free.T), strict=True):
            systems.append(System(*(np.zeros(length, weight.dtype) for length in lengths)))
            fill_system(graph, weight, ground, free, systems[-1])
        return systems

    def _by_kernels(self, rhs: Tensor) -> tuple[Tensor, int]:
        """Threads share the *groups*: one system's channels, WIDTH at a time."""
        given = array(rhs)
        x = np.empty_like(given)
        graph, systems = self._adjacency, self._systems
        groups = [
            (column, slice(first, first + WIDTH))
            for column in range(len(systems))
            for first in range(0, rhs.shape[1], WIDTH)
        ]
        iterations: list[int] = []

        def solve_groups(first: int, last: int) -> None:
            for column, channels in groups[first:last]:
                vectors = Vectors(*aligned((len(Vectors._fields), len(x)), x.dtype))
                own = given[:, channels, column]
                vectors.residual[:, : own.shape[1]] = own[graph.order]
                iterations.append(solve_lanes(graph, systems[column], vectors, self.tolerance, self.max_iterations))
                x[graph.order, channels, column] = vectors.x[:, : own.shape[1]]

        side_by_side([partial(solve_groups, *share) for share in shares_of(len(groups), rhs.numel())])
        return torch.from_numpy(x), max(iterations)
