"""The flows into branches and the outputs of generators, from a solved job that has kept its whole state."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.caching import derived
from gridgnn.compiled import kernel
from gridgnn.grid import Grid
from gridgnn.grid.topology import seats_of
from gridgnn.powerflow.generators import generators_of
from gridgnn.powerflow.judge import complex_voltage
from gridgnn.powerflow.solver import voltages_of
from gridgnn.powerflow.tile import TaskTables
from gridgnn.study.intact import Answers
from gridgnn.study.power_limits import reactive_outputs_mvar
from gridgnn.study.study import Study

GENERATOR_KINDS = ("gen", "sgen", "ext_grid")


class Outputs(NamedTuple):
    """Each [units, scenarios], as injections."""

    p_mw: Array
    q_mvar: Array


def flows_mva(grid: Grid, answers: Answers) -> Array:
    """[from or to, elements, scenarios] complex. 0 for what is out, and NaN without a solution."""
    voltage = complex_voltage(*voltages_of(grid, answers.results.state))
    flows = np.zeros((2, len(grid.elements), len(answers.step)), complex)
    _fill_flows(grid.branches.ends, grid.branches.admittances, _terminals(grid), answers.tables, voltage, flows)
    flows *= grid.base_mva
    flows[..., ~answers.is_solved] = complex(np.nan, np.nan)
    return flows


@derived
def _terminals(grid: Grid) -> Array:
    """[branches, 2] for each end, its row among all from ends and then all to ends of the elements; or -1."""
    element = grid.branches.element
    count = len(grid.elements)
    rows = element[:, None] + [0, count]
    is_one_of_several = np.bincount(element + 1)[element + 1] > 1
    buses = grid.elements.buses[element, :2]
    matches = grid.branches.ends[:, :, None] == np.append(grid.buses.node, -1)[buses][:, None, :]
    by_node = np.where(matches.any(axis=2), element[:, None] + count * matches.argmax(axis=2), -1)
    return np.where(element[:, None] < 0, -1, np.where(is_one_of_several[:, None], by_node, rows))


@kernel
def _fill_flows(ends: Array, stored: Array, terminals: Array, tables: TaskTables, voltage: Array, flows: Array) -> None:
    by_row = flows.reshape(-1, flows.shape[-1])
    tasks = tables.tasks

    def fill(branch: int, admittances: Array, s: int) -> None:
        for end in range(2):
            here, there = voltage[ends[branch, end], s], voltage[ends[branch, 1 - end], s]
            if terminals[branch, end] >= 0:
                current = admittances[2 * end] * here + admittances[2 * end + 1] * there
                by_row[terminals[branch, end], s] = here * np.conj(current)

    for branch in range(len(ends)):
        admittances = stored[branch]
        for s in range(len(tasks)):
            fill(branch, admittances, s)
    for s in range(len(tasks)):
        for place in range(len(tables.tapped)):
            fill(tables.tapped[place], tables.tap_admittances[place, tasks[s].step], s)
        for change in range(tables.first_change[tasks[s].topology], tables.first_change[tasks[s].topology + 1]):
            if tables.branch[change] < len(ends):  # else a shunt
                fill(tables.branch[change], tables.admittances[change], s)


def slack_outputs_mw(study: Study, answers: Answers) -> Array:
    """[slacks, scenarios]. Those in service at one node split its power by their maxima, or else equally."""
    grid = study.grid
    state = answers.results.state
    seats = seats_of(study.grid)
    size = grid.units.max_p_mw[seats.units]
    size = size if (np.isfinite(size) & (size > 0)).all() else np.ones(len(size))
    size = size[:, None] * answers.left.unit_on[seats.units][:, answers.topology]
    at_seat = (seats.of_unit[:, None] == seats.of_unit) @ size
    output = state.slack_p[seats.of_unit] * np.divide(size, at_seat, out=np.zeros_like(size), where=size > 0)
    if study.options.physics.slack == "distributed":
        output += state.extra[generators_of(grid, study.options.physics).units["sharer"][seats.units]]
    return output * grid.base_mva


def unit_outputs(study: Study, answers: Answers) -> Outputs:
    """0 for what is out or has no supply, and NaN without a solution."""
    grid, left, state, topology = study.grid, answers.left, answers.results.state, answers.topology
    generators = generators_of(grid, study.options.physics)
    factor = grid.units.factor[:, None]
    p_mw = (answers.tables.unit_p_mw * factor)[:, answers.step]
    q_mvar = (answers.tables.unit_q_mvar * factor)[:, answers.step]
    p_mw[generators.sharers] += state.extra * grid.base_mva
    p_mw[seats_of(grid).units] = slack_outputs_mw(study, answers)
    taken_over = np.flatnonzero(answers.is_taken_over)
    p_mw[left.successor[topology[taken_over]], taken_over] = state.slack_p[-1, taken_over] * grid.base_mva
    q_mvar[generators.holders] += reactive_outputs_mvar(study, answers, np.arange(len(topology))).value
    is_on = (left.unit_on & (left.zone[grid.units.node] > 0) & (grid.units.node >= 0)[:, None])[:, topology]
    return Outputs(*(np.where(answers.is_solved, np.where(is_on, own, 0.0), np.nan) for own in (p_mw, q_mvar)))
