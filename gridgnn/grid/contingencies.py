"""What fails together."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy import ndarray as Array

from gridgnn.caching import derived
from gridgnn.grid.model import INTACT, Grid


@dataclass(frozen=True, eq=False)
class Contingencies:
    """*Members* number the rows of `grid.members`: elements, units, shunts, buses and bus-bar sections."""

    members: Array  # one contingency after the other
    starts: Array  # [contingencies + 1]
    given_names: Array | None = None
    notes: tuple[str, ...] = ()  # what their file had beside them

    @classmethod
    def of_sizes(cls, members: Array, sizes: Array, names: Array | None = None) -> Contingencies:
        starts = np.zeros(len(sizes) + 1, np.int64)
        np.cumsum(sizes, out=starts[1:])
        return cls(members, starts, names)

    @classmethod
    def of_rows(cls, padded: Array) -> Contingencies:
        """From [contingencies, any] members, in which -1 is none."""
        return cls.of_sizes(padded[padded >= 0], (padded >= 0).sum(axis=1))

    @classmethod
    def of_failures(cls, grid: Grid, tags: Mapping[str, Array]) -> Contingencies:
        """From a dataset's fields `failed`, `failed_unit` and, if it has them, `further_units` and `failed_bus`."""
        units = np.vstack([tags[name] for name in ("failed_unit", "further_units") if name in tags])
        as_members = np.where(units >= 0, units + len(grid.elements), -1)
        rows = [np.sort(tags["failed"], axis=0), np.sort(as_members, axis=0)]
        if "failed_bus" in tags:
            rows.append(np.where(tags["failed_bus"] >= 0, tags["failed_bus"] + grid.first_bus, -1))
        return cls.of_rows(np.vstack(rows).T)

    @classmethod
    def none(cls, count: int = 1) -> Contingencies:
        """The intact grid, this many times."""
        return cls(np.zeros(0, np.int64), np.zeros(count + 1, np.int64))

    def __len__(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def sizes(self) -> Array:
        return self.starts[1:] - self.starts[:-1]

    @cached_property
    def owners(self) -> Array:
        """Each member's contingency."""
        return np.arange(len(self)).repeat(self.sizes)

    def part(self, which: range) -> Contingencies:
        if len(which) == len(self):
            return self
        starts = self.starts[which.start : which.stop + 1]
        names = None if self.given_names is None else self.given_names[which.start : which.stop]
        return Contingencies(self.members[starts[0] : starts[-1]], starts - starts[0], names)

    def take(self, which: Array) -> Contingencies:
        """These contingencies, without their given names."""
        sizes = self.sizes[which]
        shift = self.starts[which] - (np.cumsum(sizes) - sizes)
        return Contingencies.of_sizes(self.members[shift.repeat(sizes) + np.arange(sizes.sum())], sizes)

    def with_members(self, owners: Array, members: Array, count: int) -> Contingencies:
        """`count` contingencies, in which these members fail too."""
        owners, members = np.r_[self.owners, owners], np.r_[self.members, members]
        return Contingencies.of_sizes(members[np.argsort(owners, kind="stable")], np.bincount(owners, minlength=count))

    def followed_by(self, others: Contingencies) -> Contingencies:
        return Contingencies.of_sizes(np.r_[self.members, others.members], np.r_[self.sizes, others.sizes])

    def in_service(self, grid: Grid) -> tuple[Array, Array]:
        """What has not failed: [elements, contingencies] and [units, contingencies]."""
        on = np.ones((grid.first_shunt + 1, len(self)), dtype=bool)
        on[np.minimum(self.members, grid.first_shunt), self.owners] = False
        return on[: len(grid.elements)], on[len(grid.elements) : -1]

    def failed_shunts(self, grid: Grid) -> tuple[Array, Array]:
        """Contingencies and rows of `grid.shunts`, for each shunt in service that fails."""
        places = np.flatnonzero((self.members >= grid.first_shunt) & (self.members < grid.first_bus))
        places = places[is_energised(grid)[self.members[places]]]
        return self.owners[places], self.members[places] - grid.first_shunt

    def failed_buses(self, grid: Grid) -> tuple[Array, Array]:
        """Contingencies and rows of `grid.buses`, for each supplied bus that fails."""
        places = np.flatnonzero(self.members >= grid.first_bus)
        places = places[is_energised(grid)[self.members[places]]]
        return self.owners[places], grid.bus_of_member[self.members[places] - grid.first_bus]

    def node_failures(self, grid: Grid) -> Array | None:
        """[nodes, contingencies] or None, if no bus fails. A bus takes its whole node with it."""
        if self.members.max(initial=0) < grid.first_bus:
            return None
        owners, buses = self.failed_buses(grid)
        has_failed = np.zeros((len(grid.nodes), len(self)), bool)
        has_failed[grid.buses.node[buses], owners] = True
        return has_failed

    def have_effect(self, grid: Grid) -> Array:
        """[contingencies] whether anything fails that is not out already."""
        result = np.zeros(len(self), dtype=bool)
        result[self.owners[is_energised(grid)[self.members]]] = True
        return result

    def names(self, grid: Grid) -> Array:
        """Such as `line 3 + gen 1`, unless the user has named them."""
        if self.given_names is not None:
            return self.given_names
        names = np.empty(len(self), dtype=object)
        names.fill(INTACT)
        for place in range(self.sizes.max(initial=0)):
            rows = (self.sizes > place).nonzero()[0]
            labels = grid.labels[self.members[self.starts[rows] + place]]
            names[rows] = names[rows] + " + " + labels if place else labels
        return names


@derived
def is_energised(grid: Grid) -> Array:
    """[members]."""
    return np.r_[np.isin(np.arange(len(grid.elements)), grid.branches.element), grid.node_of_member >= 0]
