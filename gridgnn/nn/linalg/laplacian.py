"""Laplacian products, sums over graphs, and the largest eigenvalue."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Graphs:
    """Which graph each node belongs to. Without a `batch` vector there is one."""

    batch: Tensor | None = None
    count: int = 1

    @classmethod
    def of(cls, batch: Tensor | None) -> Graphs:
        return Graphs() if batch is None or not len(batch) else Graphs(batch, int(batch.max()) + 1)

    def sum(self, x: Tensor) -> Tensor:
        """[nodes, …] to [graphs, …]."""
        return x.sum(0, keepdim=True) if self.batch is None else scatter_sum(x, self.batch, self.count)

    def max(self, x: Tensor) -> Tensor:
        """[nodes, …] to [graphs, …], for values that are not negative."""
        if self.batch is None:
            return x.amax(0, keepdim=True) if len(x) else x.new_zeros(1, *x.shape[1:])
        index = self.batch.view(-1, *[1] * (x.dim() - 1)).expand_as(x)
        return x.new_zeros(self.count, *x.shape[1:]).scatter_reduce(0, index, x, "amax")

    def at_nodes(self, x: Tensor) -> Tensor:
        """[graphs, …] to what broadcasts against [nodes, …]."""
        return x if self.batch is None else x[self.batch]


def scatter_sum(values: Tensor, index: Tensor, size: int) -> Tensor:
    return values.new_zeros(size, *values.shape[1:]).index_add_(0, index, values)


def across(ends: Tensor, x: Tensor) -> Tensor:
    """[edges, …] the first end's value less the second's."""
    return x.index_select(0, ends[0]) - x.index_select(0, ends[1])


def degree(ends: Tensor, weight: Tensor, nodes: int) -> Tensor:
    return scatter_sum(weight, ends[0], nodes).index_add_(0, ends[1], weight)


def laplacian_product(ends: Tensor, weight: Tensor, x: Tensor) -> Tensor:
    """L·x, where `weight` [edges, …] broadcasts against x [nodes, …]."""
    flow = weight * across(ends, x)
    return scatter_sum(flow, ends[0], len(x)).index_add_(0, ends[1], -flow)


def largest_eigenvalue(edge_index: Tensor, weight: Tensor, nodes: int, graphs: Graphs, iterations: int) -> Tensor:
    """[graphs, scenarios] λmax by power iteration, from both directions of each edge with weights [edges, scenarios].

    The start, (degree / largest degree)⁸, depends neither on chance nor on the numbering. One step from a single
    node gives a floor (degree + 1 without weights) that is above half of λmax on every graph.
    """
    tiny = torch.finfo(weight.dtype).tiny ** 0.5
    weight = weight * (edge_index[0] != edge_index[1]).unsqueeze(1)
    degrees = scatter_sum(weight, edge_index[1], nodes)
    floor = graphs.max(degrees + scatter_sum(weight.square(), edge_index[1], nodes) / degrees.clamp_min(tiny))
    x = (degrees / graphs.at_nodes(graphs.max(degrees)).clamp_min(tiny)) ** 8
    norm = graphs.sum(x.square()).clamp_min(tiny).sqrt()
    half = weight / 2
    for _ in range(iterations):
        x = laplacian_product(edge_index, half, x / graphs.at_nodes(norm))
        norm = graphs.sum(x.square()).clamp_min(tiny).sqrt()
    return torch.maximum(norm, floor)
