import inspect
import json
import shutil
import signal
import subprocess
import sys
import time

import lightning
import numpy as np
import pandapower as pp
import pandas as pd
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch_geometric.data import Data

import gridgnn
from gridgnn.models import Checkpoint
from gridgnn.models.batch import Voltages
from gridgnn.models.power import mean_mismatch_mva
from gridgnn.nn import ConsensusConv, FractionalFilter, RationalFractionalConv
from gridgnn.training import MODULES
from gridgnn.training.batches import Batches
from gridgnn.training.metrics import OutageErrors
from gridgnn.training.modules import DirectTask
from gridgnn.training.task import OWN_MODULE_OPTIONS
from tests.conftest import ON_CPU, ROOT, TINY, TINY_REFINER, cli, error_of, python
from tests.grids import labelled_batch, ring

pytestmark = pytest.mark.usefixtures("no_page", "quick_scenarios")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
# Lightning runs this script again for each further rank.
LOG_GENERATION_SCRIPT = """
from gridgnn.cli import program
from gridgnn.datasets import store

def generate_and_log(*arguments, generate=store.generate):
    print("Generating a dataset", flush=True)
    return generate(*arguments)

store.generate = generate_and_log
program()
"""


def tags(run):
    return EventAccumulator(str(run)).Reload().Tags()["scalars"]


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


@pytest.mark.parametrize("config", sorted(path.name for path in (ROOT / "configs").iterdir()))
def test_every_config_runs(config, tmp_path):
    cli("fit", "--config", ROOT / "configs" / config, *TINY, "--data.siblings", 0, "--data.test_samples", 60,
        "--trainer.max_steps", 2, "--trainer.default_root_dir", "out")  # fmt: skip
    run, model = (
        tmp_path / "out/run_1",
        yaml.safe_load((ROOT / "configs" / config).read_text()).get("model", "ConsensusGNN"),
    )
    assert Checkpoint.open(run).record["module"] == (model if isinstance(model, str) else model["class_path"])
    assert np.isfinite(metrics(run)["test"]["mismatch_mva"])
    assert ("exponent/layer_1" in tags(run)) == config.startswith("rational")


def test_a_run_folder_holds_everything(runs):
    files = {path.name for path in (runs / "run_1").rglob("*")}
    assert {"config.yaml", "best.ckpt", "last.ckpt", "metrics.json", "report.html"} <= files
    wanted = ("disagreement", "alpha", "alpha_unclipped", "lambda_max", "contraction_measured", "contraction_predicted")
    assert {f"{name}/layer_{layer}" for name in wanted for layer in (1, 2)} <= set(tags(runs / "run_1"))
    assert {"train/samples_per_second", "val/k=2/flow_error_mva"} <= set(tags(runs / "run_1"))
    assert Checkpoint.open(runs).path == runs / "run_2/checkpoints/best.ckpt"
    assert torch.load(Checkpoint.open(runs).path, weights_only=True)["gridgnn"]["format_version"] == 5


def test_the_saved_config_repeats_the_run(runs, tmp_path):
    cli("fit", "--config", runs / "run_1/config.yaml", "--trainer.default_root_dir", "again")
    assert metrics(tmp_path / "again/run_1")["test"] == metrics(runs / "run_1")["test"]
    assert metrics(runs / "run_2")["test"] != metrics(runs / "run_1")["test"]


@pytest.mark.parametrize("name", [name for name in MODULES if name not in OWN_MODULE_OPTIONS])
def test_each_model_learns_and_keeps_its_own_defaults(name, capsys):
    with pytest.raises(SystemExit):
        cli("fit", "--model", name, "--print_config")
    printed = yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]
    module, data = MODULES[name](), gridgnn.GridDataModule("case14", samples=640)
    assert printed == dict(module.hparams) | {"pretrained": None}
    assert printed["layers"] == (6 if isinstance(module, DirectTask) else 2)
    trainer = lightning.Trainer(max_epochs=5, gradient_clip_val=1.0, limit_val_batches=0, **QUIET)
    before = trainer.test(module, data, verbose=False)[0]["test/k=1/loss"]
    trainer.fit(module, data)
    assert trainer.test(module, data, verbose=False)[0]["test/k=1/loss"] < before - 0.05 * abs(before)


