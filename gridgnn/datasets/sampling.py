"""Random operating points and outages."""

import hashlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.errors import require
from gridgnn.grid import Grid
from gridgnn.grid.contingencies import Contingencies
from gridgnn.grid.dispatching import by_shuffled_merit
from gridgnn.grid.profiles import Profiles
from gridgnn.grid.scenarios import Dispatch, demand_mw

HELD_OUT_ONE_IN = 5
_MOST_DRAWS = 100


@dataclass(frozen=True)
class Sampling:
    """A distribution of scenarios. `Recipe` documents the fields."""

    outages: tuple[int, int] = (0, 2)
    load_range: tuple[float, float] = (0.8, 1.2)
    spread: float = 0.2
    setpoint_spread_pu: float = 0.01
    generator_outages: float = 0.0
    most_generators_out: int = 1
    bus_outages: float = 0.0
    impedance_spread: float = 0.0
    independent_q: bool = False
    merit_order: float = 0.0
    setpoint_range_pu: tuple[float, float] | None = None
    near_collapse: float = 0.0
    enforce_q_lims: bool = False
    with_held_out: bool = False
    profile: tuple[Profiles, Array] | None = None  # with the steps that are open to this stream

    def check(self, grid: Grid) -> None:
        fewest, most = self.outages
        lowest, highest = self.load_range
        available = int(grid.elements.in_service.sum())
        require(
            0 <= fewest <= most <= available,
            f"Cannot take out {most} branches: {grid.name} has {available} in service. Give 0 to {available} outages.",
        )
        require(
            0 <= lowest <= highest < np.inf, f"load_range must rise from zero or more, not {list(self.load_range)}."
        )
        for name in ("spread", "generator_outages", "bus_outages", "merit_order", "near_collapse"):
            require(0 <= getattr(self, name) <= 1, f"{name} is a share between 0 and 1, not {getattr(self, name)}.")
        require(
            0 <= self.impedance_spread < 1, f"impedance_spread is at least 0 and below 1, not {self.impedance_spread}."
        )
        require(0 <= self.setpoint_spread_pu < 0.5, f"setpoint_spread_pu of {self.setpoint_spread_pu} is impossible.")
        low, high = self.setpoint_range_pu or (1, 1)
        require(0.5 < low <= high < 1.5, f"setpoint_range_pu must rise between 0.5 and 1.5, not {[low, high]}.")
        require(not self.bus_outages or len(failable_buses(grid)), f"{grid.name} has no bus but its slacks' to fail.")
        require(self.most_generators_out >= 1, f"most_generators_out is at least 1, not {self.most_generators_out}.")


class Draw(NamedTuple):
    """Scenarios in the terms of the user's tables."""

    dispatch: Dispatch
    contingencies: Contingencies
    impedance_factor: Array | None  # as in `Scenarios`
    tags: dict[str, Array]  # what reports group them by

    def take(self, which: Array) -> Draw:
        factor = None if self.impedance_factor is None else self.impedance_factor.take(which, axis=-1)
        tags = {name: values.take(which, axis=-1) for name, values in self.tags.items()}
        return Draw(self.dispatch.take(which), self.contingencies.take(which), factor, tags)

    def scaled(self, grid: Grid, factor: Array) -> Draw:
        tags = self.tags | {"load_level": self.tags["load_level"] * factor}
        return self._replace(dispatch=self.dispatch.scaled_by(grid, factor[None]), tags=tags)


def failable_generators(grid: Grid) -> Array:
    return np.flatnonzero((grid.units.kind == "gen") & (grid.units.node >= 0) & ~grid.units.slack)


def failable_buses(grid: Grid) -> Array:
    """The first bus of each node without a slack. Those that switches join to it fail with it."""
    nodes, buses = np.unique(grid.buses.node, return_index=True)
    return buses[(nodes >= 0) & ~np.isin(nodes, grid.units.node[grid.slacks])]


