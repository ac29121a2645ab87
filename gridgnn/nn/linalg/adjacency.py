"""A topology in compressed rows, numbered so that neighbours lie close together."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray as Array
from scipy import sparse
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee
from torch import Tensor

from gridgnn.nn.linalg.backend import check_nodes


class Adjacency(NamedTuple):
    """Each connected component is a range of rows. A row has an *entry* for each neighbour, and those ascend."""

    order: Array  # [rows] the node of each
    component_starts: Array  # [components + 1]
    starts: Array  # [rows + 1]
    first_later: Array  # [rows] the first entry whose neighbour comes after the row
    neighbours: Array  # [entries]
    edge_entries: Array  # [2, edges] in the row of each end; one past the last entry for a self-loop


def adjacency_of(ends: Tensor, nodes: int) -> Adjacency:
    """Recent topologies are remembered."""
    check_nodes(ends, nodes)
    return _adjacency(ends.to(torch.int64).contiguous().numpy().tobytes(), nodes)


@lru_cache(maxsize=4)
def _adjacency(content: bytes, nodes: int) -> Adjacency:
    ends = np.frombuffer(content, dtype=np.int64).reshape(2, -1)
    matrix = sparse.csr_array((np.ones(ends.size, bool), (ends.ravel(), ends[::-1].ravel())), (nodes, nodes))
    order = reverse_cuthill_mckee(matrix, symmetric_mode=True)
    component = connected_components(matrix, directed=False)[1][order]

    rows = np.argsort(order)[ends]
    past_all = nodes * nodes
    keys = np.where(rows[0] == rows[1], past_all, rows * nodes + rows[::-1])
    keys, edge_entries = np.unique(keys.ravel(), return_inverse=True)
    every = np.arange(nodes + 1)
    unsigned = np.uint32  # spares numba a check for negative indices
    return Adjacency(
        order=order.astype(unsigned),
        component_starts=np.flatnonzero(np.diff(component, prepend=-1, append=-1)).astype(unsigned),
        starts=np.searchsorted(keys, every * nodes).astype(unsigned),
        first_later=np.searchsorted(keys, every[:-1] * (nodes + 1)).astype(unsigned),
        neighbours=(keys[keys < past_all] % nodes).astype(unsigned),
        edge_entries=edge_entries.reshape(2, -1).astype(unsigned),
    )
