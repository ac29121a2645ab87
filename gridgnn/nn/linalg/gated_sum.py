"""Σ gate·term in one pass over memory."""

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from gridgnn.compiled import kernel
from gridgnn.nn.linalg.backend import array, can_fuse, needs_grad


def gated_sum(gates: Tensor, terms: tuple[Tensor, ...]) -> Tensor:
    """gates [terms, rows, scenarios or 1]; each term [rows, scenarios]."""
    if can_fuse(gates) and not needs_grad(*terms):
        return torch.from_numpy(_gated_sum(array(gates), tuple(map(array, terms))))
    first, *others = gates.unbind()
    total = first * terms[0]
    for gate, term in zip(others, terms[1:], strict=True):
        total = torch.addcmul(total, gate, term)
    return total


def gated_step(state: Tensor, free: Tensor, gates: Tensor, terms: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    """Add the gated sum to the free entries of `state`. Returns the new state, and the step that it took."""
    if can_fuse(gates) and not needs_grad(state, *terms):
        new, step = _gated_step(array(state), array(free).view(np.uint8), array(gates), tuple(map(array, terms)))
        return torch.from_numpy(new), torch.from_numpy(step)
    step = torch.where(free, gated_sum(gates, terms), 0)
    return state + step, step


@kernel
def _sum_row(gates: Array, terms: tuple[Array, ...], row: int, out: Array) -> None:
    gate, term = gates[0, row, 0], terms[0]
    for s in range(out.shape[1]):
        out[row, s] = gate * term[row, s]
    for k in range(1, len(terms)):
        gate, term = gates[k, row, 0], terms[k]
        for s in range(out.shape[1]):
            out[row, s] += gate * term[row, s]


@kernel
def _gated_sum(gates: Array, terms: tuple[Array, ...]) -> Array:
    total = np.empty_like(terms[0])
    for row in range(len(total)):
        _sum_row(gates, terms, row, total)
    return total


@kernel
def _gated_step(state: Array, free: Array, gates: Array, terms: tuple[Array, ...]) -> tuple[Array, Array]:
    new, step = np.empty_like(state), np.empty_like(terms[0])
    for row in range(len(state)):
        _sum_row(gates, terms, row, step)
        for s in range(state.shape[1]):
            value = step[row, s]
            step[row, s] = value = value if free[row, s] else step.dtype.type(0)
            new[row, s] = state[row, s] + value
    return new, step
