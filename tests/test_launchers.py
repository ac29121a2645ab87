"""`fit` under torchrun and SLURM, and `max_time` with several ranks."""

import json
import signal
from pathlib import Path
from types import SimpleNamespace

import lightning
import pytest
import yaml
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.trainer.connectors import signal_connector

import gridgnn
from gridgnn.cli.configuration import ConfiguredCLI
from gridgnn.models import Checkpoint
from gridgnn.training.task import PowerFlowTask
from gridgnn.training.timer import SynchronizedTimer
from tests.conftest import ON_CPU, TINY_REFINER, cli, error_of, python
from tests.manual import _free_port
from tests.test_training import QUIET

pytestmark = pytest.mark.usefixtures("no_page", "quick_scenarios")
TORCHRUN = {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}
SBATCH = {"SLURM_NTASKS": "8", "SLURM_JOB_NAME": "fit", "SLURM_NTASKS_PER_NODE": "4"}
SRUN = SBATCH | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}
RECORDING_SCRIPT = """
import json, os
from pathlib import Path
from lightning.pytorch.strategies import DDPStrategy
from gridgnn.cli import program
from gridgnn.training.task import PowerFlowTask

record = {"rates": [], "broadcasts": 0}

def count_broadcast(strategy, value, src=0, broadcast=DDPStrategy.broadcast):
    record["broadcasts"] += strategy.lightning_module is not None and strategy.lightning_module.trainer.training
    return broadcast(strategy, value, src)

def record_rate(module, *_):
    record["rates"].append(module.trainer.optimizers[0].param_groups[0]["lr"])

DDPStrategy.broadcast = count_broadcast
PowerFlowTask.on_train_batch_start = record_rate
program()
Path(f"rank_{os.environ['RANK']}.json").write_text(json.dumps(record))
"""


def set_environment(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        (TORCHRUN, "", (4, 2)),
        (SRUN, "", (4, 2)),
        (SRUN, "--trainer.strategy ddp --trainer.devices auto", (4, 2)),
        (SRUN, '--config {"trainer":{"max_epochs":1}}', (4, 2)),
        (SRUN, "--trainer.devices [4,5,6,7]", ([4, 5, 6, 7], 2)),
        (SRUN | TORCHRUN | {"LOCAL_WORLD_SIZE": "1"}, "", (1, 8)),
        (SBATCH, "", (1, 1)),
    ],
)
def test_devices_and_nodes_default_to_launcher(variables, options, expected, monkeypatch):
    set_environment(monkeypatch, variables)
    monkeypatch.setattr(ConfiguredCLI, "instantiate_trainer", lambda _: None)
    trainer = yaml.safe_load(ConfiguredCLI("fit", options.split()).config_text)["trainer"]
    assert (str(trainer["devices"]), trainer["num_nodes"]) == (str(expected[0]), expected[1])


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        (TORCHRUN, "--trainer.devices 1", "Give --trainer.devices 4"),
        (SRUN, "--trainer.num_nodes 1", "Give --trainer.num_nodes 2"),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "5,3"}, "", "--ntasks-per-node"),
    ],
)
def test_layout_that_contradicts_launcher_raises_error(variables, options, expected, monkeypatch):
    set_environment(monkeypatch, variables)
    assert expected in error_of("fit", *options.split())


