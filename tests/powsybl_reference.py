"""PowSyBl's own load flow, under our physics."""

import copy

import numpy as np
import pandas as pd
import pypowsybl.loadflow as lf

from tests.grids import complex_voltages


def load_flow(network, grid, enforce_q_lims=False, outage=()):
    """A solved copy, with the grid's slacks, which have no reactive limits."""
    network = copy.deepcopy(network)
    for index in outage:
        for table in ("lines", "2_windings_transformers"):
            if index in getattr(network, f"get_{table}")().index:
                getattr(network, f"update_{table}")(id=index, connected1=False, connected2=False)
        network.disconnect(index)
    slacks = network.get_generators().bus_id[grid.units.index[grid.slacks]].unique()
    at_slack = [own for own in grid.units.index[grid.slacks] if own not in outage]
    network.create_minmax_reactive_limits(id=at_slack, min_q=[-4e3] * len(at_slack), max_q=[4e3] * len(at_slack))
    exact = {
        "maxReactivePowerMismatch": "1e-7",
        "newtonRaphsonConvEpsPerEq": "1e-10",
        "maxNewtonRaphsonIterations": "50",
    }
    exact |= {"slackBusSelectionMode": "NAME", "slackBusesIds": ",".join(slacks)}
    parameters = lf.Parameters(
        distributed_slack=False, use_reactive_limits=enforce_q_lims, read_slack_bus=False, provider_parameters=exact
    )
    outcome = lf.run_ac(network, parameters)[0]
    assert outcome.status == lf.ComponentStatus.CONVERGED, outcome.status_text
    return network


def with_breakers_open(network, section):
    """A copy in which every switch at this bus-bar section is open."""
    network, own = copy.deepcopy(network), network.get_busbar_sections(all_attributes=True).loc[section]
    switches = network.get_switches(all_attributes=True)
    ids = switches.index[
        (switches.voltage_level_id == own.voltage_level_id) & (switches[["node1", "node2"]] == own.node).any(axis=1)
    ]
    network.update_switches(id=list(ids), open=[True] * len(ids))
    return network


def voltage_error(result, row, solved):
    buses = solved.get_bus_breaker_view_buses().dropna(subset="v_mag")
    buses = buses[buses.index.isin(result.vm_pu.columns)]  # an open switch makes new ones
    kv = solved.get_voltage_levels().nominal_v[buses.voltage_level_id].to_numpy()
    theirs = buses.v_mag / kv * np.exp(1j * np.radians(buses.v_angle))
    return np.abs((complex_voltages(result, row)[theirs.index] - theirs).to_numpy()).max()


def flows(solved):
    branches = pd.concat([solved.get_lines(), solved.get_2_windings_transformers()])
    return branches[["p1", "q1", "p2", "q2"]].fillna(0)
