"""`solve` against lightsim2grid's fastest setting, on the same scenarios, tolerance, physics and threads."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandapower
import pandas as pd
from lightsim2grid.lightsim2grid_cpp import RefactorPolicyType

import gridgnn
from benchmarks.measuring import Row, cost_of, costs_in_turn, reference_grid
from gridgnn.datasets.lightsim import MAX_ITERATIONS, prepared_batch
from gridgnn.datasets.sampling import Sampling, draw
from gridgnn.formats.loading import named_net
from gridgnn.grid import Grid
from gridgnn.grid.contingencies import Contingencies
from gridgnn.grid.scenarios import Dispatch, Scenarios
from gridgnn.powerflow.plain import base_case

PLAIN: dict[str, Any] = {"enforce_q_lims": False, "slack": "single"}
_VARIED = {"load": ("p_mw", "q_mvar"), "gen": ("p_mw", "vm_pu"), "sgen": ("p_mw",), "ext_grid": ("vm_pu",)}
_FULL_NEWTON_ITERATIONS = 10


class Workload(NamedTuple):
    grid: Grid
    name: str
    arguments: dict[str, Any]  # of `solve`
    scenarios: Scenarios  # the same, for the peer


def _as_lists(grid: Grid, contingencies: Contingencies) -> list[list[tuple[str, int]]]:
    pairs = list(zip(grid.elements.kind.tolist(), grid.elements.index.tolist(), strict=True))
    return [[pairs[row] for row in rows] for rows in np.split(contingencies.members, contingencies.starts[1:-1])]


def _as_profiles(grid: Grid, dispatch: Dispatch) -> dict[tuple[str, str], pd.DataFrame]:
    profiles = {}
    for kind in _VARIED.keys() & set(grid.units.kind):
        rows = grid.units.kind == kind
        for column in _VARIED[kind]:
            table = pd.DataFrame(getattr(dispatch, column)[rows].T, columns=grid.units.index[rows])
            profiles[kind, column] = table.dropna(axis=1)
    return profiles


def drawn(grid: Grid, count: int) -> Workload:
    """The training distribution, as outages times operating points."""
    steps = max(1, min(count // 20, 100))
    rng = np.random.default_rng(7)
    dispatch = draw(grid, Sampling(), steps, rng)[0]
    contingencies = draw(grid, Sampling(), count // steps, rng)[1]
    arguments: dict[str, Any] = {"outages": _as_lists(grid, contingencies)}
    if count == 1:
        dispatch = Dispatch.stored(grid)
    else:
        arguments["profiles"] = _as_profiles(grid, dispatch)
    step, which = np.divmod(np.arange(count), len(contingencies))
    return Workload(grid, f"{count:,}", arguments, Scenarios.of(grid, dispatch.take(step), contingencies.take(which)))


def single_outages(grid: Grid, count: int) -> Workload:
    """Evenly spread over the branches, at the stored dispatch."""
    contingencies = Contingencies.of_rows(np.linspace(0, len(grid.elements) - 1, count).astype(int)[:, None])
    scenarios = Scenarios.of(grid, Dispatch.stored(grid).take(np.zeros(count, int)), contingencies)
    return Workload(grid, f"{count:,} of N-1", {"outages": _as_lists(grid, contingencies)}, scenarios)


def time_series(grid: Grid, count: int) -> Workload:
    """The intact grid at as many operating points."""
    dispatch = draw(grid, Sampling(), count, np.random.default_rng(7))[0]
    scenarios = Scenarios.of(grid, dispatch, Contingencies.none(count))
    return Workload(grid, f"{count:,} time steps", {"profiles": _as_profiles(grid, dispatch)}, scenarios)


@dataclass(eq=False)
class Peer:
    """lightsim2grid with flows, and its inputs already loaded."""

    work: Workload
    threads: int
    tolerance_mva: float
    is_chord: bool

    def __post_init__(self) -> None:
        self.batch = prepared_batch(self.work.grid, self.work.scenarios, self.threads, "NRSing_KLUStaticPivot")
        if self.is_chord:
            config = self.batch.get_algo_config()
            config.int_params = [config.int_params[0], int(RefactorPolicyType.Chord), *config.int_params[2:]]
            self.batch.set_algo_config(config)

    def __call__(self) -> None:
        iterations = MAX_ITERATIONS if self.is_chord else _FULL_NEWTON_ITERATIONS
        self.batch.compute(base_case(self.work.grid), iterations, self.tolerance_mva)
        self.batch.compute_flows()


def _rows_of(work: Workload, target: float | None, seconds: float) -> Iterator[Row]:
    """The peer's time is the better of chord steps and full Newton steps."""
    solve = partial(gridgnn.solve, work.grid, **work.arguments)
    count = len(work.scenarios)
    result = solve(**PLAIN)
    solved = int(result.summary.max_mismatch_mva.notna().sum())
    tolerance = result.tolerance_mva
    del result
    thread_counts = (1, 2) if count > 500 else (1,)
    ours = [partial(solve, threads=threads, **PLAIN) for threads in thread_counts]
    peers = [Peer(work, threads, tolerance, is_chord) for threads in thread_counts for is_chord in (True, False)]
    limited = partial(solve, threads=1)
    calls = [limited, *ours, *peers]
    costs = {call: cost.per(count) for call, cost in zip(calls, costs_in_turn(calls, seconds), strict=True)}
    for threads, own in zip(thread_counts, ours, strict=True):
        peer = min((one for one in peers if one.threads == threads), key=lambda one: costs[one])
        note = f"{costs[ours[0]].seconds / costs[own].seconds:.2f} × one thread"
        if threads == 1:
            note = f"default physics {costs[limited].seconds / costs[own].seconds:.1f} × the time"
            if (solved, peer_solved := peer.batch.nb_converged()) != (count, count):
                note += f"; solved {solved:,} / {peer_solved:,}"
        yield Row(f"{work.grid.name}, {work.name}", threads, costs[own], "lightsim2grid", costs[peer], target, note)


