"""What is given at some time steps, once the profile has switched and the controllers have moved their taps."""

from dataclasses import replace

import numpy as np
from numpy import ndarray as Array

from gridgnn.grid.contingencies import Contingencies
from gridgnn.grid.limits import monitored
from gridgnn.powerflow.acceptance import finest_tolerance_mva
from gridgnn.powerflow.pattern import elimination_of, indices
from gridgnn.powerflow.tables import tasks_of
from gridgnn.powerflow.tap_control import MOST_MOVES, regulate_taps
from gridgnn.powerflow.tile import SOLVED, STAGE
from gridgnn.study.intact import Period
from gridgnn.study.study import Study
from gridgnn.study.supply import supply_of
from gridgnn.study.takeover import with_takeovers
from gridgnn.study.tap_plan import TapPlan


def period_of(study: Study, steps: range) -> Period:
    if not study.varies:
        return study.intact.stored_period
    grid, profiles = study.grid, study.profiles
    period = study.intact.period(profiles.dispatch(steps, within_maxima=study.options.slack != "single"))
    if (switching := profiles.switching(steps)) is not None:
        p_mw = period.dispatch.p_mw
        supply = supply_of(grid, Contingencies.none(), switching, p_mw, study.options.physics.has_one_reference)
        supply = with_takeovers(study, supply, p_mw, study.intact.stored, np.zeros(len(steps), int))
        period = period._replace(switching=switching, supply=supply)
    if profiles.ratings is not None:
        rerated = indices((np.cumsum(monitored(grid).rated) - 1)[profiles.ratings.rows])
        gain = np.ascontiguousarray(1 / profiles.ratings.values[:, steps.start : steps.stop])
        period = period._replace(settings=period.settings._replace(rerated=rerated, loading_gain=gain))
    return period if study.taps is None else _with_taps(study, study.taps, period, study.taps.positions(steps))


def _with_taps(study: Study, plan: TapPlan, period: Period, positions: Array) -> Period:
    """Solved to the finest tolerance, so that a voltage beside the edge of its band is on the right side of it."""
    grid = study.grid
    supply = period.supply
    tables = study.intact.tables(period)
    solver = replace(study.intact.solver, tolerance_mva=finest_tolerance_mva(grid), limits=None)
    nodes = grid.buses.node[plan.controllers.bus]
    own_branch = [np.flatnonzero(grid.branches.element == element)[0] for element in plan.controllers.element]
    can_act = supply.left.branch_on[own_branch][:, supply.topology] & (nodes >= 0)[:, None]

    def voltages(positions: Array, steps: Array) -> Array:
        tasks = tasks_of(steps, supply.topology[steps])
        own = tables._replace(tasks=tasks, **plan.applied(period.settings, positions)._asdict())
        state = solver.solve(own, study.intact.start, ("vm",)).state
        vm = state.vm[elimination_of(grid).step_of_node[nodes]]
        return np.where(can_act[:, steps] & (vm > 0) & (state.progress[STAGE] == SOLVED), vm, np.nan)

    is_hunting = regulate_taps(plan.controllers, plan.changer_of_controller, positions, voltages)
    return period._replace(
        settings=plan.applied(period.settings, positions), positions=positions, is_hunting=is_hunting
    )


def notes_on_hunting(steps: int) -> tuple[str, ...]:
    note = f"Tap controllers did not settle at {steps:,} time steps. Their taps stand as after {MOST_MOVES} moves."
    return (note,) if steps else ()