@pytest.mark.parametrize(
    "options",
    [
        "--model ConsensusGNN --model.correction laplacian --model.cache_lambda_max true",
        "--model ConsensusGNN --model.estimate_jacobian true --model.passes 2",
        "--model RationalGNN --model.solver cg --model.regularisation 1 --model.learn_shifts true --model.passes 1",
        "--model ResidualGNN --model.mismatch_weight 0.1 --model.start base --trainer.precision bf16-mixed",
        "--model ConsensusGNN --model.aggr mean --model.correction none --model.norm false --model.passes 2",
        "--model RationalGNN --model.shift_range [0.01,100] --model.grounding none --model.activation null",
        "--model RationalGNN --model.feedback false --model.start intact --model.residual false",
        "--model StandardGNN --model.feedback false",
        "--model RefinerGNN --model.context scenario --model.shifts 2 --model.block residual --model.sweeps 1",
        "--model RefinerGNN --data.grid [case14,case9] --data.siblings 1",
    ],
)
def test_options_train_and_come_back_from_the_checkpoint(options, tmp_path, capsys):
    trainer = ["--trainer.precision", "bf16-mixed", *ON_CPU] if "bf16" in options else []
    cli("fit", *TINY, *options.split(), *trainer, "--trainer.max_steps", 3)
    capsys.readouterr()
    cli("test", "--ckpt_path", "runs", *trainer)
    assert f"{metrics(tmp_path / 'runs/run_1')['test']['k=2/mismatch_mva']:.2e}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("module", "layers"),
    [("ConsensusGNN", [ConsensusConv]), ("RationalGNN", [RationalFractionalConv, FractionalFilter])],
)
def test_every_option_of_the_layers_can_be_set(module, layers):
    options = {name for layer in layers for name in inspect.signature(layer).parameters}
    shapes = {"channels", "in_channels", "out_channels", "edge_dim", "filter_options"}
    assert options - shapes <= set(MODULES[module]().hparams)


def test_the_refiner_trains_through_scenarios_that_its_sweeps_cannot_solve():
    batch, module = labelled_batch("case14", 8), gridgnn.RefinerGNN(sweeps=12)
    batch.p[:, 0] *= 30
    assert not mean_mismatch_mva(batch, module(batch)).max() < 1e4
    module.training_loss(batch).backward()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())


def test_a_checkpoint_is_enough_to_predict_from(tmp_path):
    pp.to_json(ring(), "mine.json")
    cli("fit", *TINY_REFINER, "--data.grid", "mine.json", "--trainer.max_steps", 3)
    shutil.move("runs/run_1/checkpoints/best.ckpt", "model.ckpt")
    (tmp_path / "mine.json").unlink()
    for _ in range(2):
        cli("predict", "--ckpt_path", "model.ckpt")
    table = pd.read_csv("runs/predictions.csv")
    assert list(table.bus[:6]) == list(ring().bus.index) and len(table) == 200 * 6
    assert table.vm_pu[table.outages.str.contains("line 8") & (table.bus == 61)].isna().all()
    assert (table.vm_pu - table.true_vm_pu).abs().median() < 1e-6
    assert (tmp_path / "runs/predictions_2.csv").exists()


def test_the_command_line_wins_over_the_checkpoint(runs, capsys):
    cli("validate", "--ckpt_path", runs, "--data.grid", "case9", "--data.outages", 1)
    printed = capsys.readouterr().out
    assert "case9" in printed and "k=1" in printed and "k=2" not in printed


def test_generate_and_fit_share_one_store(tmp_path):
    cli("generate", "--grid", "case14", "--samples", 200, "--out", "data")
    cli("fit", "--model", "RefinerGNN", "--data.path", "data", *ON_CPU, "--trainer.max_steps", 2)
    cli("fit", *TINY_REFINER, *ON_CPU, "--trainer.max_steps", 2)
    assert metrics(tmp_path / "runs/run_1")["test"] == metrics(tmp_path / "runs/run_2")["test"]
    assert "holds case14" in error_of("fit", "--data.path", "data", "--data.grid", "case9")


