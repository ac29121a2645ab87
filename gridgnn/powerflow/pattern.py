"""A grid's admittances and the pattern of its factor, as the kernels take them.

Here, and in every kernel, nodes are numbered in the order of their elimination. Indices are unsigned, which
spares numba a check for negative ones.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.caching import derived
from gridgnn.elimination import Elimination, minimum_degree
from gridgnn.grid import Grid
from gridgnn.grid.tables import Branches
from gridgnn.grid.topology import intact_role

MUTUAL_FROM = 1  # among a branch's four admittances
_INDEX = np.uint32


class Pattern(NamedTuple):
    """`admittances` holds Y in compressed rows, each with its diagonal first, then a zero, then four per branch.

    After the grid's own branches, each shunt is one from its node to itself, so that it fails like any other.
    """

    nodes: Array  # records, and one more that ends the last node's ranges
    column: Array  # of each of Y's admittances
    admittances: Array
    branches: Array  # records
    entries: Array  # records: the factor's pairs of blocks beside the diagonal, and one more
    updates: Array  # [updates, 2] for each entry (k, j), the pairs of entries (m, k) and (m, j) that change it
    earlier: Array  # for each node k, the entries (m, k) that change its pivot
    links: Array  # records, by node: the entries between a regulator and the node that it holds


def records(count: int, **fields: Any) -> Array:
    """A record array from columns and single values, each with its own dtype."""
    table = np.empty(
        count, np.dtype([(name, np.asarray(v).dtype, np.shape(v)[1:]) for name, v in fields.items()], True)
    )
    for name, values in fields.items():
        table[name] = values
    return table


def indices(values: Any) -> Array:
    return np.ascontiguousarray(values, dtype=_INDEX)


def starts_of(sorted_owners: Array, count: int) -> Array:
    """[count + 1] where each owner's range begins."""
    return indices(np.searchsorted(sorted_owners, np.arange(count + 1)))


@derived
def regulators_of(grid: Grid) -> Array:
    """[regulators, 2] each node whose units help to hold a node from afar, and that node, by which they are sorted."""
    pairs = np.c_[grid.held_node, grid.units.node][grid.holders]
    is_held_from_afar = np.isin(pairs[:, 0], pairs[pairs[:, 0] != pairs[:, 1], 0])
    return np.unique(pairs[is_held_from_afar], axis=0)[:, ::-1]


@derived
def elimination_of(grid: Grid) -> Elimination:
    elimination = minimum_degree(np.r_[grid.branches.ends, regulators_of(grid)].T, len(grid.nodes))
    assert elimination is not None
    return elimination.subtree_by_subtree()


@derived
def pattern_of(grid: Grid) -> Pattern:
    elimination = elimination_of(grid)
    count = len(grid.nodes)
    place, step = elimination.step_of_node, elimination.step_of_entry
    ends, later = place[grid.branches.ends], place[elimination.neighbours]
    shunt_nodes = place[grid.shunts.node]

    def key(row: Array, column: Array) -> Array:
        return row * count + (column - row) % count

    branch_keys = key(ends[:, [0, 0, 1, 1]], ends[:, [0, 1, 1, 0]])
    keys = np.union1d(branch_keys, np.arange(count) * count)
    row_starts = starts_of(keys // count, count)
    in_matrix = np.searchsorted(keys, branch_keys)
    of_branches = grid.branches.admittances
    matrix = np.zeros(len(keys) + 1, complex)
    matrix[row_starts[:-1]] = grid.nodes.shunt[elimination.order]
    np.add.at(matrix, in_matrix, of_branches)

    def admittance_at(row: Array, column: Array) -> Array:
        """The zero for what only the fill joins."""
        found = np.searchsorted(keys, key(row, column))
        return indices(np.r_[np.where(np.r_[keys, -1][found] == key(row, column), found, len(keys)), 0])

    updates, targets = _updates(elimination)
    earlier = np.argsort(later, kind="stable")
    stiffness = np.bincount(ends.ravel(), _stiffness(grid.branches).ravel(), count + 1)
    impedance = grid.branches.impedance[:, 0]
    regulators = regulators_of(grid)
    regulator = np.full(count + 1, -1, np.int32)
    regulator[place[regulators[:, 0]]] = np.arange(len(regulators))
    links, link_nodes = _links(elimination, regulators)
    nodes = records(
        count + 1,
        original=indices(np.r_[elimination.order, 0]),
        first_admittance=row_starts,
        first_entry=indices(elimination.starts),
        first_earlier=starts_of(later[earlier], count),
        role=np.r_[intact_role(grid)[elimination.order, 0], 0].astype(np.float32),  # in the intact grid
        stiffness=stiffness.astype(np.float32),
        is_resistive=np.isin(np.arange(count + 1), ends[impedance.real > np.abs(impedance.imag)]),
        regulator=regulator,
        holds_itself=np.isin(np.arange(count + 1), place[regulators[regulators[:, 0] == regulators[:, 1], 0]]),
        first_link=starts_of(link_nodes, count),
        may_turn=False,  # whether its pivot is negative even in the base case
    )
    entries = records(
        len(later) + 1,
        later=indices(np.r_[later, 0]),
        upper_admittance=admittance_at(step, later),
        lower_admittance=admittance_at(later, step),
        first_update=starts_of(targets, len(later)),
    )
    every = len(ends) + len(shunt_nodes)
    branches = records(
        every,
        ends=indices(np.r_[ends, shunt_nodes[:, None].repeat(2, axis=1)]),
        shift=np.r_[grid.branches.shift, np.zeros(len(shunt_nodes))],
        first_admittance=indices(len(matrix) + 4 * np.arange(every)),
        in_matrix=indices(np.r_[in_matrix, row_starts[shunt_nodes, None].repeat(4, axis=1)]),
    )
    column = indices((keys + keys // count) % count)
    admittances = np.r_[matrix, of_branches.ravel(), np.outer(grid.shunts.admittance, [1, 0, 0, 0]).ravel()]
    return Pattern(nodes, column, admittances, branches, entries, updates, indices(earlier), links)


def _stiffness(branches: Branches) -> Array:
    """[branches, 2]. A tie counts as a usual branch: the nodes at its ends move as one."""
    size = np.abs(branches.own_admittance)
    size[branches.is_tie] = np.median(size[~branches.is_tie]) if not branches.is_tie.all() else 1.0
    return size


def _links(elimination: Elimination, regulators: Array) -> tuple[Array, Array]:
    """`Pattern.links`, and the node of each: the one of its two that is eliminated first."""
    remote = np.flatnonzero(regulators[:, 0] != regulators[:, 1])
    own, held = elimination.step_of_node[regulators[remote]].T
    entry = elimination.entry_between(*regulators[remote].T)
    links = records(len(remote), regulator=indices(remote), entry=indices(entry), is_upper=own < held)
    order = np.argsort(np.minimum(own, held), kind="stable")
    return links[order], np.minimum(own, held)[order]


def _updates(elimination: Elimination) -> tuple[Array, Array]:
    """`Pattern.updates`, and the entry that each changes."""
    pairs = np.stack(elimination.pairs(), axis=1)
    nodes = elimination.neighbours[pairs]
    is_reversed = elimination.step_of_node[nodes[:, 0]] > elimination.step_of_node[nodes[:, 1]]
    pairs[is_reversed] = pairs[is_reversed, ::-1]
    targets = elimination.entry_between(*nodes.T)
    order = np.argsort(targets, kind="stable")
    return indices(pairs[order]), targets[order]
