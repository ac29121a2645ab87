"""Another tool's solved scenarios, checked, split and stored like our own."""

import hashlib
from pathlib import Path

import numpy as np
from numpy import ndarray as Array

from gridgnn.datasets.labels import ScenarioColumns
from gridgnn.datasets.recipe import split_apart
from gridgnn.errors import DatasetError
from gridgnn.formats.datakit import SolvedScenarios, read_datakit
from gridgnn.grid import Grid
from gridgnn.grid.topology import DEAD, SLACK, intact_role
from gridgnn.powerflow import judge

LABEL_TOLERANCE_MVA = 0.01
_CHECKED_TOGETHER = 1024


def imported_splits(folder: Path) -> tuple[Grid, dict[str, ScenarioColumns]]:
    """Scenarios of one load scenario share a split."""
    solved = read_datakit(folder)
    _check_labels(folder, solved)
    columns = solved.scenarios.columns() | _tags(solved) | {"vm": solved.vm, "va": solved.va}
    if not _has_the_grids_slacks(solved):
        columns["va_set"] = np.where(solved.scenarios.role == SLACK, solved.va, 0)
    groups, group = np.unique(solved.load_scenario, return_inverse=True)
    members = {split: np.isin(group, own) for split, own in split_apart(len(groups)).items()}
    return solved.grid, {
        split: {name: values.compress(is_member, axis=-1) for name, values in columns.items()}
        for split, is_member in members.items()
    }


def _check_labels(folder: Path, solved: SolvedScenarios) -> None:
    for first in range(0, len(solved.numbers), _CHECKED_TOGETHER):
        some = np.arange(first, min(first + _CHECKED_TOGETHER, len(solved.numbers)))
        voltage = judge.complex_voltage(solved.vm[:, some], solved.va[:, some])
        mismatch = judge.largest_mismatch_mva(solved.grid, solved.scenarios.take(some), voltage)
        for place in np.flatnonzero(~(mismatch <= LABEL_TOLERANCE_MVA)):
            raise DatasetError(
                f"{folder}: the voltages of scenario {solved.numbers[first + place]:.0f} do not solve its power flow. "
                f"They leave a mismatch of {mismatch[place]:.2g} MVA, and the limit is {LABEL_TOLERANCE_MVA} MVA."
            )


def _has_the_grids_slacks(solved: SolvedScenarios) -> bool:
    is_slack = solved.scenarios.role == SLACK
    turned = solved.va - np.angle(solved.grid.nodes.stored_voltage)[:, None]
    return bool((is_slack == (intact_role(solved.grid) == SLACK)).all() and (np.abs(turned[is_slack]) < 1e-12).all())


def _tags(solved: SolvedScenarios) -> ScenarioColumns:
    failed_units = _rows_of(solved.generator_out, 1)  # generators are a grid's first units
    return {
        "failed": _rows_of(solved.branch_out, 2),
        "failed_unit": failed_units[0],
        "further_units": failed_units[1:],
        "held_out": np.zeros(len(solved.numbers), bool),
        "load_level": solved.load_mw / (solved.grid.load_mw or 1),
        "islanded": (solved.scenarios.role == DEAD).any(axis=0),
        "own_number": solved.numbers.astype(np.int64),
        "fingerprint": _fingerprints(solved),
    }


def _fingerprints(solved: SolvedScenarios) -> Array:
    """[scenarios] by which a checkpoint knows its training scenarios again, in any folder."""
    states = np.vstack([solved.vm, solved.va]).T.astype("<f8", order="C")
    return np.frombuffer(b"".join(hashlib.blake2b(state, digest_size=8).digest() for state in states), "<i8")


def _rows_of(mask: Array, fewest: int) -> Array:
    """[any, scenarios] the rows that are set in each column, padded with -1."""
    scenario, row = np.nonzero(mask.T)
    place = np.arange(len(row)) - np.searchsorted(scenario, scenario)
    rows = np.full((max(place.max(initial=0) + 1, fewest), mask.shape[1]), -1)
    rows[place, scenario] = row
    return rows
