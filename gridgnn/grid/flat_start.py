"""The first guess that needs no solution: 1 p.u. or the set-point, at the angles of the grid without load."""

import numpy as np
from numpy import ndarray as Array
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order
from scipy.sparse.linalg import spsolve

from gridgnn.caching import derived
from gridgnn.grid import Grid


@derived
def flat_angles(grid: Grid) -> Array:
    """[nodes] they follow the slacks' angles and the transformers' shifts.

    A tree fixes them up to whole turns. What loops and other slacks then disagree on is spread over the branches.
    """
    branches = grid.branches
    count = len(grid.nodes)
    slacks = np.unique(grid.units.node[grid.slacks])
    angle = _along_a_tree(grid, slacks)
    left = np.angle(np.exp(1j * (angle[branches.ends] @ [1, -1] - branches.shift)))
    if np.abs(left).max() > 1e-12 and len(free := np.setdiff1d(np.arange(count), slacks)):
        entries = np.tile([1.0, -1.0], len(branches)), (np.arange(len(branches)).repeat(2), branches.ends.ravel())
        incidence = sparse.csc_array(entries, (len(branches), count))[:, free]
        weighted = incidence.T * np.abs(branches.mutual_admittance[:, 0])
        angle[free] -= spsolve((weighted @ incidence).tocsc(), weighted @ left)
    return angle


def _along_a_tree(grid: Grid, slacks: Array) -> Array:
    """One more node, at zero, is the root. A slack's angle is the step from there."""
    root = len(grid.nodes)
    first, second = grid.branches.ends.T
    parents, children = np.r_[first, second, np.full(len(slacks), root)], np.r_[second, first, slacks]
    steps = np.r_[-grid.branches.shift, grid.branches.shift, np.angle(grid.nodes.stored_voltage[slacks])]
    step_of = dict(zip(zip(parents.tolist(), children.tolist(), strict=True), steps.tolist(), strict=True))
    links = sparse.csr_array((np.ones(len(steps)), (parents, children)), (root + 1, root + 1))
    order, parent = breadth_first_order(links, root)
    angle = np.zeros(root + 1)
    for node in order[1:].tolist():
        angle[node] = angle[parent[node]] + step_of[parent[node], node]
    return angle[:-1]