def _one_scenario(name: str, with_numba: bool) -> Iterator[Row]:
    net = named_net(name)
    grid = gridgnn.load_grid(net)
    peer = cost_of(partial(pandapower.runpp, net, numba=with_numba))
    for work, source, options in (
        ("intact", grid, PLAIN),
        ("one line out", grid, PLAIN | {"outages": [[("line", 3)]]}),
        ("intact, from the pandapower network", net, PLAIN),
    ):
        ours = cost_of(partial(gridgnn.solve, source, **options))
        yield Row(f"{name}, 1, {work}", 1, ours, "`runpp`", peer, 30 if source is grid else None)


def rows(quick: bool) -> Iterator[Row]:
    pglib, activsg = reference_grid("pglib_opf_case118_ieee.m"), reference_grid("case_ACTIVSg2000.m")
    plan = {
        "case14": [(drawn, 5_000, 8), (drawn, 100_000, 8)],
        "case118": [(drawn, 1, None), (drawn, 200, 3), (drawn, 20_000, 8), (drawn, 100_000, 8), (time_series, 8760, 8)],
        pglib: [(drawn, 20_000, 8)],
        "case300": [(drawn, 200, 3), (drawn, 10_000, 8), (single_outages, 411, 3)],
        "case1354pegase": [(single_outages, 1_991, 8)],
        activsg: [(drawn, 200, 3), (drawn, 2_000, 8), (single_outages, 3_206, 8)],
        "case2869pegase": [(single_outages, 4_582, 8)],
        "case9241pegase": [(drawn, 200, 3), (single_outages, 2_000, 5)],
    }
    for source, works in ({"case14": [(drawn, 200, None)]} if quick else plan).items():
        for make, count, target in works if source else ():
            yield from _rows_of(make(gridgnn.load_grid(source), count), target, seconds=0 if quick else 5)
    yield from _one_scenario("case14" if quick else "case118", with_numba=not quick)
