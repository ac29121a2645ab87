"""What the fused layers share. *Rows* are [rows, channels / WIDTH, WIDTH] in float32."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor, nn

from gridgnn.compiled import inlined, kernel_keyed_on
from gridgnn.lanes import WIDTH, Lanes, as_lanes, lane_sum, larger, like, smaller
from gridgnn.nn.active_graph import ActiveGraph
from gridgnn.nn.linalg.backend import array, has_kernels
from gridgnn.nn.linalg.operators import first_order
from gridgnn.nn.linalg.threads import shares_of, side_by_side

NORM_EPSILON = 1e-5
fused_kernel = kernel_keyed_on("nn/fused/*.py", "lanes.py")


def can_fuse_rows(weight: Tensor) -> bool:
    """Whether the kernels can take this weight, whose last axis is the channels."""
    is_single = weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_single and weight.shape[-1] % WIDTH == 0 and has_kernels(weight)


def can_fuse_layer(graph: ActiveGraph, norm: nn.Module) -> bool:
    if not (isinstance(norm, nn.LayerNorm) and norm.eps == NORM_EPSILON):
        return False
    is_one_graph = graph.graphs.batch is None and graph.node_on.numel() > 0
    return can_fuse_rows(norm.weight) and graph.node_on.dtype == torch.float32 and is_one_graph


class Kernels(NamedTuple):
    forward: Callable[..., Any]
    backward: Callable[..., Any]


@dataclass
class FusedStep:
    """A layer on one graph as kernels, with the arguments that `FusedLayer` describes."""

    weights: Tensor
    factors: Tensor
    kernels: Kernels
    tables: Any

    def __call__(self, h: Tensor) -> Tensor:
        return FusedLayer.apply(h, self.weights, self.factors, self.kernels, self.tables)


class FusedLayer(torch.autograd.Function):
    """h is [nodes, scenarios, channels], the weights [rows, channels], and the factors [scenarios, any].

    Both kernels take a range of scenarios, the tables, h, the weights and the factors. Then the first takes its
    output, and the second the output's gradient and the three that it fills.
    """

    @staticmethod
    def forward(ctx: Any, h: Tensor, weights: Tensor, factors: Tensor, kernels: Kernels, tables: Any) -> Tensor:
        ctx.save_for_backward(h, weights, factors)
        ctx.kernels, ctx.tables = kernels, tables
        return run_forward(kernels, tables, h, weights, factors)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *run_backward(ctx.kernels, ctx.tables, gradient, *ctx.saved_tensors), None, None


def run_forward(kernels: Kernels, tables: Any, h: Tensor, weights: Tensor, factors: Tensor) -> Tensor:
    new = h.new_empty(h.shape)
    given = tables, _rows(h), _rows(weights), array(factors), _rows(new)
    side_by_side([partial(kernels.forward, share, *given) for share in shares_of(h.shape[1], h.numel())])
    return new


def run_backward(
    kernels: Kernels, tables: Any, gradient: Tensor, h: Tensor, weights: Tensor, factors: Tensor
) -> list[Tensor]:
    shares = shares_of(h.shape[1], h.numel())
    by_h = h.new_empty(h.shape)
    by_factors = h.new_zeros(factors.shape)
    by_weights = h.new_zeros(len(shares), *weights.shape)
    given = tables, _rows(h), _rows(weights), array(factors), _rows(gradient), _rows(by_h)
    sums = zip(shares, _rows(by_weights), strict=True)
    side_by_side([partial(kernels.backward, share, *given, own, array(by_factors)) for share, own in sums])
    return [by_h, by_weights.sum(0), by_factors]


def _rows(tensor: Tensor) -> Array:
    return as_rows(array(tensor))


def as_rows(values: Array) -> Array:
    return values.reshape(*values.shape[:-1], -1, WIDTH)


@fused_kernel
def flat(rows: Array) -> Array:
    return rows.reshape(len(rows), rows.shape[1] * WIDTH)


@fused_kernel
def transposed(rows: Array) -> Array:
    return flat(rows).T.copy().reshape(rows.shape[1] * WIDTH, len(rows) // WIDTH, WIDTH)


@fused_kernel
def add_product(left: Array, right: Array, out: Array) -> None:
    """out += left·right, where `left` is a plain matrix in any layout. Four rows at a time share their loads."""
    weights = as_lanes(right)
    sums = as_lanes(out)
    last = len(out) - 1
    for first in range(0, len(out), 4):
        a = first
        b = min(first + 1, last)
        c = min(first + 2, last)
        d = min(first + 3, last)
        for k in range(sums.shape[1]):
            sum_a, sum_b, sum_c, sum_d = sums[a, k], sums[b, k], sums[c, k], sums[d, k]
            for inner in range(len(weights)):
                weight = weights[inner, k]
                sum_a += left[a, inner] * weight
                sum_b += left[b, inner] * weight
                sum_c += left[c, inner] * weight
                sum_d += left[d, inner] * weight
            sums[a, k], sums[b, k], sums[c, k], sums[d, k] = sum_a, sum_b, sum_c, sum_d


@inlined
def copy_rows(source: Array, target: Array) -> None:
    """Both already seen as lanes. A source of one row fills every row."""
    for i in range(len(target)):
        for k in range(target.shape[1]):
            target[i, k] = source[i if len(source) > 1 else 0, k]


@inlined
def clear(rows: Array) -> None:
    """numba's own `[:] = 0` stores one number at a time."""
    lanes = as_lanes(rows)
    for i in range(len(lanes)):
        for k in range(lanes.shape[1]):
            lanes[i, k] = like(lanes, 0.0)


