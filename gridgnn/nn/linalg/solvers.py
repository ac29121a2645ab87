"""The choice of a solver for a grounded Laplacian, which depends on the graph, and so hides from `torch.compile`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gridgnn.errors import require
from gridgnn.nn.linalg.conjugate_gradients import ConjugateGradients
from gridgnn.nn.linalg.factor import Factor, factorize
from gridgnn.nn.linalg.laplacian import Graphs
from gridgnn.nn.linalg.operators import empty_as
from gridgnn.nn.linalg.round_factor import RoundFactor
from gridgnn.nn.linalg.rounds import RoundSchedule
from gridgnn.nn.linalg.schedule import Schedule, analyse


@dataclass(frozen=True)
class Method:
    """`FractionalFilter` documents the fields."""

    solver: str
    tolerance: float
    max_iterations: int

    def schedule(self, ends: Tensor, nodes: int) -> Schedule | None:
        """None stands for conjugate gradients."""
        return None if self.solver == "cg" or not nodes else analyse(ends, nodes, any_fill=self.solver == "factor")

    def ready(
        self,
        schedule: Schedule | RoundSchedule | None,
        ends: Tensor,
        weight: Tensor,
        ground: Tensor,
        free: Tensor,
        graphs: Graphs,
    ) -> Factor | RoundFactor | ConjugateGradients:
        if schedule is not None:
            return factorize(schedule, weight, ground, free)
        return ConjugateGradients(ends, weight, ground, free, graphs, self.tolerance, self.max_iterations)


def check_weights(weight: Tensor) -> None:
    """Reject negative weights. On a GPU this synchronizes, as the analysis of a caller's graph does anyway."""
    require((weight >= 0).all(), "edge_weight must not be negative or NaN: A^-exponent would not exist.")


@dataclass(frozen=True)
class CompiledSolver:
    """Each solve is one custom operator, which chooses and prepares its solver anew."""

    method: Method
    ends: Tensor
    weight: Tensor
    ground: Tensor
    free: Tensor
    batch: Tensor | None

    def solve(self, rhs: Tensor) -> Tensor:
        method = self.method
        system = (self.ends, self.weight, self.ground, self.free, self.batch)
        return _solve(rhs, *system, method.solver, method.tolerance, method.max_iterations)


@torch.library.custom_op("gridgnn::solve", mutates_args=())
def _solve(
    rhs: Tensor,
    ends: Tensor,
    weight: Tensor,
    ground: Tensor,
    free: Tensor,
    batch: Tensor | None,
    solver: str,
    tolerance: float,
    max_iterations: int,
) -> Tensor:
    check_weights(weight)
    method = Method(solver, tolerance, max_iterations)
    ready = method.ready(method.schedule(ends, len(rhs)), ends, weight, ground, free, Graphs.of(batch))
    return ready.solve(rhs).contiguous()


_solve.register_fake(lambda rhs, *_: empty_as(rhs))
