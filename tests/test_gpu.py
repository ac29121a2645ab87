"""The commands and the public functions on a CUDA device, against the CPU."""

import json
import warnings

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch_geometric.nn import GATv2Conv

import gridgnn
from gridgnn.errors import SettingError
from gridgnn.models.checkpoint import SHIPPED_NAMES
from gridgnn.nn import RationalFractionalConv
from tests.conftest import ON_CPU, ROOT, TINY, cli, python
from tests.grids import EXACT, labelled_batch
from tests.own_networks import MyNet
from tests.test_training import QUIET

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("no_page", "quick_scenarios"),
    pytest.mark.filterwarnings("error:The compiled step failed"),
]
MODULES = {
    "consensus": gridgnn.ConsensusGNN,
    "rational": gridgnn.RationalGNN,
    "conjugate gradients": lambda: gridgnn.RationalGNN(solver="cg", layers=1, passes=2),
    "refiner": gridgnn.RefinerGNN,
    "custom block": lambda: gridgnn.FeedbackGNN(GATv2Conv(16, 16, edge_dim=4), layers=2, passes=2),
    "custom network": lambda: gridgnn.CustomGNN(MyNet()),
}


def read_test_loss(run_directory):
    return json.loads((run_directory / "metrics.json").read_text())["test"]["loss"]


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_training_lowers_the_validation_loss(name, precision):
    module, data = MODULES[name](), gridgnn.GridDataModule("case14", samples=640, impedance_spread=0.1)
    trainer = lightning.Trainer(devices=1, max_steps=30, gradient_clip_val=1.0, precision=precision, **QUIET)
    before = trainer.validate(module, data, verbose=False)[0]["val/loss"]
    trainer.fit(module, data)
    assert trainer.validate(module, data, verbose=False)[0]["val/loss"] < before


@pytest.mark.parametrize("model", ["ConsensusGNN", "RationalGNN"])
def test_fit_resumes_on_either_device_and_predicts(model, tmp_path):
    cli("fit", *TINY, "--model", model, "--trainer.max_epochs", 1)
    cli("fit", "--ckpt_path", "runs", "--trainer.max_epochs", 6)
    assert read_test_loss(tmp_path / "runs/run_2") < read_test_loss(tmp_path / "runs/run_1")
    for name, options in (("gpu.csv", []), ("cpu.csv", ON_CPU)):
        cli("predict", "--ckpt_path", "runs", "--model.passes", 1, "--out", name, *options)
    pd.testing.assert_frame_equal(pd.read_csv("gpu.csv"), pd.read_csv("cpu.csv"), atol=1e-3)
    cli("fit", "--ckpt_path", "runs", "--trainer.max_epochs", 7, *ON_CPU)


@pytest.mark.parametrize("name", SHIPPED_NAMES)
def test_shipped_model_equals_its_cpu_prediction(name):
    batch, model = labelled_batch("case118", 50, impedance_spread=0.1), gridgnn.load_model(name)
    with torch.no_grad():
        expected = torch.stack(model(batch))[:, batch.node_mask]
        actual = torch.stack(model.cuda()(batch.to("cuda")))[:, batch.node_mask].cpu()
    assert (actual - expected).abs().median() < 1e-5


def test_input_gradient_equals_the_cpu_gradient():
    gradients = []
    for device in ("cpu", "cuda"):
        batch = gridgnn.make_batch("case14", [[("line", 3)]]).to(device)
        batch.q.requires_grad_()
        gridgnn.load_model("rational-general").to(device)(batch).vm[13, 0].backward()
        gradients.append(batch.q.grad.cpu())
    torch.testing.assert_close(*gradients, atol=1e-7, rtol=1e-5)


def test_unverified_solve_and_evaluate_match_newton():
    actual = gridgnn.solve("case14", "n-1-branches", model="rational-general", verify=False, threads=2)
    expected = gridgnn.solve("case14", "n-1-branches", **EXACT)
    assert np.nanmedian(np.abs(actual.va_degree - expected.va_degree)) < 1e-5
    models = gridgnn.evaluate(["rational-general"], "case14", samples=100).tables["models"].set_index("model")
    assert models.mismatch_mva["rational-general"] < models.mismatch_mva["dc"] / 100


def test_replayed_step_does_not_synchronize():
    module, batch = gridgnn.RationalGNN().cuda(), labelled_batch("case14", 20).to("cuda")
    module.training_loss(batch).backward()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        module.training_loss(batch).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert module.network.heads[0].weight.grad.any()


def test_negative_edge_weight_is_rejected():
    edge_index = torch.tensor([[0, 1], [1, 0]], device="cuda")
    with pytest.raises(SettingError, match="must not be negative"):
        RationalFractionalConv(4, 4).cuda()(torch.ones(2, 4, device="cuda"), edge_index, -torch.ones(2, device="cuda"))


@pytest.mark.parametrize(("backend", "process_count"), [("nccl", 1), ("gloo", 2)])
def test_ddp_replays_graphs_and_keeps_equal_weights(backend, process_count, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    output = python("-m", "tests.test_gpu", backend, process_count)
    assert output.count("replayed, with equal weights") == process_count


def train_with_ddp(backend, process_count):
    """All processes share the first device."""
    warnings.filterwarnings("error", "The compiled step failed")
    strategy = DDPStrategy(parallel_devices=[torch.device("cuda:0")] * process_count, process_group_backend=backend)
    trainer = lightning.Trainer(
        strategy=strategy, devices="auto", max_steps=25, gradient_clip_val=1.0, accumulate_grad_batches=2, **QUIET
    )
    module = gridgnn.RationalGNN(layers=2, passes=3)
    runners = []
    module.on_train_end = lambda: runners.extend(module.executor._runners.values())
    trainer.fit(module, gridgnn.GridDataModule("case14", samples=200, batch_size=16))
    weights = torch.nn.utils.parameters_to_vector(module.parameters()).detach().cuda()
    assert (trainer.strategy.all_gather(weights) == weights).all() and module.network.heads[0].weight.any()
    assert any(runners)
    print("replayed, with equal weights")


if __name__ == "__main__":
    import sys

    train_with_ddp(sys.argv[1], int(sys.argv[2]))
