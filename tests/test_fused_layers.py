"""The layers' CPU kernels against their torch code."""

import pytest
import torch

from gridgnn.errors import SettingError
from gridgnn.models import FeedbackModel
from gridgnn.models.bound_feedback import BoundFeedback
from gridgnn.models.execution.weights import list_trainable
from gridgnn.nn import ConsensusConv, MessageConv, RationalFractionalConv
from gridgnn.nn.fused.rows import FusedLayer
from gridgnn.nn.linalg.backend import plain_torch
from gridgnn.nn.linalg.factor import Factor
from tests.grids import labelled_batch, shaken

LAYERS = {
    "residual": lambda width: MessageConv(width, 3),
    "consensus": lambda width: ConsensusConv(width, 3, step_size=0.3, clip=None),
    "clipped": lambda width: ConsensusConv(width, 3, step_size=0.3),
    "gate alone": lambda width: ConsensusConv(width, 3, correction="none"),
    "rational": lambda width: RationalFractionalConv(width, width, learn_exponent=True, tau=0.1),
    "shared": lambda width: RationalFractionalConv(width, width, shared_projection=True, shifts=3, tau=0.1),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("width", "nodes", "scenarios"), [(16, 23, 5), (32, 9, 1), (48, 2, 3)])
def test_values_and_gradients_equal_the_torch_code(name, width, nodes, scenarios, monkeypatch):
    layer, x = shaken(LAYERS[name](width), 0.1), torch.randn(nodes, scenarios, width, requires_grad=True)
    ends = torch.randint(nodes, (2, 2 * nodes))
    on = torch.rand(2 * nodes, scenarios).repeat(2, 1) < 0.8
    is_rational = isinstance(layer, RationalFractionalConv)
    per_edge = torch.rand(2 * nodes).repeat(2) if is_rational else torch.randn(4 * nodes, scenarios, 3)
    inputs = x, torch.cat([ends, ends.flip(0)], 1), per_edge, None, on, torch.rand(nodes, scenarios) < 0.9
    probe, results, calls, apply = torch.randn_like(x), [], [], FusedLayer.apply
    monkeypatch.setattr(FusedLayer, "apply", lambda *given: calls.append(1) or apply(*given))
    for backend in (plain_torch, torch.enable_grad):
        with backend():
            new = layer(*inputs)
            wanted = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
            results.append([new, *torch.autograd.grad((new * probe).sum(), wanted)])
    assert len(calls) == 1
    torch.testing.assert_close(*results, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("block", ["consensus", "rational"])
@pytest.mark.parametrize(("width", "scenarios", "threads"), [(32, 3, 1), (16, 401, 3)])
def test_a_feedback_model_equals_its_torch_code(block, width, scenarios, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    model = shaken(FeedbackModel(block, width, layers=2), 0.05)
    batch, results = labelled_batch("case14", scenarios, generator_outages=0.5, impedance_spread=0.2), []
    wanted = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for backend in (plain_torch, torch.enable_grad):
        with backend():
            answer = torch.stack(model.unguarded(batch, passes=2)[-1])[:, batch.node_mask]
            results.append([answer, *torch.autograd.grad(answer.square().mean(), wanted)])
    for plain, fused in zip(*results, strict=True):
        assert (plain - fused).norm() < 2e-3 * plain.norm()


@pytest.mark.parametrize("block", ["residual", "consensus", "rational"])
def test_fused_pass_with_step_scale_equals_the_reference_blocks(block):
    model, batch = shaken(FeedbackModel(block, layers=3), 0.05), labelled_batch("case118", 70, outages=(0, 3))
    step_scale, results = torch.rand(batch.num_scenarios), []
    for backend in (plain_torch, torch.enable_grad):
        with backend():
            bound = BoundFeedback(model, batch)
            voltages, last_step = bound.one_pass(bound.one_pass(bound.start()), step_scale)
            outputs = torch.cat([torch.stack(voltages, 1), last_step], 1)
            gradients = torch.autograd.grad(outputs.square().mean(), list_trainable(model))
            results.append([outputs, torch.nn.utils.parameters_to_vector(map(torch.ravel, gradients))])
    assert bound.fused_pass is not None
    for reference, fused in zip(*results, strict=True):
        assert (reference - fused).norm() < 2e-3 * reference.norm()


@pytest.mark.parametrize("block", ["standard", "consensus", "rational"])
def test_gradients_have_the_strides_of_their_parameters(block):
    """DDP warns of any other layout."""
    model = FeedbackModel(block, layers=1)
    model.unguarded(labelled_batch("case14", 3), passes=1)[0].va.sum().backward()
    assert all(weight.grad.stride() == weight.stride() for weight in list_trainable(model))


def test_thread_count_is_restored_after_an_error():
    torch.set_num_threads(2)
    try:
        with pytest.raises(SettingError, match="passes"):
            FeedbackModel("consensus")(labelled_batch("case14", 2), passes=0)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("options", "factorization_count"), [({}, 4), ({"grounding": "none"}, 1), ({"learn_shifts": True}, 12)]
)
def test_rational_layers_share_their_factorizations(options, factorization_count, monkeypatch):
    """Each grounding takes one to bound its spectrum, and one for all shifts."""
    calls, initialize = [], Factor.__init__
    monkeypatch.setattr(Factor, "__init__", lambda *arguments: calls.append(1) or initialize(*arguments))
    FeedbackModel("rational", **options).unguarded(labelled_batch("case14", 3), passes=2)
    assert len(calls) == factorization_count
