"""A bare `fit` with its report, and the commands that must not wait for torch."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import Cost, Row, process_cost

TARGET_SECONDS = {"A bare `fit`, the first after installing": 210, "A bare `fit`": 120}


def rows(quick: bool) -> Iterator[Row]:
    fit = "-m", "gridgnn", "fit"
    help_cost, import_cost = process_cost(*fit, "--help", threads=2), process_cost("-c", "import torch", threads=2)
    yield Row("`fit --help`", 2, help_cost, "`import torch`", import_cost)
    if quick:
        return
    with tempfile.TemporaryDirectory() as directory:
        for seed, (work, seconds) in enumerate(TARGET_SECONDS.items()):
            options = "--trainer.default_root_dir", directory, "--seed_everything", seed
            cost = process_cost(*fit, *options, threads=2, NUMBA_CACHE_DIR=f"{directory}/numba")
            metrics = json.loads(Path(directory, f"run_{seed + 1}", "metrics.json").read_text())
            yield Row(work, 2, cost, "the target", Cost(seconds), 1, f"{metrics['test']['mismatch_mva']:.1e} MVA")
