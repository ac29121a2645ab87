"""Violations that `solve` and the DC power flow miss or invent, against lightsim2grid's Newton."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import gridgnn
from benchmarks.measuring import reference_grid
from benchmarks.solving import PLAIN
from gridgnn.datasets.lightsim import solve_lightsim
from gridgnn.grid import Grid
from gridgnn.grid.contingencies import Contingencies
from gridgnn.grid.scenarios import Dispatch, Scenarios
from gridgnn.powerflow.judge import is_solution


def _peers_violations(grid: Grid, failed: list[list[int]]) -> tuple[set[tuple[int, str]], np.ndarray]:
    """From the peer's voltages in plain NumPy, for a MATPOWER grid; and which scenarios it solved."""
    contingencies = Contingencies.of_sizes(np.concatenate(failed), np.array([len(rows) for rows in failed]))
    scenarios = Scenarios.of(grid, Dispatch.stored(grid).take(np.zeros(len(failed), int)), contingencies)
    voltage = solve_lightsim(grid, scenarios)
    branches = grid.branches
    found = set()
    voltage[:, ~is_solution(grid, scenarios, voltage)] = np.nan
    for scenario, v in enumerate(voltage.T):
        at_ends = v[branches.ends]
        power = np.abs(at_ends * (branches.own_admittance * at_ends + branches.mutual_admittance * at_ends[:, ::-1]))
        loading = 100 * (power / branches.rating).max(axis=1) * scenarios.branch_on[:, scenario]
        overloaded = branches.element[loading > grid.elements.emergency_limit_percent[branches.element]]
        vm = np.abs(v[grid.buses.node])
        outside = (vm > 0) & ((vm < grid.buses.min_vm_pu - 1e-9) | (vm > grid.buses.max_vm_pu + 1e-9))
        found |= {(scenario, label) for label in (*grid.elements.labels[overloaded], *grid.buses.labels[outside])}
    return found, np.isfinite(voltage[0])


def compare_verdicts(path: Path, pairs: int) -> dict[str, dict[str, int]]:
    """Over every single outage and this many random pairs."""
    grid = gridgnn.load_grid(path)
    rng = np.random.default_rng(3)
    branches = np.flatnonzero(grid.elements.in_service)
    failed = [[row] for row in branches] + [rng.choice(branches, 2, replace=False).tolist() for _ in range(pairs)]
    true, solved = _peers_violations(grid, failed)
    outages = [[("branch", row + 1) for row in rows] for rows in failed]
    counts = {}
    for name, options in (("solve", PLAIN), ("dc", {"model": "dc", "verify": False})):
        result = gridgnn.solve(grid, outages, **options)
        table = result.violations[solved[result.violations.scenario]]
        found = set(zip(table.scenario, table.element, strict=True))
        counts[name] = {"scenarios": len(failed), "unsolved by the peer": int((~solved).sum())}
        counts[name] |= {"diverged": int((result.summary.status == "diverged").sum()), "violations": len(true)}
        counts[name] |= {"missed": len(true - found), "invented": len(found - true)}
    return counts


def rows(quick: bool) -> Iterator[str]:
    yield (
        "| Grid | Method | Scenarios | Unsolved by the peer | Diverged | Violations | Missed | Invented |\n"
        + "|---" * 8
        + "|"
    )
    full = ("pglib_opf_case118_ieee.m", 10_000), ("case_ACTIVSg2000.m", 0)
    for name, pairs in [("pglib_opf_case14_ieee.m", 50)] if quick else full:
        if path := reference_grid(name):
            for method, counts in compare_verdicts(path, pairs).items():
                yield f"| {name} | `{method}` | " + " | ".join(f"{count:,}" for count in counts.values()) + " |"
