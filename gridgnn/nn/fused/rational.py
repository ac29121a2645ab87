"""h ← LayerNorm(h + SiLU(h·W_0 + Σ w_j·(A + μ_j·I)⁻¹·h·W_j)), for factored systems that take no gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from gridgnn.caching import derived
from gridgnn.compiled import inlined
from gridgnn.lanes import WIDTH, as_lanes, lane_sum, like
from gridgnn.nn.fused import rows
from gridgnn.nn.fused.rows import FusedStep, Kernels, add_product, copy_rows, flat, fused_kernel, transposed
from gridgnn.nn.linalg.backend import array
from gridgnn.nn.linalg.factor import Factor


class RationalWeights(NamedTuple):
    """Each [rows, channels], with a matrix's inputs as its rows. Tensors outside the kernels, and *rows* inside."""

    bias: Any  # 1 row
    norm: Any  # 2 rows
    root: Any
    terms: Any  # each W_j in turn


class _Tables(NamedTuple):
    order: Array
    starts: Array
    neighbours: Array
    multipliers: Array  # [scenarios, shifts, entries]
    inverse_pivots: Array  # [scenarios, shifts, nodes]

    def take(self, scenarios: slice) -> _Tables:
        return self._replace(multipliers=self.multipliers[scenarios], inverse_pivots=self.inverse_pivots[scenarios])


class _Work(NamedTuple):
    """One scenario's. All but the last are rows by node."""

    x: Array
    mixed: Array
    z: Array
    terms: Array  # each shift's channels in turn
    inverse_deviation: Array


def fused_rational(factor: Factor, weights: RationalWeights, shift_weights: Tensor) -> Callable[..., Tensor]:
    """`shift_weights` is [scenarios, shifts], and the systems of `factor` are in that order."""
    tables = _build_tables(factor, len(shift_weights))
    return FusedStep(torch.cat(weights), shift_weights, Kernels(_forward, _backward), tables)


@derived
def _build_tables(factor: Factor, scenario_count: int) -> _Tables:
    schedule = factor.schedule
    pattern = (values.astype(np.uint32) for values in (schedule.order, schedule.starts, schedule.neighbours))
    factors = (
        array(values.T.unflatten(0, (scenario_count, -1))) for values in (factor.multipliers, factor.inverse_pivots)
    )
    return _Tables(*pattern, *factors)


@fused_kernel
def _unpacked(w: Array) -> RationalWeights:
    first_term = 3 + w.shape[1] * WIDTH
    return RationalWeights(w[:1], w[1:3], w[3:first_term], w[first_term:])


@fused_kernel
def _new_work(h: Array, shifts: int) -> _Work:
    r = np.empty((3, len(h), h.shape[2], WIDTH), h.dtype)
    return _Work(r[0], r[1], r[2], np.empty((len(h), shifts * h.shape[2], WIDTH), h.dtype), np.empty(len(h), h.dtype))


@inlined
def _substitute(tables: _Tables, s: int, x: Array) -> None:
    """In place, on lanes [nodes, shifts × channels]."""
    per_shift = x.shape[1] // tables.multipliers.shape[1]
    for k in range(x.shape[1]):
        multipliers, inverse_pivots = tables.multipliers[s, k // per_shift], tables.inverse_pivots[s, k // per_shift]
        for step in range(len(x)):
            own = x[tables.order[step], k]
            for entry in range(tables.starts[step], tables.starts[step + 1]):
                x[tables.neighbours[entry], k] += multipliers[entry] * own
        for step in range(len(x) - 1, -1, -1):
            pivot = tables.order[step]
            own = x[pivot, k] * inverse_pivots[pivot]
            for entry in range(tables.starts[step], tables.starts[step + 1]):
                own += multipliers[entry] * x[tables.neighbours[entry], k]
            x[pivot, k] = own


@fused_kernel
def _one_scenario(tables: _Tables, h: Array, w: RationalWeights, shift_weights: Array, s: int, work: _Work) -> None:
    """Up to the standardised z."""
    x, mixed, z, terms = as_lanes(work.x), as_lanes(work.mixed), as_lanes(work.z), as_lanes(work.terms)
    copy_rows(as_lanes(h)[:, s], x)
    for shift in range(shift_weights.shape[1]):
        for k in range(x.shape[1]):
            for i in range(len(x)):
                terms[i, shift * x.shape[1] + k] = shift_weights[s, shift] * x[i, k]
    _substitute(tables, s, terms)
    copy_rows(as_lanes(w.bias), mixed)
    add_product(flat(work.x), w.root, work.mixed)
    add_product(flat(work.terms), w.terms, work.mixed)
    for k in range(x.shape[1]):
        for i in range(len(x)):
            z[i, k] = x[i, k] + mixed[i, k] * rows.sigmoid(mixed[i, k])
    rows.standardise(z, work.inverse_deviation)


@fused_kernel
def _forward(
    scenarios: tuple[int, int], tables: _Tables, h: Array, weights: Array, shift_weights: Array, new: Array
) -> None:
    w = _unpacked(weights)
    work = _new_work(h, shift_weights.shape[1])
    for s in range(*scenarios):
        _one_scenario(tables, h, w, shift_weights, s, work)
        rows.scale_and_shift(as_lanes(work.z), as_lanes(w.norm), as_lanes(new)[:, s])


@fused_kernel
def _backward(
    scenarios: tuple[int, int],
    tables: _Tables,
    h: Array,
    weights: Array,
    shift_weights: Array,
    gradient: Array,
    by_h: Array,
    by_weights: Array,
    by_shift_weights: Array,
) -> None:
    """Each of the work's rows becomes its own gradient. The systems are symmetric, so the same solves serve."""
    w = _unpacked(weights)
    by_w = _unpacked(by_weights)
    work = _new_work(h, shift_weights.shape[1])
    back_root, back_terms = transposed(w.root), transposed(w.terms)
    for s in range(*scenarios):
        _one_scenario(tables, h, w, shift_weights, s, work)
        x, mixed, by_x, terms = as_lanes(work.x), as_lanes(work.mixed), as_lanes(work.z), as_lanes(work.terms)
        norms = as_lanes(w.norm), as_lanes(gradient)[:, s], as_lanes(by_w.norm)
        rows.norm_gradients(by_x, work.inverse_deviation, *norms)
        for k in range(x.shape[1]):
            for i in range(len(x)):
                open_share = rows.sigmoid(mixed[i, k])
                mixed[i, k] = by_x[i, k] * open_share * (1 + mixed[i, k] * (1 - open_share))
        rows.add_rows(mixed, as_lanes(by_w.bias)[0])
        add_product(flat(work.x).T, work.mixed, by_w.root)
        add_product(flat(work.terms).T, work.mixed, by_w.terms)
        add_product(flat(work.mixed), back_root, work.z)
        rows.clear(work.terms)
        add_product(flat(work.mixed), back_terms, work.terms)
        _substitute(tables, s, terms)
        for shift in range(shift_weights.shape[1]):
            total = like(x, 0.0)
            for k in range(x.shape[1]):
                for i in range(len(x)):
                    total += terms[i, shift * x.shape[1] + k] * x[i, k]
                    by_x[i, k] += shift_weights[s, shift] * terms[i, shift * x.shape[1] + k]
            by_shift_weights[s, shift] = lane_sum(total)
        copy_rows(by_x, as_lanes(by_h)[:, s])
