"""Which taps move in a study: those that a profile sets, and those that have a controller."""

from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array

from gridgnn.errors import TableError
from gridgnn.grid.model import Edits, Grid
from gridgnn.grid.profiles import Series
from gridgnn.grid.tables import TapControllers
from gridgnn.grid.taps import TapChangers, tap_changers
from gridgnn.powerflow.pattern import indices
from gridgnn.powerflow.tables import StepSettings

_MOST_KNOTS = 100


@dataclass(frozen=True)
class TapPlan:
    changers: TapChangers
    given: Series | None
    controllers: TapControllers

    @classmethod
    def of(cls, grid: Grid, edits: Edits, given: Series | None, regulates: bool) -> TapPlan | None:
        if given is None and not (regulates and len(grid.controllers)):
            return None
        controllers = grid.controllers.rows(np.isin(grid.controllers.element, grid.branches.element) & regulates)
        knots = {} if given is None else {row: _knots(values) for row, values in zip(*given[1:], strict=True)}
        ranges = zip(controllers.element, controllers.least, controllers.most, controllers.position, strict=True)
        for element, least, most, position in ranges:
            middle = np.rint(np.nan_to_num(position))
            near = np.arange(middle - _MOST_KNOTS // 2, middle + _MOST_KNOTS // 2)
            own = near[(near >= least) & (near <= most)] if least < most else [middle]
            knots[element] = np.union1d(own, np.rint(knots.get(element, [])))
        if not knots:
            return None
        changers = tap_changers(grid, edits, knots)
        for element in np.intersect1d(changers.elements[changers.is_idle], () if given is None else given.rows):
            raise TableError(
                f"The profile moves the tap of {grid.labels[element]}, which has no tap changer that acts."
            )
        return cls(changers, given, controllers)

    @property
    def changer_of_controller(self) -> Array:
        return np.searchsorted(self.changers.elements, self.controllers.element)

    def positions(self, steps: range) -> Array:
        """[changers, steps] before any controller acts."""
        positions = np.empty((len(self.changers.elements), len(steps)))
        positions[self.changer_of_controller] = np.nan_to_num(self.controllers.position[:, None])
        if self.given is not None:
            rows = np.searchsorted(self.changers.elements, self.given.rows)
            positions[rows] = self.given.values[:, steps.start : steps.stop]
        return positions

    def applied(self, settings: StepSettings, positions: Array) -> StepSettings:
        admittances = self.changers.at(positions).admittances.reshape(-1, positions.shape[1], 4)
        return settings._replace(tapped=indices(self.changers.branches), tap_admittances=admittances)


def _knots(positions: Array) -> Array:
    """Each position that occurs, unless they are continuous."""
    distinct = np.unique(positions)
    is_stepped = len(distinct) <= _MOST_KNOTS and (distinct == np.rint(distinct)).all()
    return distinct if is_stepped or len(distinct) == 1 else np.linspace(distinct[0], distinct[-1], 5)
