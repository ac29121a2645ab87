"""Replayed steps against eager ones: on a GPU, and with emulated graphs on a CPU."""

import copy
import pickle
import warnings

import lightning
import pytest
import torch

import gridgnn
from gridgnn.models import compilation
from gridgnn.models.execution import cuda_graphs, executor
from gridgnn.models.execution.weights import list_trainable
from gridgnn.models.own import copy_of
from gridgnn.models.recurrences import UnguardedPasses
from gridgnn.nn.linalg.backend import plain_torch
from tests.graph_emulation import EmulatedGraphPool
from tests.grids import labelled_batch, shaken
from tests.test_feedback import very_short_lines
from tests.test_training import QUIET

pytestmark = [pytest.mark.usefixtures("quick_scenarios"), pytest.mark.filterwarnings("error:The compiled step failed")]
MODULES = {
    "consensus": lambda **options: gridgnn.ConsensusGNN(layers=2, passes=4, **options),
    "rational": lambda **options: gridgnn.RationalGNN(layers=3, passes=4, **options),
    "laplacian": lambda: gridgnn.ConsensusGNN(
        correction="laplacian", cache_lambda_max=True, aggr="mean", layers=1, start="intact", passes=3
    ),
    "learned shifts": lambda: gridgnn.RationalGNN(learn_shifts=True, regularisation=1.0, layers=2, width=8, passes=3),
    "single read-out": lambda: gridgnn.StandardGNN(feedback=False, layers=2),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda":
        yield "cuda"
        return
    monkeypatch.setattr(executor, "_GRAPH_DEVICE", "cpu")
    monkeypatch.setattr(executor, "GraphPool", EmulatedGraphPool)
    with plain_torch():
        yield "cpu"


@pytest.fixture
def captures(monkeypatch):
    """The capacity of every `GraphRunner` that is built."""
    capacities, initialize = [], cuda_graphs.GraphRunner.__init__

    def record_capacity(self, model, recurrence, example, capacity, *others):
        capacities.append(capacity)
        initialize(self, model, recurrence, example, capacity, *others)

    monkeypatch.setattr(cuda_graphs.GraphRunner, "__init__", record_capacity)
    return capacities


def make_batch(device, count=20, seed=0, grid="case14"):
    return labelled_batch(grid, count, seed, outages=(0, 3), impedance_spread=0.2).to(device)


def copy_as_eager(module):
    eager = copy_of(module)
    eager.executor.compile_step = False
    return eager


def compute_gradient(module, loss):
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list_trainable(module))])


def assert_close_in_norm(actual, expected, tolerance=1e-3):
    assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("name", MODULES)
def test_replayed_loss_gradient_and_prediction_equal_eager_ones(name, device, captures):
    module = shaken(MODULES[name](), 0.03).to(device)
    eager = copy_as_eager(module)
    grid = gridgnn.load_grid(very_short_lines() if name == "rational" else "case14")
    for seed, count in enumerate((20, 19, 3)):
        batch = make_batch(device, count, seed, grid)
        losses = [model.training_loss(batch) for model in (module, eager)]
        torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
        assert_close_in_norm(*map(compute_gradient, (module, eager), losses, strict=True), tolerance=1e-2)
        with torch.inference_mode():
            torch.testing.assert_close(module(batch), eager(batch), atol=1e-4, rtol=0)
    assert captures == [32, 32]  # one for training, and one for prediction


def test_replay_count_sets_the_passes_without_gradient(device):
    module, batch = shaken(MODULES["consensus"](), 0.03).to(device), make_batch(device)
    for skipped in (2, 0, 3):
        actual = module.executor.run(UnguardedPasses(1), batch, skipped)[0]
        assert_close_in_norm(actual, torch.stack(module.network.unguarded(batch, 1, skipped)[0]), 1e-5)


def test_backward_after_another_replay_has_its_own_activations(device):
    module = shaken(MODULES["consensus"](), 0.03).to(device)
    batches = [make_batch(device, seed=seed) for seed in (1, 2)]
    gradients = []
    for model in (module, copy_as_eager(module)):
        loss = model.training_loss(batches[0]) + 2 * model.training_loss(batches[1])
        with torch.no_grad():
            model(batches[1])
        gradients.append(compute_gradient(model, loss))
    assert_close_in_norm(*gradients, tolerance=1e-2)


def test_replay_follows_frozen_and_replaced_weights(device):
    module, batch = shaken(MODULES["consensus"](), 0.03).to(device), make_batch(device)
    module.training_loss(batch)
    module.load_state_dict(shaken(copy.deepcopy(module), 0.03).state_dict(), assign=True)
    module.network.heads[0].requires_grad_(False)
    module.training_loss(batch)
    module.network.heads[1] = shaken(copy.deepcopy(module.network.heads[1]), 0.03)
    actual, expected = (
        compute_gradient(model, model.training_loss(batch)) for model in (module, copy_as_eager(module))
    )
    assert_close_in_norm(actual, expected, 1e-2)