def test_torchrun_trains_one_ddp_run_with_equal_rates_until_max_time():
    Path("recorded_fit.py").write_text(RECORDING_SCRIPT)
    launcher = ["--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", _free_port()]
    options = ["--data.samples", 2000, "--data.batch_size", 1, "--trainer.max_time", "00:00:00:03", "--report", "false"]
    python("-m", "torch.distributed.run", *launcher, "recorded_fit.py", "fit", *TINY_REFINER, *ON_CPU, *options)
    assert [path.name for path in Path("runs").iterdir()] == ["run_1"]
    assert Checkpoint.open("runs").record["trainer"]["processes"] == 2
    assert str(yaml.safe_load(Path("runs/run_1/config.yaml").read_text())["trainer"]["devices"]) == "2"
    first, second = (json.loads(Path(f"rank_{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert first["broadcasts"] < 70  # bounded by the fractions of the limit, whatever the machine's speed


@pytest.mark.parametrize("restart_count", ["0", "1"])
def test_repeated_command_in_one_slurm_allocation_starts_new_run(restart_count, monkeypatch):
    class Crash(BaseException):
        pass

    def record_step(module, batch, batch_index, training_step=PowerFlowTask.training_step):
        steps.append(module.global_step)
        if len(steps) == 3:
            signal.getsignal(signal.SIGUSR1)(signal.SIGUSR1, None)  # Lightning writes hpc_ckpt_1.ckpt
            raise Crash
        return training_step(module, batch, batch_index)

    steps = []
    monkeypatch.setattr(PowerFlowTask, "training_step", record_step)
    monkeypatch.setattr(signal_connector, "call", lambda *_, **__: 0)  # scontrol
    job = {"NTASKS": "1", "JOB_NAME": "fit", "JOB_ID": "7", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    set_environment(monkeypatch, {f"SLURM_{name}": value for name, value in job.items()})
    monkeypatch.setenv("SLURM_RESTART_COUNT", restart_count)
    command = ["fit", *TINY_REFINER, "--trainer.max_steps", 4, "--report", "false"]
    with pytest.raises(Crash):
        cli(*command)
    assert list(Path("runs").glob("slurm_*/hpc_ckpt_1.ckpt"))
    cli(*command)
    assert steps == [0, 1, 2, 0, 1, 2, 3]
    assert {path.name for path in Path("runs").iterdir()} == {"run_1", "run_2"}


@pytest.mark.parametrize(
    ("limit_seconds", "get_batch_seconds", "max_broadcasts"),
    [
        (600, lambda _: 0.003, 450),
        (30, lambda step: 10 if step == 0 else 0.003, 40),
        (600, lambda _: 25, 30),
        (60, lambda step: 0.01 if step < 3000 else 0.05, 60),
    ],
    ids=["fast", "compiled first", "slow", "slowing down"],
)
def test_synchronized_timer_stops_at_limit(limit_seconds, get_batch_seconds, max_broadcasts, monkeypatch):
    def broadcast(value):
        broadcasts.append(value)
        return value

    clock = SimpleNamespace(seconds=0.0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr("lightning.pytorch.callbacks.timer.time", clock)
    broadcasts = []
    trainer = SimpleNamespace(should_stop=False, strategy=SimpleNamespace(broadcast=broadcast))
    timer = SynchronizedTimer(Timer({"seconds": limit_seconds}))
    timer.on_train_start(trainer, None)
    step = 0
    while not trainer.should_stop:
        clock.seconds += get_batch_seconds(step)
        timer.on_train_batch_end(trainer)
        assert timer.estimate_progress() == pytest.approx(clock.seconds / limit_seconds, abs=0.2)
        step += 1
    assert limit_seconds <= clock.seconds <= limit_seconds + get_batch_seconds(step) + 1e-6
    assert len(broadcasts) <= max_broadcasts


def test_synchronized_timer_resumes_from_timer_state():
    timer = SynchronizedTimer(Timer({"seconds": 10}))
    timer.load_state_dict({"time_elapsed": {"train": 4}})
    assert timer.state_key == Timer().state_key
    assert timer.time_remaining() == 6


def test_scheduler_estimates_step_count_once(monkeypatch):
    def estimate_steps(trainer, estimate=lightning.Trainer.estimated_stepping_batches.fget):
        calls.append(trainer.global_step)
        return estimate(trainer)

    calls = []
    monkeypatch.setattr(lightning.Trainer, "estimated_stepping_batches", property(estimate_steps))
    trainer = lightning.Trainer(max_steps=10, limit_val_batches=0, **QUIET)
    trainer.fit(gridgnn.RefinerGNN(width=8), gridgnn.GridDataModule("case14", samples=200))
    assert trainer.global_step == 10
    assert max(calls) <= 1
