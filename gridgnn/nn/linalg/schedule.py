"""The elimination of a topology, in the form that `Factor` runs on each device.

Outages only zero weights, so one schedule serves every scenario.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from gridgnn.caching import CacheOwner, derived
from gridgnn.compiled import kernel
from gridgnn.elimination import Elimination, minimum_degree

UPDATES_PER_ENTRY = 64  # beyond this much work per node and edge, conjugate gradients is faster
FREE_UPDATES = 1_000_000


class Level(NamedTuple):
    """Pivots that do not depend on each other, as index tensors for plain torch operations."""

    pivots: Tensor
    entries: Tensor  # their columns of the factor, one after the other
    owner: Tensor  # for each entry, its pivot's place in `pivots`
    neighbours: Tensor
    left: Tensor  # for each update, two places in `entries` and the entry that it adds to
    right: Tensor
    targets: Tensor


@dataclass(frozen=True, eq=False)
class Schedule(Elimination, CacheOwner):
    targets: Array  # [updates] for each step and each pair of its entries, the entry that joins their nodes
    edge_entries: Array  # [edges]; one past the last entry for a self-loop

    def compute_heights(self) -> Array:
        """Return each step's height in the elimination tree."""
        return _heights(self.order, self.starts, self.neighbours)

    @derived
    @torch.inference_mode(False)
    def get_edge_entries(self, device: torch.device) -> Tensor:
        return torch.from_numpy(self.edge_entries).to(device)

    @derived
    @torch.inference_mode(False)
    def levels(self, device: torch.device) -> list[Level]:
        """The steps, grouped by their height in the elimination tree."""
        return [Level(*(torch.from_numpy(indices).to(device) for indices in level)) for level in self._grouped()]

    def _grouped(self) -> list[tuple[Array, ...]]:
        height = self.compute_heights()
        step_of_entry = self.step_of_entry
        left, right = self.pairs()
        entry_height = height[step_of_entry]
        groups = zip(*(_by_value(h, height.max() + 1) for h in (height, entry_height, entry_height[left])), strict=True)
        return [
            (
                self.order[steps],
                entries,
                np.searchsorted(steps, step_of_entry[entries]),
                self.neighbours[entries],
                np.searchsorted(entries, left[updates]),
                np.searchsorted(entries, right[updates]),
                self.targets[updates],
            )
            for steps, entries, updates in groups
        ]


def _by_value(values: Array, count: int) -> list[Array]:
    return np.split(np.argsort(values, kind="stable"), np.cumsum(np.bincount(values, minlength=count))[:-1])


def analyse(ends: Tensor, nodes: int, any_fill: bool = False) -> Schedule | None:
    """The schedule of a topology, or None if it would fill in too much. Recent topologies are remembered.

    A tensor on a GPU is copied to the host for this, so models analyse their grid once and pass the schedule on.
    """
    return _analysed(ends.to("cpu", torch.int64).contiguous().numpy().tobytes(), nodes, any_fill)


@lru_cache(maxsize=16)
def _analysed(content: bytes, nodes: int, any_fill: bool) -> Schedule | None:
    ends = np.frombuffer(content, dtype=np.int64).reshape(2, -1)
    affordable = FREE_UPDATES + UPDATES_PER_ENTRY * (nodes + ends.shape[1] // 2)
    elimination = minimum_degree(ends, nodes) if any_fill else minimum_degree(ends, nodes, affordable)
    if elimination is None:
        return None
    neighbours = elimination.neighbours
    left, right = elimination.pairs()
    targets = elimination.entry_between(neighbours[left], neighbours[right])
    edge_entries = np.where(ends[0] == ends[1], len(neighbours), elimination.entry_between(*ends))
    return Schedule(elimination.order, elimination.starts, neighbours, targets, edge_entries)


@kernel
def _heights(order: Array, starts: Array, neighbours: Array) -> Array:
    node_height = np.zeros(len(order), np.int64)
    for step, pivot in enumerate(order):
        for node in neighbours[starts[step] : starts[step + 1]]:
            node_height[node] = max(node_height[node], node_height[pivot] + 1)
    return node_height[order]
