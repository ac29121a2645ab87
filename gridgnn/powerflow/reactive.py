"""The control of reactive limits: a site at a limit stops holding its voltage, until that voltage says otherwise."""

import numpy as np
from numpy import ndarray as Array

from gridgnn.compiled import inlined
from gridgnn.grid.topology import PQ, PV, SLACK
from gridgnn.lanes import Lanes, Mask, as_lanes, count_lanes, double, larger, like, no_lane, where
from gridgnn.powerflow.generators import Generators
from gridgnn.powerflow.pattern import Pattern
from gridgnn.powerflow.tile import (
    ABOVE_AIM,
    GIVEN_ROLE,
    HOLDERS,
    LEAST_Q,
    MOST_Q,
    SCHEDULED_Q,
    SET_POINT,
    WEIGHT,
    TaskTables,
    Tile,
)


@inlined
def _on_curve(points: Array, first: int, last: int, p_mw: float) -> tuple[float, float]:
    """The least and the most Q: linear between the points, and constant beyond them."""
    left = right = np.int64(first)
    while right < last - 1 and points[right, 0] <= p_mw:
        left = right
        right = right + 1
    width = points[right, 0] - points[left, 0]
    share = min(max((p_mw - points[left, 0]) / width, 0.0), 1.0) if width > 0 else 0.0
    least = points[left, 1] + share * (points[right, 1] - points[left, 1])
    return least, points[left, 2] + share * (points[right, 2] - points[left, 2])


@inlined
def gather_holders(generators: Generators, tables: TaskTables, tile: Tile, site: int, lane: int) -> None:
    """A site's set-point and reactive range in one lane, from the units that are in service there."""
    task = tile.tasks[lane]
    sites = generators.sites
    least = most = count = 0.0
    for place in range(sites[site].first_holder, sites[site + 1].first_holder):
        row = generators.holders[place]
        if not tables.unit_on[row, task.topology]:
            continue
        unit = generators.units[row]
        own_least, own_most = unit.least_q, unit.most_q
        if unit.is_slack:
            own_least = -np.inf
            own_most = np.inf
        elif unit.last_point > unit.first_point:
            extra = tile.state.extra[unit.sharer, lane] if unit.sharer >= 0 else 0.0
            p_mw = tables.unit_p_mw[row, task.step] + (extra / unit.factor if unit.factor else 0.0)
            own_least, own_most = _on_curve(generators.curve_points, unit.first_point, unit.last_point, p_mw)
        least += own_least
        most += own_most
        count += 1
        tile.sites[site, SET_POINT, lane] = tables.unit_vm_pu[row, task.step]
    tile.sites[site, LEAST_Q, lane] = least
    tile.sites[site, MOST_Q, lane] = most
    tile.sites[site, HOLDERS, lane] = count


@inlined
def reactive_range(generators: Generators, tile: Tile, site: int) -> tuple[Lanes, Lanes]:
    """The part that is a static var compensator's goes with the square of its voltage."""
    own = generators.sites[site]
    sites = as_lanes(tile.sites)
    if own.least_b == own.most_b == 0:
        return sites[site, LEAST_Q], sites[site, MOST_Q]
    vm = as_lanes(tile.state.vm)[own.node]
    rise = where(sites[site, HOLDERS] > 0, vm * vm - 1, 0.0)
    return sites[site, LEAST_Q] + own.least_b * rise, sites[site, MOST_Q] + own.most_b * rise


@inlined
def _holds_from_afar(generators: Generators, tile: Tile, site: int) -> Mask:
    regulator = generators.sites[site].regulator
    return as_lanes(tile.regulators)[regulator, WEIGHT] > 0 if regulator >= 0 else no_lane()


@inlined
def _holds_its_node(generators: Generators, tile: Tile, site: int) -> Mask:
    is_free = (as_lanes(tile.state.side)[site] == 0) & (as_lanes(tile.sites)[site, GIVEN_ROLE] >= PV)
    return is_free & ~_holds_from_afar(generators, tile, site)


@inlined
def _move_followers(generators: Generators, tile: Tile) -> None:
    """One of them may hold its own voltage, so this comes before any is imposed."""
    sites, vm = as_lanes(tile.sites), as_lanes(tile.state.vm)
    for site in range(len(sites) if len(generators.followers) else 0):
        node = generators.sites[site].node
        jump = where(_holds_its_node(generators, tile, site), sites[site, SET_POINT] / vm[node], 1.0)
        vm[node] *= jump
        for place in range(generators.sites[site].first_follower, generators.sites[site + 1].first_follower):
            vm[generators.followers[place]] *= jump


@inlined
def impose_sides(generators: Generators, tile: Tile) -> None:
    """Make roles, reactive powers and held voltages follow each site's side."""
    sites, side, vm = as_lanes(tile.sites), as_lanes(tile.state.side), as_lanes(tile.state.vm)
    role, wanted = as_lanes(tile.role), as_lanes(tile.wanted)
    _move_followers(generators, tile)
    for site in range(len(side)):
        node = generators.sites[site].node
        vm[node] = where(_holds_its_node(generators, tile, site), sites[site, SET_POINT], vm[node])
        if generators.limits_reactive:
            least, most = reactive_range(generators, tile, site)
            limit = where(side[site] > 0, most, where(side[site] < 0, least, 0.0))
            wanted[node, 1] = sites[site, SCHEDULED_Q] + limit
            role[node] = like(role, where(side[site] == 0, sites[site, GIVEN_ROLE], PQ))


@inlined
def switch_sides(
    pattern: Pattern, generators: Generators, tile: Tile, may_switch: Mask, only_one: Mask, threshold: Lanes
) -> tuple[Mask, Lanes]:
    """Switch the sites that are wrong by more than the threshold. Returns where any was, and how wrong the worst is.

    Wrong is a voltage in p.u.: how far it lies on the wrong side of its set-point, or how far the neighbours'
    would have to move for the excess of reactive power. It is negative for a site that is right.
    """
    sites, side, vm = as_lanes(tile.sites), as_lanes(tile.state.side), as_lanes(tile.state.vm)
    role, residual = as_lanes(tile.role), as_lanes(tile.residual)
    has_switched = no_lane()
    worst = double(-np.inf)
    for site in range(len(side)):
        node = generators.sites[site].node
        least, most = reactive_range(generators, tile, site)
        needed = -residual[node, 1]
        beyond_range = larger(needed - most, least - needed) * (1 / pattern.nodes[node].stiffness)
        above = vm[node] - sites[site, SET_POINT]
        regulator = generators.sites[site].regulator
        if regulator >= 0:
            above = where(
                _holds_from_afar(generators, tile, site), as_lanes(tile.regulators)[regulator, ABOVE_AIM], above
            )
        beyond_set_point = side[site] * above
        can_return = (side[site] != 0) & (most > least)
        wrong = where(role[node] == PV, beyond_range, where(can_return, beyond_set_point, -np.inf))
        # A generator that has taken over cannot switch, but is judged by its range.
        worst = larger(worst, where(role[node] == SLACK, -abs(beyond_range), wrong))
        switches = may_switch & (wrong > threshold) & ~(only_one & has_switched)
        if count_lanes(switches):
            new_side = where(can_return, 0.0, where(needed > most, 1.0, -1.0))
            side[site] = where(switches, new_side, side[site])
            has_switched |= switches
    return has_switched, worst
