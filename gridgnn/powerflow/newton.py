"""Newton's method for a tile. Every rule looks at one lane only, so no answer depends on its neighbours.

A factor serves for several steps, as long as a lane's steps shrink fast enough. A lane that needs a new one waits,
and loses nothing by that, whether it gets it in this tile or in a later one.
"""

from typing import NamedTuple

import numpy as np

from gridgnn.compiled import inlined
from gridgnn.grid.topology import DEAD, PQ
from gridgnn.lanes import Lanes, Mask, as_lanes, count_lanes, double, larger, like, no_lane, smaller, where
from gridgnn.powerflow import acceptance
from gridgnn.powerflow.equations import admittance, wrapped
from gridgnn.powerflow.gauges import Gauges, loading_change
from gridgnn.powerflow.generators import Generators
from gridgnn.powerflow.jacobian import Pivots, factor, step_sizes, substitute
from gridgnn.powerflow.pattern import MUTUAL_FROM, Pattern
from gridgnn.powerflow.reactive import switch_sides
from gridgnn.powerflow.remote import stop_at_limits
from gridgnn.powerflow.sharing import share
from gridgnn.powerflow.tile import (
    ATTEMPT,
    CAREFUL_UNLIMITED,
    DIVERGED,
    DOUBTS,
    FACTORS,
    FAILED,
    IMPRECISE,
    IS_FRAGILE,
    LAST_STEP,
    LIMITING,
    LOADING_ERROR,
    MISMATCH,
    MUST_STEP,
    OPEN,
    SOLVED,
    STAGE,
    STEPS,
    STRIKES,
    SWITCHES,
    VACANT,
    VOLTAGE_ERROR,
    WITHIN_LIMITS,
    TaskTables,
    Tile,
    is_unlimited,
)

# For the quick attempt and for the careful ones. A *strike* is a Newton step that is no shorter than the last,
# or one from beyond a collapse while generators switch.
_MOST_FACTORS = 16, 80
_MOST_STRIKES = 1, 3
_SWITCH_BELOW_PU = 0.05, 5e-3  # the error at which generators may switch
_SWITCH_BEYOND = 0.05, 0.2  # times that error
_SWITCH_TOGETHER = 12  # rounds; after them one site at a time, which ends cycles
_STILL_USEFUL = 0.5  # of the step before: a longer step with the same factor is not taken
_LONGEST_MAGNITUDE_STEP = 0.25
_LONGEST_ANGLE_STEP = 0.8  # across a branch


class Settings(NamedTuple):
    tolerance: float  # p.u.
    steps_per_factor: int  # about as many as cost the same
    has_negative_reactance: bool
    lanes_per_factor: int  # fewer open lanes wait for a later tile
    corrects: bool  # False takes the starts as the answers


class Round(NamedTuple):
    """Where the steps with one factor stand."""

    is_moving: Mask
    angles_only: Mask
    pivots: Pivots
    steps: int
    last_size: Lanes


@inlined
def _is_quick(tile: Tile) -> Mask:
    return as_lanes(tile.state.progress)[ATTEMPT] < CAREFUL_UNLIMITED


@inlined
def _by_attempt(tile: Tile, values: tuple[float, float]) -> Lanes:
    return where(_is_quick(tile), values[0], values[1])


@inlined
def _give_up(tile: Tile, which: Mask) -> None:
    progress = as_lanes(tile.state.progress)
    last_word = where(progress[ATTEMPT] == LIMITING, VACANT, where(progress[IS_FRAGILE] > 0, IMPRECISE, DIVERGED))
    progress[STAGE] = where(which, where(_is_quick(tile), FAILED, last_word), progress[STAGE])


@inlined
def _is_diverging(tile: Tile, now: Round, size: Lanes) -> Mask:
    """Counts a new factor's step. Past voltage collapse, Newton's steps stop shrinking."""
    progress = as_lanes(tile.state.progress)
    is_strike = (size >= progress[LAST_STEP]) & (progress[LAST_STEP] > 0) & (size > acceptance.VOLTAGE_ERROR_PU)
    is_strike |= now.pivots.is_reversed & (progress[ATTEMPT] == LIMITING)
    progress[STRIKES] += where(now.is_moving & is_strike, 1.0, 0.0)
    progress[FACTORS] += where(now.is_moving, 1.0, 0.0)
    progress[LAST_STEP] = where(now.is_moving & ~now.angles_only, size, progress[LAST_STEP])
    is_fragile_at_start = now.is_moving & now.pivots.is_fragile & (progress[FACTORS] <= 2)
    progress[IS_FRAGILE] = where(is_fragile_at_start, 1.0, progress[IS_FRAGILE])
    is_spent = progress[FACTORS] - progress[DOUBTS] > _by_attempt(tile, _MOST_FACTORS)
    is_spent |= progress[STRIKES] >= _by_attempt(tile, _MOST_STRIKES)
    return is_spent | ~(size < np.inf) | (now.pivots.any_turned & _is_quick(tile))


