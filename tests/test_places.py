"""Where users run it: under SLURM, in a container, on other consoles and accelerators."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
import yaml
from lightning.pytorch.trainer.connectors import signal_connector

import gridgnn
from gridgnn.training.task import PowerFlowTask
from tests.conftest import ROOT, TINY_REFINER, cli, python
from tests.test_training import QUIET

pytestmark = pytest.mark.usefixtures("no_page", "quick_scenarios")


def test_a_requeued_job_resumes_itself_and_no_other_does(monkeypatch):
    class Requeued(BaseException):
        pass

    def step(module, batch, number, real=PowerFlowTask.training_step):
        steps.append(module.global_step)
        if len(steps) == 7:
            signal.getsignal(signal.SIGUSR1)(signal.SIGUSR1, None)
            raise Requeued
        return real(module, batch, number)

    steps, options = [], ["fit", *TINY_REFINER, "--trainer.max_epochs", 3]
    monkeypatch.setattr(PowerFlowTask, "training_step", step)
    monkeypatch.setattr(signal_connector, "call", lambda *_, **__: 0)  # scontrol
    for name, value in {"NTASKS": 1, "JOB_NAME": "fit", "JOB_ID": 7, "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with pytest.raises(Requeued):
        cli(*options)
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    cli(*options)
    assert steps[7:] == list(range(12))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    cli(*options)
    assert steps[19] == 6 and steps[-1] >= 10
    assert {path.name for path in Path("runs").iterdir()} == {"run_1", "run_2"}
    assert Path("runs/run_1/metrics.json").exists()


@pytest.mark.parametrize(
    ("options", "devices"),
    [("", 1), ("--trainer.strategy ddp", "auto"), ("--trainer.strategy ddp --trainer.devices 1", 1)],
)
def test_fit_takes_one_device_unless_asked_for_more(options, devices, monkeypatch):
    from gridgnn.cli.configuration import ConfiguredCLI

    monkeypatch.setattr(ConfiguredCLI, "instantiate_trainer", lambda _: None)
    assert yaml.safe_load(ConfiguredCLI("fit", options.split()).config_text)["trainer"]["devices"] in (
        devices,
        str(devices),
    )


def test_apples_gpu_is_refused_in_one_line(monkeypatch):
    trainer = lightning.Trainer(**QUIET)
    monkeypatch.setattr(type(trainer.strategy), "root_device", property(lambda _: torch.device("mps")))
    (module := gridgnn.RefinerGNN()).trainer = trainer
    with pytest.raises(gridgnn.GridGNNError, match="no float64"):
        module.setup("fit")


def test_a_console_without_greek_letters():
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    printed = python("-m", "gridgnn", "fit", "--model.help", "ConsensusGNN", env=environment, encoding="cp1252")
    assert "step_size" in printed
    assert str(gridgnn.evaluate(["case14"], samples=60)).encode("cp1252")


def test_a_checkout_without_links_in_a_container_without_a_home(tmp_path):
    for folder in ("gridgnn", "checkpoints"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for package in tmp_path.glob("gridgnn/**/__init__.py"):  # as good as read-only, also for root
        package.with_name("__pycache__").touch()
    environment = {name: value for name, value in os.environ.items() if not name.endswith(("_CACHE", "CACHE_HOME"))}
    script = """
import gridgnn.study, gridgnn.models.checkpoint as checkpoints
from gridgnn.datasets.cache import cache_folder
print(checkpoints.load_model("general").parameter_count() > 0, cache_folder().is_dir(), checkpoints.SHIPPED_FOLDER)
"""
    printed = python("-c", script, env=environment | {"HOME": "/dev/null/home"})
    assert f"True True {tmp_path / 'checkpoints'}" in printed


def test_a_build_without_the_shipped_models_fails(tmp_path):
    shutil.copytree(ROOT / "checkpoints", "checkpoints", ignore=shutil.ignore_patterns("general.ckpt"))
    shutil.copy(ROOT / "setup.py", tmp_path)
    done = subprocess.run([sys.executable, "setup.py", "build"], capture_output=True, text=True)
    assert done.returncode and "lacks general.ckpt" in done.stderr
