"""The batch size and the length of a run, by device."""

import pytest
import yaml

import gridgnn
from gridgnn.cli.configuration import ConfiguredCLI
from gridgnn.training import data as data_module
from tests.conftest import ON_CPU, ROOT

pytestmark = pytest.mark.usefixtures("quick_scenarios")


def list_training_batch_sizes(**options):
    data = gridgnn.GridDataModule("case14", samples=512, **options)
    loader = data.train_dataloader()
    sizes = [batch.num_scenarios for batch in loader]
    assert len(sizes) == len(loader)
    return sizes


def test_gpu_epoch_has_the_cpu_step_count_with_larger_batches(monkeypatch):
    assert list_training_batch_sizes() == [64] * 8
    monkeypatch.setattr(data_module, "_LARGE_BATCH_DEVICE", "cpu")
    assert list_training_batch_sizes() == [256] * 8


def test_explicit_batch_size_passes_over_the_data_once_on_a_gpu(monkeypatch):
    monkeypatch.setattr(data_module, "_LARGE_BATCH_DEVICE", "cpu")
    assert list_training_batch_sizes(batch_size=128) == [128] * 4


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], (4, 400)),
        (["--model", "RationalGNN"], (4, 400)),
        (["--model", "RefinerGNN"], (4, -1)),
        (["--model.feedback", "false"], (4, -1)),
        (["--trainer.max_epochs", "2"], (2, -1)),
        (["--config", str(ROOT / "configs/consensus.yaml")], (4, -1)),
    ],
)
def test_default_limits_of_a_cpu_run(options, expected):
    trainer = ConfiguredCLI("fit", [*options, *ON_CPU]).trainer
    assert (trainer.max_epochs, trainer.max_steps) == expected


def test_no_config_sets_a_batch_size():
    configs = [yaml.safe_load(path.read_text()) for path in (ROOT / "configs").iterdir()]
    assert configs and not any("batch_size" in config.get("data", {}) for config in configs)
