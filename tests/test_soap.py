"""The stacked SOAP against the algorithm on one matrix at a time, its stored state, and several processes."""

import copy
import os
import sys

import lightning
import pytest
import torch
from torch import distributed

import gridgnn
from gridgnn.training import soap
from gridgnn.training.soap import Soap
from tests.conftest import ROOT, cli
from tests.test_training import QUIET

pytestmark = pytest.mark.usefixtures("no_page", "quick_scenarios")
SHAPES = [(), (5,), (1, 4), (6, 3), (4, 4), (6, 3), (2, 3, 4), (70, 2)]


def make_parameters():
    return [torch.zeros(shape, dtype=torch.float64, requires_grad=True) for shape in SHAPES]


def take_steps(optimizer, steps):
    parameters = optimizer.param_groups[0]["params"]
    for step in steps:
        torch.manual_seed(step)
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    return [parameter.detach().clone() for parameter in parameters]


def compute_reference_update(state, gradient, step):
    """One matrix's, with the moments and covariances in `state`."""
    rows = state["rows"].lerp(gradient @ gradient.T, 0.01)
    columns = state["columns"].lerp(gradient.T @ gradient, 0.01)
    left, right = torch.linalg.eigh(rows)[1], torch.linalg.eigh(columns)[1]
    mean = left.T @ state["exp_avg"].lerp(gradient, 0.05) @ right / (1 - 0.95**step)
    deviation = (state["exp_avg_sq"].lerp((left.T @ gradient @ right) ** 2, 0.01) / (1 - 0.99**step)).sqrt()
    return left @ (mean / (deviation + 1e-3 * deviation.mean())) @ right.T


def test_padded_stack_equals_the_update_of_each_matrix():
    """At step 100 the bases are renewed, and every covariance has full rank, so that its basis is unique."""
    parameters = make_parameters()
    optimizer = Soap(parameters, lr=1.0)
    before = take_steps(optimizer, range(99))
    states = optimizer.state_dict()["state"]
    after = take_steps(optimizer, [99])
    for index, state in states.items():
        first_matrix = {name: values[0] for name, values in state.items() if name != "steps"}
        gradient = parameters[index].grad.view(first_matrix["exp_avg"].shape)
        expected = compute_reference_update(first_matrix, gradient, 100)
        torch.testing.assert_close((before[index] - after[index]).view_as(expected), expected, atol=1e-6, rtol=0)
    assert len(states) == 7


def test_loaded_state_continues_exactly():
    optimizer = Soap(make_parameters(), lr=0.1, warm_up_steps=30)
    weights = [weight.requires_grad_() for weight in take_steps(optimizer, range(22))]
    resumed = Soap(weights, lr=0.1, warm_up_steps=30)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    torch.testing.assert_close(take_steps(resumed, range(22, 25)), take_steps(optimizer, range(22, 25)), atol=0, rtol=0)


@pytest.mark.parametrize("model", ["ConsensusGNN", "RationalGNN"])
def test_released_run_resumes_with_its_moments(model):
    path = ROOT / f"tests/released/{model}_5.ckpt"
    cli("fit", "--ckpt_path", path, "--trainer.max_steps", 41, "--report", "false")
    states = (torch.load(file)["optimizer_states"][0]["state"] for file in (path, "runs/run_1/checkpoints/last.ckpt"))
    stored, resumed = states
    assert stored.keys() == resumed.keys()
    for index, state in stored.items():
        assert resumed[index]["steps"] == 41
        torch.testing.assert_close(resumed[index]["left"], state["left"], atol=0, rtol=0)
        assert (resumed[index]["exp_avg_sq"] >= 0.989 * state["exp_avg_sq"]).all()


def test_run_of_120_steps_converges():
    """Without SOAP's warm-up, this seed ends at 42 MVA."""
    lightning.seed_everything(6, verbose=False)
    module = gridgnn.ConsensusGNN()
    data = gridgnn.GridDataModule("case118", samples=5000, test_samples=200, batch_size=16)
    trainer = lightning.Trainer(max_steps=120, gradient_clip_val=1.0, limit_val_batches=0, **QUIET)
    trainer.fit(module, data)
    assert trainer.test(module, data, verbose=False)[0]["test/mismatch_mva"] < 0.6


def step_with_rank_dependent_bases(rank, directory):
    distributed.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    compute_eigenvectors = soap._compute_eigenvectors
    soap._compute_eigenvectors = lambda matrices, padding: compute_eigenvectors(matrices + 0.01 * rank, padding)
    torch.save(take_steps(Soap(make_parameters(), lr=0.1), range(3)), f"{directory}/{rank}.pt")


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_ranks_with_different_bases_keep_equal_weights(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.start_processes(step_with_rank_dependent_bases, (tmp_path,), 2, start_method="fork")
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert first[3].any()