@inlined
def add_rows(source: Array, total: Array) -> None:
    """Their sum, onto one row."""
    for k in range(len(total)):
        running = total[k]
        for i in range(len(source)):
            running += source[i, k]
        total[k] = running


@inlined
def within(x: float, bound: float) -> float:
    """Clamped, with NaN left as it is."""
    return bound if x > bound else -bound if x < -bound else x


@inlined
def exp_minus_one(x: Any) -> Any:
    """Of lanes or a number within ±20, from the series at a 64th of it. The C library's does not vectorise."""
    small = x * (1 / 64)
    grown = small * (1 + small * (1 / 2 + small * (1 / 6 + small * (1 / 24 + small * (1 / 120)))))
    for _ in range(6):
        grown *= 2 + grown
    return grown


@inlined
def sigmoid(x: Lanes) -> Lanes:
    return 1 / (2 + exp_minus_one(larger(smaller(x, 20.0), -20.0) * -1.0))


@inlined
def standardise(z: Array, inverse_deviation: Array) -> None:
    """In place, each row to a mean of zero and a variance of one. Short loops let rows overlap."""
    share = np.float32(1 / (z.shape[1] * WIDTH))
    for i in range(len(z)):
        total = like(z, 0.0)
        for k in range(z.shape[1]):
            total += z[i, k]
        mean = lane_sum(total) * share
        for k in range(z.shape[1]):
            z[i, k] -= mean
    for i in range(len(z)):
        squares = like(z, 0.0)
        for k in range(z.shape[1]):
            squares += z[i, k] * z[i, k]
        inverse_deviation[i] = lane_sum(squares)
    for i in range(len(z)):
        inverse_deviation[i] = np.float32(1) / np.sqrt(inverse_deviation[i] * share + np.float32(NORM_EPSILON))
    for i in range(len(z)):
        for k in range(z.shape[1]):
            z[i, k] *= inverse_deviation[i]


@inlined
def scale_and_shift(z: Array, norm: Array, out: Array) -> None:
    """`norm` has LayerNorm's weight and its bias."""
    for i in range(len(z)):
        for k in range(z.shape[1]):
            out[i, k] = z[i, k] * norm[0, k] + norm[1, k]


@inlined
def norm_gradients(z: Array, inverse_deviation: Array, norm: Array, gradient: Array, by_norm: Array) -> None:
    """Turns the standardised z into the gradient by what it was made from."""
    share = np.float32(1 / (z.shape[1] * WIDTH))
    for i in range(len(z)):
        total = along = like(z, 0.0)
        for k in range(z.shape[1]):
            by_norm[0, k] += gradient[i, k] * z[i, k]
            by_norm[1, k] += gradient[i, k]
            total += gradient[i, k] * norm[0, k]
            along += gradient[i, k] * norm[0, k] * z[i, k]
        mean, slope = lane_sum(total) * share, lane_sum(along) * share
        for k in range(z.shape[1]):
            z[i, k] = (gradient[i, k] * norm[0, k] - mean - z[i, k] * slope) * inverse_deviation[i]