def draw(grid: Grid, sampling: Sampling, count: int, rng: np.random.Generator) -> Draw:
    """An option that is off draws nothing, and so changes no other option's numbers."""
    dispatch, level = _operating_points(grid, sampling, count, rng)
    failed, held_out = _failed_elements(grid, sampling, count, rng)
    tags = {"failed": failed, **_failed_units(grid, sampling, count, rng), "held_out": held_out, "load_level": level}
    if sampling.near_collapse:
        tags["near_collapse"] = rng.random(count) < sampling.near_collapse
    if sampling.bus_outages:
        buses = rng.choice(failable_buses(grid), count)
        tags["failed_bus"] = np.where(rng.random(count) < sampling.bus_outages, buses, -1)
    factor = None
    if spread := sampling.impedance_spread:
        noise = rng.uniform(-spread, spread, (2, len(grid.branches), count))
        factor = (1 + noise * _has_variable_impedance(grid)[:, None]).astype(np.float32)
    return Draw(dispatch, Contingencies.of_failures(grid, tags), factor, tags)


def _operating_points(grid: Grid, sampling: Sampling, count: int, rng: np.random.Generator) -> tuple[Dispatch, Array]:
    """And their load levels."""

    def noise() -> Array:
        return rng.uniform(1 - sampling.spread, 1 + sampling.spread, (len(grid.units), count))

    if sampling.profile is None:
        centre = Dispatch.stored(grid)
        level = scale = rng.uniform(*sampling.load_range, count)
    else:
        profiles, steps = sampling.profile
        centre = profiles.dispatch(rng.choice(steps, count))
        scale = np.ones(count)
        level = demand_mw(grid, centre.p_mw, grid.loads).sum(axis=0) / (grid.load_mw or 1)
    dispatch = centre.scaled_by(grid, scale * noise(), scale * noise() if sampling.independent_q else None)
    if sampling.setpoint_range_pu is None:
        _vary_setpoints(grid, dispatch.vm_pu, sampling.setpoint_spread_pu, rng)
    else:
        low, high = sampling.setpoint_range_pu
        dispatch.vm_pu[_free_holders(grid)] = (low + high) / 2
        _vary_setpoints(grid, dispatch.vm_pu, (high - low) / 2, rng)
    if sampling.merit_order:
        chosen = rng.random(count) < sampling.merit_order
        dispatch.p_mw[:, chosen] = by_shuffled_merit(grid, dispatch.p_mw[:, chosen], rng)
    return dispatch, level


def _free_holders(grid: Grid) -> Array:
    """The units whose set-point varies. DC lines and wards keep their node's voltage as it is."""
    units = grid.units
    holding = np.isfinite(units.vm_pu)
    pinned = units.node[holding & ~np.isin(units.kind, ("gen", "ext_grid"))]
    return np.flatnonzero(holding & ~np.isin(units.node, pinned))


def _vary_setpoints(grid: Grid, vm_pu: Array, spread: float, rng: np.random.Generator) -> None:
    """One draw per node, as its units must agree."""
    rows = _free_holders(grid)
    nodes, which = np.unique(grid.held_node[rows], return_inverse=True)
    vm_pu[rows] += rng.uniform(-spread, spread, (len(nodes), vm_pu.shape[1]))[which]


def _has_variable_impedance(grid: Grid) -> Array:
    """[branches] those whose r and x stand in the user's table as they are in the equations, so that audits hold.

    That leaves out pandapower's transformers with three windings, a magnetising branch or a table of impedances.
    """
    branches, elements = grid.branches, grid.elements
    kind = np.append(elements.kind, "")[branches.element]
    is_plain_trafo = (kind == "trafo") & (branches.charging == 0).all(axis=1)
    if grid.net is not None and "tap_dependency_table" in grid.net.trafo:
        tabulated = grid.net.trafo.index[grid.net.trafo.tap_dependency_table.isin([True])]
        is_plain_trafo &= ~np.isin(elements.index[branches.element], tabulated)
    return is_plain_trafo | np.isin(kind, ("branch", "line", "impedance"))


