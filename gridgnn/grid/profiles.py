"""What changes over time: powers and set-points, what is in service, taps and ratings."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.grid.contingencies import Contingencies
from gridgnn.grid.model import Grid
from gridgnn.grid.scenarios import Dispatch, stopped_at_maxima


class Series(NamedTuple):
    """One field of some of the grid's rows, over time."""

    field: str
    rows: Array  # units for the fields of `Dispatch`, and else members
    values: Array  # [rows, steps]


class AreaLoad(NamedTuple):
    loads: Array  # units
    scale: Array  # [steps]


class Switching(NamedTuple):
    """What is switched off at some steps."""

    states: Contingencies  # each different set once
    state: Array  # [steps]


@dataclass(frozen=True)
class Profiles:
    grid: Grid
    times: Array  # the user's labels
    scale: Array | None = None  # [steps]
    series: tuple[Series, ...] = ()  # of the fields of `Dispatch`
    notes: tuple[str, ...] = ()  # what was ignored
    areas: tuple[AreaLoad, ...] = ()
    in_service: Series | None = None
    taps: Series | None = None
    ratings: Series | None = None  # as shares of the stored ones

    def __len__(self) -> int:
        return len(self.times)

    @property
    def is_given(self) -> bool:
        return self.scale is not None or bool(self.series or self.areas) or self.changes_the_grid

    @property
    def changes_the_grid(self) -> bool:
        return any(series is not None for series in (self.in_service, self.taps, self.ratings))

    def switched_in(self) -> Array:
        """The members that are out of service in the grid, and in service at some step."""
        if self.in_service is None:
            return np.zeros(0, int)
        _, members, is_on = self.in_service
        return members[~self.grid.member_in_service[members] & is_on.any(axis=1)]

    def on(self, grid: Grid) -> Profiles:
        """For an edited form of its grid."""
        in_service = self.in_service and self.in_service._replace(rows=self.grid.renumbered(self.in_service.rows, grid))
        return replace(self, grid=grid, in_service=in_service)

    def unit_on(self, steps: slice | Array) -> Array | None:
        """[units, steps] or None, if nothing is switched."""
        if self.in_service is None:
            return None
        units = self.in_service.rows - len(self.grid.elements)
        values = self.in_service.values[:, steps]
        is_unit = (units >= 0) & (units < len(self.grid.units))
        on = np.ones((len(self.grid.units), values.shape[1]), bool)
        on[units[is_unit]] = values[is_unit]
        return on

    def switching(self, steps: range) -> Switching | None:
        if self.in_service is None:
            return None
        states, state = np.unique(self.in_service.values[:, steps.start : steps.stop].T, axis=0, return_inverse=True)
        return Switching(Contingencies.of_rows(np.where(states, -1, self.in_service.rows)), state)

    def outside_active_limits(self) -> Array:
        """[units] the generators that the grid's file or the profile ever schedules beyond a limit."""
        units = self.grid.units
        on = self.unit_on(slice(None))
        lowest_mw = units.p_mw * (1 if self.scale is None else self.scale.min())
        highest_mw = units.p_mw.copy()
        for field, changed, values in self.series:
            if field == "p_mw":
                counts = True if on is None else on[changed]
                lowest_mw[changed] = values.min(axis=1, where=counts, initial=np.finfo(np.float32).max)
                highest_mw[changed] = values.max(axis=1, where=counts, initial=np.finfo(np.float32).min)
        excess_mw = np.fmax(units.min_p_mw - lowest_mw * units.factor, highest_mw * units.factor - units.max_p_mw)
        return self.grid.generators & ~units.slack & (excess_mw > 1e-9)

    def dispatch(self, steps: range | Array, within_maxima: bool = False) -> Dispatch:
        """`within_maxima` stops a scale from taking a generator beyond its maximum. What is switched off gives 0."""
        window = slice(steps.start, steps.stop) if isinstance(steps, range) else steps
        if self.scale is None:
            dispatch = self._as_listed(window, len(steps))
        else:
            dispatch = Dispatch.stored(self.grid).scaled_by(self.grid, self.scale[None, window])
        if (on := self.unit_on(window)) is not None:
            dispatch = dispatch._replace(p_mw=dispatch.p_mw * on, q_mvar=dispatch.q_mvar * on)
        return stopped_at_maxima(self.grid, dispatch, on) if within_maxima and self.scale is not None else dispatch

    def _as_listed(self, window: slice | Array, count: int) -> Dispatch:
        units = self.grid.units
        dispatch = Dispatch(*np.empty((len(Dispatch._fields), len(units), count)))
        is_stored = {field: np.ones(len(units), bool) for field in Dispatch._fields}
        for field, rows, values in self.series:
            getattr(dispatch, field)[rows] = values[:, window]
            is_stored[field][rows] = False
        for field, rows in is_stored.items():
            getattr(dispatch, field)[rows] = getattr(units, field)[rows, None]
        for loads, scale in self.areas:
            dispatch.p_mw[loads] *= scale[window]
            dispatch.q_mvar[loads] *= scale[window]
        return dispatch
