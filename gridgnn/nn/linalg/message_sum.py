"""Σ ReLU(target_i + source_j + edge_term) over the active edges into each node, without a tensor per edge."""

import numpy as np
from numpy import ndarray as Array
from torch import Tensor

from gridgnn.compiled import kernel
from gridgnn.errors import require
from gridgnn.nn.linalg.backend import array, check_nodes
from gridgnn.nn.linalg.operators import operator


def _forward(target: Tensor, source: Tensor, edge_term: Tensor, edge_index: Tensor, on: Tensor) -> Tensor:
    check_nodes(edge_index, len(target))
    require(
        len(edge_term) == len(on) and edge_term.shape[1] in (1, target.shape[1]),
        "edge_attr must be [edges, edge_dim] or [edges, scenarios, edge_dim].",
    )
    hidden = target.new_zeros(target.shape)
    _sum_messages(*map(array, (target, source, edge_term, edge_index, on, hidden)))
    return hidden


def _backward(gradient: Tensor, *inputs: Tensor) -> list[Tensor]:
    gradients = [tensor.new_zeros(tensor.shape) for tensor in inputs[:3]]
    _message_gradients(*map(array, (*inputs, gradient, *gradients)))
    return gradients


message_sum = operator("message_sum", _forward, _backward, differentiable=3)


@kernel
def _sum_messages(target: Array, source: Array, edge_term: Array, edge_index: Array, on: Array, hidden: Array) -> None:
    zero = target.dtype.type(0)
    for edge in range(len(on)):
        j, i = edge_index[0, edge], edge_index[1, edge]
        for s in range(on.shape[1]):
            if on[edge, s]:
                t = s if edge_term.shape[1] > 1 else 0
                for c in range(target.shape[2]):
                    value = target[i, s, c] + source[j, s, c] + edge_term[edge, t, c]
                    hidden[i, s, c] += zero if value < 0 else value


@kernel
def _message_gradients(
    target: Array,
    source: Array,
    edge_term: Array,
    edge_index: Array,
    on: Array,
    gradient: Array,
    by_target: Array,
    by_source: Array,
    by_edge: Array,
) -> None:
    zero = target.dtype.type(0)
    passed = np.empty(target.shape[2], target.dtype)
    for edge in range(len(on)):
        j, i = edge_index[0, edge], edge_index[1, edge]
        for s in range(on.shape[1]):
            if on[edge, s]:
                t = s if edge_term.shape[1] > 1 else 0
                for c in range(len(passed)):
                    value = target[i, s, c] + source[j, s, c] + edge_term[edge, t, c]
                    incoming = gradient[i, s, c]
                    passed[c] = incoming if value > 0 else zero
                for c in range(len(passed)):
                    by_target[i, s, c] += passed[c]
                    by_source[j, s, c] += passed[c]
                    by_edge[edge, t, c] += passed[c]
