"""A generator takes over where an outage loses the slack."""

import numpy as np
from numpy import ndarray as Array

from gridgnn.grid import Grid
from gridgnn.grid.islands import zones
from gridgnn.grid.scenarios import LostSupply, demand_mw, lost_supply, masked_sums
from gridgnn.grid.topology import DEAD, Topologies, topologies
from gridgnn.powerflow.generators import can_share
from gridgnn.powerflow.results import FROM_OTHER_SLACKS, REDISPATCH
from gridgnn.study.intact import Answers
from gridgnn.study.study import Study
from gridgnn.study.supply import Supply


def with_takeovers(study: Study, supply: Supply, p_mw: Array, intact: Answers, intact_column: Array) -> Supply:
    """Each topology that loses the slack gets a second one, for the steps at which that helps.

    `intact_column` is each scenario's place in `intact`, which tells the losses.
    """
    grid, physics, step = study.grid, study.options.physics, supply.step
    scenarios = supply.lost.is_slack_lost.nonzero()[0]
    if not len(scenarios) or (study.backup_slack is None and physics.slack == "single"):
        return supply
    affected, which = np.unique(supply.topology[scenarios], return_inverse=True)
    before = Topologies(*(values.take(affected, axis=-1) for values in supply.left))
    if study.backup_slack is None:
        is_on = (
            np.ones((len(grid.units), 1), bool)
            if supply.unit_switched_on is None
            else supply.unit_switched_on[:, affected]
        )
        successor = _largest_generators(grid, before, study.intact.left.zone[:, 0], is_on)
    else:
        successor = np.where(_can_take_over(grid, before)[study.backup_slack], study.backup_slack, -1)
    if (successor < 0).all():
        return supply
    idle_units, owners = _idle_slacks(grid, before).nonzero()
    failing = supply.failing.take(affected).with_members(owners, len(grid.elements) + idle_units, len(affected))
    after = topologies(grid, failing, successor, study.options.physics.has_one_reference)
    lost_after = lost_supply(grid, failing, after, p_mw, which, step[scenarios])
    helps = (successor[which] >= 0) & ~lost_after.is_slack_lost
    if study.backup_slack is None:
        losses_mw = _losses_mw(grid, intact)[intact_column[scenarios]]
        helps &= _surplus_mw(grid, after, which, p_mw, step[scenarios]) >= losses_mw
    topology = supply.topology.copy()
    lost = LostSupply(*map(np.copy, supply.lost))
    topology[scenarios[helps]] = len(supply.failing) + which[helps]
    for old, new in zip(lost, lost_after, strict=True):
        old[scenarios[helps]] = new[helps]
    left = Topologies(*(np.concatenate(pair, axis=-1) for pair in zip(supply.left, after, strict=True)))
    has_outage = np.r_[supply.has_outage, supply.has_outage[affected]]
    return Supply(supply.failing.followed_by(failing), left, topology, step, has_outage, lost)


def _can_take_over(grid: Grid, left: Topologies) -> Array:
    """[units, topologies] those that hold a voltage, and have lost their supply."""
    return (grid.holders & ~grid.slacks)[:, None] & left.unit_on & (left.role[grid.units.node] == DEAD)


def _load_by_zone(grid: Grid, zone: Array, count: int) -> Array:
    """[count, topologies] at the stored dispatch."""
    load_mw = np.zeros((count, zone.shape[1]))
    places = zone[grid.units.node[grid.loads]], np.arange(zone.shape[1])
    np.add.at(load_mw, places, demand_mw(grid, grid.units.p_mw[:, None], grid.loads))
    return load_mw


def _largest_generators(grid: Grid, left: Topologies, intact_zone: Array, is_switched_on: Array) -> Array:
    """[topologies] the largest generator of the island that has lost the most load, or -1.

    A slack without a stated maximum stands for a power that no headroom covers.
    """
    units = grid.units
    unbounded = np.flatnonzero(grid.slacks & ~np.isfinite(units.max_p_mw))
    candidates = np.flatnonzero(grid.holders & can_share(grid) & np.isfinite(units.max_p_mw))[::-1]
    candidates = candidates[np.argsort(units.max_p_mw[candidates], kind="stable")]  # the largest comes last
    shares_zone = intact_zone[units.node[candidates], None] == intact_zone[units.node[unbounded]]
    can_take_over = _can_take_over(grid, left)[candidates] & ~(shares_zone @ is_switched_on[unbounded])
    ranks = np.arange(1, len(candidates) + 1, dtype=np.uint16)[:, None] * can_take_over
    sources = np.zeros(left.role.shape, np.uint16)
    np.maximum.at(sources, units.node[candidates], ranks)
    load_mw = _load_by_zone(grid, zones(grid.branches.ends, left.branch_on, sources), len(candidates) + 1)
    load_mw[0] = 0
    return np.r_[-1, candidates][load_mw.argmax(axis=0)]


def _idle_slacks(grid: Grid, left: Topologies) -> Array:
    """[units, topologies] slacks that are cut off without any load. They count as lost."""
    load_mw = _load_by_zone(grid, left.zone, len(left.seat_node) + 1)
    return grid.slacks[:, None] & left.unit_on & (np.take_along_axis(load_mw, left.zone[grid.units.node], axis=0) == 0)


def _scheduled_mw(grid: Grid, p_mw: Array) -> Array:
    units = grid.units
    return p_mw * (units.factor * ~units.slack * (units.node >= 0))[:, None]


def _surplus_mw(grid: Grid, after: Topologies, topology: Array, p_mw: Array, step: Array) -> Array:
    """[scenarios] what the successor's island can give beyond its load."""
    units = grid.units
    maximum_mw = np.where(can_share(grid) & np.isfinite(units.max_p_mw), units.max_p_mw, -np.inf)
    is_inside = after.unit_on & (after.zone[units.node] == len(after.seat_node)) & (units.node >= 0)[:, None]
    return masked_sums(is_inside, topology, np.maximum(_scheduled_mw(grid, p_mw), maximum_mw[:, None]), step)


def _losses_mw(grid: Grid, intact: Answers) -> Array:
    state, totals, left = intact.results.state, intact.results.totals, intact.left
    added = state.slack_p.sum(axis=0) + totals[[REDISPATCH, FROM_OTHER_SLACKS]].sum(axis=0)
    is_successor = np.arange(len(grid.units))[:, None] == left.successor
    is_supplied = (left.zone[grid.units.node] > 0) & ~is_successor
    scheduled_mw = masked_sums(is_supplied, intact.topology, _scheduled_mw(grid, intact.tables.unit_p_mw), intact.step)
    return np.where(intact.is_solved, scheduled_mw + added * grid.base_mva, 0)
