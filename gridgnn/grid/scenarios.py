"""Operating points, and `Scenarios`: injections and masks at the nodes, with scenarios on the last axis."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array
from scipy import sparse

from gridgnn.caching import derived
from gridgnn.compiled import kernel
from gridgnn.grid.contingencies import Contingencies
from gridgnn.grid.model import Grid
from gridgnn.grid.topology import DEAD, Topologies, topologies

_ROUNDING_MW = 1e-9


class Dispatch(NamedTuple):
    """The values of the user's tables, each [units, steps]."""

    p_mw: Array
    q_mvar: Array
    vm_pu: Array

    @classmethod
    def stored(cls, grid: Grid) -> Dispatch:
        return cls(grid.units.p_mw[:, None], grid.units.q_mvar[:, None], grid.units.vm_pu[:, None])

    def scaled_by(self, grid: Grid, factor: Array, q_factor: Array | None = None) -> Dispatch:
        """With loads' P and Q and generators' P times `factor`, [units or 1, steps]. Q may have a factor of its own."""
        is_load = (grid.units.kind == "load")[:, None]
        p_mw = self.p_mw * np.where(is_load | grid.generators[:, None], factor, 1)
        q_mvar = self.q_mvar * np.where(is_load, factor if q_factor is None else q_factor, 1)
        return Dispatch(p_mw, q_mvar, np.broadcast_to(self.vm_pu, p_mw.shape).copy())

    def take(self, steps: Array) -> Dispatch:
        return Dispatch(*(values.take(steps, axis=1) for values in self))


def stopped_at_maxima(grid: Grid, dispatch: Dispatch, unit_on: Array | None = None) -> Dispatch:
    """What generators have beyond their maxima goes to the others of their zone, by headroom, as far as that goes.

    One that is stored above its maximum stops at its stored power. `unit_on` is [units, steps].
    """
    units = grid.units
    rows = np.flatnonzero(grid.generators & ~units.slack & np.isfinite(units.max_p_mw) & (units.factor > 0))
    factor = units.factor[rows, None]
    output = dispatch.p_mw[rows] * factor
    headroom = np.maximum(units.max_p_mw[rows, None], units.p_mw[rows, None] * factor) - output
    if (headroom >= 0).all():
        return dispatch
    excess = np.maximum(-headroom, 0)
    headroom = np.maximum(headroom, 0) * units.dispatchable[rows, None] * (True if unit_on is None else unit_on[rows])
    zone = topologies(grid, Contingencies.none()).zone[units.node[rows], 0]
    by_zone = sparse.csr_array((np.ones(len(rows)), (zone, np.arange(len(rows)))))
    taken = np.minimum(by_zone @ excess, by_zone @ headroom) / np.maximum(by_zone @ headroom, 1e-300)
    p_mw = dispatch.p_mw.copy()
    p_mw[rows] += (taken[zone] * headroom - excess) / factor
    return dispatch._replace(p_mw=p_mw)


class Injections(NamedTuple):
    """Each [nodes, steps] in p.u."""

    p: Array  # without the slacks' own
    q: Array
    vm_set: Array  # 1 where no unit holds the voltage


@dataclass(frozen=True)
class Scenarios:
    p: Array  # [nodes, scenarios] as in `Injections`
    q: Array
    vm_set: Array
    role: Array  # [nodes, scenarios] int8
    branch_on: Array  # [branches, scenarios] in service and supplied
    impedance_factor: Array | None = None  # [r or x, branches, scenarios] on the grid's own series impedances

    def __len__(self) -> int:
        return self.role.shape[1]

    def columns(self) -> dict[str, Array]:
        return {column.name: values for column in fields(self) if (values := getattr(self, column.name)) is not None}

    def take(self, which: Array | list[Any]) -> Scenarios:
        return Scenarios(**{name: array.take(which, axis=-1) for name, array in self.columns().items()})

    @classmethod
    def of(cls, grid: Grid, dispatch: Dispatch, contingencies: Contingencies) -> Scenarios:
        """Each step of the dispatch with the contingency of the same number."""
        left = topologies(grid, contingencies)
        return cls(*injections(grid, dispatch, left.unit_on), left.role, left.supplied_branches(grid))


def scenario_admittances(grid: Grid, impedance_factor: Array) -> tuple[Array, Array]:
    """The branches' own and mutual admittances, each [branches, 2, scenarios]."""
    branches = grid.branches
    r_factor, x_factor = impedance_factor[:, :, None]
    stored = branches.impedance[..., None]
    series = 1 / (stored.real * r_factor + 1j * stored.imag * x_factor)
    own = series + branches.charging[..., None]
    own[:, 0] /= branches.tap[:, None] ** 2
    return own, branches.mutual_admittance[..., None] * stored * series


