"""Loadings, and the limits that a tile's answers are held against."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.caching import derived
from gridgnn.compiled import inlined
from gridgnn.grid import Grid
from gridgnn.grid.limits import ROUNDING, Limit, Limits, monitored
from gridgnn.grid.tables import ACTIVE_POWER, APPARENT_POWER, CURRENT
from gridgnn.grid.topology import PQ
from gridgnn.lanes import (
    WIDTH,
    Lanes,
    Mask,
    as_lanes,
    at_lane,
    count_lanes,
    double,
    larger,
    like,
    smaller,
    where,
)
from gridgnn.powerflow.equations import admittance
from gridgnn.powerflow.pattern import MUTUAL_FROM, Pattern, elimination_of, indices, records, starts_of
from gridgnn.powerflow.tile import TaskTables, Tile


class Gauges(NamedTuple):
    """A *meter* reads one branch. A rated row of the results shows the highest reading of its meters."""

    meters: Array  # records, by rated row
    first_meter: Array  # [rated rows + 1]
    bounds: tuple[Array, Array, Array]  # as in `Limits`: records for each row of the results


class Survey(NamedTuple):
    """Of one kind of limit."""

    extreme: Lanes
    place: Lanes  # its row of the results, or -1
    margin: Lanes  # the least distance of a value from its limit


@derived
def meters_of(grid: Grid) -> tuple[Array, Array]:
    """`Gauges.meters` and `Gauges.first_meter`."""
    branches = grid.branches
    switches = grid.switches
    rated = monitored(grid).rated
    own = np.flatnonzero(np.isfinite(branches.rating).any(axis=1))
    further = grid.ratings
    of_switches = np.flatnonzero(switches.branch >= 0)
    of_elements = np.r_[own, further.branch]
    row = (np.cumsum(rated) - 1)[np.r_[branches.element[of_elements], len(grid.elements) + of_switches]]
    branch = np.r_[of_elements, switches.branch[of_switches]]
    gain = (100 / np.r_[branches.rating[own], further.rating, switches.rating[of_switches]]) ** 2
    own_measure = np.where(branches.rated_by_current[own], CURRENT, APPARENT_POWER)
    mutual = branches.mutual_admittance[branch, 0]
    meters = records(
        len(row),
        branch=indices(branch),
        gain=gain,  # on the squared current or power at each end
        step_gain=((mutual.real**2 + mutual.imag**2) * gain.max(axis=1)).astype(np.float32),
        measure=np.r_[own_measure, further.measure, np.full(len(of_switches), CURRENT)].astype(np.uint8),
    )
    order = np.argsort(row, kind="stable")
    return meters[order], starts_of(row[order], rated.sum())


def gauges_of(grid: Grid, limits: Limits | None) -> Gauges:
    """Without limits, nothing is measured."""
    if limits is None:
        nothing = _bounds(np.zeros(0, int), Limit("", 1, np.zeros(0), np.zeros(0), np.zeros(0), np.zeros(0, bool)))
        return Gauges(meters_of(grid)[0][:0], indices([0]), (nothing, nothing, nothing))
    rated = monitored(grid).rated
    of_buses = np.where(grid.buses.node >= 0, elimination_of(grid).step_of_node[grid.buses.node], -1)
    loading = _bounds(np.where(rated, np.cumsum(rated) - 1, -1), limits.overload)
    return Gauges(
        *meters_of(grid), (loading, _bounds(of_buses, limits.undervoltage), _bounds(of_buses, limits.overvoltage))
    )


def _bounds(source: Array, limit: Limit) -> Array:
    """`source` is the tile's row, or -1 for a row of the results that has no value."""
    limits = {"normal": limit.normal, "emergency": limit.emergency, "is_watched": limit.is_watched & (source >= 0)}
    return records(len(source), source=source.astype(np.int32), **limits)


