"""The control of active limits: what the slack does not take of the imbalance, other generators share.

The shares are unknowns of Newton's step. From the power that the step would leave the slack with, each zone
finds new shares, and one more substitution adds their effect to the step.
"""

import numpy as np
from numpy import ndarray as Array

from gridgnn.compiled import inlined
from gridgnn.grid.topology import SLACK
from gridgnn.lanes import WIDTH, Lanes, Mask, as_lanes, at_lane, count_lanes, double, like, no_lane, where
from gridgnn.powerflow.generators import Generators
from gridgnn.powerflow.jacobian import coupling, substitute
from gridgnn.powerflow.pattern import Pattern
from gridgnn.powerflow.reactive import gather_holders
from gridgnn.powerflow.tile import SCHEDULED_P, TaskTables, Tile

_LOSS_RANGE = -2.0, 0.7


@inlined
def impose_shares(generators: Generators, tables: TaskTables, tile: Tile) -> None:
    """Make active powers, and the reactive ranges that depend on them, follow the shares."""
    wanted, sites, extra = as_lanes(tile.wanted), as_lanes(tile.sites), as_lanes(tile.state.extra)
    for site in range(len(sites)):
        wanted[generators.sites[site].node, 0] = sites[site, SCHEDULED_P]
        for lane in range(WIDTH if generators.sites[site].has_curve else 0):
            gather_holders(generators, tables, tile, site, lane)
    for sharer in range(len(extra)):
        wanted[generators.units[generators.sharers[sharer]].node, 0] += extra[sharer]


@inlined
def _measure_response(pattern: Pattern, tables: TaskTables, tile: Tile, step: Array) -> None:
    for seat in range(len(tile.response)):
        last_node = -1
        change = like(step, 0.0)
        for lane in range(WIDTH):
            node = tables.seat_node[seat, tile.tasks[lane].topology]
            if node >= 0 and node != last_node:
                last_node = node
                change = like(step, 0.0)
                for index in range(pattern.nodes[node].first_admittance + 1, pattern.nodes[node + 1].first_admittance):
                    other = pattern.column[index]
                    p, q = coupling(pattern, tile, index, node, other)
                    change = change + q * step[other, 0] + p * step[other, 1]
            tile.response[seat, lane] = at_lane(change, lane)


@inlined
def _zone_of(pattern: Pattern, tables: TaskTables, node: int, topology: int) -> np.int64:
    return np.int64(tables.zone[pattern.nodes[node].original, topology]) - 1


@inlined
def _sum_slacks(pattern: Pattern, tables: TaskTables, tile: Tile, lane: int) -> bool:
    """What each zone's slacks would give after the step, and what they can. Returns whether any cannot."""
    topology = tile.tasks[lane].topology
    zones = tile.zones
    for zone in zones:
        zone.need = zone.least = zone.most = zone.seats = zone.rest = zone.room = 0.0
    for seat in range(len(zones)):
        node = tables.seat_node[seat, topology]
        if node >= 0:
            zone = zones[_zone_of(pattern, tables, node, topology)]
            zone.need += tile.response[seat, lane] - tile.residual[node, 0, lane]
            zone.least += tables.seat_range[0, seat, topology]
            zone.most += tables.seat_range[1, seat, topology]
            zone.seats += 1
    is_beyond = False
    for zone in zones:
        is_beyond |= not zone.least <= zone.need <= zone.most
    return is_beyond


@inlined
def _collect_offers(pattern: Pattern, generators: Generators, tables: TaskTables, tile: Tile, lane: int) -> None:
    """Each zone's `rest` to share, were nothing shared yet; and each unit's room and weight in that direction."""
    task = tile.tasks[lane]
    zones = tile.zones
    offers = tile.offers
    for sharer in range(len(offers)):
        row, offer = generators.sharers[sharer], offers[sharer]
        unit = generators.units[row]
        is_slack = unit.is_slack or row == tables.successor[task.topology]
        offer.zone = _zone_of(pattern, tables, unit.node, task.topology)
        if offer.zone < 0:
            continue
        is_at_slack = tile.role[unit.node, lane] == SLACK
        offer.effect = 1.0 if is_at_slack else 1 - tile.state.losses[offer.zone, lane]
        offer.output = tables.unit_p_mw[row, task.step] * unit.factor
        zones[offer.zone].need += offer.effect * tile.state.extra[sharer, lane]
        if not tables.unit_on[row, task.topology] or (is_slack and not generators.is_distributed):
            offer.zone = -1
        elif is_slack:  # its schedule is not among the injections
            offer.output = min(max(offer.output, unit.least_p), unit.most_p)
            zones[offer.zone].rest -= offer.effect * offer.output
    for zone in zones:
        zone.rest += zone.need - (0.0 if generators.is_distributed else min(max(zone.need, zone.least), zone.most))
    for sharer in range(len(offers)):
        unit, offer = generators.units[generators.sharers[sharer]], offers[sharer]
        if offer.zone >= 0:
            room = unit.most_p - offer.output if zones[offer.zone].rest > 0 else offer.output - unit.least_p
            if generators.is_distributed:
                offer.weight = unit.weight
                offer.room = max(room, 0.0) if unit.weight > 0 else 0.0
            else:  # without a stated maximum, no headroom is known
                offer.weight = offer.room = room if 0 < room < np.inf else 0.0
            zones[offer.zone].room += offer.effect * offer.room


