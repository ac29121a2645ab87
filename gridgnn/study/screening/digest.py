"""What is worth keeping of each job, and of all jobs together.

A *place* is one limit of one thing: the overload of a branch, the undervoltage of a bus, and so on.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from gridgnn.powerflow.results import EXTREME
from gridgnn.study.jobs import SolvedJob
from gridgnn.study.rows import DIVERGED, SLACK_LOST, STATUSES
from gridgnn.study.screening.tallies import Margin, Pairs, PairTally, Worst, best_rows, highest_by_step
from gridgnn.study.study import Job, Study
from gridgnn.study.violations import KINDS, severity_weights
from gridgnn.tables import Columns, decoded

KEPT_CONTINGENCIES = 25
INTACT_GRID = -1  # in place of a contingency
PERIODS = 104  # of the heat map
# Loadings are counted between these, in per cent.
LOADING_EDGES = np.r_[np.arange(0, 200, 0.5), 200 * 1.02 ** np.arange(110)]
_MARGINAL = ("max_loading_percent", "min_vm_pu", "max_vm_pu")


def kinds_and_rows(study: Study) -> tuple[Array, Array]:
    """Of each place: its kind of violation, and its row in `IntactGrid.violation_labels`."""
    loadings, buses, units = len(study.limits.overload.labels), len(study.grid.buses), len(study.grid.units)
    rows = [np.arange(loadings), *[loadings + np.arange(buses)] * 2, *[loadings + buses + np.arange(units)] * 2]
    return np.arange(len(KINDS)).repeat([len(own) for own in rows]), np.concatenate(rows)


def _places(study: Study, found: Array) -> Array:
    buses, units = len(study.grid.buses), len(study.grid.units)
    return found["row"] + np.array([0, 0, buses, buses, buses + units])[found["kind"]]


def period_of_step(study: Study, step: Array) -> Array:
    return step.astype(np.int64) * min(PERIODS, len(study.profiles)) // len(study.profiles)


@dataclass(frozen=True)
class Ranking:
    """The contingencies with the worst new violations, each with that one."""

    columns: dict[str, Array]
    key: Array

    @classmethod
    def of(cls, table: Columns, key: Array) -> Ranking:
        rows = (-table["severity"]).argsort(kind="stable")
        rows = rows[np.sort(np.unique(key[rows], return_index=True)[1])[:KEPT_CONTINGENCIES]]
        return cls(decoded({name: column.take(rows) for name, column in table.items()}), key[rows])

    def merged(self, later: Ranking) -> Ranking:
        if not len(later.key):
            return self
        both = {name: np.concatenate([column, later.columns[name]]) for name, column in self.columns.items()}
        return Ranking.of(both, np.r_[self.key, later.key])

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.columns)


class Findings(NamedTuple):
    """Of one job. They hold no table by scenario."""

    job: Job
    statuses: Counter[str]
    counts: Counter[str]
    peaks: dict[str, float]
    extremes: list[Worst]  # for the rows of each of `Limits`, by sign × value
    violated: Worst  # by place, by how far it goes beyond its limit
    steps_violated: Array  # [with or without an outage, in the intact grid; places]
    by_contingency: Margin
    by_step: Margin
    causes: Pairs  # places and contingencies
    heat: Pairs  # contingencies and periods
    loading_bins: Array  # [loadings, steps] of the highest
    worst: Ranking


def findings_of(
    study: Study, solved: SolvedJob, summary: Columns, new: Columns, caused: Array, found: Array, intact: Array
) -> Findings:
    """`found` and `intact` are records of all violations, and `caused` of the new ones, whose rows are `new`."""
    job = solved.job
    status = summary["status"].codes
    step = solved.answers.step + job.steps.start
    contingency = solved.contingency + job.contingencies.start
    extremes, loading_bins = _extremes(study, solved, contingency, step)
    is_unsolved = (status == DIVERGED) | (status == SLACK_LOST)
    has_heat_map = len(study.profiles) > 1
    hot = np.flatnonzero(((summary["new_violations"] > 0) | is_unsolved) & has_heat_map)
    severity = summary["severity"][hot]
    peaks = {"mismatch_mva": summary["max_mismatch_mva"], "unchecked_branches": summary["unchecked_branches"]}
    return Findings(
        job,
        +Counter(dict(zip(STATUSES, np.bincount(status, minlength=len(STATUSES)).tolist(), strict=True))),
        _counts(study, solved, summary),
        {name: float(np.fmax.reduce(values, initial=0)) for name, values in peaks.items()},
        extremes,
        *_violated(study, solved, found, intact, contingency),
        *_margins(study, solved, summary, is_unsolved, intact),
        Pairs.of(_places(study, caused), contingency[caused["scenario"]], caused["severity"], caused["value"]),
        Pairs.of(contingency[hot], period_of_step(study, step[hot]), severity, severity),
        loading_bins,
        Ranking.of(new, new["contingency"].codes + job.contingencies.start),
    )


def _counts(study: Study, solved: SolvedJob, summary: Columns) -> Counter[str]:
    is_lost = ~solved.intact.is_solved | solved.period.supply.lost.is_slack_lost
    flags = {
        "intact_unsolved": is_lost & solved.job.opens_its_steps,  # by step
        "by_newton": summary["solved_by"].codes,
        "with_new_violations": summary["new_violations"],
        "slack_over_limit": summary["slack_p_mw"] > summary["slack_max_p_mw"] + study.tolerance_mva,
        "redispatched": np.abs(summary["redispatch_mw"]) > study.tolerance_mva,
        "at_q_limit": summary["generators_at_q_limit"],
        "taken_over": solved.answers.is_taken_over,
        "without_q_limits": solved.answers.is_unlimited,
    }
    counts = {name: int(np.count_nonzero(own)) for name, own in flags.items()}
    return Counter(counts | {"hunting": solved.hunting_steps})


def _extremes(study: Study, solved: SolvedJob, contingency: Array, step: Array) -> tuple[list[Worst], Array]:
    extremes = []
    bins = np.zeros((0, 0), np.uint16)
    steps = len(solved.job.steps)
    for limit, name in zip(study.limits, ("loading_percent", "vm_pu", "vm_pu"), strict=True):
        highest, scenarios = highest_by_step(getattr(solved.answers.results, name), float(limit.sign), steps)
        rows = np.arange(len(highest))
        own_step = highest.argmax(axis=1)
        scenario = scenarios[rows, own_step]
        details = {
            "contingency": contingency[scenario],
            "step": step[scenario],
            "limit": np.where(solved.answers.has_outage[scenario], limit.emergency, limit.normal),
            "intact_value": getattr(solved.intact.results, name)[rows, own_step],
        }
        extremes.append(Worst(highest[rows, own_step], details))
        if name == "loading_percent" and len(study.profiles) > 1:
            bins = np.searchsorted(LOADING_EDGES[:-1], highest).astype(np.uint16)
    return extremes, bins


def _excess(study: Study, found: Array) -> Array:
    return np.abs(found["value"] - found["limit"]) * severity_weights(study.grid)[found["kind"]]


def _violated(study: Study, solved: SolvedJob, found: Array, intact: Array, contingency: Array) -> tuple[Worst, Array]:
    """The intact grid's own violation stays the worst, unless an outage makes it a new one."""
    places = len(study.limits.overload.labels) + 2 * len(study.grid.buses) + 2 * len(study.grid.units)
    is_violated = np.zeros((2, places, len(solved.job.steps)), bool)
    is_violated[0, _places(study, found), solved.answers.step[found["scenario"]]] = True
    is_violated[:, _places(study, intact), intact["scenario"]] = True
    counted = found[found["is_new"] | ~found["intact_violates"]]
    columns = {name: np.r_[intact[name], counted[name], np.nan] for name in ("value", "limit", "intact_value")}
    columns["contingency"] = np.r_[np.full(len(intact), INTACT_GRID), contingency[counted["scenario"]], 0]
    columns["step"] = np.r_[intact["scenario"], solved.answers.step[counted["scenario"]], 0] + solved.job.steps.start
    excess = np.r_[_excess(study, intact), _excess(study, counted), -np.inf]
    rows = best_rows(np.r_[_places(study, intact), _places(study, counted)], excess[:-1], places)
    return Worst(excess[rows], {name: own[rows] for name, own in columns.items()}), is_violated.sum(axis=2)


