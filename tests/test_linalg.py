from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.csgraph import connected_components, laplacian
from scipy.sparse.linalg import spsolve
from torch_geometric.utils import grid

import gridgnn
from gridgnn.errors import ConvergenceError
from gridgnn.grid.islands import zones
from gridgnn.models.grid_tensors import tensors_of
from gridgnn.nn import FractionalFilter
from gridgnn.nn.linalg.backend import plain_torch
from gridgnn.nn.linalg.conjugate_gradients import ConjugateGradients
from gridgnn.nn.linalg.laplacian import Graphs, largest_eigenvalue
from gridgnn.nn.linalg.resolvent import Resolvent
from gridgnn.nn.linalg.rounds import build_rounds
from gridgnn.nn.linalg.schedule import analyse


@st.composite
def multigraphs(draw):
    """With parallel edges, self-loops and isolated nodes."""
    nodes, edges, rng = (
        draw(st.integers(1, 25)),
        draw(st.integers(0, 60)),
        np.random.default_rng(draw(st.integers(0, 999))),
    )
    return nodes, torch.tensor(rng.integers(nodes, size=(2, edges))), rng


def dense_laplacian(ends, weight, nodes):
    incidence = torch.eye(nodes, dtype=weight.dtype)[ends[0]] - torch.eye(nodes, dtype=weight.dtype)[ends[1]]
    return incidence.T @ (weight[:, None] * incidence)


@pytest.mark.parametrize("method", ["kernels", "plain", "rounds", "cg", "plain cg"])
@given(multigraphs())
def test_solves_equal_dense_ones(method, graph):
    nodes, ends, rng = graph
    weight = torch.tensor(rng.random((ends.shape[1], 3)) * (rng.random((ends.shape[1], 3)) > 0.2))
    ground, free = torch.tensor(rng.random((nodes, 3)) + 0.01), torch.tensor(rng.random((nodes, 3)) > 0.2)
    rhs = torch.tensor(rng.normal(size=(nodes, 2, 3)))
    with plain_torch() if "plain" in method else nullcontext():
        if "cg" in method:
            x = ConjugateGradients(ends, weight, ground, free, Graphs(), 1e-12, 500).solve(rhs)
        elif method == "rounds":
            x = Resolvent.factored(build_rounds(analyse(ends, nodes), ends.device), ends, weight, ground, free)(rhs)
        else:
            x = Resolvent.factored(analyse(ends, nodes), ends, weight, ground, free)(rhs)
    for s, keep in enumerate(free.T):
        matrix = dense_laplacian(ends, weight[:, s], nodes) + ground[:, s].diag()
        torch.testing.assert_close(x[keep, :, s], torch.linalg.solve(matrix[keep][:, keep], rhs[keep, :, s]))
        assert not x[~keep, :, s].any()


@given(multigraphs())
def test_no_update_of_a_round_reads_or_writes_the_target_of_another(graph):
    """The threads of a GPU run them in any order."""
    nodes, ends, _ = graph
    rounds = build_rounds(analyse(ends, nodes), ends.device)
    for table, operand_count in ((rounds.factorization, 4), (rounds.forward, 2), (rounds.backward, 2)):
        for updates in table:
            targets, *sources = updates[:operand_count, updates[0] >= 0].tolist()
            assert len(set(targets)) == len(targets) and set(targets).isdisjoint(np.ravel(sources))


def test_float32_keeps_a_tiny_shift():
    tensors = tensors_of(gridgnn.load_grid("case118"))
    weight, ones = tensors.tensor(1 / tensors.grid.branches.reactance[:, None]), torch.ones(118, 1)
    x = Resolvent.factored(tensors.schedule, tensors.ends, weight, 1e-7 * ones, ones.bool())(ones[:, None])
    torch.testing.assert_close(x, torch.full_like(x, 1e7), rtol=1e-5, atol=0)


@given(multigraphs())
def test_lambda_max_is_between_half_the_truth_and_the_truth(graph):
    nodes, ends, _ = graph
    true = torch.linalg.eigvalsh(dense_laplacian(ends, torch.ones(ends.shape[1]).double(), nodes))[-1]
    both = torch.cat([ends, ends.flip(0)], dim=1)
    estimate = largest_eigenvalue(both, torch.ones(both.shape[1], 1).double(), nodes, Graphs(), 5)
    assert true / 2 <= estimate <= true + 1e-9