@derived
def intact_scenario(grid: Grid) -> Scenarios:
    """The grid as it is stored. The result is shared: do not write to it."""
    return Scenarios.of(grid, Dispatch.stored(grid), Contingencies.none())


def injections(grid: Grid, dispatch: Dispatch, unit_on: Array | None = None) -> Injections:
    """`unit_on` is [units, steps]. Without it, no unit has failed."""
    p_mw, q_mvar, vm_pu = dispatch
    if unit_on is not None:
        p_mw, q_mvar = p_mw * unit_on, q_mvar * unit_on
    vm_set = np.ones((len(grid.nodes), p_mw.shape[1]))
    for units in _holders_in_turn(grid):
        nodes = grid.units.node[units]
        vm_set[nodes] = vm_pu[units] if unit_on is None else np.where(unit_on[units], vm_pu[units], vm_set[nodes])
    return Injections(_to_injection(grid) @ p_mw, _to_injection(grid) @ q_mvar, vm_set)


@derived
def _to_injection(grid: Grid) -> sparse.csr_array:
    """[nodes, units]."""
    units = grid.units
    injecting = np.flatnonzero((units.node >= 0) & ~units.slack)
    entries = units.factor[injecting] / grid.base_mva, (units.node[injecting], injecting)
    return sparse.csr_array(entries, shape=(len(grid.nodes), len(units)))


@derived
def _holders_in_turn(grid: Grid) -> list[Array]:
    """Each node's first unit, then its second, and so on: the last one in service counts, as in MATPOWER."""
    turns = []
    remaining = np.flatnonzero(grid.holders)
    while len(remaining):
        first = np.unique(grid.units.node[remaining], return_index=True)[1]
        turns.append(remaining[first])
        remaining = np.delete(remaining, first)
    return turns


class LostSupply(NamedTuple):
    """Each [scenarios]."""

    load_mw: Array
    is_islanded: Array  # a bus is cut off, or fails with its load
    is_slack_lost: Array  # none is left, or less than half of the load is supplied


def demand_mw(grid: Grid, p_mw: Array, which: Array) -> Array:
    """[chosen units, steps] what they draw."""
    return np.maximum(-p_mw[which] * grid.units.factor[which, None], 0)


def lost_supply(
    grid: Grid, failing: Contingencies, left: Topologies, p_mw: Array, topology: Array, step: Array
) -> LostSupply:
    """`topology` is each scenario's place in `failing` and `left`, and `step` its column of `p_mw`."""
    lost = LostSupply(np.zeros(len(step)), np.zeros(len(step), bool), np.zeros(len(step), bool))
    is_cut = left.role.min(axis=0) == DEAD
    has_failed = ~left.unit_on[grid.loads]
    if not (is_cut.any() or has_failed.any()):
        return lost
    demand = demand_mw(grid, p_mw, grid.loads)
    lost.load_mw[:] = masked_sums(has_failed, topology, demand, step)
    cut = is_cut[topology].nonzero()[0]
    column = (is_cut.cumsum() - 1)[topology[cut]]
    is_dead = left.role.compress(is_cut, axis=1) == DEAD
    is_load_dead = is_dead[grid.units.node[grid.loads]]
    cut_off_mw = masked_sums(is_load_dead & ~has_failed.compress(is_cut, axis=1), column, demand, step[cut])
    remaining_mw = demand.sum(axis=0)[step[cut]] - lost.load_mw[cut]
    lost.is_slack_lost[cut] = is_dead.all(axis=0)[column] | (cut_off_mw > remaining_mw / 2 + _ROUNDING_MW)
    lost.load_mw[cut] += cut_off_mw
    if (failed_nodes := failing.node_failures(grid)) is not None:
        is_dead &= ~failed_nodes.compress(is_cut, axis=1)
        lost.is_islanded[cut] = masked_sums(is_load_dead, column, demand, step[cut]) > 0
    lost.is_islanded[cut] |= is_dead[grid.buses.node[grid.buses.node >= 0]].any(axis=0)[column]
    return lost


@kernel
def masked_sums(mask: Array, mask_column: Array, values: Array, value_column: Array) -> Array:
    """[scenarios] the sum of a column of `values` over the rows that a column of `mask` picks."""
    sums = np.zeros(len(mask_column))
    for row in range(len(mask)):
        is_ever_picked = False
        for column in range(mask.shape[1]):
            is_ever_picked |= mask[row, column]
        for s in range(len(sums) if is_ever_picked else 0):
            if mask[row, mask_column[s]]:
                sums[s] += values[row, value_column[s]]
    return sums
