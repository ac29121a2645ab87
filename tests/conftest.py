import gc
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pandapower
import pytest
import torch
from hypothesis import settings

from gridgnn.cli import main

ROOT = Path(__file__).parents[1]
TINY = ["--data.grid", "case14", "--data.samples", "200", "--trainer.enable_progress_bar", "false"]
TINY_REFINER = ["--model", "RefinerGNN", *TINY]  # the fastest model to train
ON_CPU = ["--trainer.accelerator", "cpu"]  # a GPU is one device, and adds in another order each time

gc.set_threshold(100_000)  # the libraries hold millions of objects, which frequent collections would walk again
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _imports_out_of_the_collectors_sight():
    gc.freeze()
    yield
    gc.unfreeze()


def pytest_collection_modifyitems(config, items):
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_if_skipped_in_ci((yield))


def _failed_if_skipped_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"No test may be skipped in CI. {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    os.environ |= {"GRIDGNN_CACHE": str(tmp_path_factory.mktemp("cache")), "OMP_NUM_THREADS": "1"}
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _empty_networks_made_once():
    """pandapower takes half a second for the empty tables of each new network."""
    make = pandapower.pandapowerNet.create_dataframes
    made = {}

    def copied(structure):
        if (key := repr(structure)) not in made:
            made[key] = pickle.dumps(make(structure))
        return pickle.loads(made[key])

    pandapower.pandapowerNet.create_dataframes = staticmethod(copied)


@pytest.fixture(autouse=True)
def _seeded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def no_page(monkeypatch):
    """For tests that read no report's page: drawing it takes most of a tiny run's time."""
    monkeypatch.setattr("gridgnn.evaluation.run.write_report", lambda *_: None)
    monkeypatch.setattr("gridgnn.study.screening.report.write_report", lambda *_: None)


@pytest.fixture
def quick_scenarios(monkeypatch):
    """For tests of what comes after the data: no audit by runpp, and a report's load rises only once."""
    monkeypatch.setattr("gridgnn.datasets.labels.Labeller._audit", lambda *_: None)
    monkeypatch.setattr("gridgnn.evaluation.suites.MOST_LOAD_STEPS", 1)


@pytest.fixture(scope="session")
def reference():
    folder = os.environ.get("GRIDGNN_REFERENCE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("GRIDGNN_REFERENCE_DATA does not name the folder of public grids")
    return Path(folder)


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """A root folder with two short ConsensusGNN runs that differ in their seed."""
    root = tmp_path_factory.mktemp("runs")
    for seed in (1, 2):
        cli("fit", "--model", "ConsensusGNN", "--model.layers", 2, *TINY, *ON_CPU, "--trainer.max_epochs", 2,
            "--seed_everything", seed, "--trainer.default_root_dir", root)  # fmt: skip
    return root


def cli(*arguments):
    main([str(argument) for argument in arguments])


def error_of(*arguments):
    """The one message with which a command refuses."""
    with pytest.raises(SystemExit) as stop:
        cli(*arguments)
    assert str(stop.value.code).startswith("error: ")
    assert "\n" not in stop.value.code
    return stop.value.code


def python(*arguments, **options):
    """The output of another Python process, which must succeed."""
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout + done.stderr
