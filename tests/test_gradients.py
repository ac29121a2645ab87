"""Gradients by injections, set-points and impedances, against finite differences."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import gridgnn
from gridgnn.errors import UnsupportedError
from gridgnn.models import FeedbackModel
from gridgnn.models.power import mean_mismatch_mva, mismatch
from gridgnn.nn.linalg.backend import plain_torch
from gridgnn.powerflow.plain import solve_newton
from tests.grids import every_element, shaken
from tests.own_networks import MyNet
from tests.test_models import NETWORKS

each_input = pytest.mark.parametrize("name", ["p", "q", "vm_set", "impedance_factor"])
OUTAGES = [[], [("line", 3)], [("line", 7), ("trafo", 3)]]  # the last cuts off a bus of case14


def by_autograd(function, batch, name):
    batch = copy.copy(batch)
    function(batch)  # nothing that this leaves behind may hide the gradient
    batch[name] = batch[name].clone().requires_grad_()
    first, second = (torch.autograd.grad(function(batch), batch[name])[0] for _ in range(2))
    torch.testing.assert_close(first, second)
    return first


@torch.no_grad()
def by_differences(function, batch, name, direction, step=1e-3):
    values = []
    for sign in (1, -1):
        moved = copy.copy(batch)
        moved[name] = batch[name] + sign * step * direction / direction.abs().max()
        values.append(function(moved))
    return float((values[0] - values[1]) / (2 * step) * direction.abs().max())


def probe(batch):
    weights = torch.randn(2, *batch.p.shape, dtype=torch.float64) * batch.node_mask
    return lambda voltages: (torch.stack(list(voltages)).nan_to_num() * weights).sum()


@each_input
@pytest.mark.parametrize("backend", [nullcontext, plain_torch])
def test_the_mismatch(name, backend):
    batch = gridgnn.make_batch(every_element())

    def loss(own):
        return mean_mismatch_mva(own, own.flat_start()).sum()

    with backend():
        gradient = by_autograd(loss, batch, name)
        expected = by_differences(loss, batch, name, gradient, 1e-7)
    assert float(gradient.square().sum()) == pytest.approx(expected, rel=1e-4)


@each_input
@pytest.mark.parametrize("network", [*NETWORKS, "custom", "unsolved"])
def test_a_networks_own_gradient_on_both_backends(network, name):
    batch, makers = gridgnn.make_batch("case14", OUTAGES), {"custom": lambda: gridgnn.load_model(MyNet())}
    batch.p *= 1.05  # at the solved base case, the size of the mismatch is zero and has no derivative
    model = (NETWORKS | makers | {"unsolved": lambda: FeedbackModel("rational", layers=1, passes=1)})[network]()
    model(batch)
    model, total = shaken(model, 0.02), probe(batch)

    def loss(own):
        return total(answer := model(own)) + torch.stack(mismatch(own, answer)).square().sum()

    gradient = by_autograd(loss, batch, name)
    with plain_torch():
        assert (by_autograd(loss, batch, name) - gradient).norm() < 1e-2 * gradient.norm()
    assert float(gradient.square().sum()) == pytest.approx(by_differences(loss, batch, name, gradient, 3e-5), rel=0.01)


@each_input
@pytest.mark.parametrize("grid", ["case14", "case118"])
@pytest.mark.parametrize("model", ["rational-general", "consensus-general", "general", "newton-8"])
def test_an_accurate_model_has_newtons_sensitivities(model, grid, name):
    batch, model = gridgnn.make_batch(grid, OUTAGES), gridgnn.load_model(model)
    total = probe(batch)
    gradient = by_autograd(lambda own: total(model(own)), batch, name)

    def exact(own):
        return total(torch.from_numpy(np.stack(solve_newton(own.tensors.grid, own.scenarios()))))

    noise = torch.randn_like(gradient)
    direction = gradient / gradient.norm() + noise / noise.norm()
    assert float((gradient * direction).sum()) == pytest.approx(by_differences(exact, batch, name, direction), rel=5e-3)


def test_a_change_in_place_is_seen():
    batch, model = gridgnn.make_batch("case14"), gridgnn.load_model("fast-decoupled")
    model(batch)
    batch.impedance_factor.mul_(1.3)
    assert mean_mismatch_mva(batch, gridgnn.load_model("newton-8")(batch)) < 1e-9


def test_what_has_no_gradient_says_so():
    batch = gridgnn.make_batch("case9")
    batch.p.requires_grad_()
    for model in map(gridgnn.load_model, ("general", "rational-general")):
        with pytest.raises(UnsupportedError, match="second derivatives"):
            torch.autograd.grad(model(batch).va.sum(), batch.p, create_graph=True)
    with pytest.raises(gridgnn.GridGNNError, match="has no slack"):
        gridgnn.make_batch("case9", [[("ext_grid", 0)]])
    assert repr(batch) == "GridBatch(case9: 9 nodes, 9 branches, 1 scenarios)"
