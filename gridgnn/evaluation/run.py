"""`evaluate`, and the same report at the end of `fit`."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gridgnn.datasets.recipe import SPLITS, WIDE, Recipe
from gridgnn.datasets.store import Dataset, open_dataset
from gridgnn.errors import require
from gridgnn.evaluation.compared import Models, Run, open_runs
from gridgnn.evaluation.measuring import measure
from gridgnn.evaluation.report import write_report
from gridgnn.evaluation.suites import Suites
from gridgnn.evaluation.tables import NAMES, ReportTables
from gridgnn.evaluation.verdict import facts, terminal_text, verdict
from gridgnn.formats import GridSource, load_grid
from gridgnn.models.own import NetworkSource
from gridgnn.powerflow.plain import with_solvable_dispatch
from gridgnn.staging import staged_result
from gridgnn.tables import CsvText, csv_writer, write_csv

MAX_SAMPLES = 2_000_000
_FILES = ("metrics.json", "report.html", "figures/*.svg", *(f"{name}.csv" for name in (*NAMES, "scenarios")))


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns.

    Attributes:
        folder: Where the report is.
        tables: DataFrames, by the names of their CSV files.
        text: What the command prints.
    """

    folder: Path
    tables: dict[str, pd.DataFrame]
    text: str

    def __str__(self) -> str:
        return self.text


def evaluate(
    models: Models,
    grid: GridSource = None,
    out: str | Path = "report",
    samples: int | None = None,
    seed: int | None = None,
    data: str | Path | None = None,
    wide: bool = False,
    passes: int | None = None,
    network: NetworkSource = None,
) -> Evaluation:
    """Run trained models and the baselines on the same scenarios, and write the report.

    Args:
        models: Checkpoints, run folders, shipped names, or further baselines such as newton-6. In Python also
            modules, and a dict that names each model.
        grid: A `pandapower.networks` name or a grid file. Default: the first model's own.
        out: The report's folder. It replaces an earlier report only once it is complete.
        samples: Test scenarios. Default: 6,000, and fewer on large grids.
        seed: Another seed draws other scenarios. Default: 0.
        data: A folder from `gridgnn generate`, whose test set is taken instead of `grid`, `samples` and `seed`.
            Or one from gridfm-datakit, with all its scenarios that none of the models was trained on.
        wide: Draw the test set as configs/wide.yaml does.
        passes: For the models with feedback. Default: each model's own.
        network: For checkpoints of your own networks or blocks: their classes, such as mine.MyNet.
    """
    runs = open_runs(models, passes, network)
    require(
        not os.path.exists(Path(out) / "checkpoints/last.ckpt"),
        f"{out} holds a run and its own report. Choose another folder.",
    )
    if data is not None:
        is_alone = grid is samples is seed is None and not wide
        require(is_alone, "A stored dataset brings its own scenarios. Leave out grid, samples, seed and wide.")
        return _report(runs, _stored_suites(open_dataset(data), runs), Path(out), {})
    require(samples is None or 0 < samples <= MAX_SAMPLES, f"samples must be 1 to {MAX_SAMPLES:,}, not {samples}.")
    own_grids = runs[0].checkpoint.grids() if runs[0].checkpoint else []
    require(grid is not None or own_grids, "Give a trained model, or a grid. A module in Python needs a grid too.")
    loaded = with_solvable_dispatch(load_grid(own_grids[0] if grid is None else grid))
    recipe = Recipe(test_samples=samples, seed=seed or 0, **WIDE if wide else {})
    return _report(runs, Suites(loaded, recipe), Path(out), {})


def report_on_run(folder: Path, dataset: Dataset, test_errors: dict[str, float], network: NetworkSource) -> Evaluation:
    runs = open_runs([folder], network=network)
    return _report(runs, _stored_suites(dataset, runs), folder, {"test": test_errors})


def _stored_suites(dataset: Dataset, runs: list[Run]) -> Suites:
    seen = np.concatenate([run.model.seen for run in runs])
    is_used_up = dataset.origin and np.isin(dataset.fingerprints(*SPLITS), seen).all()
    require(not is_used_up, f"These models were trained on every scenario of {dataset.grid.name}. Give other data.")
    return Suites(dataset.grid, dataset.recipe, dataset, seen)


def _report(runs: list[Run], suites: Suites, folder: Path, extra: dict[str, Any]) -> Evaluation:
    with staged_result(folder, "report", _FILES) as stage:
        tables = ReportTables(measure(runs, suites), suites)
        stated = facts(tables)
        for name, table in tables.named().items():
            write_csv(stage / f"{name}.csv", table)
        with csv_writer(stage / "scenarios.csv") as append:
            for table in tables.per_scenario():
                append(CsvText.of(table))
        metrics = {"verdict": verdict(tables), "facts": stated, "recipe": suites.recipe.plain()}
        metrics |= extra | {name: table.to_dict("records") for name, table in tables.named().items()}
        (stage / "metrics.json").write_text(json.dumps(_finite(metrics), indent=1, allow_nan=False), "ascii")
        write_report(stage, tables, stated)
    return Evaluation(folder, tables.named(), terminal_text(tables))


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity: they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value
