"""A planner's year: `screen` on N-1 of ACTIVSg2000 under ERCOT's load, against `solve` on the same scenarios."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import gridgnn
from benchmarks.measuring import Cost, Row, process_cost, reference_grid
from gridgnn.formats.contingency_lists import read_contingencies

_STEPS_PER_SOLVE = 10


def _screen(grid: Path, scales: pd.Series) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        scales.rename_axis("time").to_csv(path := Path(folder) / "year.csv", header=["scale"])
        return process_cost("-m", "gridgnn", "screen", grid, "--profiles", path, threads=2)


def _solve(source: Path, scales: pd.Series) -> Cost:
    """On a loaded grid, in pieces that fit in memory."""
    grid = gridgnn.load_grid(source)
    gridgnn.solve(grid)
    started = time.perf_counter()
    for first in range(0, len(scales), _STEPS_PER_SOLVE):
        gridgnn.solve(grid, "n-1", scales.iloc[first : first + _STEPS_PER_SOLVE], threads=2)
    return Cost(time.perf_counter() - started)


def rows(quick: bool) -> Iterator[Row]:
    """The year's peak is the grid's stored load. `solve`'s rate is that on every hundredth hour."""
    if quick or (grid := reference_grid("case_ACTIVSg2000.m")) is None:
        return
    load_mw = np.loadtxt(grid.parents[1] / "profiles/ercot_2024_total_mw.csv")
    scales = pd.Series(load_mw / load_mw.max())
    solved = _solve(grid, scales[::100])
    contingencies = len(read_contingencies(gridgnn.load_grid(grid), "n-1"))
    for stride in (100, 10):
        cost = _screen(grid, scales[::stride])
        count = len(scales[::stride]) * contingencies
        work = f"`screen` {grid.name}, every {stride}th hour"
        peer = solved.per(len(scales[::100]) * contingencies)
        yield Row(work, 2, cost.per(count), "`solve`", peer, 0.8, f"{count:,} scenarios in {cost.seconds:,.0f} s")