def test_batches_are_pyg_data_and_cover_each_scenario_once():
    data = gridgnn.GridDataModule(ring(), samples=50, batch_size=1)
    readers = data.train_dataloader().readers
    expected = sorted(data.datasets[0].splits["train"][:]["load_level"])
    for readers[0].resident in (False, True):
        batches = [b for rank in range(3) for b in Batches(readers, rank, 3, seeds=lambda: [1])]
        assert sorted(torch.cat([b.load_level for b in batches if b.counted]).tolist()) == expected
    assert (
        isinstance(batches[0], Data) and batches[0].edge_mask.shape == (14, 1) and batches[0].node_mask.shape == (6, 1)
    )


def test_a_failure_stays_visible_in_the_metrics():
    batch, errors = labelled_batch("case14", 30, outages=(0, 0)), OutageErrors()
    va = batch.va.clone()
    va[3, 0] = torch.nan
    errors.update(batch, Voltages(batch.vm, va), torch.zeros(30))
    assert errors.compute()["k=0/failures"] == 1 and errors.compute()["k=0/va_error_degree"].isnan()


def test_nan_stops_the_run_and_keeps_the_best_checkpoint(tmp_path, monkeypatch):
    loss = DirectTask.training_loss
    monkeypatch.setattr(
        DirectTask, "training_loss", lambda self, b: loss(self, b) * (torch.nan if self.global_step == 6 else 1)
    )
    assert "NaN" in error_of("fit", "--model", "ResidualGNN", *TINY, "--trainer.max_epochs", 3)
    for name in ("best", "last"):
        model = Checkpoint.open(tmp_path / f"runs/run_1/checkpoints/{name}.ckpt").model
        assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    small = ["--model", "ResidualGNN", "--model.layers", "1", "--model.passes", "3"]
    options = [*TINY, *ON_CPU, *small, "--trainer.max_epochs", "40"]
    with subprocess.Popen([sys.executable, "-m", "gridgnn", "fit", *options], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "runs/run_1/checkpoints/last.ckpt").exists():
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    assert torch.load("runs/run_1/checkpoints/last.ckpt")["global_step"] < 160
    cli("fit", "--ckpt_path", "runs", *ON_CPU)
    cli("fit", *options)
    resumed, whole = (torch.load(f"runs/run_{number}/checkpoints/last.ckpt") for number in (2, 3))
    assert resumed["global_step"] == 160
    torch.testing.assert_close(resumed["state_dict"], whole["state_dict"])


def test_fine_tuning_starts_from_the_pretrained_weights():
    cli("fit", *TINY, "--model.pretrained", "general", "--model.learning_rate", 1e-9, "--trainer.max_steps", 1)
    tuned = gridgnn.RefinerGNN.load_from_checkpoint("runs").network
    torch.testing.assert_close(tuned.state_dict(), gridgnn.load_model("general").state_dict())
    assert tuned.trained_on == {gridgnn.load_grid("case14").signature}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fit --model Transformer", "Unknown model 'Transformer'"),
        ("fit --data.grid case15", "Unknown grid 'case15'"),
        ("fit --data.grid missing.json", "no grid file"),
        ("fit --data.grid case14 --data.outages 99", "Cannot take out 99"),
        ("fit --data.path nowhere", "not a dataset"),
        ("fit --model.width 0", "width must be above zero"),
        ("fit --model.colour red", "colour"),
        ("fit --config missing.yaml", "missing.yaml"),
        ("fit --trainer.default_root_dir /dev/null/runs", "Cannot write"),
        ("fit --trainer.accelerator abacus", "abacus"),
        ("fit --trainer.max_time soon", "DD:HH:MM:SS"),
        ("fit --model ConsensusGNN --model.pretrained general", "Give --model RefinerGNN"),
        ("fit --model.pretrained general --model.width 8", "has width 32, which cannot become 8"),
        ("fit --model RationalGNN --model.pretrained rational-general --model.feedback false", "has feedback True"),
        ("fit --model RationalGNN --model.grounding slak", 'RationalGNN\': "grounding": Expected'),
        ("fit --ckpt_path general", "--model.pretrained"),
        ("fit --seed_everything -1", "seed_everything"),
        (
            "fit --data.grid case14 --data.samples 200 --data.batch_size 64 --trainer.val_check_interval 9",
            "only 4 steps",
        ),
        ("predict --ckpt_path case14 --data.samples 20 --out .", "a folder has that name"),
        ("test", "needs a trained model"),
        ("test --ckpt_path nowhere", "no trained model 'nowhere'"),
        ("predict --ckpt_path dc", "baseline"),
        ("frobnicate", "Unknown command"),
    ],
)
def test_mistakes_get_one_message_and_leave_no_run(arguments, cause, tmp_path):
    assert cause in error_of(*arguments.split())
    assert not list(tmp_path.glob("runs/*"))


