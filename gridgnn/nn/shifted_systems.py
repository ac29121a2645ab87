"""The systems A + μ_j·I of a batch's graphs, ready to solve."""

from typing import NamedTuple

import torch
from torch import Tensor

from gridgnn.nn.active_graph import ActiveGraph
from gridgnn.nn.linalg.backend import at_least_single, needs_grad
from gridgnn.nn.linalg.conjugate_gradients import ConjugateGradients
from gridgnn.nn.linalg.factor import Factor
from gridgnn.nn.linalg.rational import RUNGS, RUNGS_PER_DECADE
from gridgnn.nn.linalg.resolvent import Resolvent


class Spectrum(NamedTuple):
    """Bounds on the eigenvalues of A, and the tabulated fit that covers them."""

    lowest: Tensor  # [graphs, scenarios], as are the next two
    highest: Tensor
    table_row: Tensor
    centre: Tensor  # [graphs, scenarios, 1] the geometric mean of that fit's range

    @classmethod
    def from_bounds(cls, lowest: Tensor, highest: Tensor) -> Spectrum:
        decades = torch.log10(highest.detach() / lowest).nan_to_num(0.0)
        condition_bin = (RUNGS_PER_DECADE * decades).ceil().clamp(1, RUNGS)
        centre = highest / 10 ** (condition_bin / RUNGS_PER_DECADE / 2)
        return Spectrum(lowest, highest, condition_bin.long() - 1, centre.unsqueeze(-1))


class ShiftedSystems(NamedTuple):
    graph: ActiveGraph
    lambda_max: Tensor  # [graphs, scenarios]
    spectrum: Spectrum
    resolvents: list[Resolvent]  # one for each shift, or one whose systems are each scenario's shifts in turn
    unshifted: Resolvent | None  # what bounded the spectrum from below

    def solve(self, x: Tensor, weights: Tensor) -> Tensor:
        """Return w_j·(A + μ_j·I)⁻¹·x as [nodes, scenarios, shifts, channels].

        Args:
            x: [nodes, scenarios, channels].
            weights: w_j, as [graphs, scenarios, shifts].
        """
        rhs = at_least_single(x).unsqueeze(2) * self.graph.graphs.at_nodes(weights).unsqueeze(-1)
        terms = []
        for resolvent, part in zip(self.resolvents, rhs.chunk(len(self.resolvents), dim=2), strict=True):
            terms.append(resolvent(part.flatten(1, 2).transpose(1, 2)).transpose(1, 2).reshape(part.shape))
        return (terms[0] if len(terms) == 1 else torch.cat(terms, dim=2)).to(x.dtype)

    def get_constant_factor(self) -> Factor | None:
        """Return the CPU factor of all shifts, unless there is none or its systems take a gradient."""
        resolvent = self.resolvents[0]
        if isinstance(resolvent.solver, Factor) and not needs_grad(resolvent.weight, resolvent.ground):
            return resolvent.solver
        return None

    def list_iterative_solvers(self) -> list[ConjugateGradients]:
        resolvents = self.resolvents if self.unshifted is None else [self.unshifted, *self.resolvents]
        return [resolvent.solver for resolvent in resolvents if isinstance(resolvent.solver, ConjugateGradients)]
