"""From a job to its answers. Nothing here depends on another job."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.grid.contingencies import Contingencies
from gridgnn.grid.scenarios import LostSupply, Scenarios, injections
from gridgnn.powerflow.solver import Readings, state_of
from gridgnn.powerflow.tile import State
from gridgnn.study.intact import Answers, Period, period_tables
from gridgnn.study.periods import period_of
from gridgnn.study.study import Job, Study
from gridgnn.study.supply import Supply, supply_of
from gridgnn.study.takeover import with_takeovers


class SolvedJob(NamedTuple):
    """A solved job."""

    job: Job
    contingencies: Contingencies
    answers: Answers
    intact: Answers  # at each of its steps
    lost: LostSupply
    period: Period

    @property
    def contingency(self) -> Array:
        """Each scenario's place in `contingencies`."""
        return np.tile(np.arange(len(self.contingencies)), len(self.job.steps))

    @property
    def hunting_steps(self) -> int:
        return int(self.period.is_hunting.sum()) if self.job.opens_its_steps else 0


def solve_job(study: Study, job: Job, readings: Readings, kept: Collection[str] = ()) -> SolvedJob:
    """Voltages and loadings go into `readings`. `kept` names further fields of the state to return."""
    grid = study.grid
    kept = (*study.intact.reported, *kept)
    contingencies = study.contingencies.part(job.contingencies)
    period = period_of(study, job.steps)
    is_intact_alone = len(contingencies) == 1 and not contingencies.have_effect(grid)[0]
    if is_intact_alone and study.varies and study.predictor is None:
        intact = study.intact.solve(period, readings, kept)
        return SolvedJob(job, contingencies, intact, intact, period.supply.lost, period)

    intact = study.intact.solve(period) if study.varies else study.intact.stored
    supply = period.supply
    if not is_intact_alone:
        p_mw = period.dispatch.p_mw
        supply = supply_of(
            grid, contingencies, period.switching, p_mw, study.options.physics.has_one_reference, period.supply
        )
        supply = with_takeovers(study, supply, p_mw, intact, supply.step)
    starts, start = _starts(study, period, supply, intact)
    tables = period_tables(grid, period, supply, start)
    solver = study.intact.solver if study.options.verify else replace(study.intact.solver, corrects=False)
    answers = Answers(supply.left, tables, solver.solve(tables, starts, kept, readings))
    return SolvedJob(job, contingencies, answers, intact, supply.lost, period)


def _starts(study: Study, period: Period, supply: Supply, intact: Answers) -> tuple[State, Array]:
    """A table of starts, and each scenario's column: the model's answer, or else the intact grid at its step."""
    grid, left, topology, step = study.grid, supply.left, supply.topology, supply.step
    if study.predictor is None:
        return intact.results.state, step
    is_scheduled = left.unit_on & (np.arange(len(grid.units))[:, None] != left.successor)
    dispatch = period.dispatch.take(step)
    dispatch = dispatch._replace(p_mw=dispatch.p_mw * is_scheduled[:, topology])
    given = injections(grid, dispatch, left.unit_on[:, topology])
    masks = (mask.take(topology, axis=1) for mask in (left.role, left.supplied_branches(grid)))
    return state_of(grid, *study.predictor(Scenarios(*given, *masks))), np.arange(len(step))