class Planted:
    def __reduce__(self):
        return open, ("planted", "w")


def test_damaged_and_hostile_checkpoints(runs, tmp_path):
    content = bytearray(Checkpoint.open(runs).path.read_bytes())
    (tmp_path / "short.ckpt").write_bytes(content[:5000])
    content[len(content) // 2 : len(content) // 2 + 300] = bytes(range(150)) * 2
    (tmp_path / "flipped.ckpt").write_bytes(content)
    torch.save({"gridgnn": Planted()}, "pickled.ckpt")
    for name in ("short", "flipped", "pickled"):
        assert f"{name}.ckpt is damaged" in error_of("test", "--ckpt_path", f"{name}.ckpt")
    named = torch.load(Checkpoint.open(runs).path)
    named["hyper_parameters"] = {"_instantiator": "this.s", "_class_path": "this.d"}
    torch.save(named, "named.ckpt")
    cli("test", "--ckpt_path", "named.ckpt")
    gridgnn.ConsensusGNN.load_from_checkpoint("named.ckpt")
    assert not (tmp_path / "planted").exists() and "this" not in sys.modules


@pytest.mark.parametrize("model", ["RefinerGNN", "RationalGNN"])
def test_two_processes_train_and_test_as_one_with_twice_the_batch(model, tmp_path, monkeypatch):
    monkeypatch.setenv("GRIDGNN_CACHE", str(tmp_path / "cache"))
    options = [*TINY, "--model", model, "--model.layers", 2, "--data.test_samples", 101, "--trainer.max_steps", 3]
    options += ["--model.learning_rate", 1e-4]  # SOAP's first steps turn rounding into differences of the rate's size
    options += ON_CPU
    (tmp_path / "logged_fit.py").write_text(LOG_GENERATION_SCRIPT)
    printed = python(
        "logged_fit.py", "fit", *options, "--data.batch_size", 10, "--trainer.devices", 2, "--trainer.strategy", "ddp"
    )
    assert printed.count("Generating a dataset") == 1 and len(list((tmp_path / "runs").iterdir())) == 1
    cli("fit", *options, "--data.batch_size", 20)
    two, one = (torch.load(f"runs/run_{n}/checkpoints/last.ckpt")["optimizer_states"][0]["state"] for n in (1, 2))
    two, one = (torch.cat([entry["exp_avg"].flatten() for entry in state.values()]) for state in (two, one))
    assert (two - one).norm() < 1e-3 * one.norm()  # the running mean of the gradients
    module = MODULES[model].load_from_checkpoint("runs/run_1")
    alone = lightning.Trainer(**QUIET).test(
        module, gridgnn.GridDataModule("case14", samples=200, test_samples=101), verbose=False
    )
    assert {f"test/{k}": v for k, v in metrics(tmp_path / "runs/run_1")["test"].items()} == pytest.approx(
        alone[0], rel=1e-4
    )
    assert alone[0]["test/scenarios"] == 101
