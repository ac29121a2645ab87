"""h ← LayerNorm(h + g·W_m·m + α·W_c·(h̄ − h)). An open gate and a zero α make it the residual layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from gridgnn.caching import derived
from gridgnn.compiled import inlined
from gridgnn.lanes import WIDTH, Lanes, as_lanes, lane_sum, like, where
from gridgnn.nn.active_graph import ActiveGraph
from gridgnn.nn.fused import rows
from gridgnn.nn.fused.rows import FusedStep, Kernels, add_product, copy_rows, flat, fused_kernel, transposed
from gridgnn.nn.linalg.backend import array, check_nodes
from gridgnn.nn.linalg.operators import operator


class MessageWeights(NamedTuple):
    """Each [rows, channels], with a matrix's inputs as its rows. Tensors outside the kernels, and *rows* inside."""

    target: Any
    source: Any
    update: Any  # W_m, with φ's last map
    consensus: Any
    target_bias: Any  # 1 row
    gate: Any  # 3 rows: on h, on φ's hidden layer, and one that sums to the bias
    norm: Any  # 2 rows
    edge: Any


class _Tables(NamedTuple):
    edge_index: Array  # unsigned, which spares numba a check for negative indices
    edge_on: Array  # [scenarios, edges]
    node_on: Array  # [scenarios, nodes]
    edge_attr: Array  # [scenarios or 1, edges, features]

    def take(self, scenarios: slice) -> _Tables:
        edge_attr = self.edge_attr[scenarios] if len(self.edge_attr) > 1 else self.edge_attr
        return _Tables(self.edge_index, self.edge_on[scenarios], self.node_on[scenarios], edge_attr)


class _Work(NamedTuple):
    """One scenario's. All but the last three are rows by node."""

    x: Array
    target: Array
    source: Array
    hidden: Array
    update: Array
    spread: Array  # h̄ − h
    z: Array
    gate: Array
    inverse_deviation: Array
    by_edge: Array  # rows by edge


def fused_messages(
    graph: ActiveGraph, edge_attr: Tensor, weights: MessageWeights, alpha: Tensor
) -> Callable[..., Tensor]:
    """edge_attr is [edges, scenarios or 1, features], and α [scenarios]."""
    packed = torch.cat(weights)
    factors = alpha.unsqueeze(1).contiguous()
    if torch.compiler.is_compiling():
        return lambda h: _layer_operator(h, packed, factors, graph.edge_index, graph.edge_on, graph.node_on, edge_attr)
    return FusedStep(packed, factors, _KERNELS, _get_shared_tables(graph, edge_attr))


@derived
def _get_shared_tables(graph: ActiveGraph, edge_attr: Tensor) -> _Tables:
    """The layers of a stack have the same graph and attributes."""
    return _tables(graph.edge_index, graph.edge_on, graph.node_on, edge_attr)


def _tables(edge_index: Tensor, edge_on: Tensor, node_on: Tensor, edge_attr: Tensor) -> _Tables:
    check_nodes(edge_index, len(node_on))
    by_scenario = (array(tensor.transpose(0, 1)) for tensor in (edge_on, node_on, edge_attr.float()))
    return _Tables(array(edge_index).astype(np.uint32), *by_scenario)


@fused_kernel
def _unpacked(w: Array) -> MessageWeights:
    c = w.shape[1] * WIDTH
    rest = w[4 * c :]
    return MessageWeights(
        w[:c], w[c : 2 * c], w[2 * c : 3 * c], w[3 * c : 4 * c], rest[:1], rest[1:4], rest[4:6], rest[6:]
    )


@fused_kernel
def _new_work(tables: _Tables, h: Array) -> _Work:
    r, scalars = np.empty((7, len(h), h.shape[2], WIDTH), h.dtype), np.empty((2, len(h)), h.dtype)
    by_edge = np.empty((tables.edge_index.shape[1], h.shape[2], WIDTH), h.dtype)
    return _Work(r[0], r[1], r[2], r[3], r[4], r[5], r[6], scalars[0], scalars[1], by_edge)


