"""The generators' limits, as the kernels take them, and the choice of physics."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.caching import derived
from gridgnn.errors import GridError, require
from gridgnn.grid import Grid
from gridgnn.grid.islands import components
from gridgnn.grid.scenarios import Dispatch
from gridgnn.grid.tables import NO_CURVES
from gridgnn.powerflow.pattern import elimination_of, indices, records, regulators_of, starts_of

Slack = Literal["limited", "distributed", "single"]
_NO_PAIRS = np.zeros((0, 2), int)
_JUMP_PU = 0.05  # a large change of a set-point


@dataclass(frozen=True)
class Physics:
    """What generators do. The defaults are the plain model of `runpp`."""

    enforce_q_lims: bool = False
    slack: Slack = "single"
    holds_remote_buses: bool = False  # False holds each unit's own bus at the set-point

    def __post_init__(self) -> None:
        require(self.enforce_q_lims in (True, False), f"enforce_q_lims is true or false, not {self.enforce_q_lims!r}.")
        is_known = self.slack in ("limited", "distributed", "single")
        require(is_known, f"slack is limited, distributed or single, not {self.slack!r}.")

    @property
    def has_one_reference(self) -> bool:
        """Whether only one slack of each island holds its angle."""
        return self.slack == "distributed"


PLAIN = Physics()


class Generators(NamedTuple):
    """A *site* is a node whose units hold its voltage or share the imbalance. Powers are in p.u."""

    units: Array  # records, for all of the grid's units
    sites: Array  # records, and one more that ends the last site's range
    holders: Array  # the units that hold a voltage, by site
    followers: Array  # by site: the nodes so close to it that they must move with its set-point
    sharers: Array  # the units that take a share of the imbalance
    regulators: Array  # records, as in `regulators_of`
    first_regulator: Array  # [held nodes + 1]
    curve_points: Array  # [points, 3] P in MW as in the user's table, and the least and the most Q
    limits_reactive: bool
    shares_active: bool
    is_distributed: bool


def active_range_mw(grid: Grid) -> tuple[Array, Array]:
    """[units] as stated, and else infinite."""
    least, most = grid.units.min_p_mw, grid.units.max_p_mw
    return np.where(np.isnan(least), -np.inf, least), np.where(np.isnan(most), np.inf, most)


def reactive_range_mvar(grid: Grid, p_mw: Array) -> tuple[Array, Array]:
    """[units, steps] at these active powers: from a capability curve, else as stated, else infinite."""
    units, curves = grid.units, grid.curves
    least = np.where(np.isnan(units.min_q_mvar), -np.inf, units.min_q_mvar)[:, None]
    most = np.where(np.isnan(units.max_q_mvar), np.inf, units.max_q_mvar)[:, None]
    if len(curves):
        least, most = least.repeat(p_mw.shape[1], axis=1), most.repeat(p_mw.shape[1], axis=1)
    for unit in np.unique(curves.unit):
        own = curves.rows(curves.unit == unit)
        least[unit] = np.interp(p_mw[unit], own.p_mw, own.min_q_mvar)
        most[unit] = np.interp(p_mw[unit], own.p_mw, own.max_q_mvar)
    return least, most


def within_reactive_range(grid: Grid, dispatch: Dispatch) -> Dispatch:
    """Static generators' reactive power, cut to their limits."""
    is_static = grid.units.kind == "sgen"
    if not is_static.any():
        return dispatch
    clipped = np.clip(dispatch.q_mvar, *reactive_range_mvar(grid, dispatch.p_mw))
    return dispatch._replace(q_mvar=np.where(is_static[:, None], clipped, dispatch.q_mvar))


def can_share(grid: Grid) -> Array:
    return grid.units.dispatchable & (grid.units.node >= 0)


def _weights(grid: Grid) -> Array:
    """For a distributed slack. pandapower's default weight of 1 on external grids yields to their maxima."""
    units = grid.units
    is_weighted = (units.slack_weight > 0) & (units.node >= 0)
    for unit in np.flatnonzero(is_weighted & (units.kind == "xward")):
        raise GridError(f"{grid.name}: {units.labels[unit]} has a slack_weight, which only generators can have here.")
    is_default = units.slack & (units.slack_weight == 1) & np.isfinite(units.max_p_mw)
    if (is_weighted & ~is_default).any():
        return units.slack_weight * is_weighted
    return np.nan_to_num(units.max_p_mw, posinf=0).clip(min=0)


def _sharers(grid: Grid, slack: Slack, weight: Array) -> Array:
    if slack == "distributed":
        return np.flatnonzero(grid.slacks | ((weight > 0) & (can_share(grid) | (grid.units.slack_weight > 0))))
    is_fixed = (grid.units.max_p_mw == 0) & (np.nan_to_num(grid.units.min_p_mw) == 0) & (grid.units.p_mw == 0)
    return np.flatnonzero(can_share(grid) & ~grid.slacks & ~is_fixed)


