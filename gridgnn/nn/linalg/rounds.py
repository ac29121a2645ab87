"""An elimination as *rounds* of independent updates, so that a GPU works in parallel within one system.

The updates of a round have distinct targets, and read only values that earlier rounds have completed.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from gridgnn.caching import derived
from gridgnn.compiled import kernel
from gridgnn.nn.linalg.schedule import Schedule

_SMALL_GRAPH_NODES = 500
_SMALL_ROUND_SIZE, _LARGE_ROUND_SIZE = 16, 64


class RoundSchedule(NamedTuple):
    """Each table is [rounds, operands, round size] in int32, with -1 in the unused slots.

    The factorization works on one array whose rows are the entries, a row for self-loops, each node's path to ground,
    each node's pivot, and a row of ones.
    """

    factorization: Tensor  # (t, a, b, d): row t += row a · row b / row d
    forward: Tensor  # (t, s, e): x[t] += multipliers[e] · x[s]
    backward: Tensor  # the same
    edge_entries: Tensor  # [edges]
    entry_pivots: Tensor  # [entries] the node that each entry is eliminated with


@derived
@torch.inference_mode(False)
def build_rounds(schedule: Schedule, device: torch.device) -> RoundSchedule:
    """Group the updates of `schedule` into rounds, and copy them to `device`."""
    round_size = _SMALL_ROUND_SIZE if len(schedule.order) <= _SMALL_GRAPH_NODES else _LARGE_ROUND_SIZE
    heights = schedule.compute_heights()
    pivots, neighbours = schedule.order[schedule.step_of_entry], schedule.neighbours
    entries = np.arange(len(neighbours))
    forward = np.stack([neighbours, pivots, entries], axis=1)
    backward = np.stack([pivots, neighbours, entries], axis=1)
    pivot_heights = heights[schedule.step_of_entry]
    neighbour_heights = heights[schedule.step_of_node[neighbours]]
    tables = (
        _pack_rounds(_list_factorization_updates(schedule, heights), 4, round_size),
        _pack_rounds(forward[np.argsort(pivot_heights, kind="stable")], 2, round_size),
        _pack_rounds(backward[np.lexsort((-pivot_heights, -neighbour_heights))], 2, round_size),
        schedule.edge_entries,
        pivots,
    )
    return RoundSchedule(*(torch.tensor(table, device=device) for table in tables))


def _list_factorization_updates(schedule: Schedule, heights: Array) -> Array:
    """Return [updates, 4] in a valid serial order: level by level, with a level's pivots before their uses."""
    entries, entry_steps = np.arange(len(schedule.neighbours)), schedule.step_of_entry
    ground_offset = len(entries) + 1
    pivot_offset = ground_offset + len(schedule.order)
    ones_row = pivot_offset + len(schedule.order)
    ground, pivot = ground_offset + schedule.order, pivot_offset + schedule.order
    left, right = schedule.pairs()
    fill_steps = entry_steps[left]
    phases: list[tuple[Array, tuple[Array | int, ...]]] = [
        (2 * heights, (pivot, ground, ones_row, ones_row)),
        (2 * heights[entry_steps], (pivot[entry_steps], entries, ones_row, ones_row)),
        (2 * heights[fill_steps] + 1, (schedule.targets, left, right, pivot[fill_steps])),
        (
            2 * heights[entry_steps] + 1,
            (ground_offset + schedule.neighbours, entries, ground[entry_steps], pivot[entry_steps]),
        ),
    ]
    sort_keys = np.concatenate([keys for keys, _ in phases])
    updates = np.concatenate([np.stack(np.broadcast_arrays(*operands), axis=1) for _, operands in phases])
    return updates[np.argsort(sort_keys, kind="stable")]


def _pack_rounds(updates: Array, dependency_count: int, round_size: int) -> Array:
    """Return the table for `updates` [updates, operands], whose first `dependency_count` operands index one array."""
    dependencies = np.ascontiguousarray(updates[:, :dependency_count])
    rounds, slots = _assign_rounds(dependencies, dependencies.max(initial=0) + 1, round_size)
    table = np.full((rounds.max(initial=0) + 1, updates.shape[1], round_size), -1, np.int32)
    table[rounds, :, slots] = updates
    return table


@kernel
def _assign_rounds(dependencies: Array, row_count: int, round_size: int) -> tuple[Array, Array]:
    """List scheduling: each update takes the first round with a free slot after the last write to any of its rows."""
    update_count = len(dependencies)
    rounds, slots = np.empty(update_count, np.int64), np.empty(update_count, np.int64)
    ready_round = np.zeros(row_count, np.int64)
    used_slots = np.zeros(update_count + 1, np.int64)
    next_open = np.arange(update_count + 1)  # a union-find forest, which skips the full rounds
    for update in range(update_count):
        index = 0
        for row in dependencies[update]:
            index = max(index, ready_round[row])
        while next_open[index] != index:
            next_open[index] = next_open[next_open[index]]
            index = next_open[index]
        rounds[update], slots[update] = index, used_slots[index]
        used_slots[index] += 1
        if used_slots[index] == round_size:
            next_open[index] = index + 1
        ready_round[dependencies[update, 0]] = index + 1
    return rounds, slots
