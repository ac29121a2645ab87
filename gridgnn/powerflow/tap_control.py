"""The control of taps: as pandapower's `run_control` moves them, for many time steps at once."""

from collections.abc import Callable

import numpy as np
from numpy import ndarray as Array

from gridgnn.grid.tables import TapControllers

MOST_MOVES = 30  # at each level


def regulate_taps(
    controllers: TapControllers, changer: Array, positions: Array, voltages: Callable[[Array, Array], Array]
) -> Array:
    """Moves `positions` [changers, steps] in place. Returns which steps have not settled.

    `changer` is each controller's row. `voltages(positions, steps)` gives [controllers, those steps] at their buses,
    and NaN where a controller cannot act.
    """
    is_unsettled = np.zeros(positions.shape[1], bool)
    for level in np.unique(controllers.level):
        acts = controllers.level == level
        own = controllers.rows(acts)
        rows = changer[acts]
        steps = np.arange(positions.shape[1])
        for count in range(MOST_MOVES + 1):
            before = positions[rows][:, steps]
            moves = _moves(own, before, voltages(positions, steps)[acts])
            is_moving = moves.any(axis=0)
            steps = steps[is_moving]
            if not len(steps) or count == MOST_MOVES:
                break
            positions[rows[:, None], steps] = (before + moves)[:, is_moving]
        is_unsettled[steps] = True
    return is_unsettled


def _moves(controllers: TapControllers, position: Array, vm: Array) -> Array:
    """[controllers, steps]."""
    own = TapControllers(**{name: column[:, None] for name, column in controllers.columns().items()})
    direction = own.lowering * ((vm > own.high_pu) * 1 - (vm < own.low_pu))
    has_room = np.where(direction > 0, position < own.most, position > own.least) | ~own.is_bounded
    is_off = has_room & (np.abs(1 - own.low_pu / vm) >= own.tolerance)
    # A continuous controller of several transformers moves them all until each is on target.
    is_group_off = np.zeros((controllers.group.max() + 1, vm.shape[1]), bool)
    np.logical_or.at(is_group_off, controllers.group, is_off)
    aim = position + np.nan_to_num(own.lowering * (vm - own.low_pu) / own.step_pu)
    aim = np.where(own.is_bounded, np.clip(aim, own.least, own.most), aim)
    return np.where(own.is_continuous, (aim - position) * is_group_off[controllers.group], direction * has_room)
