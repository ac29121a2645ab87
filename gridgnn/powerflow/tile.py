"""What the solver works on: a tile of WIDTH scenarios that stays in the cache, and the tables that fill it."""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable
from numpy import ndarray as Array

from gridgnn.compiled import kernel_keyed_on
from gridgnn.lanes import WIDTH, aligned
from gridgnn.powerflow.generators import Generators
from gridgnn.powerflow.pattern import Pattern

solver_kernel = kernel_keyed_on("powerflow/*.py", "lanes.py", "grid/limits.py")

# The rows of `State.progress`. The first few outlive the solve.
STAGE, ATTEMPT, STEPS, MISMATCH = range(4)
FACTORS, STRIKES, LAST_STEP, SWITCHES, IS_FRAGILE = range(4, 9)
DOUBTS, MUST_STEP, VOLTAGE_ERROR, LOADING_ERROR = range(9, 13)
REPORTED = 4
_PROGRESS_ROWS = 13

# A scenario's STAGE. FAILED gets another attempt. IMPRECISE is DIVERGED, perhaps for the sake of float32.
OPEN, FAILED, SOLVED, DIVERGED, IMPRECISE, VACANT = range(6)

# Its ATTEMPT.
QUICK = 0  # from its own start
QUICK_UNLIMITED = 1  # the same without reactive limits, if that start could not keep them either
CAREFUL_UNLIMITED = 2  # after either has failed: from a start like runpp's, with more patience
LIMITING = 3  # from a solution without the limits, which stands if this fails
WITHIN_LIMITS = 4  # an attempt without the limits has turned out to keep them

# The columns of `Tile.sites`.
SCHEDULED_P, SCHEDULED_Q, GIVEN_ROLE, SET_POINT, LEAST_Q, MOST_Q, HOLDERS = range(7)
_SITE_COLUMNS = 7
# The columns of `Tile.regulators`. A weight of zero holds its own node, as its other one is out of reach.
WEIGHT, GAIN, DEMAND, ABOVE_AIM = range(4)
_REGULATOR_COLUMNS = 4

TASK = np.dtype([("step", "u4"), ("topology", "u4"), ("start", "i4"), ("column", "u4")])
_ZONE = np.dtype(
    [(name, "f8") for name in ["need", "least", "most", "seats", "rest", "level", "placed", "slope", "room"]]
)
_OFFER = np.dtype([("zone", "i8"), *((name, "f8") for name in ("output", "effect", "weight", "room"))])


class State(NamedTuple):
    """All that changes while a scenario is solved, in float64. Scenarios are the last axis."""

    vm: Array  # [nodes, …]
    va: Array
    side: Array  # [sites, …] 1 at the upper reactive limit, -1 at the lower, and 0 between
    reactive: Array  # [sites, …] what the units that hold the voltage give
    extra: Array  # [sharers, …] active power beyond the schedule
    slack_p: Array  # [seats, …]
    losses: Array  # [seats, …] by zone: the share of what others give that does not relieve the slack
    progress: Array


@register_jitable
def is_unlimited(attempt: Any) -> Any:
    """For numbers, arrays and lanes."""
    return (attempt == QUICK_UNLIMITED) | (attempt == CAREFUL_UNLIMITED)


def state_rows(pattern: Pattern, generators: Generators, seats: int) -> dict[str, int]:
    nodes, sites = len(pattern.nodes) - 1, len(generators.sites) - 1
    rows = nodes, nodes, sites, sites, len(generators.sharers), seats, seats, _PROGRESS_ROWS
    return dict(zip(State._fields, rows, strict=True))


