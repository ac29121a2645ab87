"""Whole commands: against pandapower, and against ten times the work."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandapower

import gridgnn
from benchmarks.measuring import Cost, Row, cost_of, export_commit, process_cost, reference_grid
from gridgnn.datasets.lightsim import MAX_ITERATIONS, prepared_batch
from gridgnn.datasets.recipe import Recipe
from gridgnn.datasets.sampling import Sampling, draw
from gridgnn.datasets.store import generate
from gridgnn.formats.loading import named_net
from gridgnn.grid.scenarios import Scenarios
from gridgnn.powerflow.acceptance import finest_tolerance_mva
from gridgnn.powerflow.plain import base_case

_EARLIER_SOLVER = "22bd94e"  # the last commit before Newton in lanes
_PLAIN_BRANCHES = "--outages", "n-1-branches", "--slack", "single", "--enforce_q_lims", "false"
_RUN_CONTINGENCY = """
import pandapower.networks
from pandapower.contingency import run_contingency
net = pandapower.networks.{grid}()
run_contingency(net, {{kind: {{"index": net[kind].index.values}} for kind in ("line", "trafo")}})
"""


def _command(*arguments: object, threads: int = 2, **variables: str) -> Cost:
    return process_cost("-m", "gridgnn", *arguments, threads=threads, **variables)


def _best(cost: Callable[[], Cost]) -> Cost:
    """Of a short process, whose time varies much."""
    return min(cost() for _ in range(3))


def _runpp_cost(name: str, cases: int) -> Cost:
    """Per pair of line outages, once numba has compiled."""
    net = named_net(name)
    rng = np.random.default_rng(0)
    pairs = [rng.choice(net.line.index, 2, replace=False) for _ in range(cases)]

    def loop() -> None:
        for pair in pairs:
            net.line["in_service"] = ~net.line.index.isin(pair)
            try:
                pandapower.runpp(net, lightsim2grid=False, numba=cases > 10)
            except pandapower.LoadflowNotConverged:
                continue

    return Cost(cost_of(loop).seconds / cases)


def _labels(name: str, count: int) -> Iterator[Row]:
    grid = gridgnn.load_grid(name)
    scenarios = Scenarios.of(grid, *draw(grid, Sampling(), count // 5, np.random.default_rng(0))[:2])

    def to_disk(threads: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            generate(grid, Recipe(samples=count - 100, val_samples=50, test_samples=50), Path(folder), threads)

    for threads in (1, 2):
        batch = prepared_batch(grid, scenarios, threads)
        bare = cost_of(partial(batch.compute, base_case(grid), MAX_ITERATIONS, finest_tolerance_mva(grid)))
        ours = cost_of(partial(to_disk, threads), at_least_seconds=0).per(count)
        work = f"`generate` {name}, {count:,}, to disk"
        yield Row(work, threads, ours, "lightsim2grid's bare solve", bare.per(len(scenarios)), 2)


def _tenfold(work: str, large: Cost, small: Cost) -> Row:
    return Row(work, 2, large, "ten runs of a tenth", Cost(10 * small.seconds, small.megabytes), 10 / 11)


def _year(grid: object, hours: int, *options: str, **variables: str) -> Cost:
    """Every single outage over a made-up load curve with a daily and a seasonal swing."""
    with tempfile.TemporaryDirectory() as folder:
        hour = np.arange(hours)
        path = Path(folder) / "year.csv"
        scale = 0.8 + 0.15 * np.sin(2 * np.pi * hour / 24) + 0.1 * np.cos(2 * np.pi * hour / hours)
        np.savetxt(path, np.c_[hour, scale], "%g", ",", header="time,scale", comments="")
        return _command("screen", grid, "--profiles", path, *options, **variables)


def _against_the_earlier_solver(name: str) -> Iterator[Row]:
    """It has the plain model, and no generators in N-1."""
    with tempfile.TemporaryDirectory() as folder:
        export_commit(_EARLIER_SOLVER, Path(folder))
        _year(name, 24, PYTHONPATH=folder)  # compiles
        earlier = _best(partial(_year, name, 8760, PYTHONPATH=folder))
    work = f"`screen` {name}, N-1 × 8,760 hours"
    peer = f"commit {_EARLIER_SOLVER}"
    yield Row(
        f"{work}, the same physics and outages",
        2,
        _best(partial(_year, name, 8760, *_PLAIN_BRANCHES)),
        peer,
        earlier,
        4,
    )
    yield Row(f"{work}, the defaults", 2, _year(name, 8760), peer, earlier)


def _first_call(name: str) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        first, second = (_command("screen", name, NUMBA_CACHE_DIR=folder) for _ in range(2))
    return Row(f"`screen` {name}, the first call after installing", 2, first, "the second", second)


def rows(quick: bool) -> Iterator[Row]:
    name = "case14" if quick else "case118"
    runpp = _runpp_cost(name, 2 if quick else 200)
    branches = len(gridgnn.load_grid(name).elements)
    pairs = Cost(runpp.seconds * branches * (branches - 1) / 2)
    yield Row(
        f"`screen` {name}, N-2, whole process",
        2,
        _command("screen", name, "--outages", "n-2"),
        "a `runpp` loop",
        pairs,
        30,
    )
    if quick:
        return
    peer = _best(partial(process_cost, "-c", _RUN_CONTINGENCY.format(grid=name), threads=2))
    yield Row(
        f"`screen` {name}, N-1, whole process",
        2,
        _best(partial(_command, "screen", name)),
        "`run_contingency`",
        peer,
        4,
    )
    yield _first_call(name)
    yield from _against_the_earlier_solver(name)
    yield from _labels(name, 100_000)
    if path := reference_grid("pglib_opf_case118_ieee.m"):
        yield _tenfold(f"`screen` {path.name}, N-1 × 8,760 hours", _year(path, 8760), _year(path, 876))
    yield _tenfold(
        f"`generate` {name}, 300,000", *(_command("generate", "--samples", count) for count in (300_000, 30_000))
    )
    epoch = (
        "fit",
        "--model",
        "RefinerGNN",
        "--trainer.max_epochs",
        1,
        "--data.val_samples",
        500,
        "--data.test_samples",
        300,
    )
    yield _tenfold(
        f"`fit` {name}, an epoch of 200,000",
        *(_command(*epoch, "--data.samples", count) for count in (200_000, 20_000)),
    )
