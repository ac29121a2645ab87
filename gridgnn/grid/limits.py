"""Operating limits of branches and buses."""

from dataclasses import dataclass, fields
from typing import Literal, NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.caching import derived
from gridgnn.errors import require
from gridgnn.grid.model import Grid
from gridgnn.grid.regions import EVERYWHERE, Region
from gridgnn.grid.tables import Named

DEFAULT_VM_PU = 0.9, 1.1  # where a grid's file has no voltage limits
ROUNDING = 1e-9  # a set-point exactly at its limit is within it

Rating = Literal["A", "B", "C"]


class Limit(NamedTuple):
    """One kind of limit, for each row of a table of results. An infinite one checks nothing."""

    name: str
    sign: int  # 1 for an upper limit, -1 for a lower one
    labels: Array
    normal: Array
    emergency: Array  # after an outage
    is_watched: Array  # False outside the part of the grid that is monitored

    def is_violated(self, values: Array, has_outage: Array) -> Array:
        """For values [rows, scenarios]."""
        return self.sign * (values - np.where(has_outage, self.emergency[:, None], self.normal[:, None])) > ROUNDING


class Limits(NamedTuple):
    overload: Limit  # by the rows of `Monitored`
    undervoltage: Limit  # by bus
    overvoltage: Limit


@dataclass(frozen=True, eq=False)
class Monitored(Named):
    """What has a loading: the elements, and then the switches."""

    rated: Array


@derived
def monitored(grid: Grid) -> Monitored:
    names = {
        column.name: np.r_[getattr(grid.elements, column.name), getattr(grid.switches, column.name)]
        for column in fields(Named)
    }
    return Monitored(**names, rated=np.r_[grid.elements.rated, grid.switches.branch >= 0])


def limits_of(
    grid: Grid,
    max_loading_percent: float | None = None,
    min_vm_pu: float | None = None,
    max_vm_pu: float | None = None,
    emergency_rating: Rating = "B",
    region: Region = EVERYWHERE,
) -> Limits:
    """From the grid's file, unless overridden."""
    require(emergency_rating in ("A", "B", "C"), f"emergency_rating is A, B or C, not {emergency_rating!r}.")
    buses = grid.buses
    low = _voltage_limits(min_vm_pu, buses.min_vm_pu, buses.emergency_min_vm_pu, DEFAULT_VM_PU[0])
    high = _voltage_limits(max_vm_pu, buses.max_vm_pu, buses.emergency_max_vm_pu, DEFAULT_VM_PU[1])
    loading = _loading_limits(grid, max_loading_percent, emergency_rating)
    inside = region.buses(grid)
    return Limits(
        _limit("overload", 1, monitored(grid).labels, loading, region.loadings(grid)),
        _limit("undervoltage", -1, buses.labels, low, inside),
        _limit("overvoltage", 1, buses.labels, high, inside),
    )


def _limit(name: str, sign: int, labels: Array, bounds: tuple[Array, Array], is_watched: Array) -> Limit:
    normal, emergency = (np.where(is_watched, bound, sign * np.inf) for bound in bounds)
    return Limit(name, sign, labels, normal, emergency, is_watched)


def _voltage_limits(given: float | None, normal: Array, emergency: Array, default: float) -> tuple[Array, Array]:
    if given is not None:
        return np.full(len(normal), float(given)), np.full(len(normal), float(given))
    normal = np.where(np.isnan(normal), default, normal)
    return normal, np.where(np.isnan(emergency), normal, emergency)


def _loading_limits(grid: Grid, given: float | None, rating: Rating) -> tuple[Array, Array]:
    elements = grid.elements
    rate_c = np.where(
        np.isnan(elements.rate_c_limit_percent), elements.emergency_limit_percent, elements.rate_c_limit_percent
    )
    by_rating = {"A": elements.limit_percent, "B": elements.emergency_limit_percent, "C": rate_c}

    def with_switches(stored: Array) -> Array:
        values = np.r_[stored, np.full(len(grid.switches), 100.0)] if given is None else float(given)
        return np.where(monitored(grid).rated, values, np.inf)

    return with_switches(elements.limit_percent), with_switches(by_rating[rating])
