"""Transformers at other tap positions than the stored ones.

The grid's own reader gives their branches at some positions, so every kind of tap changer acts as in its file.
Between those, a cubic spline is exact for a ratio, a shift and the impedance that goes with them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy import ndarray as Array

from gridgnn.caching import derived
from gridgnn.grid.model import Edits, Grid
from gridgnn.grid.tables import Branches

_PARAMETERS = 6


@dataclass(frozen=True)
class TapChangers:
    elements: Array  # ascending
    branches: Array  # those of the elements, in that order
    stored: Branches  # the same rows
    splines: tuple[Any, ...]  # for each element: from a position to [its branches, parameters]; None without any
    is_idle: Array  # [elements] its position makes no difference

    def at(self, positions: Array) -> Branches:
        """For positions [elements, steps]: each of `branches` at every step, one after the other."""
        parts = [spline(own) for spline, own in zip(self.splines, positions, strict=True) if spline is not None]
        values = np.concatenate([np.zeros((positions.shape[1], 0, _PARAMETERS), complex), *parts], axis=1)
        values = values.swapaxes(0, 1).reshape(-1, _PARAMETERS)
        rows = self.stored.rows(np.arange(len(self.stored)).repeat(positions.shape[1]))
        return replace(
            rows, impedance=values[:, :2], charging=values[:, 2:4], tap=values[:, 4].real, shift=values[:, 5].real
        )


def tap_changers(grid: Grid, edits: Edits, knots: dict[int, Array]) -> TapChangers:
    """`knots` has ascending positions for each element. `edits` are those that `grid` was read with."""
    return _recent(grid)(edits, tuple((int(row), tuple(knots[row].tolist())) for row in sorted(knots)))


@derived
def _recent(grid: Grid) -> Callable[..., TapChangers]:
    return lru_cache(maxsize=4)(partial(_read, grid))


def _read(grid: Grid, edits: Edits, knots: tuple[tuple[int, tuple[float, ...]], ...]) -> TapChangers:
    from scipy.interpolate import make_interp_spline

    kinds, indices = grid.elements.kind.tolist(), grid.elements.index.tolist()
    readings = []
    for turn in range(max(len(own) for _, own in knots)):
        taps = tuple((kinds[row], indices[row], own[turn]) for row, own in knots if turn < len(own))
        readings.append(_parameters(grid.edited(edits._replace(taps=taps)).branches))
    branches, splines, is_idle = [], [], []
    for element, own in knots:
        branches.append(np.flatnonzero(grid.branches.element == element))
        values = np.stack([reading[branches[-1]] for reading in readings[: len(own)]])
        splines.append(make_interp_spline(own, values, k=min(len(own) - 1, 3)) if values.size else None)
        is_idle.append(len(own) > 1 and values.size > 0 and bool((values == values[0]).all()))
    elements = np.array([element for element, _ in knots])
    rows = np.concatenate(branches)
    return TapChangers(elements, rows, grid.branches.rows(rows), tuple(splines), np.array(is_idle))


def _parameters(branches: Branches) -> Array:
    return np.c_[branches.impedance, branches.charging, branches.tap, branches.shift]
