"""The control of remote voltages: *regulators* give the reactive power that holds another node at its set-point.

In Newton's step a regulator is a load node, whose reactive power rises steeply as the held voltage falls. Each step
starts from the power that it gives now, so nothing of that slope remains in the answer.
"""

from gridgnn.compiled import inlined
from gridgnn.grid.topology import PV
from gridgnn.lanes import WIDTH, Lanes, Mask, as_lanes, double, larger, like, no_lane, where
from gridgnn.powerflow.generators import Generators
from gridgnn.powerflow.pattern import Pattern
from gridgnn.powerflow.reactive import reactive_range
from gridgnn.powerflow.tile import ABOVE_AIM, DEMAND, GAIN, SCHEDULED_Q, SET_POINT, WEIGHT, TaskTables, Tile

_STEEPNESS = 200.0  # times the held node's stiffness. A step leaves about the inverse of this of the voltage's error.


@inlined
def weigh_regulators(pattern: Pattern, generators: Generators, tables: TaskTables, tile: Tile) -> None:
    """By their units in service. One that is cut off from its held node weighs nothing."""
    for regulator in range(len(generators.regulators)):
        site, held = generators.regulators[regulator].site, generators.regulators[regulator].held
        own = pattern.nodes[generators.sites[site].node].original
        other = pattern.nodes[held].original
        for lane in range(WIDTH):
            topology = tile.tasks[lane].topology
            weight = 0.0
            if tables.zone[own, topology] == tables.zone[other, topology] > 0:
                for place in range(generators.sites[site].first_holder, generators.sites[site + 1].first_holder):
                    row = generators.holders[place]
                    weight += generators.units[row].regulation_weight * tables.unit_on[row, topology]
            tile.regulators[regulator, WEIGHT, lane] = weight


@inlined
def _active_weight(generators: Generators, tile: Tile, regulator: int) -> Lanes:
    side = as_lanes(tile.state.side)[generators.regulators[regulator].site]
    return where(side == 0, as_lanes(tile.regulators)[regulator, WEIGHT], 0.0)


@inlined
def regulate(pattern: Pattern, generators: Generators, tile: Tile) -> Lanes:
    """Puts the regulators' equations into the step. Returns by how much any one's power is off its share."""
    regulators, sites, step = as_lanes(tile.regulators), as_lanes(tile.sites), as_lanes(tile.step)
    wanted, residual = as_lanes(tile.wanted), as_lanes(tile.residual)
    largest = double(0.0)
    for group in range(len(generators.first_regulator) - 1):
        first, last = generators.first_regulator[group], generators.first_regulator[group + 1]
        held = generators.regulators[first].held
        vm = as_lanes(tile.state.vm)[held]
        slope = _STEEPNESS * pattern.nodes[held].stiffness
        weights = power = aim = double(0.0)
        for regulator in range(first, last):
            site = generators.regulators[regulator].site
            weight = _active_weight(generators, tile, regulator)
            weights += weight
            power -= where(weight > 0, residual[generators.sites[site].node, 1], 0.0)
            aim += weight * sites[site, SET_POINT]
        level = power / weights
        lack = aim / (weights * vm) - 1
        for regulator in range(first, last):
            site = generators.regulators[regulator].site
            weight = _active_weight(generators, tile, regulator)
            node = generators.sites[site].node
            gain = where(weight > 0, slope * weight / weights, 0.0)
            missing = where(weight > 0, weight * level + residual[node, 1], 0.0)
            regulators[regulator, GAIN] = gain
            regulators[regulator, DEMAND] = weight * level + gain * lack
            step[node, 1] = where(weight > 0, like(step, missing + gain * lack), step[node, 1])
            largest = larger(largest, abs(missing))
            # At a limit, it returns once its share is within that; or, if it is the last, by the held voltage.
            beyond_share = wanted[node, 1] - sites[site, SCHEDULED_Q] - regulators[regulator, WEIGHT] * level
            above = where(weights > 0, beyond_share / pattern.nodes[node].stiffness, vm - sites[site, SET_POINT])
            regulators[regulator, ABOVE_AIM] = above
    return largest


@inlined
def stop_at_limits(generators: Generators, tile: Tile, may_switch: Mask) -> Mask:
    """Switches the regulators that the step would take beyond a limit. Returns where there was one.

    An outage can leave one so little hold on its node that Newton would never come near a solution without this.
    """
    regulators = as_lanes(tile.regulators)
    side = as_lanes(tile.state.side)
    has_switched = no_lane()
    for regulator in range(len(generators.regulators)):
        site = generators.regulators[regulator].site
        gain = regulators[regulator, GAIN]
        needed = regulators[regulator, DEMAND] - gain * as_lanes(tile.step)[generators.regulators[regulator].held, 1]
        least, most = reactive_range(generators, tile, site)
        is_free = may_switch & (gain > 0) & (as_lanes(tile.role)[generators.sites[site].node] == PV)
        switches = is_free & ((needed > most) | (needed < least))
        side[site] = where(switches, where(needed > most, 1.0, -1.0), side[site])
        has_switched |= switches
    return has_switched
