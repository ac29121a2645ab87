"""The AC equations in SciPy. They judge Newton's answers, and share no code with any kernel."""

from contextlib import suppress

import numpy as np
from numpy import ndarray as Array
from scipy import sparse
from scipy.sparse.linalg import splu, spsolve

from gridgnn.caching import derived
from gridgnn.grid import Grid
from gridgnn.grid.scenarios import Scenarios, intact_scenario, scenario_admittances
from gridgnn.grid.topology import DEAD, PQ, PV, SLACK
from gridgnn.powerflow.acceptance import SUSPECT_VM_PU, finest_tolerance_mva


def _node_matrix(grid: Grid, own: Array, mutual: Array, diagonal: Array) -> sparse.csc_array:
    ends = grid.branches.ends
    nodes = np.arange(len(grid.nodes))
    rows, columns = np.r_[ends.ravel(), ends.ravel(), nodes], np.r_[ends.ravel(), ends[:, ::-1].ravel(), nodes]
    return sparse.csc_array((np.r_[own.ravel(), mutual.ravel(), diagonal], (rows, columns)))


def admittance_matrix(grid: Grid, scenario: Scenarios) -> sparse.csc_array:
    """Of one scenario."""
    own, mutual = grid.branches.own_admittance, grid.branches.mutual_admittance
    if scenario.impedance_factor is not None:
        own, mutual = (values[..., 0] for values in scenario_admittances(grid, scenario.impedance_factor))
    return _node_matrix(grid, own * scenario.branch_on, mutual * scenario.branch_on, grid.nodes.shunt)


@derived
def intact_admittances(grid: Grid) -> sparse.csr_array:
    return _node_matrix(grid, grid.branches.own_admittance, grid.branches.mutual_admittance, grid.nodes.shunt).tocsr()


def complex_voltage(vm: Array, va: Array) -> Array:
    voltage = np.empty(vm.shape, complex)
    np.multiply(vm, np.cos(va), out=voltage.real)
    np.multiply(vm, np.sin(va), out=voltage.imag)
    return voltage


def _currents(grid: Grid, scenarios: Scenarios, voltage: Array) -> Array:
    branches = grid.branches
    if scenarios.impedance_factor is not None:
        own, mutual = scenario_admittances(grid, scenarios.impedance_factor)
        v = voltage[branches.ends]
        ends = branches.ends.ravel()
        into_ends = (own * v + mutual * v[:, ::-1]) * scenarios.branch_on[:, None]
        at_node = sparse.csr_array((np.ones(len(ends)), (ends, np.arange(len(ends)))), (len(voltage), len(ends)))
        return at_node @ into_ends.reshape(len(ends), -1) + grid.nodes.shunt[:, None] * voltage
    current = intact_admittances(grid) @ voltage
    branch, scenario = np.nonzero(~scenarios.branch_on)  # few: take their currents out again
    at_ends = branches.ends[branch], scenario[:, None]
    v = voltage[at_ends]
    np.subtract.at(
        current, at_ends, branches.own_admittance[branch] * v + branches.mutual_admittance[branch] * v[:, ::-1]
    )
    return current


def surplus(grid: Grid, scenarios: Scenarios, voltage: Array) -> Array:
    """[nodes, scenarios] complex power that leaves each node beyond its given injection."""
    current = _currents(grid, scenarios, voltage)
    power = np.multiply(voltage, np.conjugate(current, out=current), out=current)
    power.real -= scenarios.p
    power.imag -= scenarios.q
    return power


def largest_mismatch_mva(grid: Grid, scenarios: Scenarios, voltage: Array) -> Array:
    """Per scenario. It is infinite where a supplied node is off its set-point or has no voltage."""
    power = surplus(grid, scenarios, voltage)
    role = scenarios.role
    squared = power.real**2 * ((role == PQ) | (role == PV)) + power.imag**2 * (role == PQ)
    vm = np.abs(voltage)
    astray = ((role >= PV) & (np.abs(vm - scenarios.vm_set) > 1e-9)) | ((role != DEAD) & (vm == 0))
    return np.where(astray.any(axis=0), np.inf, np.sqrt(squared.max(axis=0)) * grid.base_mva)


def is_solution(grid: Grid, scenarios: Scenarios, voltage: Array) -> Array:
    """[scenarios] whether the complex voltages balance to the finest tolerance, give or take their own rounding."""
    with np.errstate(invalid="ignore", over="ignore"):
        return largest_mismatch_mva(grid, scenarios, voltage) <= 2 * finest_tolerance_mva(grid)


def is_on_upper_branch(grid: Grid, scenarios: Scenarios, voltage: Array) -> Array:
    """[scenarios] for solutions. Where a voltage has sagged, more load and generation must not raise it."""
    vm = np.where(scenarios.role == PQ, np.abs(voltage), np.inf)
    is_upper = np.ones(len(scenarios), dtype=bool)
    for column in np.flatnonzero(vm.min(axis=0) < SUSPECT_VM_PU):
        role = scenarios.role[:, column]
        unknown = np.r_[(role == PQ) | (role == PV), role == PQ]
        at_lowest = (np.arange(len(unknown)) == len(role) + vm[:, column].argmin())[unknown]
        derivatives = jacobian(admittance_matrix(grid, scenarios.take([column])), voltage[:, column])
        more = np.r_[scenarios.p[:, column], scenarios.q[:, column]][unknown]
        is_upper[column] = spsolve(derivatives[unknown][:, unknown], more)[at_lowest].item() <= 0
    return is_upper


def jacobian(matrix: sparse.csc_array, voltage: Array) -> sparse.csc_array:
    """Of all P and then all Q, by all angles and then all relative magnitudes."""
    terms = sparse.diags_array(voltage) @ (matrix @ sparse.diags_array(voltage)).conj()
    power = sparse.diags_array(terms.sum(axis=1))
    by_angle = 1j * (power - terms)
    by_magnitude = power + terms
    return sparse.block_array([[by_angle.real, by_magnitude.real], [by_angle.imag, by_magnitude.imag]], format="csc")


def rounding_gain(grid: Grid) -> float:
    """How far a voltage moves if every node's own admittance is off by all of itself, in the linear model."""
    weight = np.abs(grid.branches.own_admittance).max(axis=1, keepdims=True).repeat(2, axis=1)
    laplacian = _node_matrix(grid, weight, -weight, np.zeros(len(grid.nodes)))
    free = np.flatnonzero(intact_scenario(grid).role[:, 0] != SLACK)
    return float(np.abs(splu(laplacian[free][:, free]).solve(laplacian.diagonal()[free])).max(initial=0))


def dc_start(grid: Grid, scenario: Scenarios, reference: Array) -> Array:
    """Where `runpp` starts one scenario: DC angles, and the mean set-point at load nodes."""
    branches = grid.branches
    role = scenario.role[:, 0]
    weight = scenario.branch_on[:, 0] / (branches.reactance * branches.tap)
    both = np.stack([weight, weight], axis=1)
    laplacian = _node_matrix(grid, both, -both, np.zeros(len(role)))
    power = scenario.p[:, 0] - grid.nodes.shunt.real
    np.add.at(power, branches.ends, both * branches.shift[:, None] * [1, -1])
    free = np.flatnonzero((role == PQ) | (role == PV))
    angle = np.where(role == SLACK, np.angle(reference), 0.0)
    with suppress(RuntimeError):  # singular: reactances that cancel
        angle[free] = splu(laplacian[free][:, free]).solve((power - laplacian @ angle)[free])
    return scenario.vm_set[role >= PV].mean() * np.exp(1j * angle)
