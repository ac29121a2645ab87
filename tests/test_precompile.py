"""The subprocess that compiles a model's kernels while `fit` compiles the solver."""

import subprocess
import sys

import pytest
from numba.core import event

import gridgnn
from gridgnn.cli import precompile
from gridgnn.powerflow.tiling import solve_tasks
from tests.conftest import TINY_REFINER, cli


@pytest.fixture
def processes(monkeypatch):
    """The subprocesses that have been started."""

    def start_process(*arguments, popen=subprocess.Popen, **options):
        started.append(popen(*arguments, **options))
        return started[-1]

    started = []
    monkeypatch.setattr(subprocess, "Popen", start_process)
    monkeypatch.setattr(precompile, "available_cores", lambda: 2)
    return started


def simulate_solver_compilation():
    with event.trigger_event("numba:compile", data={"dispatcher": solve_tasks}):
        pass


@pytest.mark.usefixtures("quick_scenarios")
def test_warm_cache_starts_no_subprocess(processes):
    gridgnn.solve("case14", "n-1")
    cli("fit", *TINY_REFINER, "--trainer.max_steps", 1, "--report", "false")
    assert not [process for process in processes if precompile.__name__ in process.args]


def test_fit_starts_one_subprocess_and_kills_it_on_interrupt(processes, monkeypatch, capfd):
    def compile_and_interrupt(_):
        simulate_solver_compilation()
        simulate_solver_compilation()
        raise KeyboardInterrupt

    monkeypatch.setattr(gridgnn.GridDataModule, "prepare_data", compile_and_interrupt)
    with pytest.raises(SystemExit):
        cli("fit", "--model", "RationalGNN", "--trainer.accelerator", "cpu")
    (process,) = (process for process in processes if precompile.__name__ in process.args)
    assert process.args[-1] == "RationalGNN"
    assert process.returncode not in (None, 0)
    assert capfd.readouterr().err.strip() == "Interrupted."


def test_single_core_starts_no_subprocess(processes, monkeypatch):
    monkeypatch.setattr(precompile, "available_cores", lambda: 1)
    with precompile.precompile_in_background("ConsensusGNN"):
        simulate_solver_compilation()
    assert not processes


def test_subprocess_avoids_solver_and_exits_when_input_closes():
    script = """
import os, runpy, sys, time
from gridgnn.powerflow.tiling import solve_tasks
reader, writer = os.pipe()
os.dup2(reader, 0)
for model_name in ("ConsensusGNN", "RefinerGNN"):
    sys.argv[1:] = [model_name]
    runpy.run_module("gridgnn.cli.precompile", run_name="__main__")
print("solver signatures:", len(solve_tasks.signatures), flush=True)
os.close(writer)
time.sleep(60)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout == "solver signatures: 0\n", process.stderr
    assert process.returncode == 1
