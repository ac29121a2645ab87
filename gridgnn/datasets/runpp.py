"""The same scenarios through `pandapower.runpp`: the reference that labels are audited against."""

import copy
from typing import Any

import numpy as np
from numpy import ndarray as Array

from gridgnn.datasets.sampling import Draw
from gridgnn.grid import Grid
from gridgnn.grid.topology import topologies
from gridgnn.powerflow.acceptance import finest_tolerance_mva
from gridgnn.powerflow.generators import reactive_range_mvar

MAX_ITERATIONS = 20
_COLUMNS = {
    "load": ("p_mw", "q_mvar"),
    "sgen": ("p_mw", "q_mvar"),
    "gen": ("p_mw", "vm_pu"),
    "ext_grid": ("vm_pu",),
}


def solve_runpp(grid: Grid, draw: Draw, side: Array | None = None) -> Array:
    """[nodes, scenarios] complex voltages; NaN at pandapower's auxiliary nodes and where it does not converge.

    `side` [nodes, scenarios] enforces reactive limits. runpp never lets a generator return from a limit, so those
    that `side` puts there are given to it as fixed injections, and it checks that no other reaches one.
    """
    import pandapower

    dispatch, contingencies = draw.dispatch, draw.contingencies
    net = copy.deepcopy(grid.net)
    element_on = contingencies.in_service(grid)[0]
    unit_on = topologies(grid, contingencies).unit_on
    failed_nodes = contingencies.node_failures(grid)
    units = grid.units
    elements = grid.elements
    connected = grid.buses.node >= 0
    voltage = np.full((len(grid.nodes), dispatch.p_mw.shape[1]), np.nan, dtype=complex)
    tolerance = finest_tolerance_mva(grid) / grid.base_mva  # pandapower compares it in per unit
    for scenario in range(voltage.shape[1]):
        net.sgen = grid.net.sgen.copy()
        for kind in set(units.kind) & set(_COLUMNS):
            rows = units.kind == kind
            net[kind]["in_service"] = grid.net[kind].in_service & unit_on[rows, scenario]
            for column in _COLUMNS[kind]:
                net[kind][column] = getattr(dispatch, column)[rows, scenario]
        net.dcline["in_service"] = grid.net.dcline.in_service & unit_on[units.kind == "dcline", scenario][::2]
        for kind in set(elements.kind):
            net[kind]["in_service"] = (elements.in_service & element_on[:, scenario])[elements.kind == kind]
        if failed_nodes is not None:
            _take_out_nodes(grid, net, failed_nodes[:, scenario])
        if draw.impedance_factor is not None:
            _scale_impedances(grid, net, draw.impedance_factor[..., scenario].astype(float))
        if side is not None:
            _fix_at_limits(grid, net, dispatch.p_mw[:, scenario, None], side[:, scenario])
        try:
            # Plain runpp would call lightsim2grid itself. Compiling with numba pays only over many calls.
            pandapower.runpp(
                net,
                lightsim2grid=False,
                numba=voltage.shape[1] > 100,
                max_iteration=MAX_ITERATIONS,
                tolerance_mva=tolerance,
                enforce_q_lims=side is not None,
            )
        except pandapower.LoadflowNotConverged:
            continue
        result = net.res_bus.loc[grid.buses.index[connected]].fillna(0.0)
        voltage[grid.buses.node[connected], scenario] = result.vm_pu * np.exp(1j * np.radians(result.va_degree))
    return voltage


def _take_out_nodes(grid: Grid, net: Any, has_failed: Array) -> None:
    """With their lines, which runpp would leave connected at the other end."""
    net.bus["in_service"] = grid.buses.in_service & ~np.append(has_failed, False)[grid.buses.node]
    touched = grid.branches.element[has_failed[grid.branches.ends].any(axis=1)]
    net.line["in_service"] &= ~np.isin(np.flatnonzero(grid.elements.kind == "line"), touched)


def _scale_impedances(grid: Grid, net: Any, factors: Array) -> None:
    by_element = np.ones((2, len(grid.elements) + 1))
    by_element[:, grid.branches.element] = factors
    of_line, of_impedance, of_trafo = (
        by_element[:, :-1][:, grid.elements.kind == kind] for kind in ("line", "impedance", "trafo")
    )
    for table, columns, own in (
        ("line", ["r_ohm_per_km", "x_ohm_per_km"], of_line),
        ("impedance", ["rft_pu", "xft_pu"], of_impedance),
        ("impedance", ["rtf_pu", "xtf_pu"], of_impedance),
    ):
        net[table][columns] = grid.net[table][columns] * own.T
    vk, vkr = grid.net.trafo.vk_percent, grid.net.trafo.vkr_percent
    net.trafo["vkr_percent"] = vkr * of_trafo[0]
    net.trafo["vk_percent"] = np.sign(vk) * np.hypot(vkr * of_trafo[0], np.sqrt(vk**2 - vkr**2) * of_trafo[1])


def _fix_at_limits(grid: Grid, net: Any, p_mw: Array, side: Array) -> None:
    import pandapower

    is_gen = grid.units.kind == "gen"
    least, most = (bound[is_gen, 0] for bound in reactive_range_mvar(grid, p_mw))
    own_side = side[grid.units.node[is_gen]]
    is_fixed = (own_side != 0) & net.gen.in_service.to_numpy()
    if is_fixed.any():
        fixed, q_mvar = net.gen[is_fixed], np.where(own_side > 0, most, least)[is_fixed]
        pandapower.create_sgens(net, fixed.bus.to_numpy(), (fixed.p_mw * fixed.scaling).to_numpy(), q_mvar)
        net.gen["in_service"] &= ~is_fixed
