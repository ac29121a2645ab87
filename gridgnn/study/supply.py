"""What switching and outages leave of the grid in each scenario, before any generator takes over."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.grid import Grid
from gridgnn.grid.contingencies import Contingencies, is_energised
from gridgnn.grid.profiles import Switching
from gridgnn.grid.scenarios import LostSupply, lost_supply
from gridgnn.grid.topology import DEAD, Topologies, topologies


class Supply(NamedTuple):
    failing: Contingencies  # by topology: all that is out
    left: Topologies
    topology: Array  # [scenarios]
    step: Array
    has_outage: Array  # [topologies] what is only switched off is none
    lost: LostSupply
    unit_switched_on: Array | None = None  # [units, topologies] with switching, and before any takeover


def supply_of(
    grid: Grid,
    contingencies: Contingencies,
    switching: Switching | None,
    p_mw: Array,
    one_reference: bool,
    intact: Supply | None = None,
) -> Supply:
    """For every contingency at every step of `p_mw`. `intact` is the intact grid's at those steps."""
    count = len(contingencies)
    step = np.arange(p_mw.shape[1]).repeat(count)
    topology = np.arange(len(step)) - step * count
    if switching is None:
        failing = contingencies
        has_outage = contingencies.have_effect(grid)
        unit_on = None
    else:
        failing, has_outage = _in_each_state(contingencies, switching.states, _is_live(grid, switching, intact))
        unit_on = switching.states.in_service(grid)[1].repeat(count, axis=1)
        topology += switching.state[step] * count
    left = topologies(grid, failing, None, one_reference)
    lost = lost_supply(grid, failing, left, p_mw, topology, step)
    return Supply(failing, left, topology, step, has_outage, lost, unit_on)


def _is_live(grid: Grid, switching: Switching, intact: Supply | None) -> Array:
    """[members, states] what is switched on, and has a supply. Where the slack is lost, all may get one back."""
    is_live = is_energised(grid)[:, None].repeat(len(switching.states), axis=1)
    is_live[switching.states.members, switching.states.owners] = False
    if intact is None:
        return is_live
    is_supplied = np.zeros((len(switching.states), len(grid.nodes)), bool)
    np.logical_or.at(is_supplied, switching.state, (intact.left.role[:, intact.topology] != DEAD).T)
    is_supplied[switching.state[intact.lost.is_slack_lost]] = True
    of_elements = np.zeros((len(grid.elements) + 1, len(switching.states)), bool)
    np.logical_or.at(of_elements, grid.branches.element, is_supplied.T[grid.branches.ends].any(axis=1))
    return is_live & np.r_[of_elements[:-1], is_supplied.T[grid.node_of_member]]


def _in_each_state(contingencies: Contingencies, states: Contingencies, is_live: Array) -> tuple[Contingencies, Array]:
    """Every contingency in the first state, then in the second; and whether it takes out anything more."""
    state, contingency = np.divmod(np.arange(len(states) * len(contingencies)), len(contingencies))
    outages = contingencies.take(contingency)
    has_outage = np.zeros(len(state), bool)
    has_outage[outages.owners[is_live[outages.members, state[outages.owners]]]] = True
    return states.take(state).with_members(outages.owners, outages.members, len(state)), has_outage