def test_overridden_scenario_error_sees_python_state(device):
    class Scaled(gridgnn.ConsensusGNN):
        scale = 1.0

        def scenario_error(self, batch, voltages):
            return self.scale * super().scenario_error(batch, voltages)

    module, batch = Scaled(layers=1).to(device), make_batch(device)
    before = module.training_loss(batch).item()
    module.scale = torch.e
    assert module.training_loss(batch).item() == pytest.approx(before + 1, abs=1e-4)


def test_hook_added_after_capture_runs_in_every_pass(device, captures):
    module, batch, calls = MODULES["consensus"]().to(device), make_batch(device), []
    module.training_loss(batch)
    module.network.blocks[0].lin_source.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(3):
        module.training_loss(batch)
    assert len(calls) == 3 * module.hparams.training_passes and len(captures) == 1


def test_large_prediction_is_chunked(device, captures, monkeypatch):
    monkeypatch.setattr(executor, "MAX_PREDICTION_ROWS", 14 * 16)
    model, batch = gridgnn.load_model("rational-general").to(device), make_batch(device, 40)
    with torch.no_grad():
        actual = executor.bind_model(model, batch.tensors)(batch, passes=2)
        torch.testing.assert_close(actual, model(batch, passes=2), atol=1e-5, rtol=0)
    assert captures == [16]


def test_module_with_graphs_can_be_pickled(device):
    module, batch = shaken(MODULES["consensus"](), 0.03).to(device), make_batch(device)
    expected = module.training_loss(batch)
    torch.testing.assert_close(pickle.loads(pickle.dumps(module)).training_loss(batch), expected, rtol=1e-4, atol=0)


def synchronize_in_capture(monkeypatch):
    iterate = cuda_graphs._Stages.iterate
    monkeypatch.setattr(cuda_graphs._Stages, "iterate", lambda self: iterate(self) or self.state[1].sum().item())


def drop_iterations(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_copy_state", lambda target, source: None)


def corrupt_layer_gradients(monkeypatch):
    differentiate = cuda_graphs._Stages.differentiate

    def differentiate_wrongly(self):
        differentiate(self)
        self.gradient[: sum(weight.numel() for weight in list_trainable(self.model.blocks))].fill_(1e3)

    monkeypatch.setattr(cuda_graphs._Stages, "differentiate", differentiate_wrongly)


@pytest.mark.parametrize("inject_fault", [synchronize_in_capture, drop_iterations, corrupt_layer_gradients])
def test_failed_capture_or_comparison_warns_once_and_continues_eagerly(inject_fault, device, monkeypatch):
    module, batch = MODULES["consensus"]().to(device), make_batch(device)
    eager = copy_as_eager(module)
    inject_fault(monkeypatch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gradients = [compute_gradient(module, module.training_loss(batch)) for _ in range(2)]
    assert sum("continues eagerly" in str(warning.message) for warning in caught) == 1
    assert_close_in_norm(gradients[1], compute_gradient(eager, eager.training_loss(batch)))
    torch.testing.assert_close(module.state_dict(), eager.state_dict(), rtol=0, atol=0)
    assert torch.rand(2, device=device).isfinite().all()  # a failed capture can leave the generator unusable


def test_failure_with_combined_kernels_is_compiled_again_without(device, captures, monkeypatch):
    def compile_unless_combined(function, compiler):
        assert not compiler.combines_kernels
        return function

    monkeypatch.setattr(compilation, "_compile_function", compile_unless_combined)
    module, batch = shaken(MODULES["consensus"](compile_step=True), 0.03).to(device), make_batch(device)
    torch.testing.assert_close(module.training_loss(batch), copy_as_eager(module).training_loss(batch))
    assert captures == [32, 32] and module.executor.failure is None


@pytest.mark.parametrize("is_mixed", [False, True])
def test_prediction_without_its_iterations_fails_the_comparison(is_mixed, device, monkeypatch):
    model, batch = gridgnn.load_model("consensus-general").to(device), make_batch(device)
    drop_iterations(monkeypatch)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16, is_mixed), pytest.warns(match="continues eagerly"):
        executor.bind_model(model, batch.tensors)(batch, passes=1)


@pytest.mark.parametrize("name", ["consensus", "rational"])
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-2), ("bf16-mixed", 0.2)])
def test_trainer_with_accumulation_and_clipping_reaches_the_eager_weights(name, precision, tolerance, device, captures):
    class WithSGD(type(MODULES[name]())):
        def configure_optimizers(self):
            return torch.optim.SGD(list_trainable(self), 0.01)

    initial = shaken(WithSGD(layers=2, passes=3), 0.03)
    changes = []
    for module in (copy.deepcopy(initial), copy_as_eager(initial)):
        torch.manual_seed(0)
        options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "precision": precision}
        trainer = lightning.Trainer(accelerator=device, devices=1, max_epochs=1, **options, **QUIET)
        trainer.fit(module, gridgnn.GridDataModule("case14", samples=75, batch_size=13))
        pairs = zip(module.parameters(), initial.parameters(), strict=True)
        changes.append(torch.cat([(after - before).flatten() for after, before in pairs]))
    assert_close_in_norm(*changes, tolerance=tolerance)
    assert captures