@inlined
def _switch_generators(
    pattern: Pattern, generators: Generators, tile: Tile, is_converging: Mask, error: Lanes
) -> tuple[Mask, Lanes]:
    """Returns where one has switched, and how wrong the worst was, as `switch_sides` does."""
    progress = as_lanes(tile.state.progress)
    has_limits = ~is_unlimited(progress[ATTEMPT])
    is_near = is_converging & (error < _by_attempt(tile, _SWITCH_BELOW_PU))
    if not (generators.limits_reactive and count_lanes(is_near)):
        return no_lane(), double(-np.inf)
    threshold = _by_attempt(tile, _SWITCH_BEYOND) * error + 0.01 * acceptance.EXACT_PU
    only_one = progress[SWITCHES] >= _SWITCH_TOGETHER
    has_switched, worst = switch_sides(pattern, generators, tile, is_near & has_limits, only_one, threshold)
    progress[SWITCHES] += where(has_switched, 1.0, 0.0)
    progress[LAST_STEP] = where(has_switched, 0.0, progress[LAST_STEP])
    return has_switched, worst


@inlined
def _looks_collapsed(pattern: Pattern, tile: Tile) -> Mask:
    role, vm, va = as_lanes(tile.role), as_lanes(tile.state.vm), as_lanes(tile.state.va)
    looks = no_lane()
    for node in range(len(role)):
        looks |= (role[node] == PQ) & (vm[node] < acceptance.SUSPECT_VM_PU)
    for branch in pattern.branches:
        across = wrapped(va[branch.ends[0]] - va[branch.ends[1]] - branch.shift)
        g, b = admittance(pattern, tile, branch.first_admittance + MUTUAL_FROM)
        looks |= (abs(across) > acceptance.SUSPECT_ANGLE) & (g * g + b * b > 0) & (role[branch.ends[0]] != DEAD)
    return looks


@inlined
def can_be_settled(tile: Tile, error: Lanes) -> Mask:
    """Whether solving further could still decide a value that is closer to its limit than the error."""
    return (error > acceptance.EXACT_PU) & (as_lanes(tile.state.progress)[DOUBTS] < acceptance.MOST_DOUBTS)


@inlined
def _accept(
    pattern: Pattern,
    gauges: Gauges,
    settings: Settings,
    tile: Tile,
    now: Round,
    passes: Mask,
    error: Lanes,
    margin: Lanes,
) -> Mask:
    """Ends the lanes whose mismatch and voltages pass, if their loadings and their generators' margin do too."""
    progress = as_lanes(tile.state.progress)
    loading_error = acceptance.SAFETY * loading_change(pattern, gauges, tile) * as_lanes(tile.loading_gain)[0]
    is_doubted = passes & (margin < error) & can_be_settled(tile, error)
    progress[DOUBTS] += where(is_doubted, 1.0, 0.0)
    passes &= loading_error <= acceptance.LOADING_ERROR_PERCENT
    passes &= ~is_doubted
    progress[STAGE] = where(passes, SOLVED, progress[STAGE])
    progress[VOLTAGE_ERROR] = where(passes, error, progress[VOLTAGE_ERROR])
    progress[LOADING_ERROR] = where(passes, loading_error, progress[LOADING_ERROR])
    is_low = passes & now.pivots.is_reversed
    if count_lanes(is_low):
        _give_up(tile, is_low & _looks_collapsed(pattern, tile) if settings.has_negative_reactance else is_low)
    return passes


@inlined
def _damping(pattern: Pattern, tile: Tile, moves: Mask, size: Lanes, of_magnitude: Lanes) -> Lanes:
    """The share of the step to take. Angles may turn far together, but not apart."""
    damping = smaller(double(1.0), _LONGEST_MAGNITUDE_STEP / of_magnitude)
    if count_lanes(moves & (size > _LONGEST_ANGLE_STEP / 2)):
        step = as_lanes(tile.step)
        widest = like(step, 0.0)
        for branch in pattern.branches:
            g, b = admittance(pattern, tile, branch.first_admittance + MUTUAL_FROM)
            across = abs(step[branch.ends[0], 0] - step[branch.ends[1], 0])
            widest = larger(widest, where(g * g + b * b > 0, across, 0.0))
        damping = where(size > _LONGEST_ANGLE_STEP / 2, smaller(damping, _LONGEST_ANGLE_STEP / double(widest)), damping)
    return damping


