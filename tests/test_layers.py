"""One suite over every kind of layer, and then each layer against its own formula."""

import copy
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from torch import nn
from torch_geometric.nn import MessagePassing, Sequential

from gridgnn import GridGNNError
from gridgnn.nn import ConsensusConv, MessageConv, RationalFractionalConv
from gridgnn.nn.linalg.backend import plain_torch
from tests.grids import shaken
from tests.test_linalg import dense_laplacian, multigraphs

LEARNED = {"learn_exponent": True, "learn_shifts": True, "learn_weights": True}
LAYERS = {
    "standard": lambda: MessageConv(3, 1, aggr="mean", residual=False),
    "mean": lambda: ConsensusConv(3, 1, step_size=0.15),
    "laplacian": lambda: ConsensusConv(3, 1, correction="laplacian", aggr="mean"),
    "factor": lambda: RationalFractionalConv(3, 4, **LEARNED),
    "shared": lambda: RationalFractionalConv(3, 3, shared_projection=True, shift_range=(0.01, 100)),
    "cg": lambda: RationalFractionalConv(3, 4, solver="cg", tolerance=1e-13, shifts=2),
    "unrolled": lambda: RationalFractionalConv(3, 4, gradient="unrolled", tolerance=1e-13, shifts=2, tau=0.1),
}
each_layer = pytest.mark.parametrize("kind", LAYERS)
CYCLE = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 0], [1, 2, 3, 4, 5, 0, 3, 3]])  # with a doubled chord


def make(kind):
    return shaken(LAYERS[kind]()).double()


def inputs(nodes, ends):
    weight = torch.rand(ends.shape[1]).double() + 0.5
    return torch.randn(nodes, 3).double(), torch.cat([ends, ends.flip(0)], dim=1), weight.repeat(2)


def close(a, b):
    torch.testing.assert_close(a, b, atol=1e-7, rtol=1e-6)


@each_layer
@given(graph=multigraphs())
def test_masked_equals_removed(kind, graph):
    nodes, ends, rng = graph
    layer, (x, edge_index, weight) = make(kind), inputs(nodes, ends)
    edge_mask, node_mask = (
        torch.tensor(rng.random(ends.shape[1]) > 0.3).repeat(2),
        torch.tensor(rng.random(nodes) > 0.2),
    )
    node_mask[0] = True
    x[~node_mask] = torch.nan
    masked = layer(x, edge_index, weight, edge_mask=edge_mask, node_mask=node_mask)
    kept = edge_mask & node_mask[edge_index].all(0)
    close(masked[node_mask], layer(x[node_mask], (node_mask.cumsum(0) - 1)[edge_index[:, kept]], weight[kept]))
    assert not masked[~node_mask].any()


@each_layer
@given(graph=multigraphs())
def test_relabelling_permutes_the_output(kind, graph):
    nodes, ends, rng = graph
    layer, (x, edge_index, weight), order = make(kind), inputs(nodes, ends), torch.tensor(rng.permutation(nodes))
    close(layer(x[order], order.argsort()[edge_index], weight), layer(x, edge_index, weight)[order])


@each_layer
@given(first=multigraphs(), second=multigraphs())
def test_a_graph_does_not_depend_on_its_batch(kind, first, second):
    layer, a, b = make(kind), inputs(*first[:2]), inputs(*second[:2])
    batch = torch.tensor([0] * first[0] + [1] * second[0])
    together = layer(torch.cat([a[0], b[0]]), torch.cat([a[1], b[1] + first[0]], dim=1), torch.cat([a[2], b[2]]), batch)
    close(together, torch.cat([layer(*a), layer(*b)]))


@each_layer
@pytest.mark.parametrize("backend", [nullcontext, plain_torch])
def test_scenarios_equal_separate_calls_on_both_backends(kind, backend):
    layer, (_, edge_index, weight), x = make(kind), inputs(7, CYCLE), torch.randn(7, 4, 3).double()
    edge_mask, node_mask = (torch.rand(8, 4) > 0.3).repeat(2, 1), torch.rand(7, 4) > 0.2
    weight = weight[:, None] * torch.arange(1, 5)
    with backend():
        together = layer(
            x, edge_index, weight[..., None] if isinstance(layer, MessageConv) else weight, None, edge_mask, node_mask
        )
    for s in range(4):
        close(together[:, s], layer(x[:, s], edge_index, weight[:, s], None, edge_mask[:, s], node_mask[:, s]))


@each_layer
def test_gradcheck_by_inputs_weights_and_parameters(kind):
    layer, (x, edge_index, weight) = make(kind), inputs(7, CYCLE)
    parameters = {name: value for name, value in layer.named_parameters() if value.requires_grad}
    mask = (torch.arange(8) != 2).repeat(2)

    def call(x, half, *values):
        given = x, edge_index, half.repeat(2), None, mask
        return torch.func.functional_call(layer, dict(zip(parameters, values, strict=True)), given)

    arguments = x.requires_grad_(), weight[:8].clone().requires_grad_(), *parameters.values()
    assert torch.autograd.gradcheck(call, arguments, fast_mode=True)


