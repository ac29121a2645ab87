"""What contingencies leave of a grid."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.caching import derived
from gridgnn.grid.contingencies import Contingencies
from gridgnn.grid.islands import zones
from gridgnn.grid.model import Grid

# The role of a node in a scenario. Each fixes more than the one before.
DEAD, PQ, PV, SLACK = range(4)


class Topologies(NamedTuple):
    """Contingencies are the last axis.

    A *seat* is a node at which the grid has a slack. One more seat, the last, is for a generator that takes over.
    """

    role: Array  # [nodes, …] int8
    zone: Array  # [nodes, …] 1 + the last seat in the node's island; 0 without supply
    branch_on: Array  # [branches, …] has not failed, though it may have no supply
    unit_on: Array  # [units, …] the same
    seat_node: Array  # [seats, …] -1 where the seat has no slack
    successor: Array  # […] the unit that takes over, or -1

    def supplied_branches(self, grid: Grid) -> Array:
        return self.branch_on & (self.role != DEAD)[grid.branches.ends[:, 0]]


class Seats(NamedTuple):
    """The grid's own. The lowest node has the last seat, and so names its zone, as it is pandapower's reference."""

    node: Array  # [seats - 1]
    units: Array  # the slacks
    of_unit: Array  # their seats


@derived
def seats_of(grid: Grid) -> Seats:
    units = np.flatnonzero(grid.slacks)
    nodes, place = np.unique(grid.units.node[units], return_inverse=True)
    return Seats(nodes[::-1].copy(), units, len(nodes) - 1 - place)


@derived
def intact_role(grid: Grid) -> Array:
    """[nodes, 1]."""
    role = np.full((len(grid.nodes), 1), PQ, dtype=np.int8)
    role[grid.units.node[grid.holders]] = PV
    role[grid.units.node[grid.slacks]] = SLACK
    return role


def topologies(
    grid: Grid, contingencies: Contingencies, successor: Array | None = None, one_reference: bool = False
) -> Topologies:
    """With `one_reference`, only the slack that names a zone holds its angle."""
    count = len(contingencies)
    seats = seats_of(grid)
    element_on, unit_on = contingencies.in_service(grid)
    branch_on = element_on.take(grid.branches.element, axis=0)
    branch_on[grid.branches.element < 0] = True
    if (has_failed := contingencies.node_failures(grid)) is not None:
        branch_on &= ~has_failed[grid.branches.ends].any(axis=1)
        unit_on &= ~(has_failed[grid.units.node] & (grid.units.node >= 0)[:, None])
    role = intact_role(grid).repeat(count, axis=1)
    if not unit_on.all():
        _release_voltages(grid, unit_on, role)
    source = np.zeros(role.shape, np.uint16)
    seat_node = np.full((len(seats.node) + 1, count), -1)
    seat_number = np.arange(1, len(seat_node))[:, None]
    is_seated = role[seats.node] == SLACK
    source[seats.node] = is_seated * seat_number
    if successor is None:
        successor = np.full(count, -1)
    else:
        columns = np.flatnonzero(successor >= 0)
        seat_node[-1, columns] = nodes = grid.units.node[successor[columns]]
        role[nodes, columns] = SLACK
        source[nodes, columns] = len(seat_node)
    zone = zones(grid.branches.ends, branch_on, source)
    if one_reference:
        is_demoted = is_seated & (zone[seats.node] != seat_number)
        role[seats.node] = np.where(is_demoted, PV, role[seats.node])
        is_seated &= ~is_demoted
    seat_node[:-1] = np.where(is_seated, seats.node[:, None], -1)
    role *= zone > 0
    if len(linked := _linked_units(grid)):
        partner = grid.units.partner[linked]
        rows, owners = (unit_on[linked] & ~(unit_on[partner] & (zone[grid.units.node[partner]] > 0))).nonzero()
        if len(rows):  # a DC line has lost one end
            stopped = contingencies.with_members(owners, len(grid.elements) + linked[rows], count)
            return topologies(grid, stopped, successor, one_reference)
    return Topologies(role, zone, branch_on, unit_on, seat_node, successor)


@derived
def _linked_units(grid: Grid) -> Array:
    """Not those whose partner lies outside the grid that is solved: their DC line runs as scheduled."""
    partner = grid.units.partner
    return np.flatnonzero((partner >= 0) & (grid.units.node >= 0) & (grid.units.node[partner] >= 0))


def _release_voltages(grid: Grid, unit_on: Array, role: Array) -> None:
    """Where a unit that holds a voltage fails, its node has the role that the remaining units give it."""
    node = grid.units.node
    affected = np.unique(node[grid.holders & ~unit_on.all(axis=1)])
    units = np.flatnonzero(grid.holders & np.isin(node, affected))
    units = units[np.argsort(node[units], kind="stable")]
    given = np.where(grid.units.slack[units], SLACK, PV).astype(np.int8)
    offered = np.where(unit_on[units], given[:, None], np.int8(PQ))
    if len(units):
        role[affected] = np.maximum.reduceat(offered, np.searchsorted(node[units], affected), axis=0)
