"""One scenario as a pandapower network, on which a plain `runpp` finds our answer.

What the controls decided is written in: shares as powers, taps as positions, and for a generator that is at a
reactive limit or holds another bus, the voltage that it has. A scenario without a solution keeps its schedule.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandapower
from numpy import ndarray as Array

from gridgnn.formats.pandapower_cells import empty_table
from gridgnn.formats.pandapower_export import add_shunts, net_of
from gridgnn.formats.profile_columns import KINDS_BY_FIELD
from gridgnn.grid import Grid
from gridgnn.grid.tables import Branches
from gridgnn.grid.topology import DEAD, SLACK
from gridgnn.powerflow.plain import base_case
from gridgnn.powerflow.solver import voltages_of
from gridgnn.powerflow.tile import State
from gridgnn.study.jobs import SolvedJob, solve_job
from gridgnn.study.powers import unit_outputs
from gridgnn.study.study import Job, Study


@dataclass(frozen=True)
class _Scenario:
    is_out: Array  # [members]
    p_mw: Array  # [units] as in the user's tables
    q_mvar: Array
    vm_pu: Array
    unit_on: Array
    successor: int
    role: Array  # [nodes]
    va_degree: Array
    taps: dict[int, float]  # by element
    ratings: dict[int, float]  # shares of the stored ones


def scenario_as_net(study: Study, row: int) -> Any:
    step, contingency = divmod(row, len(study.contingencies))
    job = Job(range(step, step + 1), range(contingency, contingency + 1))
    solved = solve_job(study, job, study.intact.solver.new_readings(1), State._fields)
    scenario = _scenario(study, solved)
    return _rebuilt(study, solved, scenario) if study.grid.net is None else _edited(study.grid, scenario)


def _scenario(study: Study, solved: SolvedJob) -> _Scenario:
    grid, answers, period = study.grid, solved.answers, solved.period
    units = grid.units
    left = answers.left
    topology = answers.topology[0]
    p_mw, q_mvar, vm_pu = (values[:, 0].copy() for values in period.dispatch)
    role = left.role[:, topology]
    va = np.angle(base_case(grid))
    if answers.is_solved[0]:
        vm, va = (values[:, 0] for values in voltages_of(grid, answers.results.state))
        is_live = left.unit_on[:, topology] & (units.node >= 0) & (role[units.node] != DEAD)
        np.divide(unit_outputs(study, answers).p_mw[:, 0], units.factor, out=p_mw, where=is_live & (units.factor != 0))
        vm_pu = np.where(grid.holders & (role[units.node] != DEAD), vm[units.node], vm_pu)
    is_out = np.zeros(len(grid.labels), bool)
    is_out[solved.contingencies.members] = True
    if period.switching is not None:
        is_out[period.switching.states.members] = True
    taps, ratings = {}, {}
    if study.taps is not None:
        taps = dict(zip(study.taps.changers.elements.tolist(), period.positions[:, 0].tolist(), strict=True))
    if (given := study.profiles.ratings) is not None:
        ratings = dict(zip(given.rows.tolist(), given.values[:, solved.job.steps.start].tolist(), strict=True))
    unit_on = left.unit_on[:, topology]
    successor = int(left.successor[topology])
    return _Scenario(is_out, p_mw, q_mvar, vm_pu, unit_on, successor, role, np.degrees(va), taps, ratings)


def _edited(grid: Grid, scenario: _Scenario) -> Any:
    """A copy of the user's own network."""
    net = copy.deepcopy(grid.net)
    units = grid.units
    net["controller"] = empty_table("controller")
    pandapower.reset_results(net)
    is_on = grid.member_in_service & ~scenario.is_out
    is_on[len(grid.elements) : grid.first_shunt] &= scenario.unit_on
    kinds = np.concatenate([table.kind for table in grid.members])
    for kind in {*KINDS_BY_FIELD["in_service"], "bus"}.intersection(kinds):
        net[kind]["in_service"] = is_on[kinds == kind]
    for field in ("p_mw", "q_mvar", "vm_pu"):
        for kind in set(KINDS_BY_FIELD[field]).intersection(units.kind):
            net[kind][field] = getattr(scenario, field)[units.kind == kind]
    for side, own in zip(("to", "from"), scenario.vm_pu[units.kind == "dcline"].reshape(-1, 2).T, strict=True):
        net.dcline[f"vm_{side}_pu"] = own
    net.dcline["in_service"] &= scenario.unit_on[units.kind == "dcline"][::2]
    if len(net.ext_grid):
        nodes = units.node[units.kind == "ext_grid"]
        net.ext_grid["va_degree"] = np.where(
            scenario.role[nodes] * (nodes >= 0), scenario.va_degree[nodes], net.ext_grid.va_degree
        )
    net.gen["slack"] &= scenario.role[units.node[units.kind == "gen"]] == SLACK
    if (unit := scenario.successor) >= 0:
        bus, angle = grid.buses.index[units.bus[unit]], scenario.va_degree[units.node[unit]]
        pandapower.create_ext_grid(net, bus, scenario.vm_pu[unit], angle, f"reference at {units.labels[unit]}")
    _write_settings(grid, net, scenario)
    return net