class TaskTables(NamedTuple):
    """What is given. A *task* is a scenario: a record that names its step, its topology and its start."""

    tasks: Array
    p: Array  # [nodes, steps] in the grid's own order of nodes
    q: Array
    vm_set: Array
    unit_p_mw: Array  # [units, steps]
    unit_q_mvar: Array
    unit_vm_pu: Array
    tapped: Array  # the branches whose admittances differ by step
    tap_admittances: Array  # [tapped, steps, 4]
    rerated: Array  # the rated rows whose rating differs by step
    loading_gain: Array  # [rerated, steps] the stored rating over the step's
    zone: Array  # this and the next three as in `Topologies`
    unit_on: Array
    seat_node: Array
    successor: Array
    seat_range: Array  # [least or most, seats, topologies] active power
    has_outage: Array  # [topologies]
    first_role: Array  # [topologies + 1] into the next two
    node: Array  # the nodes whose role is not that of the intact grid
    role: Array
    first_unit: Array  # [topologies + 1] into `unit`
    unit: Array  # the units that fail, or take over
    first_change: Array  # [topologies + 1] into the next two
    branch: Array  # the branches that change
    admittances: Array  # [changes, 4] what they change to. A later change replaces an earlier one.


class Tile(NamedTuple):
    """Arrays of numbers end in WIDTH."""

    state: State
    tasks: Array  # [WIDTH]
    columns: Array  # [WIDTH] the columns of the table that is being read or written
    per_lane: Array  # [1] where scalars are gathered into lanes
    role: Array  # [nodes]
    wanted: Array  # [nodes, P or Q]
    sites: Array  # [sites, columns]
    regulators: Array  # [regulators, columns]
    voltage: Array  # [nodes, real or imaginary]
    residual: Array  # [nodes, P or Q] wanted less computed, also where that is no equation
    step: Array  # [nodes, angle or relative magnitude] in the Jacobian's precision
    blocks: Array  # [nodes + 2 × entries, 4] the inverse pivots, then U, then L
    slot: Array  # for each of the pattern's admittances, its row in `changed`, or -1 if no lane changes it
    changed: Array  # [admittances, real or imaginary]
    changed_list: Array  # how many slots are in use, and then their admittances
    # For sharing the imbalance.
    shared_step: Array  # as `step`
    next_extra: Array  # as `State.extra`
    response: Array  # [seats] how a step changes each slack's power
    zones: Array  # [seats] records
    offers: Array  # [sharers] records
    # For the results.
    shown: Array  # [nodes]
    loading: Array  # [rated rows]
    loading_gain: Array  # [1] the largest, and at least 1


def new_tile(pattern: Pattern, generators: Generators, seats: int, rated: int, precision: Any) -> Tile:
    rows = state_rows(pattern, generators, seats)
    nodes = rows["vm"]
    admittances = len(pattern.admittances)
    return Tile(
        state=State(*(aligned((count,)) for count in rows.values())),
        tasks=np.zeros(WIDTH, TASK),
        columns=np.zeros(WIDTH, np.int64),
        per_lane=aligned((1,)),
        role=aligned((nodes,), np.float32),
        wanted=aligned((nodes, 2)),
        sites=aligned((rows["side"], _SITE_COLUMNS)),
        regulators=aligned((len(generators.regulators), _REGULATOR_COLUMNS)),
        voltage=aligned((nodes, 2)),
        residual=aligned((nodes, 2)),
        step=aligned((nodes, 2), precision),
        blocks=aligned((nodes + 2 * len(pattern.earlier), 4), precision),
        slot=np.full(admittances, -1, np.int32),
        changed=aligned((admittances, 2)),
        changed_list=np.zeros(admittances + 1, np.uint32),
        shared_step=aligned((nodes, 2), precision),
        next_extra=aligned((rows["extra"],)),
        response=aligned((seats,)),
        zones=np.zeros(seats, _ZONE),
        offers=np.zeros(rows["extra"], _OFFER),
        shown=aligned((nodes,)),
        loading=aligned((rated,)),
        loading_gain=aligned((1,)),
    )


class Queue(NamedTuple):
    """Scenarios that wait for a later tile, so that they do not hold up their neighbours."""

    state: State
    tasks: Array


def new_queue(tile: Tile) -> Queue:
    return Queue(State(*(np.zeros((len(rows), 2 * WIDTH)) for rows in tile.state)), np.zeros(2 * WIDTH, TASK))
