"""`compile_step`: the compiled path against the eager one. On a CPU, most tests trace without generating code."""

import warnings
from collections import Counter
from functools import partial

import lightning
import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import _disable_current_modes
from torch_geometric.nn import GATv2Conv

import gridgnn
from gridgnn.models import Checkpoint, compilation
from gridgnn.models.bound_feedback import BoundFeedback
from gridgnn.models.recurrences import UnguardedPasses, run_recurrence
from gridgnn.nn.linalg.backend import plain_torch
from tests.conftest import TINY, cli, error_of
from tests.graph_emulation import OperationRecorder
from tests.grids import shaken
from tests.own_networks import MyNet
from tests.test_cuda_graphs import assert_close_in_norm, compute_gradient, copy_as_eager, make_batch
from tests.test_feedback import very_short_lines
from tests.test_training import QUIET, tags

pytestmark = [
    pytest.mark.usefixtures("no_page", "quick_scenarios"),
    pytest.mark.filterwarnings("error:The compiled step failed"),
]
CASES = {
    "consensus": (lambda **options: gridgnn.ConsensusGNN(layers=3, **options), "case14"),
    "rational with short lines": (lambda **options: gridgnn.RationalGNN(layers=3, **options), very_short_lines),
}
OPTIONS = {
    "laplacian": lambda **options: gridgnn.ConsensusGNN(
        correction="laplacian", cache_lambda_max=True, estimate_jacobian=True, aggr="mean", norm=False, **options
    ),
    "learned shifts": lambda **options: gridgnn.RationalGNN(
        learn_shifts=True, learn_weights=True, shared_projection=True, grounding="none", residual=False, **options
    ),
    "conjugate gradients": lambda **options: gridgnn.RationalGNN(solver="cg", shifts=2, grounding="slack", **options),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def graphs(monkeypatch, device):
    """The name of the function that each compiled graph belongs to."""
    names, compile_function = [], torch.compile
    torch.compiler.reset()
    compilation._compile_function.cache_clear()

    def compile_and_record(function, options, **settings):
        def backend(graph, inputs):
            names.append(function.__name__)
            if device == "cuda":
                return torch._inductor.compile(graph, inputs, options)
            return aot_autograd(fw_compiler=lambda forward, _: make_boxed_func(forward))(graph, inputs)

        return compile_function(function, backend=backend, **settings)

    monkeypatch.setattr(torch, "compile", compile_and_record)
    with plain_torch() if device == "cpu" else warnings.catch_warnings():
        yield names
    compilation._compile_function.cache_clear()


def assert_step_equals_eager(module, batch):
    eager = copy_as_eager(module)
    losses = [model.training_loss(batch) for model in (module, eager)]
    torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
    assert_close_in_norm(*map(compute_gradient, (module, eager), losses, strict=True), tolerance=1e-2)


@pytest.mark.parametrize("name", CASES)
def test_one_block_graph_per_grad_mode_serves_all_layers_passes_and_batches(name, device, graphs):
    make_module, grid = CASES[name]
    module = shaken(make_module(passes=3, compile_step=True), 0.03).to(device)
    grid = gridgnn.load_grid(grid() if callable(grid) else grid)
    for seed, count in enumerate((20, 19)):
        batch = make_batch(device, count, seed, grid)
        assert_step_equals_eager(module, batch)
        with torch.inference_mode():
            torch.testing.assert_close(module(batch), module.network(batch), atol=1e-4, rtol=0)
    assert batch.islanded.any()
    assert sorted(graphs) == ["_prepare_layers", "after", "compute_supervised_error", "of", "run_block", "run_block"]


@pytest.mark.parametrize("name", OPTIONS)
def test_layer_options_compile(name, device, graphs):
    module = shaken(OPTIONS[name](layers=1, width=8, compile_step=True), 0.03).to(device)
    assert_step_equals_eager(module, make_batch(device, 8))
    assert graphs.count("run_block") == 2


@pytest.mark.parametrize(
    ("make_module", "function_name"),
    [
        (lambda: gridgnn.FeedbackGNN(GATv2Conv(16, 16, edge_dim=4), layers=2, compile_step=True), "run_block"),
        (lambda: gridgnn.CustomGNN(MyNet(), compile_step=True), "_call_network"),
    ],
    ids=["block", "network"],
)
def test_custom_module_is_compiled_once_for_any_outages(make_module, function_name, device, graphs):
    module, batches = make_module().to(device), [make_batch(device, 20, seed) for seed in range(3)]
    module.network(batches[0])  # makes the lazy layers
    assert_step_equals_eager(shaken(module, 0.03), batches[0])
    graph_count = len(graphs)
    for batch in batches[1:]:
        assert_step_equals_eager(module, batch)
    assert function_name in graphs and len(graphs) == graph_count


@pytest.mark.parametrize(
    "make_module",
    [lambda: gridgnn.ConsensusGNN(layers=1, compile_step=True), lambda: gridgnn.CustomGNN(MyNet(), compile_step=True)],
    ids=["consensus", "custom"],
)
def test_compiler_error_warns_once_and_training_continues(make_module, monkeypatch):
    def raise_compiler_error(*_):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(compilation, "_compile_function", raise_compiler_error)
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", **QUIET)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(make_module(), gridgnn.GridDataModule("case14", samples=200))
    assert sum("No working C++ compiler found" in str(warning.message) for warning in caught) == 1
    assert trainer.global_step == 4


def test_fit_logs_diagnostics_and_stores_no_compile_step(device, graphs, tmp_path):
    options = ["--model", "ConsensusGNN", "--model.layers", 1, "--model.passes", 3, "--trainer.accelerator", device]
    cli("fit", *TINY, *options, "--model.compile_step", "true", "--trainer.max_steps", 3)
    assert graphs.count("run_block") == 2
    assert {"alpha/layer_1", "lambda_max/layer_1", "disagreement/layer_1"} <= set(tags(tmp_path / "runs/run_1"))
    assert "compile_step" not in Checkpoint.open("runs").record["module_settings"]


@pytest.mark.parametrize("model", [gridgnn.ConsensusGNN, gridgnn.RationalGNN])
def test_few_operations_run_outside_the_compiled_functions(model, monkeypatch):
    recorder, compiled_calls = OperationRecorder(), []

    def run_unrecorded(function, *arguments):
        compiled_calls.append(function.__name__)
        with _disable_current_modes():
            return function(*arguments)

    monkeypatch.setattr(compilation, "_compile_function", lambda function, _: partial(run_unrecorded, function))
    module, batch = model(), make_batch("cpu")
    optimizer = module.default_optimizer()
    module.training_loss(batch).backward()
    for _ in range(20):  # SOAP renews its bases in each of these
        optimizer.step()
    BoundFeedback(module.network, batch, compilation.Compiler())  # builds the grid's rounds
    compiled_calls.clear()
    with plain_torch(), recorder:
        bound = BoundFeedback(module.network, batch, compilation.Compiler())
        module.log_power_mean(run_recurrence(UnguardedPasses(2, 0.02), bound, 2), 1e-6, 0.35, 0.5)
        optimizer.step()
    assert len(recorder.calls) < 80
    assert Counter(compiled_calls) == {"of": 1, "_prepare_layers": 1, "run_block": 24, "compute_supervised_error": 2}


def test_compile_step_without_the_feedback_architecture_is_rejected():
    options = ["--model.feedback", "false", "--model.start", "base", "--model.compile_step", "true"]
    assert "compile_step=true needs feedback=true" in error_of("fit", "--model", "ConsensusGNN", *options)