def _write_settings(grid: Grid, net: Any, scenario: _Scenario) -> None:
    """A three-winding transformer has no derating factor, and keeps its rating."""
    kinds, indices = grid.elements.kind, grid.elements.index
    for element, position in scenario.taps.items():
        table = net[kinds[element]]
        table["tap_pos"] = table.tap_pos.astype(float)
        table.loc[indices[element], "tap_pos"] = position
    for element, share in scenario.ratings.items():
        if column := {"line": "max_i_ka", "trafo": "df"}.get(kinds[element]):
            net[kinds[element]].loc[indices[element], column] *= share


def _branches(study: Study, solved: SolvedJob, scenario: _Scenario) -> Branches:
    columns = {name: values.copy() for name, values in study.grid.branches.columns().items()}
    if study.taps is not None:
        for name, values in study.taps.changers.at(solved.period.positions).columns().items():
            columns[name][study.taps.changers.branches] = values
    branches = replace(study.grid.branches, **columns)
    for element, share in scenario.ratings.items():
        branches.rating[branches.element == element] *= share
    return branches


def _rebuilt(study: Study, solved: SolvedJob, scenario: _Scenario) -> Any:
    """From the equations, for a grid of another format."""
    grid = study.grid
    tables = solved.answers.tables
    topology = solved.answers.topology[0]
    net, bus_of_node = net_of(grid, _branches(study, solved, scenario), solved.answers.left.branch_on[:, topology])
    is_shunt_out = scenario.is_out[grid.first_shunt : grid.first_bus] & (grid.shunts.node >= 0)
    shunt = grid.nodes.shunt.copy()
    np.subtract.at(shunt, grid.shunts.node[is_shunt_out], grid.shunts.admittance[is_shunt_out])
    add_shunts(net, bus_of_node, shunt, "shunt")
    changes = np.arange(tables.first_change[topology], tables.first_change[topology + 1])
    changes = changes[tables.branch[changes] < len(grid.branches)]
    open_ends = bus_of_node[grid.branches.ends[tables.branch[changes]]]
    add_shunts(net, open_ends.ravel(), tables.admittances[changes, ::2].ravel(), "branch open at its other end")
    _add_units(grid, net, bus_of_node, scenario)
    return net


def _add_units(grid: Grid, net: Any, bus_of_node: Array, scenario: _Scenario) -> None:
    """Each slack's node gets an external grid, which has nothing left to give in a solved scenario."""
    units = grid.units
    is_there = grid.units.node >= 0
    p_mw, q_mvar = scenario.p_mw * units.factor, scenario.q_mvar * units.factor
    is_load = (units.factor < 0) & ~grid.holders

    def common(rows: Array) -> dict[str, Any]:
        return {
            "buses": bus_of_node[units.node[rows]],
            "name": units.labels[rows],
            "in_service": scenario.unit_on[rows],
        }

    if len(rows := np.flatnonzero(is_there & is_load & ((p_mw != 0) | (q_mvar != 0)))):
        pandapower.create_loads(net, p_mw=-p_mw[rows], q_mvar=-q_mvar[rows], **common(rows))
    if len(rows := np.flatnonzero(is_there & ~is_load & ~grid.holders)):
        pandapower.create_sgens(net, p_mw=p_mw[rows], q_mvar=q_mvar[rows], **common(rows))
    rows = np.flatnonzero(grid.holders)
    limits = {name: getattr(units, name)[rows] for name in ("min_p_mw", "max_p_mw", "min_q_mvar", "max_q_mvar")}
    set_point = np.ones(len(grid.nodes))
    set_point[units.node[rows[scenario.unit_on[rows]]]] = scenario.vm_pu[rows[scenario.unit_on[rows]]]
    pandapower.create_gens(net, p_mw=p_mw[rows], vm_pu=set_point[units.node[rows]], **limits, **common(rows))
    for node in np.flatnonzero(scenario.role == SLACK):
        pandapower.create_ext_grid(net, bus_of_node[node], set_point[node], scenario.va_degree[node], "reference")