@fused_kernel
def _edge_attr(tables: _Tables, s: int) -> Array:
    return tables.edge_attr[s if len(tables.edge_attr) > 1 else 0]


@inlined
def _active_share(tables: _Tables, s: int) -> np.float32:
    count = np.float32(0)
    for on in tables.node_on[s]:
        count += on
    return np.float32(1) / max(count, np.float32(1))


@inlined
def _positive_part(value: Lanes, passed: Lanes) -> Lanes:
    return where(value <= 0, 0.0, passed)


@fused_kernel
def _one_scenario(tables: _Tables, h: Array, w: MessageWeights, alpha: float, s: int, work: _Work) -> None:
    """Up to the standardised z. `by_edge` is left with φ's hidden layer in front of its ReLU."""
    x, target, source, hidden = as_lanes(work.x), as_lanes(work.target), as_lanes(work.source), as_lanes(work.hidden)
    update, spread, z, by_edge = as_lanes(work.update), as_lanes(work.spread), as_lanes(work.z), as_lanes(work.by_edge)
    copy_rows(as_lanes(h)[:, s], x)
    copy_rows(as_lanes(w.target_bias), target)
    for cleared in (work.source, work.hidden, work.update, work.z, work.by_edge):
        rows.clear(cleared)
    add_product(flat(work.x), w.target, work.target)
    add_product(flat(work.x), w.source, work.source)
    add_product(_edge_attr(tables, s), w.edge, work.by_edge)
    for k in range(x.shape[1]):
        for edge in range(len(by_edge)):
            sender, receiver = tables.edge_index[0, edge], tables.edge_index[1, edge]
            value = target[receiver, k] + source[sender, k] + by_edge[edge, k]
            by_edge[edge, k] = value = value if tables.edge_on[s, edge] else like(x, 0.0)
            hidden[receiver, k] += _positive_part(value, value)
        total = like(x, 0.0)
        for i in range(len(x)):
            total += tables.node_on[s, i] * x[i, k]
        mean = total * _active_share(tables, s)
        for i in range(len(x)):
            spread[i, k] = mean - x[i, k]
    add_product(flat(work.hidden), w.update, work.update)
    add_product(flat(work.spread), w.consensus, work.z)
    gate = as_lanes(w.gate)
    for i in range(len(x)):
        total = like(x, 0.0)
        for k in range(x.shape[1]):
            total += gate[0, k] * x[i, k] + gate[1, k] * hidden[i, k] + gate[2, k]
        work.gate[i] = lane_sum(total)
    for i in range(len(x)):
        work.gate[i] = 1 / (2 + rows.exp_minus_one(-rows.within(work.gate[i], 20.0)))
    for i in range(len(x)):
        for k in range(x.shape[1]):
            z[i, k] = x[i, k] + alpha * z[i, k] + work.gate[i] * update[i, k]
    rows.standardise(z, work.inverse_deviation)


@fused_kernel
def _forward(scenarios: tuple[int, int], tables: _Tables, h: Array, weights: Array, alpha: Array, new: Array) -> None:
    w = _unpacked(weights)
    work = _new_work(tables, h)
    for s in range(*scenarios):
        _one_scenario(tables, h, w, alpha[s, 0], s, work)
        rows.scale_and_shift(as_lanes(work.z), as_lanes(w.norm), as_lanes(new)[:, s])


