"""A researcher's own network, block and loss, through every command."""

import argparse
import inspect
import json
import shutil
import sys

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn

import gridgnn
from gridgnn.errors import ModelError
from gridgnn.models import Checkpoint, FeedbackModel
from gridgnn.models.batch import GridBatch
from tests.conftest import ON_CPU, ROOT, TINY, cli, error_of, python
from tests.grids import labelled_batch, shaken
from tests.own_networks import Constant, MagnitudesOnly, MyNet, wide_net
from tests.test_training import QUIET, metrics, tags

pytestmark = pytest.mark.usefixtures("no_page", "quick_scenarios")
NET = "tests.own_networks.MyNet"
CUSTOM = ["--model", "CustomGNN", "--model.network", NET]
BLOCK = ["--model", "FeedbackGNN", "--model.layers", 2, "--model.passes", 2, "--model.block"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("mine")
    options = ["--model.network.width", 12, "--model.network.gain", 0.02, "--trainer.max_epochs", 2]
    cli("fit", *CUSTOM, *options, *TINY, *ON_CPU, "--trainer.default_root_dir", root)
    return root / "run_1"


def trained(module, path):
    trainer = lightning.Trainer(max_steps=2, limit_val_batches=0, **QUIET)
    trainer.fit(module, gridgnn.GridDataModule("case14", samples=200))
    trainer.save_checkpoint(path)
    return module


def test_a_network_comes_back_with_its_options_in_every_command(run, capsys):
    expected = metrics(run)["test"]
    for way in (["--network", NET], ["--model.network", NET], ["--config", run / "config.yaml"]):
        cli("test", "--ckpt_path", run, *way)
        assert f"{expected['k=2/mismatch_mva']:.2e}" in capsys.readouterr().out
    cli("predict", "--ckpt_path", run, "--network", NET, "--out", "voltages.csv")
    table = pd.read_csv("voltages.csv").query("bus in (0, 1)").dropna()
    np.testing.assert_allclose(table.vm_pu, table.true_vm_pu, atol=1e-12)  # set-points replace the network's values
    cli("evaluate", run, "case14", "--network", NET, "--samples", 40)
    assert {"MyNet", "case14"} <= set(pd.read_csv("report/models.csv").model)
    assert pd.read_csv("report/layers.csv").set_index("model").hidden_size["MyNet"] > 0
    assert "hidden_size/layer_1" in tags(run)
    cli("screen", "case14", "--model", run, "--network", NET)
    assert gridgnn.CustomGNN.load_from_checkpoint(run, network=MyNet).network.own_module.scale == 0.02


def test_a_network_resumes_repeats_and_starts_another_run(run, tmp_path):
    cli(
        "fit", "--ckpt_path", run, "--network", NET, "--trainer.max_epochs", 3, "--trainer.enable_progress_bar", "false"
    )
    assert torch.load("runs/run_1/checkpoints/last.ckpt")["global_step"] == 12
    cli("fit", "--config", run / "config.yaml", "--trainer.default_root_dir", "runs")
    assert metrics(tmp_path / "runs/run_2")["test"] == metrics(run)["test"]
    cli("fit", *CUSTOM, "--model.pretrained", run, "--model.learning_rate", 1e-12, *TINY, "--trainer.max_steps", 1)
    torch.testing.assert_close(*(gridgnn.load_model(own, NET).state_dict() for own in ("runs", run)))


def test_two_processes_train_a_lazy_network_as_one(tmp_path):
    shutil.copy(ROOT / "tests/own_networks.py", "mine.py")
    options = ["--model", "CustomGNN", *TINY, *ON_CPU, "--trainer.max_steps", 3]
    both = ["--data.batch_size", 10, "--trainer.devices", 2, "--trainer.strategy", "ddp"]
    python(shutil.which("gridgnn", path=f"{sys.prefix}/bin"), "fit", *options, "--model.network", "mine.MyNet", *both)
    cli("fit", *options, *CUSTOM, "--data.batch_size", 20)
    two, one = (torch.load(f"runs/run_{number}/checkpoints/last.ckpt")["state_dict"] for number in (1, 2))
    torch.testing.assert_close(two, one, atol=1e-4, rtol=0)


def test_a_checkpoint_imports_nothing_that_it_names(run):
    content = torch.load(Checkpoint.open(run).path)
    record = content["gridgnn"]
    record["network_settings"]["network"]["name"] = record["subclass"] = "this.s"
    record["module_settings"] |= {"network": "this.d", "dict_kwargs": {"class_path": "this.d"}}
    record["optimization"]["optimizer"] = {"class_path": "this.c", "init_args": {}}
    record["optimization"]["lr_scheduler"] = {
        "class_path": "torch.optim.lr_scheduler.LambdaLR",
        "init_args": {"lr_lambda": "this.i"},
    }
    torch.save(content, "named.ckpt")
    for command in ("test --ckpt_path", "fit --ckpt_path", "evaluate", "screen case14 --model"):
        assert "Give --network this.s" in error_of(*command.split(), "named.ckpt")
    assert "this" not in sys.modules


def test_a_network_made_in_python_is_never_opened_as_another():
    batch, module = labelled_batch("case14", 5), trained(gridgnn.CustomGNN(MyNet(gain=0.5)), "gain.ckpt")
    with pytest.raises(ModelError, match=r"scale is 0\.5, and the given one's is 0\.01"):
        gridgnn.load_model("gain.ckpt", network=MyNet)
    trained(gridgnn.CustomGNN(wide_net()), "wide.ckpt")
    given = [wide_net, mine := MyNet(gain=0.5)]
    torch.testing.assert_close(gridgnn.load_model("gain.ckpt", network=given)(batch), module(batch))
    assert gridgnn.load_model("wide.ckpt", network=given).own_module.head.weight.shape == (2, 12)
    assert nn.parameter.is_lazy(mine.head.weight)  # the given module is left as it was
    trained(gridgnn.CustomGNN(torch.compile(MyNet(), backend="eager")), "compiled.ckpt")
    assert isinstance(gridgnn.load_model("compiled.ckpt", network=MyNet).own_module, MyNet)


@pytest.mark.parametrize(
    "keep",
    [
        lambda net, gain: setattr(net, "_gain", gain),
        lambda net, gain: setattr(net, "args", argparse.Namespace(gain=gain)),
        lambda net, gain: setattr(net, "table", torch.full((3,), gain)),
        lambda net, gain: net.register_buffer("table", torch.tensor(gain), persistent=False),
    ],
)
def test_an_option_is_noticed_however_it_is_kept(keep):
    class Hiding(Constant):
        def __init__(self, gain=0.1):
            super().__init__(1.0)
            keep(self, gain)

    for name, gain in (("same", 0.1), ("other", 0.5)):
        trained(gridgnn.CustomGNN(Hiding(gain)), f"{name}.ckpt")
    assert isinstance(gridgnn.load_model("same.ckpt", Hiding).own_module, Hiding)
    with pytest.raises(ModelError, match="and the given one's is"):
        gridgnn.load_model("other.ckpt", Hiding)
    with pytest.warns(UserWarning, match="and the given one's is"):
        data = gridgnn.GridDataModule("case14", samples=200)
        lightning.Trainer(**QUIET).validate(gridgnn.CustomGNN(Hiding()), data, ckpt_path="other.ckpt")


def test_annotations_may_name_what_only_a_type_checker_imports():
    class Net(Constant):
        def __init__(self, vm: Unimported = 1.0):  # noqa: F821
            super().__init__(vm)

        def forward(self, data: Unimported):  # noqa: F821
            return super().forward(data)

    class Block(nn.Linear):
        def forward(self, x: Unimported, edge_index):  # noqa: F821
            return super().forward(x)

    class Task(gridgnn.FeedbackGNN):
        def __init__(self, block: Unimported):  # noqa: F821
            super().__init__(block, layers=1, passes=1)

    trained(gridgnn.CustomGNN(Net()), "net.ckpt")
    trained(Task(Block(16, 16)), "block.ckpt")
    assert isinstance(gridgnn.load_model("net.ckpt", Net).own_module, Net)
    assert isinstance(gridgnn.load_model("block.ckpt", Block(16, 16)).own_module, Block)


def test_a_subclass_that_could_mislead_is_refused():
    class Clamping(gridgnn.RefinerGNN):
        def forward(self, batch):
            return super().forward(batch)

    class Averaging(gridgnn.RefinerGNN):
        def scenario_error(self, batch, voltages):
            return super().scenario_error(batch, voltages).mean()

    for module, cause in ((Clamping(), "overrides forward"), (Averaging(), r"\[scenarios\]")):
        with pytest.raises(gridgnn.GridGNNError, match=cause):
            trained(module, "never.ckpt")


def test_an_option_that_is_a_module_is_not_rebuilt_from_the_file():
    cli("fit", *CUSTOM, "--model.network.activation", "torch.nn.Tanh", *TINY, "--trainer.max_steps", 1)
    assert "activation is Tanh" in error_of("test", "--ckpt_path", "runs", "--network", NET)
    assert isinstance(gridgnn.load_model("runs", MyNet(activation=nn.Tanh())).own_module.activation, nn.Tanh)


def test_evaluate_takes_modules_under_their_names(run):
    plain, module = Constant(1.0).train(), gridgnn.CustomGNN.load_from_checkpoint(run, NET)
    models = {"=flat": plain, "module": module, "stored": run, "N6": "newton-6"}
    table = gridgnn.evaluate(models, "case14", samples=60, network=MyNet).tables["models"].set_index("model")
    assert table.mismatch_mva["module"] == table.mismatch_mva["stored"] != table.mismatch_mva["=flat"]
    assert list(table.seeds[["=flat", "N6"]]) == [1, 0] and plain.training
    assert "'=flat" in set(pd.read_csv("report/models.csv").model)
    assert len(gridgnn.evaluate([plain, Constant(0.9)], "case14", samples=20).tables["models"]) == len(table) - 2
    with pytest.raises(gridgnn.GridGNNError, match="name of a baseline"):
        gridgnn.evaluate({"dc": plain}, "case14")


def test_a_large_batch_in_parts_gives_the_same_answers():
    batch, model = labelled_batch("case118", 80, impedance_spread=0.1), gridgnn.load_model(MyNet())
    torch.testing.assert_close(model(batch), model.for_grid(batch.tensors)(batch), atol=1e-6, rtol=0)


def test_a_network_never_sees_the_labels():
    class Spy(Constant):
        def forward(self, data):
            seen.update(data.keys())
            return super().forward(data)

    seen = set()
    gridgnn.load_model(Spy())(labelled_batch("case14", 3))
    assert seen == {*gridgnn.PowerFlowDataset("case14", samples=20)[0].keys(), "batch", "ptr"} - {"y"}


@pytest.mark.parametrize("answer", [(0.0, 0.0), (0.3, 0.0), (0.5, -1.0), (-1.0, 3.0), (50.0, 9.0), (np.nan, np.inf)])
@pytest.mark.parametrize("grid", ["case9", "case14", "case30", "case118"])
def test_any_start_ends_at_newtons_own_answer(grid, answer):
    expected, found = (gridgnn.solve(grid, "n-1", model=model) for model in (None, Constant(*answer)))
    assert list(found.summary.status) == list(expected.summary.status)
    np.testing.assert_allclose(found.vm_pu, expected.vm_pu, atol=1e-4)


CONVOLUTIONS = {
    "GCNConv": lambda: pyg.GCNConv(16, 16),
    "GATv2Conv": lambda: pyg.GATv2Conv(-1, 8, heads=2, edge_dim=4),
    "GATConv without attributes": lambda: pyg.GATConv(16, 16),
    "SAGEConv": lambda: pyg.SAGEConv(16, 16),
    "ChebConv": lambda: pyg.ChebConv(16, 16, 3),
    "TransformerConv": lambda: pyg.TransformerConv(16, 16, edge_dim=4),
    "GINEConv": lambda: pyg.GINEConv(nn.Linear(16, 16), edge_dim=4),
    "NNConv": lambda: pyg.NNConv(16, 16, nn.Linear(4, 256)),
    "CGConv": lambda: pyg.CGConv(16),
    "GeneralConv": lambda: pyg.GeneralConv(16, 16),
    "GENConv": lambda: pyg.GENConv(16, 16, edge_dim=4, norm=None),
    "GPSConv": lambda: pyg.GPSConv(16, pyg.SAGEConv(16, 16), norm=None),
    "ours": lambda: gridgnn.nn.RationalFractionalConv(16, 16),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_block_sees_each_active_graph_alone(name):
    batch = labelled_batch("case14", 30, outages=(0, 4), impedance_spread=0.2)
    model = FeedbackModel(CONVOLUTIONS[name](), layers=2).eval()
    model(batch, passes=1)
    together = shaken(model, 0.05).unguarded(batch, 1)[0]
    column = int(batch.islanded.nonzero()[-1])
    names = "p", "q", "vm_set", "role", "branch_on", "impedance_factor"
    one = GridBatch.of(batch.tensors, {own: batch[own][..., column : column + 1].contiguous() for own in names})
    alone = model.unguarded(one, 1)[0]
    torch.testing.assert_close(alone.va[:, 0], together.va[:, column], atol=1e-4, rtol=0)
    together.va.sum().backward()
    assert all(any(own.grad is not None for own in block.conv.parameters()) for block in model.blocks)


def test_our_own_layer_as_a_block_gives_our_own_model():
    ours, batch = shaken(FeedbackModel("consensus", layers=2)), labelled_batch("case14", 30, outages=(0, 4))
    theirs = FeedbackModel(gridgnn.nn.ConsensusConv(16, 4), layers=2, activation=None, residual=False, norm=False)
    theirs.load_state_dict({name.replace("blocks.0.", "blocks.0.conv.").replace("blocks.1.", "blocks.1.conv."): value
                            for name, value in ours.state_dict().items()})  # fmt: skip
    found, expected = (torch.stack(model.unguarded(batch, 2)[-1]) for model in (theirs, ours))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_block_from_the_command_line_keeps_its_own_defaults():
    sizes = ["--model.block.in_channels", 16, "--model.block.out_channels", 16]
    cli("fit", *BLOCK, "FeaStConv", *sizes, *TINY, "--trainer.max_steps", 2)
    cli("fit", "--config", "runs/run_1/config.yaml")
    cli("test", "--ckpt_path", "runs", "--network", "torch_geometric.nn.FeaStConv")
    model = gridgnn.load_model("runs", pyg.FeaStConv)
    assert model.own_module.aggr == "mean" and not torch.equal(*(block.conv.lin.weight for block in model.blocks))
    trained(gridgnn.FeedbackGNN(pyg.GATv2Conv(16, 8, heads=2, edge_dim=4), layers=1), "gat.ckpt")
    assert gridgnn.load_model("gat.ckpt", pyg.GATv2Conv).own_module.heads == 2


def test_a_subclass_trains_on_its_own_loss_and_opens_without_it(tmp_path, capsys):
    name, small = "tests.own_networks.MagnitudesOnly", ["--model.layers", 1, "--model.passes", 2, *TINY]
    for power in (1, 2):
        cli(
            "fit", "--model", name, "--model.power", power, *small, "--trainer.max_steps", 3, "--seed_everything", power
        )
    assert MagnitudesOnly.load_from_checkpoint("runs").offset > 0
    capsys.readouterr()
    cli("test", "--ckpt_path", "runs")
    assert f"{metrics(tmp_path / 'runs/run_2')['test']['k=2/mismatch_mva']:.2e}" in capsys.readouterr().out
    assert f"trained by {name}" in error_of("fit", "--ckpt_path", "runs")
    cli("fit", "--ckpt_path", "runs", "--model", name, "--trainer.max_steps", 5)
    assert Checkpoint.open("runs").record["module_settings"]["power"] == 2
    cli("evaluate", "runs/run_1", "runs/run_2", "--samples", 20)
    rows = json.loads((tmp_path / "report/metrics.json").read_text())["models"]
    assert {row["power"] for row in rows} == {1, 2, None}


@pytest.mark.parametrize("module", [gridgnn.RefinerGNN, gridgnn.RationalGNN, gridgnn.CustomGNN])
def test_the_error_of_a_subclass_is_the_whole_loss(module):
    class Blind(module):
        def scenario_error(self, batch, voltages):
            return 0 * voltages.vm.sum(0) + 1

    blind = Blind(Constant(1.0)) if "network" in inspect.signature(module).parameters else Blind(layers=1)
    blind.training_loss(labelled_batch("case14", 4)).backward()
    assert not any(own.grad.any() for own in blind.parameters() if own.grad is not None)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--model CustomGNN", "give --model.network"),
        ("--model CustomGNN --model.network mine.MyNet", "Cannot import mine.MyNet: No module named 'mine'"),
        ("--model CustomGNN --model.network tests.own_networks.Missing", "has no attribute 'Missing'"),
        ("--model CustomGNN --model.network MyOwnNet", "module.Class"),
        ("--model CustomGNN --model.network pathlib.Path", "Module"),
        (f"--model CustomGNN --model.network {NET} --model.network.depth 3", "depth"),
        ("--model CustomGNN --model.network tests.own_networks.Constant --model.network.columns 3", "[nodes, 2]"),
        ("--model CustomGNN --model.network SimpleConv", "must take one PyG batch"),
        (f"--model CustomGNN --network {NET}", "give --model.network"),
        ("--model FeedbackGNN", "give --model.block"),
        ("--model FeedbackGNN --model.block GCN2Conv --model.block.channels 16 --model.block.alpha 0.1", "x_0"),
        ("--model FeedbackGNN --model.block SAGEConv --model.block.in_channels 16", "out_channels"),
        ("--model FeedbackGNN --model.block GCNConv --model.block.in_channels 16 --model.block.out_channels 8", "16"),
        (f"--model {NET}", "--model CustomGNN"),
        (f"--model.network {NET}", "--model CustomGNN"),
        (f"--model CustomGNN --model.network {NET} --model.network.width -3", "own_networks.py, line"),
        ("--model FeedbackGNN --model.block GCNConv --model.block.in_channels 8 --model.block.out_channels 16", "8x16"),
        ("--model mine.MyLoss", "Cannot import mine.MyLoss"),
    ],
)
def test_mistakes_get_one_message_and_leave_no_run(arguments, cause, tmp_path):
    assert cause in error_of("fit", *arguments.split(), *TINY)
    assert not list(tmp_path.glob("runs/*"))


def test_a_checkpoint_without_its_class_says_what_to_give(run):
    for given in ([], ["--network", "tests.own_networks.Constant"]):
        assert f"Give --network {NET}" in error_of("evaluate", run, *given)
    assert "Cannot import mine.MyNet" in error_of("test", "--ckpt_path", run, "--network", "mine.MyNet")
    with pytest.raises(ModelError, match="do not fit"), pytest.warns(UserWarning, match="whose"):
        gridgnn.load_model(run, network=MyNet())
