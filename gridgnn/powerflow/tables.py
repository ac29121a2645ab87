"""Scenarios as the kernel takes them."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.caching import derived
from gridgnn.grid import Grid
from gridgnn.grid.contingencies import Contingencies
from gridgnn.grid.scenarios import Dispatch, Injections, Scenarios, scenario_admittances
from gridgnn.grid.topology import Topologies, intact_role, seats_of
from gridgnn.powerflow.generators import active_range_mw
from gridgnn.powerflow.pattern import elimination_of, indices, starts_of
from gridgnn.powerflow.tile import TASK, TaskTables

_NO_DISPATCH = Dispatch(*np.zeros((3, 0, 0)))


class Changes(NamedTuple):
    """Other admittances for some of the pattern's branches."""

    topology: Array
    branch: Array
    admittances: Array  # [changes, 4] as `Branches.admittances`


class StepSettings(NamedTuple):
    """Taps and ratings by step, as in `TaskTables`."""

    tapped: Array = indices([])
    tap_admittances: Array = np.zeros((0, 0, 4), complex)
    rerated: Array = indices([])
    loading_gain: Array = np.zeros((0, 0))


AS_STORED = StepSettings()


def outage_changes(grid: Grid, failing: Contingencies) -> Changes | None:
    """What masks cannot say: shunts that fail, and branches that a failed bus leaves open at one end."""
    if failing.members.max(initial=0) < grid.first_shunt:
        return None
    topology, shunt = failing.failed_shunts(grid)
    of_shunts = Changes(topology, len(grid.branches) + shunt, np.zeros((len(shunt), 4), complex))
    if (has_failed := failing.node_failures(grid)) is None:
        return of_shunts
    branches = grid.branches
    is_open = has_failed[grid.branches.ends]
    stays = np.append(grid.elements.stays_charged, False)[branches.element, None] & ~branches.is_tie[:, None]
    topology, branch = _where(stays & (is_open[:, 0] != is_open[:, 1]) & failing.in_service(grid)[0][branches.element])
    live = is_open[branch, 0, topology].astype(int)
    own, mutual = branches.own_admittance, branches.mutual_admittance
    admittances = np.zeros((len(branch), 4), complex)
    admittances[np.arange(len(branch)), 2 * live] = (
        own[branch, live] - mutual[branch].prod(axis=1) / own[branch, 1 - live]
    )
    return _joined(of_shunts, Changes(topology, branch, admittances))


def _joined(*changes: Changes) -> Changes:
    return Changes(*map(np.concatenate, zip(*changes, strict=True)))


def changes_of(grid: Grid, scenarios: Scenarios) -> Changes | None:
    """For scenarios with impedances of their own, each of which is its own topology."""
    if scenarios.impedance_factor is None:
        return None
    by_end = np.stack(scenario_admittances(grid, scenarios.impedance_factor), axis=2)
    topology, branch = np.divmod(np.arange(len(scenarios) * len(grid.branches)), len(grid.branches))
    is_on = scenarios.branch_on[branch, topology]
    return Changes(topology[is_on], branch[is_on], np.moveaxis(by_end, -1, 0).reshape(-1, 4)[is_on])


def tasks_of(step: Array, topology: Array | int, start: Array | int = 0) -> Array:
    """The scenarios' columns in the results are their places here."""
    tasks = np.empty(len(step), TASK)
    tasks["step"] = step
    tasks["topology"] = topology
    tasks["start"] = start
    tasks["column"] = np.arange(len(step))
    return tasks


def seat_range_mw(grid: Grid, left: Topologies) -> Array:
    """[least or most, seats, topologies] of the slacks in service."""
    seats = seats_of(grid)
    ranges = _active_ranges(grid)
    result = np.zeros((2, *left.seat_node.shape))
    for unit, seat in zip(seats.units.tolist(), seats.of_unit.tolist(), strict=True):
        result[:, seat] += np.where(left.unit_on[unit], ranges[:, unit, None], 0.0)
    if (has_successor := left.successor >= 0).any():
        result[:, -1] = np.where(has_successor, ranges[:, left.successor], 0.0)
    return result


@derived
def _active_ranges(grid: Grid) -> Array:
    return np.stack(active_range_mw(grid))


def _where(mask: Array) -> tuple[Array, Array]:
    """Its columns and rows. `nonzero` is many times slower on two axes than on one."""
    rows, columns = np.divmod(mask.ravel().nonzero()[0], mask.shape[1])
    return columns, rows


def _by_topology(count: int, topology: Array, *columns: Array) -> list[Array]:
    order = topology.argsort(kind="stable")
    return [starts_of(topology[order], count), *(column[order] for column in columns)]


def _own(values: Array, dtype: Any) -> Array:
    """Any other type or layout would compile the kernel again."""
    values = np.ascontiguousarray(values, dtype)
    return values if values.flags.writeable else values.copy()


def given_at_steps(
    tasks: Array, injections: Injections, dispatch: Dispatch, settings: StepSettings
) -> dict[str, Array]:
    """The fields of `TaskTables` that do not describe topologies."""
    columns = zip(("p", "q", "vm_set", "unit_p_mw", "unit_q_mvar", "unit_vm_pu"), (*injections, *dispatch), strict=True)
    return {"tasks": tasks} | {name: _own(values, float) for name, values in columns} | settings._asdict()


def tables_of(
    grid: Grid,
    tasks: Array,
    injections: Injections,
    left: Topologies,
    has_outage: Array,
    dispatch: Dispatch | None = None,
    changes: Changes | None = None,
    settings: StepSettings = AS_STORED,
) -> TaskTables:
    """With a dispatch, the injections are the intact grid's, and the kernel takes out the units that fail.

    Without one, the injections are final, and the physics must be plain.
    """
    count = len(has_outage)
    place = elimination_of(grid).step_of_node
    topology, node = _where(left.role != intact_role(grid))
    first_role, node, role = _by_topology(count, topology, indices(place[node]), left.role[node, topology])
    topology, unit = _where(~left.unit_on[: 0 if dispatch is None else None])
    if len(taken_over := (left.successor >= 0).nonzero()[0]):
        topology, unit = np.r_[topology, taken_over], np.r_[unit, left.successor[taken_over]]
    first_unit, unit = _by_topology(count, topology, indices(unit))
    topology, branch = _where(~left.branch_on)
    every = Changes(topology, branch, np.zeros((len(branch), 4), complex))
    if changes is not None:
        every = _joined(every, changes)
    first_change, branch, admittances = _by_topology(count, every.topology, indices(every.branch), every.admittances)
    return TaskTables(
        **given_at_steps(tasks, injections, dispatch or _NO_DISPATCH, settings),
        zone=left.zone,
        unit_on=left.unit_on,
        seat_node=np.where(left.seat_node >= 0, place[left.seat_node], -1),
        successor=_own(left.successor, np.int64),
        seat_range=seat_range_mw(grid, left) / grid.base_mva,
        has_outage=has_outage,
        first_role=first_role,
        node=node,
        role=role,
        first_unit=first_unit,
        unit=unit,
        first_change=first_change,
        branch=branch,
        admittances=admittances,
    )
