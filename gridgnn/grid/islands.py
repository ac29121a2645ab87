"""Which nodes a source still reaches."""

import numpy as np
from numpy import ndarray as Array
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from gridgnn.compiled import kernel


def components(ends: Array, count: int) -> Array:
    """[count] a number that is the same for the nodes that these pairs join."""
    links = sparse.coo_array((np.ones(len(ends)), (ends[:, 0], ends[:, 1])), (count, count))
    return connected_components(links, directed=False)[1].astype(np.int64)


def firsts(keys: Array) -> Array:
    """For each place, the first with the same key."""
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    return first[group]


def zones(ends: Array, branch_on: Array, sources: Array) -> Array:
    """[nodes, scenarios] the highest source number in each node's island; 0 without a source.

    From ends [branches, 2], branch_on [branches, scenarios] and the numbers of the sources [nodes, scenarios].
    Those are overwritten if they have the result's type.
    """
    zone = np.ascontiguousarray(sources, dtype=np.uint16)
    _spread(np.ascontiguousarray(ends), np.ascontiguousarray(branch_on).view(np.uint8), zone)
    return zone


@kernel
def _spread(ends: Array, branch_on: Array, zone: Array) -> None:
    """Pass numbers over branches, in all scenarios at once. A node is queued again whenever one of its own rises."""
    nodes, scenarios = zone.shape
    first = np.empty(nodes, np.int64)  # with `following`, a linked list of each node's branch ends
    following = np.empty(ends.size, np.int64)
    queue = np.empty(nodes + 1, np.int64)
    is_queued = np.empty(nodes, np.uint8)
    head = tail = 0
    for node in range(nodes):
        first[node] = -1
        highest = np.uint16(0)
        for s in range(scenarios):
            highest = np.uint16(highest | zone[node, s])
        is_queued[node] = highest > 0
        queue[tail] = node
        tail += is_queued[node]
    for end in range(ends.size):
        node = ends[end // 2, end % 2]
        following[end] = first[node]
        first[node] = end
    while head != tail:
        node = queue[head]
        head = (head + 1) % len(queue)
        is_queued[node] = False
        end = first[node]
        while end >= 0:
            branch = end // 2
            other = ends[branch, 1 - end % 2]
            risen = np.uint16(0)
            for s in range(scenarios):
                old = zone[other, s]
                new = max(old, np.uint16(zone[node, s] * branch_on[branch, s]))
                zone[other, s] = new
                risen = np.uint16(risen | (new ^ old))
            if risen and not is_queued[other]:
                queue[tail] = other
                is_queued[other] = True
                tail = (tail + 1) % len(queue)
            end = following[end]