@given(multigraphs())
def test_supply_follows_connected_components(graph):
    nodes, ends, rng = graph
    on, slack = rng.random((ends.shape[1], 40)) > 0.3, rng.random((nodes, 40)) > 0.9
    supplied = zones(ends.T.numpy(), on, slack) > 0
    for s in range(40):
        active = sparse.coo_array((np.ones(on[:, s].sum()), tuple(ends.numpy()[:, on[:, s]])), shape=(nodes, nodes))
        component = connected_components(active, directed=False)[1]
        np.testing.assert_array_equal(supplied[:, s], np.isin(component, component[slack[:, s]]))


@pytest.mark.parametrize(("shifts", "bound"), [(4, 0.02), (8, 0.001), (16, 0.001)])
def test_inverse_square_root_on_grounded_case118(shifts, bound):
    tensors = tensors_of(gridgnn.load_grid("case118"))
    branches, slack = tensors.grid.branches, torch.arange(118) == 68
    weight = torch.tensor(1 / (branches.reactance * branches.tap))
    values, vectors = torch.linalg.eigh(dense_laplacian(tensors.ends, weight, 118)[~slack][:, ~slack])
    operator = FractionalFilter(shifts)(torch.eye(118), tensors.edge_index, weight.repeat(2), slack).double()
    inverse_of_truth = vectors * (values + 1e-3).sqrt() @ vectors.T
    assert torch.linalg.matrix_norm(operator[~slack][:, ~slack] @ inverse_of_truth - torch.eye(117), 2) < bound


@pytest.mark.parametrize("exponent", [0.2, 0.37, 0.8])
def test_other_exponents_are_positive_and_close(exponent):
    shifts, weights = FractionalFilter(12, exponent).fitted(torch.tensor(1e-3), torch.tensor(20.0))
    frequencies = torch.logspace(-3, 1.3, 200)[:, None]
    assert (shifts > 0).all() and (weights >= 0).all()
    assert ((weights / (frequencies + shifts)).sum(1, keepdim=True) * frequencies**exponent - 1).abs().max() < 0.01


def test_a_graph_that_would_fill_in_goes_to_conjugate_gradients():
    ends = torch.randint(3000, (2, 15_000))
    both, x = torch.cat([ends, ends.flip(0)], dim=1), torch.randn(3000, 2)
    assert analyse(both, 3000) is None
    operator = FractionalFilter()
    assert operator(x, both).isfinite().all() and min(operator.iterations) > 0
    with pytest.raises(ConvergenceError, match="in 2 iterations"):
        FractionalFilter(max_iterations=2)(x, both)


def shifted_solve(ends, nodes, rhs, shift, weight=None):
    """Returns x, and the iterations that it took."""
    weight = torch.ones(ends.shape[1], 1) if weight is None else weight
    ones = torch.ones(nodes, 1)
    solver = ConjugateGradients(ends, weight, shift * ones, ones.bool(), Graphs(), 1e-5, 5000)
    return solver.solve(rhs), solver.iterations


@pytest.mark.parametrize("shape", ["random", "mesh"])
@pytest.mark.parametrize("shift", [1e-5, 0.1])
def test_the_kernels_preconditioner_halves_the_iterations_in_float32(shape, shift, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    nodes = 1600
    ends = torch.randint(nodes, (2, 3 * nodes)) if shape == "random" else grid(40, 40)[0]
    weight = 10 ** (2 * torch.rand(ends.shape[1], 1) - 1)
    rhs = torch.randn(nodes, 35, 1) * torch.logspace(-30, 10, 35)[:, None]
    x, iterations = shifted_solve(ends, nodes, rhs, shift, weight)
    adjacency = sparse.coo_array((weight[:, 0].double().numpy(), ends.numpy()), (nodes, nodes))
    matrix = laplacian(adjacency + adjacency.T) + shift * sparse.eye_array(nodes)
    true = spsolve(matrix.tocsc(), rhs[..., 0].double().numpy())
    assert (np.linalg.norm(x[..., 0].numpy() - true, axis=0) < 1e-4 * np.linalg.norm(true, axis=0)).all()
    with plain_torch():
        assert 2 * iterations < shifted_solve(ends, nodes, rhs, shift, weight)[1]


def test_conjugate_gradients_keep_nan_to_its_channel_and_component():
    ends = torch.tensor([[0, 1, 3], [1, 2, 4]])
    rhs = torch.ones(5, 3, 1)
    rhs[:, 1], rhs[0, 2] = 0, torch.nan
    expected = torch.tensor([2.0, 0.0, 2.0]).repeat(5, 1)
    expected[:3, 2] = torch.nan
    torch.testing.assert_close(shifted_solve(ends, 5, rhs, 0.5)[0][..., 0], expected, equal_nan=True)
