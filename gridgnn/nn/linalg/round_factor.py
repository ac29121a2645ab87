"""`Factor` by rounds of updates: the form that runs on a GPU, and under `torch.compile` on any device."""

from typing import NamedTuple

import torch
from numpy import ndarray as Array
from torch import Tensor

from gridgnn.compiled import kernel
from gridgnn.nn.linalg.backend import has_triton
from gridgnn.nn.linalg.laplacian import scatter_sum
from gridgnn.nn.linalg.rounds import RoundSchedule

_FIXED_GROUND = 2.0**80  # a path to ground that holds a node at zero to rounding, and is finite in float32


class RoundFactor(NamedTuple):
    schedule: RoundSchedule
    multipliers: Tensor  # [entries, systems]
    inverse_pivots: Tensor  # [nodes, systems]

    def solve(self, rhs: Tensor) -> Tensor:
        """Solve for rhs [nodes, channels, systems]. It is fastest if the channels are contiguous."""
        x = rhs.detach().transpose(1, 2).clone(memory_format=torch.contiguous_format)
        _substitute(x, self.multipliers, self.inverse_pivots, self.schedule.forward, self.schedule.backward)
        return x.transpose(1, 2)


def factorize_by_rounds(schedule: RoundSchedule, weight: Tensor, ground: Tensor, free: Tensor) -> RoundFactor:
    """Factorize the systems that `Factor` describes."""
    entry_count = len(schedule.entry_pivots)
    entries = scatter_sum(weight.detach(), schedule.edge_entries, entry_count + 1)
    ground = torch.where(free, ground.detach(), _FIXED_GROUND)
    values = torch.cat([entries, ground, torch.zeros_like(ground), torch.ones_like(entries[:1])]).contiguous()
    _eliminate(values, schedule.factorization)
    inverse_pivots = torch.where(free, 1 / values[-len(free) - 1 : -1], 0)
    return RoundFactor(schedule, values[:entry_count] * inverse_pivots[schedule.entry_pivots], inverse_pivots)


@torch.library.custom_op("gridgnn::eliminate_", mutates_args=("values",))
def _eliminate(values: Tensor, rounds: Tensor) -> None:
    assert values.is_contiguous()
    if has_triton(values):
        from gridgnn.nn.linalg.factor_triton import launch_elimination

        launch_elimination(values, rounds)
    else:
        _eliminate_serially(values.numpy(), rounds.numpy())


@torch.library.custom_op("gridgnn::substitute_", mutates_args=("x",))
def _substitute(x: Tensor, multipliers: Tensor, inverse_pivots: Tensor, forward: Tensor, backward: Tensor) -> None:
    assert x.is_contiguous()
    multipliers, inverse_pivots = multipliers.contiguous(), inverse_pivots.contiguous()
    if has_triton(x):
        from gridgnn.nn.linalg.factor_triton import launch_substitution

        launch_substitution(x, multipliers, inverse_pivots, forward, backward)
    else:
        _substitute_serially(x.numpy(), multipliers.numpy(), forward.numpy())
        x *= inverse_pivots.unsqueeze(-1)
        _substitute_serially(x.numpy(), multipliers.numpy(), backward.numpy())


@kernel
def _eliminate_serially(values: Array, rounds: Array) -> None:
    for updates in rounds:
        for slot in range(updates.shape[1]):
            target, left, right, pivot = updates[:, slot]
            if target >= 0:
                for s in range(values.shape[1]):
                    values[target, s] += values[left, s] * (values[right, s] / values[pivot, s])


@kernel
def _substitute_serially(x: Array, multipliers: Array, rounds: Array) -> None:
    for updates in rounds:
        for slot in range(updates.shape[1]):
            target, source, entry = updates[:, slot]
            if target >= 0:
                for s in range(x.shape[1]):
                    for c in range(x.shape[2]):
                        x[target, s, c] += multipliers[entry, s] * x[source, s, c]
