"""The symbolic half of a sparse factorisation: an elimination order and its fill."""

import heapq
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy import ndarray as Array
from scipy import sparse
from scipy.sparse.csgraph import depth_first_order

from gridgnn.compiled import kernel


@dataclass(frozen=True, eq=False)
class Elimination:
    """Each *step* eliminates a node. Its *entries* join that node to the neighbours that remain."""

    order: Array  # [nodes] the pivot of each step
    starts: Array  # [nodes + 1] where each step's entries begin
    neighbours: Array  # [entries] the node at an entry's other end; they ascend within a step

    @cached_property
    def step_of_node(self) -> Array:
        return np.argsort(self.order)

    @cached_property
    def step_of_entry(self) -> Array:
        return np.repeat(np.arange(len(self.order)), np.diff(self.starts))

    def subtree_by_subtree(self) -> Elimination:
        """The same factor, in an order that finishes one part of the graph before the next. That suits the cache."""
        count = len(self.order)
        parent = np.full(count, count)
        np.minimum.at(parent, self.step_of_entry, self.step_of_node[self.neighbours])
        tree = sparse.csr_array((np.ones(count), (parent, np.arange(count))), shape=(count + 1, count + 1))
        steps = depth_first_order(tree, count, return_predecessors=False)[:0:-1]
        entries = np.argsort(np.argsort(steps)[self.step_of_entry], kind="stable")
        return Elimination(self.order[steps], np.r_[0, np.diff(self.starts)[steps].cumsum()], self.neighbours[entries])

    def pairs(self) -> tuple[Array, Array]:
        """[updates] every entry, with each earlier one of its step. The step joins their two neighbours."""
        entries = np.arange(len(self.neighbours))
        first_of_step = self.starts[self.step_of_entry]
        earlier_ones = entries - first_of_step
        later = np.repeat(entries, earlier_ones)
        first_update = np.cumsum(earlier_ones) - earlier_ones
        return later, first_of_step[later] + np.arange(len(later)) - first_update[later]

    def entry_between(self, one: Array, other: Array) -> Array:
        """For different nodes that an edge or the fill joins."""
        nodes = len(self.order)
        step = self.step_of_node
        wanted = np.where(step[one] < step[other], step[one] * nodes + other, step[other] * nodes + one)
        return np.searchsorted(self.step_of_entry * nodes + self.neighbours, wanted)


def minimum_degree(ends: Array, nodes: int, most_updates: int = 2**62) -> Elimination | None:
    """For edges [2, edges]. None if factoring would take more updates."""
    links = np.r_[ends[0] * nodes + ends[1], ends[1] * nodes + ends[0]]
    links = np.unique(links[np.tile(ends[0] != ends[1], 2)])
    starts = np.searchsorted(links, np.arange(nodes + 1) * nodes)
    elimination = Elimination(*_minimum_degree(starts, links % nodes, most_updates))
    return elimination if len(elimination.order) == nodes else None


@kernel
def _minimum_degree(starts: Array, links: Array, budget: int) -> tuple[Array, Array, Array]:
    """Eliminate the node with the fewest neighbours, again and again; stop early once past the budget."""
    nodes = len(starts) - 1
    adjacent = [links[starts[node] : starts[node + 1]] for node in range(nodes)]  # sorted; may hold eliminated nodes
    degrees = starts[1:] - starts[:-1]
    gone = np.zeros(nodes, np.bool_)
    heap = [degrees[node] * nodes + node for node in range(nodes)]
    heapq.heapify(heap)
    order = np.empty(nodes, np.int64)
    column_starts = np.zeros(nodes + 1, np.int64)
    entries = [0][:0]
    steps = 0
    while steps < nodes and budget >= 0:
        key = heapq.heappop(heap)
        pivot = key % nodes
        if gone[pivot] or key // nodes != degrees[pivot]:
            continue
        gone[pivot] = True
        column = _union(adjacent[pivot], links[:0], gone, pivot)
        for node in column:
            entries.append(node)
            if len(column) == 1:  # a leaf adds no fill; rewriting its hub's list would make a star quadratic
                degrees[node] -= 1
            else:
                adjacent[node] = _union(adjacent[node], column, gone, node)
                degrees[node] = len(adjacent[node])
                budget -= degrees[node] // 16
            heapq.heappush(heap, degrees[node] * nodes + node)
        budget -= len(column) * (len(column) - 1) // 2
        order[steps] = pivot
        column_starts[steps + 1] = len(entries)
        steps += 1
    return order[:steps], column_starts, np.array(entries, np.int64)


@kernel
def _union(a: Array, b: Array, gone: Array, owner: int) -> Array:
    merged = np.empty(len(a) + len(b), np.int64)
    size = 0
    i = 0
    j = 0
    while i < len(a) or j < len(b):
        node = a[i] if j == len(b) or (i < len(a) and a[i] <= b[j]) else b[j]
        i += i < len(a) and a[i] == node
        j += j < len(b) and b[j] == node
        if node != owner and not gone[node]:
            merged[size] = node
            size += 1
    return merged[:size]
