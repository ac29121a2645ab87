"""Time training and prediction on a GPU, beside the last commit without the compiled path: python -m benchmarks.gpu

The workers compile side by side with an empty cache, and are then timed one after another.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch

import gridgnn
from benchmarks.measuring import export_commit, reference_grid
from gridgnn.datasets.recipe import WIDE, Recipe
from gridgnn.datasets.store import cached

BASELINE_COMMIT = "99193d2"
MODELS = ("ConsensusGNN", "RationalGNN")
ROOT = Path(__file__).parents[1]
type Results = dict[str, dict[str, float]]


class Job(NamedTuple):
    """The arguments of `gpu_worker.py`, and the checkout that it imports gridgnn from."""

    arguments: list[object]
    source_directory: Path = ROOT


def run_jobs(jobs: dict[str, Job], cache_directory: Path) -> Results:
    workers = {}
    for name, job in jobs.items():
        python_path = os.pathsep.join([str(job.source_directory), os.environ.get("PYTHONPATH", "")])
        environment = os.environ | {"PYTHONPATH": python_path, "TORCHINDUCTOR_CACHE_DIR": str(cache_directory / name)}
        command = [sys.executable, ROOT / "benchmarks/gpu_worker.py", *map(str, job.arguments)]
        workers[name] = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
    for worker in workers.values():
        while worker.stdout.readline() not in ("ready\n", ""):
            continue
    results = {}
    for name, worker in workers.items():
        output = worker.communicate("\n")[0]
        measured = {} if worker.returncode else json.loads(output.splitlines()[-1])
        print(f"{name}: {measured or 'failed'}", file=sys.stderr, flush=True)
        results[name] = defaultdict(lambda: math.nan, measured)
    return results


def list_jobs(model: str, datasets: dict[str, tuple[Path, int]], baseline_directory: Path) -> dict[str, Job]:
    """`datasets` has each dataset's directory and the scenarios of one prediction. The first is also trained on."""
    training = ["train", model, next(iter(datasets.values()))[0]]
    jobs = {
        f"{model} training": Job(training),
        f"{model} training, graphs": Job([*training, "--steps", 150]),
        f"{model} training, baseline": Job([*training, "--steps", 48, "--batch_size", 256], baseline_directory),
    }
    for name, (directory, scenario_count) in datasets.items():
        prediction = ["predict", model, directory, "--batch_size", scenario_count]
        jobs[f"{model} {name}"] = Job([*prediction, "--compile"])
        jobs[f"{model} {name}, graphs"] = Job(prediction)
        jobs[f"{model} {name}, baseline"] = Job(prediction, baseline_directory)
    return jobs


def print_results(model: str, dataset_names: list[str], results: Results, cached_results: Results) -> None:
    print(f"\n| `{model}` | Compiled | Graphs alone | {BASELINE_COMMIT} | Ratio |\n" + "|---" * 5 + "|")
    rows = [("Training step at batch 256, ms", "training", "step_seconds", 1e3)]
    rows += [(f"Prediction on {name}, µs per scenario", name, "scenario_seconds", 1e6) for name in dataset_names]
    for title, name, key, scale in rows:
        values = [scale * results[f"{model} {name}{variant}"][key] for variant in ("", ", graphs", ", baseline")]
        print(f"| {title} |", *(f"{value:.4g} |" for value in values), f"{values[2] / values[0]:.1f} |")
    run, cached_run = results[f"{model} training"], cached_results[f"{model} training"]
    print(
        f"\n{run['batch_size'] / run['step_seconds']:,.0f} samples/s. {run['steps']:,.0f} steps with validation took "
        f"{run['run_seconds']:.1f} s, to {run['mismatch_mva']:.1e} MVA at 0 to 2 outages. The first steps with their "
        f"compilation took {run['warm_up_seconds']:.0f} s, and {cached_run['warm_up_seconds']:.0f} s with its cache.",
        flush=True,
    )


def build_datasets() -> dict[str, tuple[Path, int]]:
    small_grid = gridgnn.load_grid(reference_grid("pglib_opf_case118_ieee.m") or "case118")
    datasets = {small_grid.name: (cached(small_grid, Recipe(**WIDE, test_outages=2)).folder, 4096)}
    if path := reference_grid("case_ACTIVSg2000.m"):
        recipe = Recipe(samples=256, test_samples=16, load_range=(0.9, 1.0), impedance_spread=0.1)
        datasets[path.name] = cached(gridgnn.load_grid(path), recipe).folder, 256
    return datasets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--baseline_directory", type=Path, help=f"a checkout of {BASELINE_COMMIT}. Default: from git.")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA device.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {os.process_cpu_count()} CPU cores", flush=True)
    datasets = build_datasets()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        baseline_directory = options.baseline_directory or export_commit(BASELINE_COMMIT, directory / "baseline")
        for model in options.models:
            jobs = list_jobs(model, datasets, baseline_directory.resolve())
            results = run_jobs(jobs, directory)
            training_name = f"{model} training"
            short_run = Job([*jobs[training_name].arguments, "--steps", 30, "--compile"])
            print_results(model, list(datasets), results, run_jobs({training_name: short_run}, directory))


if __name__ == "__main__":
    main()
