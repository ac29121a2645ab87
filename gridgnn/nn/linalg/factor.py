"""LDLᵀ of many grounded Laplacians with one pattern, with systems on the innermost axis.

Eliminating a node is a star-mesh transform: it joins the node's neighbours, and hands them its path to ground.
With positive weights that only ever adds, so float32 stays accurate however small the shift is.
"""

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from gridgnn.caching import CacheOwner
from gridgnn.compiled import kernel
from gridgnn.nn.linalg.backend import array, has_kernels, has_triton
from gridgnn.nn.linalg.laplacian import scatter_sum
from gridgnn.nn.linalg.round_factor import RoundFactor, factorize_by_rounds
from gridgnn.nn.linalg.rounds import RoundSchedule, build_rounds
from gridgnn.nn.linalg.schedule import Level, Schedule


class Factor(CacheOwner):
    """L(weight) + diag(ground) on the free nodes; the others are held at zero. No gradients: see `Resolvent`."""

    def __init__(self, schedule: Schedule, weight: Tensor, ground: Tensor, free: Tensor) -> None:
        """weight [edges, systems]; ground and free [nodes, systems]."""
        self.schedule = schedule
        if has_kernels(weight):
            pattern = schedule.order, schedule.starts, schedule.neighbours, schedule.targets, schedule.edge_entries
            factors = _factor(*pattern, array(weight), array(ground), array(free).view(np.uint8))
            self.multipliers, self.inverse_pivots = map(torch.from_numpy, factors)
            return
        # Both start as the matrix, and are eliminated in place.
        edge_entries = schedule.get_edge_entries(weight.device)
        self.multipliers = scatter_sum(weight.detach(), edge_entries, len(schedule.neighbours) + 1)
        self.inverse_pivots = _own_copy(ground)
        _eliminate_by_levels(schedule.levels(weight.device), self.multipliers, self.inverse_pivots, free)

    def solve(self, rhs: Tensor) -> Tensor:
        """rhs [nodes, channels, systems]."""
        schedule = self.schedule
        if has_kernels(rhs):
            pattern = schedule.order, schedule.starts, schedule.neighbours
            factors = array(self.multipliers), array(self.inverse_pivots)
            return torch.from_numpy(_substitute(*pattern, *factors, array(rhs)))
        x = _own_copy(rhs)
        multipliers = self.multipliers.unsqueeze(1)
        levels = schedule.levels(rhs.device)
        for level in levels:
            x.index_add_(0, level.neighbours, multipliers[level.entries] * x[level.pivots[level.owner]])
        x *= self.inverse_pivots.unsqueeze(1)
        for level in reversed(levels):
            x.index_add_(0, level.pivots[level.owner], multipliers[level.entries] * x[level.neighbours])
        return x


def factorize(schedule: Schedule | RoundSchedule, weight: Tensor, ground: Tensor, free: Tensor) -> Factor | RoundFactor:
    """Select the implementation. Compiled code passes a `RoundSchedule`, which it cannot build itself."""
    if isinstance(schedule, RoundSchedule):
        return factorize_by_rounds(schedule, weight, ground, free)
    if has_triton(weight):
        return factorize_by_rounds(build_rounds(schedule, weight.device), weight, ground, free)
    return Factor(schedule, weight, ground, free)


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _eliminate_by_levels(levels: list[Level], entries: Tensor, ground: Tensor, free: Tensor) -> None:
    for level in levels:
        star, own_ground, is_free = entries[level.entries], ground[level.pivots], free[level.pivots]
        inverse = torch.where(is_free, 1 / own_ground.index_add(0, level.owner, star), 0)
        share = torch.where(is_free, own_ground * inverse, 1)
        multipliers = star * inverse[level.owner]
        ground.index_add_(0, level.neighbours, star * share[level.owner])
        entries.index_add_(0, level.targets, multipliers[level.left] * star[level.right])
        entries[level.entries], ground[level.pivots] = multipliers, inverse


@kernel
def _factor(
    order: Array,
    starts: Array,
    neighbours: Array,
    targets: Array,
    edge_entries: Array,
    weight: Array,
    given_ground: Array,
    free: Array,
) -> tuple[Array, Array]:
    systems = weight.shape[1]
    entries = np.zeros((len(neighbours) + 1, systems), weight.dtype)
    ground = given_ground.copy()
    inverse, share = np.empty(systems, weight.dtype), np.empty(systems, weight.dtype)
    multiplier = np.empty(systems, weight.dtype)
    zero = weight.dtype.type(0)
    one = weight.dtype.type(1)
    for edge, entry in enumerate(edge_entries):
        for s in range(systems):
            entries[entry, s] += weight[edge, s]
    update = 0
    for step, pivot in enumerate(order):
        for s in range(systems):
            inverse[s] = ground[pivot, s]
        for a in range(starts[step], starts[step + 1]):
            for s in range(systems):
                inverse[s] += entries[a, s]
        for s in range(systems):
            reciprocal = one / inverse[s]
            inverse[s] = reciprocal if free[pivot, s] else zero
            share[s] = ground[pivot, s] * reciprocal if free[pivot, s] else one
            ground[pivot, s] = inverse[s]
        for a in range(starts[step], starts[step + 1]):
            for b in range(starts[step], a):  # these already hold their multipliers
                target = targets[update]
                for s in range(systems):
                    multiplier[s] = entries[a, s] * entries[b, s]
                for s in range(systems):
                    entries[target, s] += multiplier[s]
                update += 1
            node = neighbours[a]
            for s in range(systems):
                ground[node, s] += entries[a, s] * share[s]
                entries[a, s] *= inverse[s]
    return entries, ground


@kernel
def _substitute(
    order: Array, starts: Array, neighbours: Array, multipliers: Array, inverse_pivots: Array, rhs: Array
) -> Array:
    x = rhs.copy()
    _, channels, systems = rhs.shape
    row = np.empty((channels, systems), x.dtype)  # apart from x, so that the compiler can vectorise
    for step, pivot in enumerate(order):
        for c in range(channels):
            for s in range(systems):
                row[c, s] = x[pivot, c, s]
        for a in range(starts[step], starts[step + 1]):
            node = neighbours[a]
            for c in range(channels):
                for s in range(systems):
                    x[node, c, s] += multipliers[a, s] * row[c, s]
    for step in range(len(order) - 1, -1, -1):
        pivot = order[step]
        for c in range(channels):
            for s in range(systems):
                row[c, s] = x[pivot, c, s] * inverse_pivots[pivot, s]
        for a in range(starts[step], starts[step + 1]):
            node = neighbours[a]
            for c in range(channels):
                for s in range(systems):
                    row[c, s] += multipliers[a, s] * x[node, c, s]
        for c in range(channels):
            for s in range(systems):
                x[pivot, c, s] = row[c, s]
    return x
