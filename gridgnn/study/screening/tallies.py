"""Counts and maxima that jobs add to, in memory that does not grow with the number of scenarios."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.compiled import kernel

MOST_PAIRS = 1_000_000


def best_rows(key: Array, score: Array, keys: int) -> Array:
    """[keys] the first row with each key's highest score, or -1."""
    best, rows = np.full(keys, -np.inf), np.full(keys, -1)
    np.maximum.at(best, key, score)
    is_best = np.flatnonzero(score == best[key])[::-1]
    rows[key[is_best]] = is_best
    return rows


@kernel
def highest_by_step(values: Array, sign: float, steps: int) -> tuple[Array, Array]:
    """[rows, steps] the highest of sign × values [rows, scenarios], or -inf; and its scenario."""
    highest, scenarios = np.empty((len(values), steps)), np.empty((len(values), steps), np.int32)
    count = values.shape[1] // steps
    for row in range(len(values)):
        for step in range(steps):
            best = -np.inf
            scenario = step * count
            for s in range(step * count, (step + 1) * count):
                if sign * values[row, s] > best:
                    best = sign * values[row, s]
                    scenario = s
            highest[row, step], scenarios[row, step] = best, scenario
    return highest, scenarios


class Worst(NamedTuple):
    """For each row, the highest score, and what went with it. A row without any has -inf."""

    score: Array
    details: dict[str, Array]

    def take_worse(self, later: Worst) -> None:
        is_worse = np.flatnonzero(later.score > self.score)
        for own, theirs in zip(
            (self.score, *self.details.values()), (later.score, *later.details.values()), strict=True
        ):
            own[is_worse] = theirs[is_worse]


class Margin(NamedTuple):
    """The table of time steps against contingencies, reduced along one of the two."""

    counts: dict[str, Array]
    maxima: dict[str, Array]  # float32, and NaN without a value
    worst: Array  # the place along the other axis that has the highest severity

    @classmethod
    def of(cls, flags: dict[str, Array], values: dict[str, Array], axis: int, first_other: int) -> Margin:
        counts = {name: own.sum(axis=axis, dtype=np.int32) for name, own in flags.items()}
        maxima = {name: np.fmax.reduce(own, axis=axis).astype(np.float32) for name, own in values.items()}
        return cls(counts, maxima, (values["severity"].argmax(axis=axis) + first_other).astype(np.int32))

    def empty(self, length: int) -> Margin:
        counts = {name: np.zeros(length, np.int32) for name in self.counts}
        return Margin(
            counts, {name: np.full(length, np.nan, np.float32) for name in self.maxima}, np.zeros(length, np.int32)
        )

    def add(self, rows: range, part: Margin) -> None:
        own = slice(rows.start, rows.stop)
        np.copyto(self.worst[own], part.worst, where=~(part.maxima["severity"] <= self.maxima["severity"][own]))
        for name, counts in self.counts.items():
            counts[own] += part.counts[name]
        for name, maxima in self.maxima.items():
            np.fmax(maxima[own], part.maxima[name], out=maxima[own])


class Pairs(NamedTuple):
    """Of which few occur among all that could: how often each did, and its worst case."""

    owner: Array
    other: Array
    occurrences: Array
    score: Array
    value: Array

    @classmethod
    def of(cls, owner: Array, other: Array, score: Array, value: Array) -> Pairs:
        return cls(owner.astype(np.int32), other.astype(np.int32), np.ones(len(owner), np.int64), score, value).summed()

    def rows(self, which: Array) -> Pairs:
        return Pairs(*(column[which] for column in self))

    def summed(self) -> Pairs:
        keys, key = np.unique(self.owner.astype(np.int64) << 32 | self.other, return_inverse=True)
        count = np.bincount(key, self.occurrences, len(keys)).astype(np.int64)
        return self.rows(best_rows(key, self.score, len(keys)))._replace(occurrences=count)

    def ranked(self) -> tuple[Pairs, Array]:
        """By owner, and then the most frequent and the worst first; with each one's rank under its owner."""
        pairs = self.rows(np.lexsort((-self.score, -self.occurrences, self.owner)))
        return pairs, np.arange(len(pairs.owner)) - np.searchsorted(pairs.owner, pairs.owner)


@dataclass
class PairTally:
    """Beyond MOST_PAIRS, each owner keeps its leading pairs, and counts become lower bounds."""

    _parts: list[Pairs] = field(default_factory=list)
    _unsummed: int = 0
    is_cut: bool = False

    def add(self, part: Pairs) -> None:
        if len(part.owner) or not self._parts:
            self._parts.append(part)
            self._unsummed += len(part.owner) + 100  # for the arrays themselves
        if self._unsummed > MOST_PAIRS // 2:
            self.total()

    def total(self) -> Pairs:
        pairs = Pairs(*map(np.concatenate, zip(*self._parts, strict=True))).summed()
        if len(pairs.owner) > MOST_PAIRS:
            pairs, rank = pairs.ranked()
            pairs = pairs.rows(np.lexsort((-pairs.occurrences, rank))[:MOST_PAIRS])
            self.is_cut = True
        self._parts = [pairs]
        self._unsummed = 0
        return pairs