def _followers(grid: Grid) -> tuple[Array, Array]:
    """Nodes that very short branches tie to a held node, and that node, by which they are sorted.

    Were the held voltage to jump alone, such a branch would lose more than the grid's load, and throw Newton off.
    """
    place = elimination_of(grid).step_of_node
    held = np.unique(grid.units.node[grid.holders])
    is_short = np.abs(grid.branches.mutual_admittance[:, 0]) * _JUMP_PU**2 > grid.load_mw / grid.base_mva
    cluster = components(grid.branches.ends[is_short], len(grid.nodes))
    leader = np.full(len(grid.nodes), -1)
    leader[cluster[grid.units.node[grid.holders]]] = grid.units.node[grid.holders]
    followers = np.setdiff1d(np.flatnonzero(leader[cluster] >= 0), held)
    pairs = [np.c_[leader[cluster[followers]], followers]]
    if grid.branches.is_tie.any():  # any held node among those may be the one that returns from a limit
        joint = components(grid.branches.ends[grid.branches.is_tie], len(grid.nodes))
        pairs += [
            np.c_[np.full(len(own), node), own] for node in held for own in [np.flatnonzero(joint == joint[node])]
        ]
    leaders, followers = np.unique(place[np.concatenate(pairs)], axis=0).T
    return followers[leaders != followers], leaders[leaders != followers]


def _check_ranges(grid: Grid, physics: Physics) -> None:
    units = grid.units
    checked = {
        ("min_q_mvar", "max_q_mvar"): (grid.holders & ~grid.slacks | grid.generators) & physics.enforce_q_lims,
        ("min_p_mw", "max_p_mw"): can_share(grid) & (physics.slack != "single"),
    }
    for (least, most), matters in checked.items():
        for unit in np.flatnonzero(matters & (getattr(units, least) > getattr(units, most))):
            raise GridError(f"{grid.name}: {units.labels[unit]} has a {least} above its {most}.")


@derived
def generators_of(grid: Grid, physics: Physics) -> Generators:
    _check_ranges(grid, physics)
    units, base_mva = grid.units, grid.base_mva
    curves = grid.curves if physics.enforce_q_lims else NO_CURVES
    least_p, most_p = active_range_mw(grid)
    least_q, most_q = (bound[:, 0] for bound in reactive_range_mvar(grid, units.p_mw[:, None]))
    is_distributed = physics.slack == "distributed"
    has_limits = (np.isfinite(least_p) | np.isfinite(most_p))[grid.holders].any()  # any of them may take over
    shares_active = is_distributed or (physics.slack == "limited" and bool(has_limits))
    limits_reactive = physics.enforce_q_lims and (np.isfinite(least_q) | np.isfinite(most_q))[grid.holders].any()
    weight = _weights(grid) if is_distributed else np.zeros(len(units))
    sharers = _sharers(grid, physics.slack, weight) if shares_active else np.zeros(0, int)

    node = elimination_of(grid).step_of_node[units.node]
    holders = np.flatnonzero(grid.holders)
    holders = holders[np.argsort(node[holders], kind="stable")]
    site_nodes = np.union1d(node[holders], node[sharers])
    site = np.where(np.isin(node, site_nodes) & (units.node >= 0), np.searchsorted(site_nodes, node), -1)
    sharer = np.full(len(units), -1)
    sharer[sharers] = np.arange(len(sharers))
    by_unit = np.argsort(curves.unit, kind="stable")
    point_starts = starts_of(curves.unit[by_unit], len(units))
    unit_records = records(
        len(units),
        node=indices(node),
        site=site,
        sharer=sharer,
        factor=np.where(units.node >= 0, units.factor / base_mva, 0.0),
        is_slack=grid.slacks,
        weight=weight.astype(float),
        regulation_weight=units.regulation_weight.astype(float),
        # A generator does not draw power unless its file says so.
        least_p=np.where(np.isinf(least_p) & ~units.slack, 0, least_p) / base_mva,
        most_p=most_p / base_mva,
        least_q=least_q / base_mva,
        most_q=most_q / base_mva,
        first_point=point_starts[:-1],
        last_point=point_starts[1:],
    )

    followers, leaders = _followers(grid)

    def summed(values: Array) -> Array:
        return np.bincount(site[holders], values[holders], len(site_nodes) + 1)

    regulating, held = (
        elimination_of(grid).step_of_node[regulators_of(grid) if physics.holds_remote_buses else _NO_PAIRS].T
    )
    regulators = records(len(held), site=indices(np.searchsorted(site_nodes, regulating)), held=indices(held))
    regulator = np.full(len(site_nodes) + 1, -1)
    regulator[regulators["site"]] = np.arange(len(held))
    is_compensator = (units.kind == "svc") & ~grid.slacks
    sites = records(
        len(site_nodes) + 1,
        node=indices(np.r_[site_nodes, 0]),
        first_holder=starts_of(site[holders], len(site_nodes)),
        first_follower=starts_of(np.searchsorted(site_nodes, leaders), len(site_nodes)),
        least_q=summed(np.where(grid.slacks, -np.inf, least_q)) / base_mva,
        most_q=summed(np.where(grid.slacks, np.inf, most_q)) / base_mva,
        least_b=summed(np.where(is_compensator, least_q, 0)) / base_mva,
        most_b=summed(np.where(is_compensator, most_q, 0)) / base_mva,
        regulator=regulator,
        has_curve=summed(np.diff(point_starts)) > 0,
    )
    points = np.c_[curves.p_mw, curves.min_q_mvar / base_mva, curves.max_q_mvar / base_mva][by_unit]
    flags = bool(limits_reactive), shares_active, is_distributed
    first_regulator = indices(np.r_[np.flatnonzero(np.diff(held, prepend=-1)), len(held)])
    lists = indices(holders), indices(followers), indices(sharers), regulators, first_regulator
    return Generators(unit_records, sites, *lists, points, *flags)