@inlined
def _raise_levels(tile: Tile) -> None:
    """A unit gives level × weight, as far as its room goes. Raise each zone's level until its rest is placed."""
    for zone in tile.zones:
        zone.level = 0.0
    for _ in range(len(tile.offers) + 1):
        for zone in tile.zones:
            zone.placed = zone.slope = 0.0
        for offer in tile.offers:
            if offer.zone >= 0:
                zone = tile.zones[offer.zone]
                amount = zone.level * offer.weight
                zone.placed += offer.effect * min(amount, offer.room)
                zone.slope += offer.effect * offer.weight if amount < offer.room else 0.0
        has_risen = False
        for zone in tile.zones:
            missing = abs(zone.rest) - zone.placed
            if zone.slope > 0 and missing > 1e-12 * abs(zone.rest):
                zone.level += missing / zone.slope
                has_risen = True
        if not has_risen:
            return


@inlined
def _assign_shares(generators: Generators, tables: TaskTables, tile: Tile, lane: int) -> None:
    successor = tables.successor[tile.tasks[lane].topology]
    for sharer in range(len(tile.offers)):
        row = generators.sharers[sharer]
        offer = tile.offers[sharer]
        extra = 0.0
        unit = generators.units[row]
        if offer.zone >= 0:
            zone = tile.zones[offer.zone]
            extra = np.sign(zone.rest) * min(zone.level * offer.weight, offer.room)
            if unit.is_slack or row == successor:  # the reference's share is whatever the others leave
                extra = 0.0 if tile.role[unit.node, lane] == SLACK else offer.output + extra
        tile.next_extra[sharer, lane] = extra


@inlined
def _record_slacks(pattern: Pattern, generators: Generators, tables: TaskTables, tile: Tile, lane: int) -> float:
    """Returns the least change of a voltage that could decide otherwise whether a slack is within its limits."""
    topology = tile.tasks[lane].topology
    margin = np.inf
    for seat in range(len(tile.zones)):
        node = tables.seat_node[seat, topology]
        power = 0.0
        if node >= 0:
            zone = tile.zones[_zone_of(pattern, tables, node, topology)]
            least, most = tables.seat_range[0, seat, topology], tables.seat_range[1, seat, topology]
            power = -tile.residual[node, 0, lane]
            distance = min(abs(power - least), abs(power - most))
            if zone.seats == 1 and 0 < abs(zone.rest) < zone.room:  # covered: the rest is mismatch
                at_limit = most if zone.rest > 0 else least
                power = min(max(power, least), most) if generators.is_distributed else at_limit
                distance = zone.room - abs(zone.rest)
            margin = min(margin, distance / pattern.nodes[node].stiffness)
        tile.state.slack_p[seat, lane] = power
    return margin


@inlined
def _learn_losses(pattern: Pattern, generators: Generators, tables: TaskTables, tile: Tile, lane: int) -> None:
    """Losses make the slack's relief differ from what others give. The last substitution has shown by how much."""
    topology = tile.tasks[lane].topology
    zones = tile.zones
    for zone in zones:
        zone.placed = zone.room = zone.need = 0.0
    for sharer in range(len(tile.offers)):
        node = generators.units[generators.sharers[sharer]].node
        change = tile.next_extra[sharer, lane] - tile.state.extra[sharer, lane]
        if change != 0 and tile.role[node, lane] != SLACK and _zone_of(pattern, tables, node, topology) >= 0:
            zone = zones[_zone_of(pattern, tables, node, topology)]
            zone.placed += change
            zone.room += abs(change)
    for seat in range(len(zones)):
        node = tables.seat_node[seat, topology]
        if node >= 0:
            zones[_zone_of(pattern, tables, node, topology)].need -= tile.response[seat, lane]
    for seat in range(len(zones)):
        if abs(zones[seat].placed) > 0.9 * zones[seat].room:
            losses = 1 - zones[seat].need / zones[seat].placed
            tile.state.losses[seat, lane] = min(max(losses, _LOSS_RANGE[0]), _LOSS_RANGE[1])


@inlined
def share(
    pattern: Pattern, generators: Generators, tables: TaskTables, tile: Tile, is_moving: Mask
) -> tuple[Lanes, Lanes]:
    """Finds `next_extra`, and adds its effect to the step. Returns by how much the shares change, and the margin."""
    extra, next_extra = as_lanes(tile.state.extra), as_lanes(tile.next_extra)
    step, shared_step = as_lanes(tile.step), as_lanes(tile.shared_step)
    is_sharing = no_lane()
    for sharer in range(len(extra)):
        next_extra[sharer] = extra[sharer]
        is_sharing |= extra[sharer] != 0
    _measure_response(pattern, tables, tile, step)
    for lane in range(WIDTH):
        if at_lane(is_moving, lane):
            if _sum_slacks(pattern, tables, tile, lane) or at_lane(is_sharing, lane) or generators.is_distributed:
                _collect_offers(pattern, generators, tables, tile, lane)
                _raise_levels(tile)
                _assign_shares(generators, tables, tile, lane)
            tile.per_lane[0, lane] = _record_slacks(pattern, generators, tables, tile, lane)
    margin = as_lanes(tile.per_lane)[0]
    imbalance = double(0.0)
    for sharer in range(len(extra)):
        imbalance += abs(next_extra[sharer] - extra[sharer])
    has_changed = is_moving & (imbalance > 0)
    if not count_lanes(has_changed):
        return imbalance, margin
    for node in range(len(step)):
        shared_step[node, 0] = shared_step[node, 1] = like(step, 0.0)
    for sharer in range(len(extra)):
        node = generators.units[generators.sharers[sharer]].node
        shared_step[node, 0] += like(step, next_extra[sharer] - extra[sharer])
    substitute(pattern, tile, shared_step)
    for node in range(len(step)):
        for part in range(2):
            step[node, part] += where(has_changed, shared_step[node, part], 0.0)
    _measure_response(pattern, tables, tile, shared_step)
    for lane in range(WIDTH):
        if at_lane(has_changed, lane):
            _learn_losses(pattern, generators, tables, tile, lane)
    return imbalance, margin
