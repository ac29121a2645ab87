"""A part of a grid, by voltage level and by area."""

from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array

from gridgnn.errors import SettingError, require
from gridgnn.grid.model import Grid
from gridgnn.spelling import key

_LISTED_AREAS = 20


@dataclass(frozen=True)
class Region:
    """Whatever has a bus in it belongs to it."""

    min_kv: float | None = None
    max_kv: float | None = None
    areas: tuple[str, ...] = ()

    def __str__(self) -> str:
        bounds = (("from", self.min_kv), ("up to", self.max_kv))
        parts = [f"{word} {kv:g} kV" for word, kv in bounds if kv is not None]
        return " ".join(parts + [f"in area {', '.join(self.areas)}"] * bool(self.areas))

    def buses(self, grid: Grid) -> Array:
        inside = np.ones(len(grid.buses), bool)
        kv = grid.buses.kv
        if self == EVERYWHERE:
            return inside
        if self.min_kv is not None or self.max_kv is not None:
            require(np.isfinite(kv[grid.buses.node >= 0]).all(), f"{grid.name} does not state the kV of every bus.")
            inside &= (kv >= (self.min_kv or 0)) & (kv <= (self.max_kv or np.inf))
        if self.areas:
            inside &= np.logical_or.reduce([buses_of_area(grid, area) for area in self.areas])
        require(inside.any(), f"{grid.name} has no bus {self}.")
        return inside

    def members(self, grid: Grid) -> Array:
        """For each of `Grid.members`' rows."""
        if self == EVERYWHERE:
            return np.ones(grid.first_bus + len(grid.bus_of_member), bool)
        inside = np.append(self.buses(grid), False)
        at_one_bus = np.r_[grid.units.bus, grid.shunts.bus, grid.bus_of_member]
        return np.r_[inside[grid.elements.buses].any(axis=1), inside[at_one_bus]]

    def loadings(self, grid: Grid) -> Array:
        """For the elements, and then the switches, each of which goes with the branch whose current it carries."""
        is_at_node = np.isin(grid.branches.ends, grid.buses.node[self.buses(grid)]).any(axis=1)
        return np.r_[self.members(grid)[: len(grid.elements)], np.append(is_at_node, True)[grid.switches.branch]]


EVERYWHERE = Region()


def buses_of_area(grid: Grid, area: str) -> Array:
    """Letter case and spacing do not matter."""
    areas = [own for own in dict.fromkeys(grid.buses.area.tolist()) if own]
    if not (meant := [own for own in areas if key(own) == key(area)]):
        listed = f"Its areas are {', '.join(areas[:_LISTED_AREAS])}" if areas else "It names no areas"
        raise SettingError(f"{grid.name} has no area {area!r}. {listed}{', …' * (len(areas) > _LISTED_AREAS)}.")
    return np.isin(grid.buses.area, meant)
