"""The same scenarios through lightsim2grid: a second source of labels, and the benchmarks' peer."""

from typing import Any

import numpy as np
from lightsim2grid import lightsim2grid_cpp as lightsim
from numpy import ndarray as Array

from gridgnn.caching import derived
from gridgnn.grid import Grid
from gridgnn.grid.scenarios import Scenarios, intact_scenario
from gridgnn.grid.topology import DEAD, PQ, PV, SLACK
from gridgnn.powerflow.acceptance import finest_tolerance_mva
from gridgnn.powerflow.plain import base_case

MAX_ITERATIONS = 20


def solve_lightsim(grid: Grid, scenarios: Scenarios) -> Array:
    """[nodes, scenarios] complex voltages, unjudged. NaN for a grid that its batch solver does not take."""
    pairs = (grid.branches.impedance, grid.branches.charging)
    ends = grid.branches.ends
    if any((pair[:, 0] != pair[:, 1]).any() for pair in pairs) or (ends[:, 0] == ends[:, 1]).any():
        return np.full(scenarios.role.shape, np.nan, dtype=complex)
    batch = prepared_batch(grid, scenarios, threads=1)
    batch.compute(base_case(grid), MAX_ITERATIONS, finest_tolerance_mva(grid))
    return np.multiply(batch.get_voltages().T, scenarios.role != DEAD, order="C")


def prepared_batch(grid: Grid, scenarios: Scenarios, threads: int, algorithm: str = "NRSing_KLU") -> Any:
    """lightsim2grid's batch solver, ready to `compute`. (`NR_KLU` would share power among several slacks.)"""
    model, held = _lightsim_grid(grid)
    batch = lightsim.ScenarioSweepCPP(model)
    batch.change_algorithm(algorithm)
    batch.nb_thread = threads
    batch.handle_disconnected_grid = True
    batch.modify_load_p(np.multiply(scenarios.p.T, -grid.base_mva, order="C"))
    batch.modify_load_q(np.multiply(scenarios.q.T, -grid.base_mva, order="C"))
    batch.modify_gen_v(np.ascontiguousarray(scenarios.vm_set[held].T))
    batch.set_contingency_trafos(np.ascontiguousarray(~scenarios.branch_on.T))
    if (released := scenarios.role[held] == PQ).any():
        batch.set_contingency_gens(np.ascontiguousarray(released.T))
    return batch


@derived
def _lightsim_grid(grid: Grid) -> tuple[Any, Array]:
    """Every branch as a transformer, one load per node for its net injection, one generator per held node."""
    intact = intact_scenario(grid)
    branches = grid.branches
    count = len(grid.nodes)
    nodes = np.arange(count, dtype=np.int32)
    ends = branches.ends.astype(np.int32)
    held = nodes[intact.role[:, 0] >= PV]
    z = branches.impedance[:, 0]
    shunt = grid.nodes.shunt * grid.base_mva
    model = lightsim.LSGrid()
    model.set_sn_mva(grid.base_mva)
    # A line between two slacks changes no voltage, and keeps the batch from dropping separately fed parts.
    slacks = nodes[intact.role[:, 0] == SLACK]
    ties = np.ones(len(slacks) - 1)
    model.init_bus(count, 1, np.ones(count), len(ties), len(branches))
    model.init_powerlines_full(0 * ties, ties, 0j * ties, 0j * ties, slacks[:-1], slacks[1:])
    model.init_trafo(
        z.real,
        z.imag,
        2 * branches.charging[:, 0],
        branches.tap,
        np.degrees(branches.shift),
        [True] * len(branches),
        ends[:, 0],
        ends[:, 1],
        False,
    )
    model.init_loads(-intact.p[:, 0] * grid.base_mva, -intact.q[:, 0] * grid.base_mva, nodes)
    model.init_shunt(shunt.real[shunt != 0], -shunt.imag[shunt != 0], nodes[shunt != 0])
    unlimited = np.full(len(held), 1e9)
    model.init_generators(np.zeros(len(held)), intact.vm_set[held, 0], -unlimited, unlimited, held)
    for generator in np.flatnonzero(intact.role[held, 0] == SLACK):
        model.add_gen_slackbus(generator, 1.0)
    return model, held