def _failed_units(grid: Grid, sampling: Sampling, count: int, rng: np.random.Generator) -> dict[str, Array]:
    """Rows of `grid.units`, or -1: each scenario's first, and [any, scenarios] the further ones."""
    hit = np.flatnonzero(rng.random(count) < sampling.generator_outages)
    generators = failable_generators(grid)
    most = min(sampling.most_generators_out, len(generators))
    failed = np.full((max(most, 1), count), -1)
    if most:
        picks = _distinct_picks(len(generators), most, len(hit), rng)
        sizes = rng.integers(1, most + 1, len(hit)) if most > 1 else 1
        failed[:, hit] = np.where(np.arange(most)[:, None] < sizes, generators[picks], -1)
    return {"failed_unit": failed[0]} | ({"further_units": failed[1:]} if most > 1 else {})


def _distinct_picks(candidates: int, size: int, count: int, rng: np.random.Generator) -> Array:
    """[size, count] numbers below `candidates`, different within each column."""
    picks = np.empty((size, count), np.int64)
    for slot in range(size):
        picks[slot] = rng.integers(candidates - slot, size=count)
        for taken in np.sort(picks[:slot], axis=0):
            picks[slot] += picks[slot] >= taken
    return picks


def _failed_elements(grid: Grid, sampling: Sampling, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """[most outages, scenarios] rows of `grid.elements` padded with -1, and which scenarios are held-out pairs."""
    candidates = np.flatnonzero(grid.elements.in_service)
    fewest, most = sampling.outages
    sizes = rng.integers(fewest, most + 1, count)
    picks = np.full((max(most, 2), count), -1)
    pending = np.arange(count)
    for attempt in range(1, _MOST_DRAWS + 1):
        picks[:most, pending] = _distinct_picks(len(candidates), most, len(pending), rng)
        held_out = (sizes == 2) & is_held_out(grid, candidates[picks[0]], candidates[picks[1]])
        if sampling.with_held_out or not len(pending := np.flatnonzero(held_out)):
            break
        if attempt == _MOST_DRAWS - 1:  # a tiny grid may have no pair that is not held out
            sizes[pending] = 1
    return np.where(np.arange(len(picks))[:, None] < sizes, candidates[picks], -1), held_out


def is_held_out(grid: Grid, first: Array, second: Array) -> Array:
    """Whether a pair of elements is never trained on. It depends on their tables and indices alone."""
    names = zip(grid.elements.kind.tolist(), grid.elements.index.tolist(), strict=True)
    digests = b"".join(hashlib.blake2b(f"{kind} {index}".encode(), digest_size=8).digest() for kind, index in names)
    keys = np.frombuffer(digests, dtype="<u8") | np.uint64(1)
    return ((keys[first] * keys[second]) >> np.uint64(32)) % np.uint64(HELD_OUT_ONE_IN) == 0


def perturbed(grid: Grid, seed: int) -> Grid:
    """A sibling with other impedances, charging, load and set-points. Odd seeds add very short lines."""
    rng = np.random.default_rng(seed)
    branches = grid.branches
    units = grid.units

    def jitter(overall: float, each: float, count: int) -> Array:
        return np.exp(rng.uniform(-overall, overall) + rng.uniform(-each, each, (count, 1)))

    z = branches.impedance
    count = len(branches)
    dispatch = Dispatch.stored(grid).scaled_by(grid, jitter(0.25, 0.15, len(units)))
    _vary_setpoints(grid, dispatch.vm_pu, 0.015, rng)
    z = (z.real * jitter(0.5, 0.4, count) + 1j * z.imag) * jitter(0.1, 0.4, count)
    between_held = np.isin(branches.ends, units.node[np.isfinite(units.vm_pu)]).all(axis=1)
    short = (rng.random(count) < 0.1 * (seed % 2)) & (branches.tap == 1) & (branches.shift == 0) & ~between_held
    shortened = np.abs(z) * 10 ** rng.uniform(-2.5, -0.5, (count, 1)) * (rng.random((count, 1)) ** 2 + 1j)
    return replace(
        grid,
        name=f"{grid.name}~{seed}",
        net=None,
        reread=None,
        branches=replace(
            branches,
            impedance=np.where(short[:, None], shortened, z),
            charging=branches.charging * jitter(0.3, 0.3, count),
        ),
        units=replace(
            units,
            p_mw=dispatch.p_mw[:, 0],
            q_mvar=dispatch.q_mvar[:, 0],
            vm_pu=dispatch.vm_pu[:, 0] + rng.uniform(-0.04, 0.02),
        ),
    )
