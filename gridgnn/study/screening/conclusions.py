"""A digest as the tables that a planner opens. None has more rows than a spreadsheet."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from gridgnn.caching import derived
from gridgnn.grid import Grid
from gridgnn.grid.islands import components, firsts
from gridgnn.grid.limits import monitored
from gridgnn.grid.model import INTACT
from gridgnn.study.screening.digest import INTACT_GRID, Digest, kinds_and_rows
from gridgnn.study.screening.tallies import Margin, Worst, best_rows
from gridgnn.study.study import Study
from gridgnn.study.violations import KINDS, severity_weights

MOST_ROWS = 1_000_000
SPREADSHEET_ROWS = 1_048_575  # under a header
_NAMED_CAUSES = 3
_CLOSEST = 10


@dataclass(frozen=True)
class Conclusions:
    study: Study
    digest: Digest

    def files(self) -> dict[str, Any]:
        return {
            "reinforce": self.reinforce.drop(columns="place"),
            "causes": self.causes,
            "by_contingency": self.by_contingency.drop(columns="number"),
            "by_time": self.by_time,
            "branches": self.branches,
            "buses": self.buses,
        }

    def names(self, contingencies: Array) -> Array:
        listed = self.study.contingencies
        names = self.labels(contingencies) if listed.given_names is None else listed.given_names[contingencies]
        return np.where(contingencies == INTACT_GRID, INTACT, names)

    def labels(self, contingencies: Array) -> Array:
        """What fails, as it can be given back."""
        return self.study.contingencies.take(np.maximum(contingencies, 0)).names(self.study.grid)

    @cached_property
    def step_hours(self) -> float | None:
        """If the labels are dates that are evenly spaced, but for a few such as a change of clocks."""
        times = pd.Index(self.study.profiles.times)
        if times.inferred_type == "string":
            is_iso = times.str.match(r"\d{4}-\d\d-\d\d").all()
            times = pd.to_datetime(times, errors="coerce", utc=True, format="ISO8601" if is_iso else "%d.%m.%Y %H:%M")
        if not isinstance(times, pd.DatetimeIndex) or times.hasnans or len(times) < 2:
            return None
        hours = np.asarray((times[1:] - times[:-1]) / pd.Timedelta(hours=1))
        usual = float(np.median(hours))
        return usual if usual > 0 and np.mean(hours == usual) > 0.9 else None

    def _steps(self, name: str, counts: Array) -> dict[str, Array]:
        hours = {} if self.step_hours is None else {f"hours_{name}": counts * self.step_hours}
        return {f"steps_{name}": counts} | hours

    @cached_property
    def _places(self) -> tuple[Array, Array]:
        """Each one's kind, and its label."""
        kinds, rows = kinds_and_rows(self.study)
        return kinds, self.study.intact.violation_labels[rows]

    def _once_for_joined_buses(self, places: Array, score: Array) -> tuple[Array, Array]:
        """Those of the places that have the highest score among their joined buses, and how many more those are."""
        joint = _joints(self.study.grid)
        group = np.arange(len(self._places[0]))
        first_bus = len(self.study.limits.overload.labels)
        for first in (first_bus, first_bus + len(joint)):
            group[first : first + len(joint)] = first + joint
        rows = best_rows(group[places], score, len(group))
        kept = places[rows[rows >= 0]]
        return kept, np.bincount(group)[group[kept]] - 1

    @cached_property
    def reinforce(self) -> pd.DataFrame:
        """What is ever in violation: the most often first, and then the furthest."""
        violated = self.digest.violated
        steps, intact_steps = self.digest.steps_violated
        places = np.flatnonzero(steps)
        places, joined = self._once_for_joined_buses(places, steps[places] + np.arctan(violated.score[places]) / 2)
        order = np.lexsort((-violated.score[places], -steps[places]))[:MOST_ROWS]
        places = places[order]
        causes, rank = self.digest.causes
        leading = causes.rows(rank < _NAMED_CAUSES)
        named = self.names(leading.other)
        named = named + np.char.mod(": %d", leading.occurrences) if len(self.study.profiles) > 1 else named
        return pd.DataFrame(
            {
                "place": places,
                "element": self._places[1][places],
                "violation": np.array(KINDS)[self._places[0][places]],
                **self._steps("in_violation", steps[places]),
                "steps_in_intact_violation": intact_steps[places],
                **self._cases(violated, places, violated.details["value"][places]),
                "contingencies": np.bincount(causes.owner, minlength=len(steps))[places],
                "main_causes": pd.Series(named).groupby(leading.owner).agg("; ".join).reindex(places).fillna("").array,
                "joined_buses": joined[order],
            }
        )

    def _cases(self, worst: Worst, rows: Array, values: Array) -> dict[str, Array]:
        details = {name: own[rows] for name, own in worst.details.items()}
        return {
            "worst_value": values,
            "limit": details["limit"],
            "intact_value": details["intact_value"],
            "worst_contingency": self.names(details["contingency"]),
            "worst_time": self.study.profiles.times[details["step"]],
        }

    @cached_property
    def closest(self) -> pd.DataFrame:
        """Of what is never in violation: for each kind of limit, what comes nearest to it."""
        parts = []
        first = 0
        for kind, (limit, worst) in enumerate(zip(self.study.limits, self.digest.extremes, strict=True)):
            with np.errstate(invalid="ignore"):
                margin = (limit.sign * worst.details["limit"] - worst.score) * severity_weights(self.study.grid)[kind]
            is_clear = ~np.isin(
                _joints(self.study.grid) if kind else np.arange(len(margin)), self._violated(kind, first)
            )
            rows = np.flatnonzero(np.isfinite(margin) & is_clear & (np.abs(worst.score) > 1e-6))
            rows = self._once_for_joined_buses(first + rows, -margin[rows])[0] - first
            rows = rows[margin[rows].argsort(kind="stable")[:_CLOSEST]]
            identity = {"element": limit.labels[rows], "violation": limit.name, "margin": margin[rows]}
            parts.append(pd.DataFrame(identity | self._cases(worst, rows, limit.sign * worst.score[rows])))
            first += len(margin)
        return pd.concat([part for part in parts if len(part)] or parts[:1]).sort_values("margin", kind="stable")

    def _violated(self, kind: int, first: int) -> Array:
        """The rows of that kind of limit; for buses, their joints."""
        rows = np.flatnonzero(self.digest.steps_violated[0, first : first + len(self.study.limits[kind].labels)])
        return _joints(self.study.grid)[rows] if kind else rows

    @cached_property
    def causes(self) -> pd.DataFrame:
        causes = self.digest.causes[0]
        causes = causes.rows(np.isin(causes.owner, self.reinforce.place))
        return pd.DataFrame(
            {
                "element": self._places[1][causes.owner],
                "violation": np.array(KINDS)[self._places[0][causes.owner]],
                "contingency": self.names(causes.other),
                "steps": causes.occurrences,
                "worst_value": causes.value,
                "elements": self.labels(causes.other),
            }
        )

    @cached_property
    def by_contingency(self) -> pd.DataFrame:
        """The most often in trouble first, then the most severe, and then by the load that is cut off."""
        margin = self.digest.by_contingency
        causes = self.digest.causes[0]
        counts, maxima = margin.counts, margin.maxima
        trouble = counts["with_new_violation"] + counts["diverged"] + counts["slack_lost"]
        rows = np.lexsort((-maxima["lost_load_mw"], -maxima["severity"], -trouble))[:MOST_ROWS]
        worst = best_rows(causes.other, causes.score, len(trouble))[rows]
        place = np.append(causes.owner, 0)[worst]
        return pd.DataFrame(
            {
                "number": rows,
                "contingency": self.names(rows),
                **_margin_columns(margin, "steps", rows),
                "worst_violation": np.where(worst >= 0, np.array(KINDS)[self._places[0][place]], ""),
                "worst_element": np.where(worst >= 0, self._places[1][place], ""),
                "worst_value": np.append(causes.value, np.nan)[worst],
                "worst_time": self._times(margin.worst[rows], maxima["severity"][rows] > 0),
                "elements": self.labels(rows),
            }
        )

    def _times(self, steps: Array, is_given: Array) -> Array:
        times = pd.Index(self.study.profiles.times[steps]).to_numpy(object, copy=True)  # NumPy turns dates into numbers
        times[~is_given] = None
        return times

    @cached_property
    def step_severity(self) -> Array:
        maxima = self.digest.by_step.maxima
        return np.fmax(maxima["severity"], maxima["intact_severity"])

    @cached_property
    def kept_steps(self) -> Array:
        """In the order of time. Beyond MOST_ROWS, the most severe."""
        return np.sort((-self.step_severity).argsort(kind="stable")[:MOST_ROWS])

    @cached_property
    def by_time(self) -> pd.DataFrame:
        margin, rows = self.digest.by_step, self.kept_steps
        worst = np.where(margin.maxima["severity"][rows] > 0, self.names(margin.worst[rows]), "")
        columns = _margin_columns(margin, "contingencies", rows)
        return pd.DataFrame({"time": self.study.profiles.times[rows], **columns, "worst_contingency": worst})

    def _extreme(self, kind: int, name: str, prefix: str, rows: Array) -> dict[str, Array]:
        worst = self.digest.extremes[kind]
        has_value = np.isfinite(worst.score[rows])
        details = {key: own[rows] for key, own in worst.details.items()}
        return {
            name: np.where(has_value, self.study.limits[kind].sign * worst.score[rows], np.nan),
            f"{prefix}_contingency": np.where(has_value, self.names(details["contingency"]), ""),
            f"{prefix}_time": self._times(details["step"], has_value),
        }

    @property
    def branches(self) -> dict[str, Array]:
        table = monitored(self.study.grid)
        limit = self.study.limits.overload
        rows = np.flatnonzero(table.rated)
        return {
            **{"element": table.kind[rows], "index": table.index[rows], "name": table.name[rows]},
            "limit_percent": _stated(limit.emergency[rows]),
            **self._extreme(0, "max_loading_percent", "cause", rows),
            "intact_loading_percent": self.digest.extremes[0].details["intact_value"][rows],
            **self._steps("in_violation", self.digest.steps_violated[0, rows]),
        }

    @property
    def buses(self) -> dict[str, Array]:
        table = self.study.grid.buses
        loadings, low, high = self.study.limits
        rows = np.flatnonzero(table.node >= 0)
        too_low, too_high = self.digest.steps_violated[0, len(loadings.labels) :][: 2 * len(table)].reshape(2, -1)
        return {
            **{"bus": table.index[rows], "name": table.name[rows]},
            **{"min_limit_pu": _stated(low.emergency[rows]), "max_limit_pu": _stated(high.emergency[rows])},
            **self._extreme(1, "min_vm_pu", "min", rows),
            **self._extreme(2, "max_vm_pu", "max", rows),
            **self._steps("in_undervoltage", too_low[rows]),
            **self._steps("in_overvoltage", too_high[rows]),
        }


def _stated(limits: Array) -> Array:
    return np.where(np.isinf(limits), np.nan, limits)


def _margin_columns(margin: Margin, counted: str, rows: Array) -> dict[str, Array]:
    counts = {f"{counted}_{name}": own[rows] for name, own in margin.counts.items()}
    return counts | {name: -own[rows] if "min_vm" in name else own[rows] for name, own in margin.maxima.items()}


@derived
def _joints(grid: Grid) -> Array:
    """[buses] the first of the buses that closed switches join to each."""
    ties = grid.branches.ends[grid.branches.is_tie & (grid.branches.element < 0)]
    cluster = components(ties, len(grid.nodes))[grid.buses.node]
    return firsts(np.where(grid.buses.node >= 0, cluster, -1 - np.arange(len(cluster))))