@each_layer
def test_a_layer_fits_in_a_pyg_model_and_can_be_copied(kind):
    model = Sequential("x, edge_index, weight", [(make(kind), "x, edge_index, weight -> x"), nn.ReLU()])
    given = inputs(7, CYCLE)
    output = model(*given)
    close(copy.deepcopy(model)(*given), output)
    assert not model[0].disagreement.requires_grad


def test_consensus_follows_its_formula():
    layer, (x, edge_index, edge_attr) = make("mean"), inputs(7, CYCLE)
    output, (j, i) = layer(x, edge_index, edge_attr[:, None]), edge_index
    first = torch.cat([layer.lin_target.weight, layer.lin_source.weight, layer.lin_edge.weight], dim=1)
    messages = layer.lin_message(
        (torch.cat([x[i], x[j], edge_attr[:, None]], dim=1) @ first.T + layer.lin_target.bias).relu()
    )
    m = torch.zeros_like(x).index_add(0, i, messages)
    gate, alpha = torch.sigmoid(layer.gate_state(x) + layer.gate_message(m)), layer.step_size.item()
    close(output, layer.norm(x + gate * layer.lin_update(m) + alpha * layer.lin_consensus(x.mean(0) - x)))
    close(layer.disagreement[0, 0], (output - output.mean(0)).square().sum(1).mean().detach())
    assert isinstance(layer, MessagePassing)


def test_the_step_starts_at_a_twentieth_and_is_clipped_per_graph():
    star = torch.stack([torch.zeros(29).long(), torch.arange(1, 30)])  # λmax is the number of its nodes
    layer, edge_mask = ConsensusConv(3), torch.stack([torch.ones(29), torch.arange(29) < 4], dim=1).bool().repeat(2, 1)
    given = torch.randn(30, 2, 3), torch.cat([star, star.flip(0)], dim=1)
    layer(*given, edge_mask=edge_mask)
    torch.testing.assert_close(layer.lambda_max, torch.tensor([[30.0, 5.0]]))
    torch.testing.assert_close(layer.step_size, torch.tensor([[0.9 / 30, 0.05]]))
    layer(*given, lambda_max=90)
    torch.testing.assert_close(layer.step_size, torch.tensor([[0.01, 0.01]]))


@pytest.mark.parametrize("correction", ["mean", "laplacian"])
def test_each_correction_contracts_by_its_own_law(correction):
    layer = ConsensusConv(1, correction=correction, norm=False).double()
    nn.init.zeros_(layer.lin_update.weight)
    values, vectors = torch.linalg.eigh(dense_laplacian(CYCLE, torch.ones(8).double(), 6))
    layer(vectors[:, 1:2], inputs(6, CYCLE)[1])
    rate = 1 if correction == "mean" else values[1].item()
    assert layer.disagreement.item() * 6 == pytest.approx((1 - 0.05 * rate) ** 2)


def test_the_jacobian_estimate_is_near_the_norm():
    layer, (x, edge_index, _) = ConsensusConv(3, norm=False, estimate_jacobian=True).double(), inputs(6, CYCLE)
    nn.init.zeros_(layer.lin_consensus.weight)
    true = torch.linalg.matrix_norm(
        torch.autograd.functional.jacobian(lambda h: layer(h, edge_index) - h, x).view(18, 18), 2
    )
    with torch.inference_mode():
        layer(x, edge_index)
    assert 0.8 * true < layer.jacobian_norm.item() <= 1.001 * true


def test_rational_follows_its_formula():
    layer = RationalFractionalConv(3, 3, shared_projection=True, shifts=16, exponent=0.3, tau=0.01).double()
    x, edge_index, weight = inputs(7, CYCLE)
    values, vectors = torch.linalg.eigh(dense_laplacian(CYCLE, weight[:8], 7))
    filtered = vectors * (values + 0.01) ** -0.3 @ vectors.T @ x
    expected = layer.norm(x + nn.functional.silu(layer.lin_root(x) + layer.lin_terms[0](filtered)))
    torch.testing.assert_close(layer(x, edge_index, weight), expected, atol=2e-3, rtol=0)
    assert layer.exponent == pytest.approx(0.3)
    assert layer.lambda_max.item() == pytest.approx(values[-1].item(), rel=0.05)


def test_the_regulariser_pulls_learned_weights_back():
    layer, given = shaken(RationalFractionalConv(3, 3, learn_weights=True), 0.5).double(), inputs(7, CYCLE)
    layer(*given)
    before, optimiser = layer.regularisation().item(), torch.optim.Adam([layer.filter.raw_weight_factors], 0.05)
    for _ in range(100):
        optimiser.zero_grad()
        layer.regularisation().backward()
        optimiser.step()
    assert layer.regularisation().item() < min(before / 10, 1e-3)


def test_mistakes_are_named():
    x, edge_index, weight = inputs(7, CYCLE)
    with pytest.raises(GridGNNError, match="negative"):
        make("factor")(x, edge_index, -weight)
    with pytest.raises(GridGNNError, match="edge_mask"):
        make("mean")(x, edge_index, weight, edge_mask=torch.ones(8).bool())
    with pytest.raises(GridGNNError, match="edge_attr"):
        make("mean")(x, edge_index)
    for kind in ("mean", "factor"):
        with pytest.raises((IndexError, RuntimeError)):
            make(kind)(x, edge_index + 3, weight, **{"lambda_max": 4.0})
