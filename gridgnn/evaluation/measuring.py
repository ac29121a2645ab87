"""Runs every model over the same batches. All that it keeps per scenario is one row of errors."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from numpy import ndarray as Array
from tqdm import tqdm

from gridgnn.datasets.labels import ScenarioColumns, scenarios_of
from gridgnn.evaluation.compared import Run
from gridgnn.evaluation.suites import Suites
from gridgnn.grid import Grid
from gridgnn.grid.contingencies import Contingencies
from gridgnn.grid.limits import Limits, limits_of
from gridgnn.models.accuracy import QUANTITIES, node_errors, scenario_errors, wrapped
from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.models.devices import best_device
from gridgnn.models.execution import bind_model
from gridgnn.models.grid_tensors import GridTensors, tensors_of
from gridgnn.powerflow.plain import readings_of

PLOTTED_POINTS = 300
_DIAGNOSED_SCENARIOS = 64


@dataclass
class Measurements:
    """What one run did. All but `errors` cover the test set alone."""

    run: Run
    node_error_sums: Array  # [magnitude or angle, nodes]
    errors: list[Array] = field(default_factory=list)  # each [quantities, scenarios]; inf for a failure
    detections: Counter[tuple[str, str]] = field(default_factory=Counter)  # by limit, and found, missed or invented
    seconds: float = 0.0
    layers: list[dict[str, float]] = field(default_factory=list)
    points: dict[str, Array] = field(default_factory=dict)  # by quantity: [true or predicted, points]


@dataclass
class Measured:
    grid: Grid
    scenarios: pd.DataFrame  # a row per scenario, with its tags
    runs: list[Measurements]
    node_counts: Array  # [magnitude or angle, nodes] how often each was an unknown
    counts: pd.DataFrame  # scenarios kept and rejected, by suite
    device: str


@torch.no_grad()
def measure(runs: list[Run], suites: Suites) -> Measured:
    grid = suites.grid
    tensors = tensors_of(suites.grid, best_device())
    predictors = [bind_model(run.model.to(tensors.device).eval(), tensors, suites.size) for run in runs]
    results = [Measurements(run, np.zeros((2, len(grid.nodes)))) for run in runs]
    tags: list[pd.DataFrame] = []
    node_counts = np.zeros((2, len(grid.nodes)))
    limits = limits_of(grid)
    with tqdm(desc=f"Evaluating on {grid.name}", unit=" scenarios", leave=False, disable=None) as progress:
        for suite, columns in suites:
            batch = GridBatch.of(tensors, columns)
            is_first = not tags
            tags.append(_tags(grid, suite, columns))
            if suite == "test":
                node_counts += torch.stack(batch.unknowns()).sum(-1).cpu().numpy()
                true_breaches = _breaches(grid, limits, columns, batch.labels())
            for predict, result in zip(predictors, results, strict=True):
                if is_first:
                    few = _first_few(tensors, columns)
                    predict(few if batch.p.is_cpu else batch)  # keeps compilation and capture out of the timing
                    result.layers = result.run.model.diagnostics(few)
                voltages, seconds = _timed(predict, batch)
                if is_first:
                    result.points = _plotted_points(batch, voltages)
                errors = scenario_errors(batch, voltages)
                result.errors.append(torch.where(errors.isfinite().all(0), errors, torch.inf).cpu().numpy())
                if suite == "test":
                    result.seconds += seconds
                    result.node_error_sums += torch.stack(node_errors(batch, voltages)).sum(-1).cpu().numpy()
                    result.detections.update(_detections(true_breaches, _breaches(grid, limits, columns, voltages)))
            progress.update(batch.num_scenarios)
    device = (
        torch.cuda.get_device_name() if tensors.device.type == "cuda" else f"CPU, threads: {torch.get_num_threads()}"
    )
    return Measured(grid, pd.concat(tags, ignore_index=True), results, node_counts, pd.DataFrame(suites.counts), device)


def _timed(predict: Callable[[GridBatch], Voltages], batch: GridBatch) -> tuple[Voltages, float]:
    started = time.perf_counter()
    voltages = predict(batch)
    voltages.vm[0, 0].item()  # waits for a GPU
    return voltages, time.perf_counter() - started


def _detections(true: dict[str, Array], predicted: dict[str, Array]) -> dict[tuple[str, str], int]:
    counts = {}
    for kind, is_predicted in predicted.items():
        counts[kind, "found"] = int((true[kind] & is_predicted).sum())
        counts[kind, "missed"] = int((true[kind] & ~is_predicted).sum())
        counts[kind, "invented"] = int((is_predicted & ~true[kind]).sum())
    return counts


def errors_frame(result: Measurements) -> pd.DataFrame:
    return pd.DataFrame(np.concatenate(result.errors, axis=1).T, columns=list(QUANTITIES))


def _tags(grid: Grid, suite: str, columns: ScenarioColumns) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "suite": suite,
            "outages": Contingencies.of_failures(grid, columns).names(grid),
            "k": (columns["failed"] >= 0).sum(axis=0),
            "generator_out": columns["failed_unit"] >= 0,
            "bus_out": columns.get("failed_bus", -1) >= 0,
            "near_collapse": columns.get("near_collapse", False),
        }
        | {name: columns[name] for name in ("held_out", "islanded", "load_level")}
    )


def _breaches(grid: Grid, limits: Limits, columns: ScenarioColumns, voltages: Voltages) -> dict[str, Array]:
    """[rows, scenarios] what is violated, for each kind of limit that the grid's own file sets."""
    has_outage = Contingencies.of_failures(grid, columns).sizes > 0
    readings = readings_of(grid, limits, scenarios_of(columns), *(tensor.cpu().numpy() for tensor in voltages))
    values = readings.loading_percent, readings.vm_pu, readings.vm_pu
    stated = grid.elements.rated, np.isfinite(grid.buses.min_vm_pu), np.isfinite(grid.buses.max_vm_pu)
    kinds = zip(limits, values, stated, strict=True)
    return {limit.name: limit.is_violated(own, has_outage) for limit, own, is_stated in kinds if is_stated.any()}


def _first_few(tensors: GridTensors, columns: ScenarioColumns) -> GridBatch:
    return GridBatch.of(tensors, {name: array[..., :_DIAGNOSED_SCENARIOS].copy() for name, array in columns.items()})


def _plotted_points(batch: GridBatch, voltages: Voltages) -> dict[str, Array]:
    pairs = torch.stack([batch.vm, voltages.vm]), wrapped(torch.stack([batch.va, voltages.va])).rad2deg()
    plotted = {}
    for name, pair, unknown in zip(("vm_pu", "va_degree"), pairs, batch.unknowns(), strict=True):
        points = pair[:, unknown].cpu().numpy()
        plotted[name] = points[:, np.random.default_rng(0).permutation(points.shape[1])[:PLOTTED_POINTS]]
    return plotted