@inlined
def _move(tile: Tile, moves: Mask, damping: Lanes) -> None:
    step, vm, va = as_lanes(tile.step), as_lanes(tile.state.vm), as_lanes(tile.state.va)
    extra, next_extra = as_lanes(tile.state.extra), as_lanes(tile.next_extra)
    for node in range(len(step)):
        va[node] = where(moves, va[node] + damping * step[node, 0], va[node])
        vm[node] = where(moves, vm[node] + damping * step[node, 1] * vm[node], vm[node])
    for sharer in range(len(extra)):
        extra[sharer] = where(moves, next_extra[sharer], extra[sharer])
    progress = as_lanes(tile.state.progress)
    progress[STEPS] += where(moves, 1.0, 0.0)
    progress[MUST_STEP] = where(moves, 0.0, progress[MUST_STEP])


@inlined
def _is_worth_another(settings: Settings, now: Round, ratio: Lanes, remaining: Lanes) -> Mask:
    """Whether steps that shrink at this ratio reach the goal sooner than a new factor would."""
    for _ in range(settings.steps_per_factor - now.steps):
        remaining *= ratio
    return (ratio <= acceptance.CONTRACTION) & (remaining <= 1)


@inlined
def new_round(pattern: Pattern, tile: Tile) -> Round:
    """The careful attempt first moves the angles alone, as `runpp` starts from a DC power flow."""
    progress = as_lanes(tile.state.progress)
    angles_only = (progress[ATTEMPT] == CAREFUL_UNLIMITED) & (progress[FACTORS] == 0)
    return Round(progress[STAGE] == OPEN, angles_only, factor(pattern, tile, angles_only), 0, double(np.inf))


@inlined
def no_round() -> Round:
    return Round(no_lane(), no_lane(), Pivots(no_lane(), no_lane(), no_lane()), 0, double(np.inf))


@inlined
def advance(
    pattern: Pattern,
    generators: Generators,
    gauges: Gauges,
    tables: TaskTables,
    settings: Settings,
    tile: Tile,
    now: Round,
) -> Round:
    """One step with the present factor. Returns who goes on with it."""
    progress, step = as_lanes(tile.state.progress), as_lanes(tile.step)
    substitute(pattern, tile, step)
    mismatch = progress[MISMATCH]
    margin = double(np.inf)
    if generators.shares_active:
        imbalance, margin = share(pattern, generators, tables, tile, now.is_moving)
        mismatch = larger(mismatch, imbalance)
    size, of_magnitude = step_sizes(step)
    error = acceptance.SAFETY * size
    ratio = size / now.last_size
    is_moving = now.is_moving
    if now.steps == 0:
        is_diverging = is_moving & _is_diverging(tile, now, size)
        _give_up(tile, is_diverging)
        is_moving &= ~is_diverging

    is_converging = is_moving & (ratio <= acceptance.CONTRACTION) & ~now.angles_only
    has_switched, wrong = _switch_generators(pattern, generators, tile, is_converging, error)
    if generators.limits_reactive and now.steps == 0:
        is_far = is_moving & ~now.angles_only & ~is_unlimited(progress[ATTEMPT]) & (error >= _SWITCH_BELOW_PU[0])
        has_stopped = stop_at_limits(generators, tile, is_far)
        progress[LAST_STEP] = where(has_stopped, 0.0, progress[LAST_STEP])
        has_switched |= has_stopped
    is_moving &= ~has_switched
    remaining = larger(mismatch / settings.tolerance, error / acceptance.VOLTAGE_ERROR_PU)
    passes = is_moving & is_converging & (remaining <= 1) & (progress[MUST_STEP] == 0)
    if count_lanes(passes):
        is_free = is_unlimited(progress[ATTEMPT])
        margin = smaller(margin, where(is_free, abs(wrong), -wrong))
        passes = _accept(pattern, gauges, settings, tile, now, passes, error, margin)
        is_within = passes & is_free & (wrong <= 0) & (progress[STAGE] == SOLVED)
        progress[ATTEMPT] = where(is_within, WITHIN_LIMITS, progress[ATTEMPT])
        is_moving &= ~passes

    moves = is_moving & (ratio < _STILL_USEFUL)
    if not count_lanes(moves):
        return Round(moves, now.angles_only, now.pivots, now.steps + 1, size)
    damping = where(now.angles_only, 1.0, _damping(pattern, tile, moves, size, of_magnitude))
    _move(tile, moves, damping)
    goes_on = moves & ~now.angles_only & (damping == 1) & _is_worth_another(settings, now, ratio, remaining)
    return Round(goes_on, now.angles_only, now.pivots, now.steps + 1, size)