def _margins(
    study: Study, solved: SolvedJob, summary: Columns, is_unsolved: Array, intact: Array
) -> tuple[Margin, Margin]:
    """By contingency, and by step. Minima are kept as the maxima of their negatives."""
    job = solved.job
    lost_mw = np.where(solved.lost.is_slack_lost, 0, summary["lost_load_mw"])
    signs = dict(zip(_MARGINAL, (limit.sign for limit in study.limits), strict=True))
    flags = {
        "in_violation": summary["violations"] > 0,
        "with_new_violation": summary["new_violations"] > 0,
        "diverged": is_unsolved & ~solved.lost.is_slack_lost,
        "without_q_limits": summary["without_q_limits"],
        "slack_lost": is_unsolved & solved.lost.is_slack_lost,
        "with_lost_load": (lost_mw > 0) & (solved.answers.has_outage | (solved.period.switching is not None)),
    }
    values = {"severity": summary["severity"], "lost_load_mw": lost_mw * flags["with_lost_load"]}
    values |= {name: sign * summary[name] for name, sign in signs.items()}
    flags, values = (
        {name: own.reshape(len(job.steps), -1) for name, own in table.items()} for table in (flags, values)
    )
    by_step = Margin.of(flags, values, 1, job.contingencies.start)
    by_step.maxima["intact_severity"] = np.zeros(len(job.steps), np.float32)
    np.maximum.at(by_step.maxima["intact_severity"], intact["scenario"], _excess(study, intact).astype(np.float32))
    for kind, (name, sign) in enumerate(signs.items()):
        by_step.maxima[f"intact_{name}"] = (sign * solved.intact.results.totals[EXTREME[kind]]).astype(np.float32)
    return Margin.of(flags, values, 0, job.steps.start), by_step


