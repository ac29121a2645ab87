"""Where the controls could not keep generators within their limits."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.grid import Grid
from gridgnn.grid.limits import ROUNDING
from gridgnn.grid.topology import seats_of
from gridgnn.powerflow.generators import generators_of, reactive_range_mvar
from gridgnn.study.intact import Answers
from gridgnn.study.study import Study

_VAST_MVAR = 1e15


class Breaches(NamedTuple):
    """An entry per unit beyond a limit, in MW or Mvar."""

    scenario: Array
    row: Array  # of the grid's units
    value: Array
    limit: Array
    intact_value: Array
    intact_violates: Array


class _Powers(NamedTuple):
    """Each [rows, scenarios]. The value is NaN where no limit applies."""

    value: Array
    least: Array
    most: Array

    def nearest_allowed(self) -> Array:
        return np.clip(self.value, self.least, self.most)


def _breaches(own: _Powers, intact: _Powers, step: Array) -> Breaches:
    """By the rows and columns of `own`. `step` is each of its columns' column in `intact`."""
    limit = own.nearest_allowed()
    rows, columns = (np.abs(own.value - limit) > ROUNDING).nonzero()
    value, limit = own.value[rows, columns], limit[rows, columns]
    in_intact = rows, step[columns]
    intact_excess = (intact.value - intact.nearest_allowed())[in_intact] * np.sign(value - limit)
    return Breaches(columns, rows, value, limit, intact.value[in_intact], intact_excess > ROUNDING)


def _slack_powers(grid: Grid, answers: Answers) -> _Powers:
    is_given = answers.is_solved & (answers.left.seat_node >= 0).take(answers.topology, axis=1)
    least, most = answers.tables.seat_range.take(answers.topology, axis=2) * grid.base_mva
    return _Powers(np.where(is_given, answers.results.state.slack_p * grid.base_mva, np.nan), least, most)


def beyond_active_limits(grid: Grid, answers: Answers, intact: Answers) -> Breaches:
    """What the generators cannot cover stays with the slack. Several at one node go by the name of the first."""
    found = _breaches(_slack_powers(grid, answers), _slack_powers(grid, intact), answers.step)
    seats = seats_of(grid)
    topology = answers.topology[found.scenario]
    units = answers.left.successor[topology]
    for unit, seat in zip(seats.units[::-1], seats.of_unit[::-1], strict=True):
        units[(found.row == seat) & answers.left.unit_on[unit, topology]] = unit
    return found._replace(row=units)


def _sum_by_site(site: Array, values: Array) -> Array:
    """[units, scenarios] for each unit, the sum over all at its site. The sites ascend."""
    _, first, group = np.unique(site, return_index=True, return_inverse=True)
    return values if len(first) == len(site) else np.add.reduceat(values, first, axis=0)[group]


def _split(site: Array, needed: Array, least: Array, most: Array, is_on: Array) -> Array:
    """Each unit's part of what its site needs. As in pandapower, all are equally far into their ranges."""
    with np.errstate(invalid="ignore", divide="ignore"):
        width = _sum_by_site(site, most - least)
        is_proportional = (width > 0) & (width < np.inf)
        share = np.where(is_proportional, (most - least) / width, is_on / _sum_by_site(site, is_on * 1.0))
        origin = np.where(is_proportional, least, np.clip(0.0, least, most))
        inside = np.clip(origin + share * (needed - _sum_by_site(site, origin)), least, most)
        excess = needed - np.clip(needed, _sum_by_site(site, least), _sum_by_site(site, most))
        left = needed - _sum_by_site(site, inside)  # where a unit without limits stands beside one with
        room = np.minimum(np.where(left > 0, most - inside, inside - least), _VAST_MVAR)
        inside += np.nan_to_num(left * room / _sum_by_site(site, room), posinf=0, neginf=0) * ~is_proportional
        return np.where(excess == 0, inside, np.where(excess > 0, most, least) + share * excess)


def reactive_outputs_mvar(study: Study, answers: Answers, scenarios: Array) -> _Powers:
    """Of `Generators.holders`."""
    grid = study.grid
    generators = generators_of(study.grid, study.options.physics)
    units = generators.holders
    topology = answers.topology[scenarios]
    state = answers.results.state
    site = generators.units["site"][units]
    sharers = generators.sharers
    p_mw = grid.units.p_mw[:, None]
    if len(grid.curves):  # their limits depend on it
        p_mw = answers.tables.unit_p_mw[:, answers.step[scenarios]]
        factor = generators.units["factor"][sharers, None]
        p_mw[sharers] += state.extra[:, scenarios] / np.where(factor == 0, np.inf, factor)
    is_on = answers.left.unit_on[units][:, topology]
    least, most = (np.where(is_on, bound[units], 0.0) for bound in reactive_range_mvar(grid, p_mw))
    return _Powers(_split(site, state.reactive[site][:, scenarios] * grid.base_mva, least, most, is_on), least, most)


def _reactive_powers(study: Study, answers: Answers, scenarios: Array) -> _Powers:
    """Where a limit applies."""
    grid = study.grid
    generators = generators_of(study.grid, study.options.physics)
    units = generators.holders
    topology = answers.topology[scenarios]
    site, is_on = generators.units["site"][units], answers.left.unit_on[units][:, topology]
    value, least, most = reactive_outputs_mvar(study, answers, scenarios)
    is_beside_slack = _sum_by_site(site, (is_on & grid.slacks[units, None]) * 1.0) > 0
    is_supplied = answers.left.zone[grid.units.node[units]][:, topology] > 0
    is_limited = is_on & is_supplied & ~is_beside_slack & answers.is_solved[scenarios]
    return _Powers(np.where(is_limited, value, np.nan), least, most)


def beyond_reactive_limits(study: Study, answers: Answers, intact: Answers) -> Breaches:
    """In the scenarios that solve only without the limits, and for a generator that has taken over."""
    scenarios = (answers.is_unlimited | answers.is_taken_over).nonzero()[0]
    theirs = _reactive_powers(study, intact, np.arange(len(intact.step)))
    found = _breaches(_reactive_powers(study, answers, scenarios), theirs, answers.step[scenarios])
    units = generators_of(study.grid, study.options.physics).holders
    return found._replace(scenario=scenarios[found.scenario], row=units[found.row])
