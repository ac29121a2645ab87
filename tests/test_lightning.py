"""Lightning's usual options, as people know them."""

import ast

import lightning
import pandas as pd
import pytest
import torch
import yaml
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch_geometric.loader import DataLoader

import gridgnn
from gridgnn.models import Checkpoint
from tests.conftest import ROOT, TINY_REFINER, cli, error_of
from tests.own_networks import Constant, MyNet
from tests.test_training import QUIET

pytestmark = pytest.mark.usefixtures("no_page", "quick_scenarios")
MONITOR = ["--trainer.callbacks", "LearningRateMonitor", "--trainer.callbacks.logging_interval", "step"]
SMALL = {
    "refiner": lambda: gridgnn.RefinerGNN(width=8),
    "rational": lambda: gridgnn.RationalGNN(layers=2, passes=2),
    "single read-out": lambda: gridgnn.ConsensusGNN(layers=1, feedback=False, start="intact"),
    "custom": lambda: gridgnn.CustomGNN(MyNet()),
}
each_model = pytest.mark.parametrize("name", SMALL)


class Rates(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, *_):
        self.seen.append(trainer.optimizers[0].param_groups[0]["lr"])


def data():
    return gridgnn.GridDataModule("case14", samples=200)


def logged_rates(run):
    events = EventAccumulator(run).Reload()
    (tag,) = (tag for tag in events.Tags()["scalars"] if tag.startswith("lr-"))
    return tag, [event.value for event in events.Scalars(tag)]


def test_the_default_schedule_warms_up_and_falls():
    trainer = lightning.Trainer(max_steps=50, limit_val_batches=0, callbacks=[rates := Rates()], **QUIET)
    trainer.fit(gridgnn.CustomGNN(MyNet(), learning_rate=0.1), data())
    assert rates.seen == pytest.approx(
        [0.1 * (0.01 / 0.03 + 0.01)] + [0.1 * (1 - (n + 0.5) / 50) for n in range(1, 50)]
    )


def test_a_network_is_tried_on_the_device_of_its_batch(monkeypatch):
    def example(_, device):
        raise LookupError(device, {parameter.device for parameter in module.parameters()})

    monkeypatch.setattr(gridgnn.GridDataModule, "example", example)
    module, elsewhere = gridgnn.CustomGNN(Constant()), torch.device("meta")
    trainer = lightning.Trainer(accelerator="cpu", strategy=SingleDeviceStrategy(elsewhere), **QUIET)
    monkeypatch.setattr(trainer.accelerator, "setup_device", lambda _: None)
    monkeypatch.setattr(trainer.strategy, "teardown", lambda: None)  # nothing can be copied back from there
    with pytest.raises(LookupError) as stop:
        trainer.validate(module, data())
    assert stop.value.args == (elsewhere, {elsewhere})


def test_a_subclasss_optimiser_keeps_its_rate():
    class Own(gridgnn.RefinerGNN):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.002)

    lightning.Trainer(max_steps=3, callbacks=[rates := Rates()], **QUIET).fit(Own(), data())
    assert rates.seen == [0.002] * 3


@pytest.mark.parametrize(
    ("options", "tag", "expected"),
    [
        ("--optimizer AdamW --optimizer.lr 0.002", "lr-AdamW", [0.002] * 12),
        ("--lr_scheduler ExponentialLR --lr_scheduler.gamma 0.5", "lr-Adam", [0.01] * 4 + [0.005] * 4 + [0.0025] * 4),
        (
            "--optimizer SGD --lr_scheduler ExponentialLR --lr_scheduler.gamma 0.5 --lr_scheduler_interval step",
            "lr-SGD",
            [0.001 / 2**step for step in range(12)],
        ),
        ("--lr_scheduler ReduceLROnPlateau --lr_scheduler.monitor val/loss", "lr-Adam", [0.01] * 12),
    ],
)
def test_a_given_optimiser_and_scheduler_rule_and_resume(options, tag, expected):
    cli("fit", *TINY_REFINER, *options.split(), *MONITOR, "--trainer.max_epochs", 2, "--trainer.gradient_clip_val", 0.5)
    cli("fit", "--ckpt_path", "runs", *MONITOR, "--trainer.max_epochs", 3, "--trainer.enable_progress_bar", "false")
    (first_tag, first), (_, second) = (logged_rates(f"runs/run_{number}") for number in (1, 2))
    assert first_tag == tag and first + second == pytest.approx(expected)
    assert Checkpoint.open("runs").record["trainer"]["gradient_clip_val"] == 0.5
    assert "--model.pretrained" in error_of("fit", "--ckpt_path", "runs", "--optimizer", "SGD", "--optimizer.lr", 0.3)


def test_contradictions_are_refused(runs):
    assert "--optimizer.lr" in error_of("fit", *TINY_REFINER, "--optimizer", "SGD", "--model.learning_rate", 0.1)
    assert "Invalid learning rate" in error_of("fit", *TINY_REFINER, "--optimizer", "SGD", "--optimizer.lr", -1)
    assert "trained without --optimizer" in error_of("fit", "--ckpt_path", runs, "--optimizer", "SGD")
    with pytest.raises(gridgnn.GridGNNError, match="GridDataModule"):
        loader = DataLoader(gridgnn.PowerFlowDataset("case14", samples=200))
        lightning.Trainer(max_steps=1, limit_val_batches=0, **QUIET).fit(gridgnn.CustomGNN(MyNet()), loader)


