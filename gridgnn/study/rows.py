"""A solved job's answers as rows under the user's own names."""

from typing import Any

import numpy as np
from numpy import ndarray as Array

from gridgnn.grid import Grid
from gridgnn.grid.scenarios import demand_mw, masked_sums
from gridgnn.grid.topology import DEAD, seats_of
from gridgnn.powerflow.results import AT_REACTIVE_LIMIT, EXTREME, FROM_OTHER_SLACKS, PLACE, REDISPATCH
from gridgnn.powerflow.tile import MISMATCH, STEPS
from gridgnn.study.jobs import SolvedJob
from gridgnn.study.powers import slack_outputs_mw
from gridgnn.study.study import Study
from gridgnn.study.violations import KINDS, Tally
from gridgnn.tables import Coded

STATUSES = ("unverified", "slack_lost", "diverged", "violation", "islanded", "unrated", "secure")
UNVERIFIED, SLACK_LOST, DIVERGED, VIOLATION, ISLANDED, UNRATED, SECURE = range(len(STATUSES))
_STATUS_NAMES = np.array(STATUSES, dtype=object)
_SOLVERS = np.array(["model", "newton"], dtype=object)
_KIND_NAMES = np.array(KINDS, dtype=object)
_EXTREMES = (("max_loading_percent", "max_loading_at"), ("min_vm_pu", "min_vm_at"), ("max_vm_pu", "max_vm_at"))


def summary_rows(study: Study, solved: SolvedJob, tally: Tally) -> dict[str, Any]:
    grid, answers, job = study.grid, solved.answers, solved.job
    totals, progress = answers.results.totals, answers.results.state.progress
    has_outage = answers.has_outage.view(np.uint8)
    mva = np.where(answers.is_solved, grid.base_mva, np.nan)
    slack_p, slack_max_p = _slack_powers(solved)
    coverage = study.intact.coverage
    rows = {
        "time": Coded(study.profiles.times[job.steps.start : job.steps.stop], answers.step),
        "contingency": Coded(solved.contingencies.names(grid), solved.contingency),
        "status": Coded(_STATUS_NAMES, _statuses(study, solved, tally, has_outage)),
        "solved_by": Coded(_SOLVERS, ((progress[STEPS] > 0) | (study.predictor is None)).view(np.uint8)),
        "max_mismatch_mva": progress[MISMATCH] * mva,
        "lost_load_mw": solved.lost.load_mw + _stranded_load_mw(grid, solved),
        **tally._asdict(),
    }
    for kind, (value, place) in enumerate(_EXTREMES):
        rows[value] = totals[EXTREME[kind]]
        rows[place] = Coded(study.intact.place_labels[kind], totals[PLACE[kind]].astype(np.intp) + 1)
    return rows | {
        "slack_p_mw": slack_p * mva,
        "slack_max_p_mw": slack_max_p * grid.base_mva,
        "lost_generation_mw": _lost_generation_mw(study, solved),
        "redispatch_mw": totals[REDISPATCH] * mva,
        "generators_at_q_limit": (totals[AT_REACTIVE_LIMIT] * answers.is_solved).astype(np.int64),
        "unchecked_branches": coverage.unchecked.take(has_outage),
        "without_q_limits": answers.is_unlimited,
    }


def _statuses(study: Study, solved: SolvedJob, tally: Tally, has_outage: Array) -> Array:
    """The first that applies."""
    status = np.where(study.intact.coverage.checked > 0, SECURE, UNRATED).astype(np.uint8).take(has_outage)
    for code, applies in (
        (ISLANDED, solved.lost.is_islanded | study.grid.has_stranded_buses),
        (VIOLATION, tally.violations > 0),
        (DIVERGED, ~solved.answers.is_solved),
        (SLACK_LOST, solved.lost.is_slack_lost),
        (UNVERIFIED, not study.options.verify),
    ):
        np.copyto(status, code, where=applies)
    return status


def _slack_powers(solved: SolvedJob) -> tuple[Array, Array]:
    """In p.u., with the maximum: of all slacks together, or of the one that has taken over."""
    answers = solved.answers
    has_successor = answers.left.successor >= 0
    counts = np.empty(answers.left.seat_node.shape, bool)
    counts[:-1] = ~has_successor
    counts[-1] = has_successor
    maximum = np.where(counts, answers.tables.seat_range[1], 0.0).cumsum(axis=0)[-1]
    maximum[np.isinf(maximum)] = np.nan
    power = masked_sums(counts, answers.topology, answers.results.state.slack_p, np.arange(len(answers.step)))
    power += answers.results.totals[FROM_OTHER_SLACKS]
    return power, maximum.take(answers.topology)


def _stranded_load_mw(grid: Grid, solved: SolvedJob) -> Array | float:
    if not grid.has_stranded_buses:
        return 0.0
    return demand_mw(grid, solved.answers.tables.unit_p_mw, grid.stranded_loads).sum(axis=0)[solved.answers.step]


def _lost_generation_mw(study: Study, solved: SolvedJob) -> Array:
    """As scheduled. A slack that is lost counts with what it gave in the intact grid."""
    grid, answers = study.grid, solved.answers
    left, topology, step = answers.left, answers.topology, answers.step
    if not answers.tables.has_outage.any() and solved.period.switching is None:
        return np.zeros(len(step))
    units = (grid.generators & ~grid.slacks).nonzero()[0]
    is_lost = ~left.unit_on[units] | (left.role[grid.units.node[units]] == DEAD)
    scheduled_mw = np.maximum(answers.tables.unit_p_mw[units] * grid.units.factor[units, None], 0)
    lost_mw = masked_sums(is_lost, topology, scheduled_mw, step)
    if (has_failed := ~left.unit_on[seats_of(grid).units]).any():
        lost_mw += masked_sums(has_failed, topology, np.maximum(slack_outputs_mw(study, solved.intact), 0), step)
    return lost_mw


def violation_rows(labels: Array, found: Array) -> dict[str, Any]:
    """In the order of their scenarios. `labels` are the `violation_labels`."""
    order = found["scenario"].argsort(kind="stable")
    return {
        "scenario": found["scenario"][order].astype(np.int64),
        "violation": Coded(_KIND_NAMES, found["kind"][order]),
        "element": Coded(labels, found["row"][order]),
        **{name: found[name][order] for name in ("value", "limit", "intact_value", "is_new", "severity")},
    }