@fused_kernel
def _backward(
    scenarios: tuple[int, int],
    tables: _Tables,
    h: Array,
    weights: Array,
    alpha: Array,
    gradient: Array,
    by_h: Array,
    by_weights: Array,
    by_alpha: Array,
) -> None:
    """Each of the work's rows becomes its own gradient, once its value is no longer needed."""
    w = _unpacked(weights)
    by_w = _unpacked(by_weights)
    work = _new_work(tables, h)
    back = transposed(w.target), transposed(w.source), transposed(w.update), transposed(w.consensus)
    by_hidden = np.empty_like(work.x)
    for s in range(*scenarios):
        _one_scenario(tables, h, w, alpha[s, 0], s, work)
        norms = as_lanes(w.norm), as_lanes(gradient)[:, s], as_lanes(by_w.norm)
        rows.norm_gradients(as_lanes(work.z), work.inverse_deviation, *norms)
        by_alpha[s, 0] = _through_correction(tables, back[3], alpha[s, 0], s, work, by_w)
        _through_gate(w, work, by_w, by_hidden)
        add_product(flat(work.hidden).T, work.update, by_w.update)
        add_product(flat(work.update), back[2], by_hidden)
        _through_edges(tables, work, by_hidden)
        add_product(_edge_attr(tables, s).T, work.by_edge, by_w.edge)
        add_product(flat(work.x).T, work.target, by_w.target)
        add_product(flat(work.x).T, work.source, by_w.source)
        rows.add_rows(as_lanes(work.target), as_lanes(by_w.target_bias)[0])
        add_product(flat(work.target), back[0], work.spread)
        add_product(flat(work.source), back[1], work.spread)
        copy_rows(as_lanes(work.spread), as_lanes(by_h)[:, s])


@fused_kernel
def _through_correction(tables: _Tables, back: Array, alpha: float, s: int, work: _Work, by_w: MessageWeights) -> float:
    """Returns the gradient by α. `spread` becomes the gradient by x so far."""
    by_z, spread, passed = as_lanes(work.z), as_lanes(work.spread), as_lanes(work.target)
    rows.clear(work.target)
    add_product(flat(work.z), back, work.target)
    by_alpha = like(by_z, 0.0)
    for i in range(len(by_z)):
        for k in range(by_z.shape[1]):
            by_alpha += passed[i, k] * spread[i, k]
            spread[i, k] *= alpha
    add_product(flat(work.spread).T, work.z, by_w.consensus)
    for k in range(by_z.shape[1]):
        total = like(by_z, 0.0)
        for i in range(len(by_z)):
            total += passed[i, k]
        by_mean = total * _active_share(tables, s)
        for i in range(len(by_z)):
            spread[i, k] = by_z[i, k] + alpha * (tables.node_on[s, i] * by_mean - passed[i, k])
    return lane_sum(by_alpha)


@inlined
def _through_gate(w: MessageWeights, work: _Work, by_w: MessageWeights, by_hidden: Array) -> None:
    by_z, by_x, update = as_lanes(work.z), as_lanes(work.spread), as_lanes(work.update)
    gate, by_gate = as_lanes(w.gate), as_lanes(by_w.gate)
    for i in range(len(by_z)):
        total = like(by_z, 0.0)
        for k in range(by_z.shape[1]):
            total += by_z[i, k] * update[i, k]
        by_logit = lane_sum(total) * work.gate[i] * (np.float32(1) - work.gate[i])
        for k in range(by_z.shape[1]):
            by_gate[0, k] += by_logit * as_lanes(work.x)[i, k]
            by_gate[1, k] += by_logit * as_lanes(work.hidden)[i, k]
            by_gate[2, k] += by_logit
            by_x[i, k] += by_logit * gate[0, k]
            as_lanes(by_hidden)[i, k] = by_logit * gate[1, k]
            update[i, k] = work.gate[i] * by_z[i, k]


@fused_kernel
def _through_edges(tables: _Tables, work: _Work, by_hidden: Array) -> None:
    by_target, by_source, by_edge = as_lanes(work.target), as_lanes(work.source), as_lanes(work.by_edge)
    rows.clear(work.target)
    rows.clear(work.source)
    for k in range(by_edge.shape[1]):
        for edge in range(len(by_edge)):
            j, i = tables.edge_index[0, edge], tables.edge_index[1, edge]
            by_edge[edge, k] = passed = _positive_part(by_edge[edge, k], as_lanes(by_hidden)[i, k])
            by_target[i, k] += passed
            by_source[j, k] += passed


_KERNELS = Kernels(_forward, _backward)
_layer_operator = operator(
    "message_layer",
    lambda *inputs: rows.run_forward(_KERNELS, _tables(*inputs[3:]), *inputs[:3]),
    lambda gradient, *inputs: rows.run_backward(_KERNELS, _tables(*inputs[3:]), gradient, *inputs[:3]),
    differentiable=3,
)