@each_model
def test_the_tuner_finds_a_rate_that_training_then_takes(name):
    module, rates = SMALL[name](), Rates()
    trainer = lightning.Trainer(max_steps=4, callbacks=[rates], gradient_clip_val=1.0, **QUIET)
    found = Tuner(trainer).lr_find(module, datamodule=data(), min_lr=1e-6, max_lr=1e3, num_training=30)
    assert len(found.results["lr"]) > 15 and found.results["lr"][10] == pytest.approx(1e-3, rel=1.1)
    trainer.fit(module, data())
    assert rates.seen[0] == pytest.approx(found.suggestion() * (1 - 0.5 / 4))
    assert module.record()["module_settings"]["learning_rate"] == found.suggestion()


def test_the_tuner_scales_the_batch():
    trainer, scaled = lightning.Trainer(max_epochs=1, **QUIET), data()
    size = Tuner(trainer).scale_batch_size(gridgnn.RefinerGNN(), datamodule=scaled, init_val=4, max_trials=3)
    assert size == scaled.batch_size > 4 and len(scaled.train_dataloader()) == -(-200 // size)


@each_model
def test_validate_and_then_fit(name):
    trainer, module = lightning.Trainer(max_epochs=1, **QUIET), SMALL[name]()
    fresh = gridgnn.GridDataModule(gridgnn.formats.loading.named_net("case9"), samples=100, impedance_spread=0.1)
    before = trainer.validate(module, fresh, verbose=False)[0]["val/loss"]
    trainer.fit(module, fresh)
    assert trainer.callback_metrics["val/loss"] != before


@pytest.mark.parametrize("name", ["rational", "custom"])
def test_a_compiled_module_trains_alike(name):
    losses = []
    for wrap in (lambda module: module, lambda module: torch.compile(module, backend="eager")):
        torch.manual_seed(0)
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", **QUIET)
        trainer.fit(wrap(SMALL[name]()), data())
        losses.append(trainer.callback_metrics["val/loss"])
    torch.testing.assert_close(*losses, rtol=1e-3, atol=0)


def test_a_loader_without_a_trainer_shuffles_anew():
    module = data()
    loader = module.train_dataloader()
    passes = [torch.cat([b.load_level for b in own]).tolist() for own in (loader, loader, module.train_dataloader())]
    assert len(set(map(tuple, passes))) == 3 and sorted(passes[0]) == sorted(passes[1])


def test_every_logger_gets_every_setting_and_none_gets_nothing(tmp_path):
    options = [*TINY_REFINER, "--model.width", 8, "--trainer.max_steps", 2, "--trainer.accumulate_grad_batches", 2]
    cli("fit", *options, "--optimizer", "SGD", "--trainer.logger", "CSVLogger", "--trainer.logger.save_dir", "csv")
    ours, theirs = (yaml.safe_load(path.read_text()) for path in tmp_path.rglob("hparams.yaml"))
    wanted = {"width": 8, "grid": "case14", "samples": 200, "accumulate_grad_batches": 2, "optimizer.lr": 0.001}
    assert ours == theirs and wanted.items() <= ours.items()
    assert "val/loss" in pd.read_csv(next(tmp_path.rglob("metrics.csv")))
    cli("fit", *options, "--trainer.logger", "false", "--trainer.default_root_dir", "quiet")
    assert (tmp_path / "quiet/run_1/metrics.json").exists() and not list(tmp_path.glob("quiet/**/events*"))


def test_runs_with_other_trainer_settings_are_other_rows():
    changes = ["", "", "--trainer.gradient_clip_val 0.1", "--trainer.accumulate_grad_batches 2", "--optimizer SGD"]
    for seed, change in enumerate(changes):
        cli("fit", *TINY_REFINER, "--trainer.max_steps", 1, "--seed_everything", seed, *change.split())
    cli("evaluate", *(f"runs/run_{number}" for number in range(1, 6)), "--samples", 20)
    table = pd.read_csv("report/models.csv").query("seeds > 0").sort_values("model")
    assert list(table.seeds) == [2, 1, 1, 1] and "width" not in table
    assert list(table.gradient_clip_val) == [1, 0.1, 1, 1] and list(table.accumulate_grad_batches) == [1, 1, 2, 1]


def test_an_unknown_model_option_gets_one_short_line():
    message = error_of("fit", "--model", "ConsensusGNN", "--model.colour", "red")
    assert "colour" in message and len(message) < 120


def test_no_private_name_of_lightning_is_used():
    kinds = LightningCLI, LightningModule, LightningDataModule, lightning.Trainer, Callback
    private = {name for kind in kinds for name in dir(kind) if name.startswith("_") and not name.startswith("__")}
    private = private - set(dir(torch.nn.Module)) | {"_trainer"}
    for path in [*ROOT.glob("gridgnn/training/*.py"), *ROOT.glob("gridgnn/cli/*.py")]:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        assert not private & {getattr(node, "attr", None) or getattr(node, "name", None) for node in nodes}, path