@inlined
def measure_loadings(pattern: Pattern, gauges: Gauges, tables: TaskTables, tile: Tile, is_solved: Mask) -> None:
    voltage, vm, loading = as_lanes(tile.voltage), as_lanes(tile.state.vm), as_lanes(tile.loading)
    for row in range(len(gauges.first_meter) - 1):
        highest = double(0.0)
        for place in range(gauges.first_meter[row], gauges.first_meter[row + 1]):
            meter = gauges.meters[place]
            branch = pattern.branches[meter.branch]
            for end in range(2):
                here, there = branch.ends[end], branch.ends[1 - end]
                own_g, own_b = admittance(pattern, tile, branch.first_admittance + 2 * end)
                g, b = admittance(pattern, tile, branch.first_admittance + 2 * end + 1)
                real = (
                    own_g * voltage[here, 0] - own_b * voltage[here, 1] + g * voltage[there, 0] - b * voltage[there, 1]
                )
                imag = (
                    own_g * voltage[here, 1] + own_b * voltage[here, 0] + g * voltage[there, 1] + b * voltage[there, 0]
                )
                square = real * real + imag * imag
                if meter.measure == APPARENT_POWER:
                    square *= vm[here] * vm[here]
                elif meter.measure == ACTIVE_POWER:
                    active = real * voltage[here, 0] + imag * voltage[here, 1]
                    square = active * active
                highest = larger(highest, square * meter.gain[end])
        loading[row] = where(is_solved, np.sqrt(highest), np.nan)
    for place in range(len(tables.rerated)):
        for lane in range(WIDTH):
            tile.loading[tables.rerated[place], lane] *= tables.loading_gain[place, tile.tasks[lane].step]


@inlined
def loading_change(pattern: Pattern, gauges: Gauges, tile: Tile) -> Lanes:
    """The most that the step would change a loading by moving a branch's ends apart."""
    step = as_lanes(tile.step)
    largest = like(step, 0.0)
    for meter in gauges.meters:
        branch = pattern.branches[meter.branch]
        gain = like(step, meter.step_gain)
        if tile.slot[branch.first_admittance + MUTUAL_FROM] >= 0:
            g, b = admittance(pattern, tile, branch.first_admittance + MUTUAL_FROM)
            gain = like(step, (g * g + b * b) * max(meter.gain[0], meter.gain[1]))
        angle = step[branch.ends[0], 0] - step[branch.ends[1], 0]
        magnitude = step[branch.ends[0], 1] - step[branch.ends[1], 1]
        largest = larger(largest, gain * (angle * angle + magnitude * magnitude))
    return double(np.sqrt(largest))


@inlined
def _mark(tile: Tile, is_run: bool, is_beyond: Mask, is_breached: Array, row: int) -> None:
    if is_run:
        is_breached[row, tile.tasks[0].column // WIDTH] = is_breached[row, tile.tasks[WIDTH - 1].column // WIDTH] = True
        return
    for lane in range(WIDTH):
        is_breached[row, tile.tasks[lane].column // WIDTH] |= at_lane(is_beyond, lane)


@inlined
def survey(
    tile: Tile,
    is_run: bool,
    values: Array,
    role: Array,
    bounds: Array,
    sign: float,
    has_outage: Mask,
    is_breached: Array,
) -> Survey:
    """Marks where lanes breach it. With `role`, values at nodes that hold their voltage are exact."""
    extreme, place, margin = double(-np.inf), double(-1.0), double(np.inf)
    for row in range(len(bounds)):
        source = bounds[row].source
        if not bounds[row].is_watched:
            continue
        value = sign * values[source]
        place = where(value > extreme, row, place)
        extreme = larger(extreme, value)
        excess = value - where(has_outage, sign * bounds[row].emergency, sign * bounds[row].normal) - ROUNDING
        if count_lanes(excess > 0):
            _mark(tile, is_run, excess > 0, is_breached, row)
        margin = smaller(margin, where(role[source] == PQ, abs(excess), np.inf) if len(role) else abs(excess))
    return Survey(where(place >= 0, sign * extreme, np.nan), place, margin)