class Digest:
    """The findings of jobs that arrive in order."""

    def __init__(self, study: Study, first: Findings) -> None:
        self.study = study
        self.statuses = Counter[str]()
        self.counts = Counter[str]()
        self.peaks = first.peaks
        self.extremes, self.violated, self.worst = first.extremes, first.violated, first.worst
        self.steps_violated = np.zeros_like(first.steps_violated)
        self.by_contingency = first.by_contingency.empty(len(study.contingencies))
        self.by_step = first.by_step.empty(len(study.profiles))
        self.cause_tally, self.heat_tally = PairTally(), PairTally()
        self.loading_counts = np.zeros((len(first.loading_bins), len(LOADING_EDGES)), np.int32)  # of steps
        self._open_step: tuple[Array, Array] | None = None
        self.add(first)

    def add(self, part: Findings) -> None:
        self.statuses.update(part.statuses)
        self.counts.update(part.counts)
        self.peaks = {name: max(value, part.peaks[name]) for name, value in self.peaks.items()}
        for own, theirs in zip((*self.extremes, self.violated), (*part.extremes, part.violated), strict=True):
            own.take_worse(theirs)
        self.by_contingency.add(part.job.contingencies, part.by_contingency)
        self.by_step.add(part.job.steps, part.by_step)
        self.cause_tally.add(part.causes)
        self.heat_tally.add(part.heat)
        self.worst = self.worst.merged(part.worst)
        self._count_steps(part)

    def _count_steps(self, part: Findings) -> None:
        """A job has whole steps, or a part of one. That step counts once its last job is in."""
        violated, bins = part.steps_violated, part.loading_bins
        if self._open_step is not None:
            violated = violated | self._open_step[0]
            bins = np.maximum(bins, self._open_step[1])
        self._open_step = (violated, bins) if part.job.contingencies.stop < len(self.study.contingencies) else None
        if self._open_step is None:
            self.steps_violated += violated
            np.add.at(
                self.loading_counts.ravel(), bins + len(LOADING_EDGES) * np.arange(len(bins))[:, None], np.int32(1)
            )

    @cached_property
    def causes(self) -> tuple[Pairs, Array]:
        """Once all jobs are in: as `Pairs.ranked`."""
        return self.cause_tally.total().ranked()
