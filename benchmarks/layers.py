"""The shifted solves against SciPy, and both layers on ordinary PyG graphs."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import splu
from torch import Tensor, nn
from torch_geometric.nn import GCNConv
from torch_geometric.utils import grid, remove_self_loops, to_undirected

import gridgnn
from benchmarks.measuring import Cost, Row, cost_of
from gridgnn.models.grid_tensors import tensors_of
from gridgnn.nn import ConsensusConv, RationalFractionalConv
from gridgnn.nn.linalg.resolvent import Resolvent

SHIFTS = (0.01, 0.3, 10.0, 300.0)
CHANNELS = 8
WIDTH = 32


def _shifted_solves(name: str) -> Row:
    tensors = tensors_of(gridgnn.load_grid(name))
    graphs = 256
    nodes = len(tensors.base_vm)
    branches = tensors.grid.branches
    weight = tensors.tensor(np.abs(1 / branches.reactance[:, None])) * (torch.rand(len(branches), graphs) > 0.01)
    rhs = torch.randn(nodes, CHANNELS, graphs)
    ones = torch.ones(nodes, graphs)

    def ours() -> None:
        for shift in SHIFTS:
            Resolvent.factored(tensors.schedule, tensors.ends, weight, shift * ones, ones.bool())(rhs)

    adjacency = sparse.coo_array((weight[:, 0].double().numpy(), tuple(branches.ends.T)), shape=(nodes, nodes))
    matrices = [(laplacian(adjacency + adjacency.T) + shift * sparse.eye_array(nodes)).tocsc() for shift in SHIFTS]
    dense = rhs[..., 0].double().numpy()
    peer = cost_of(lambda: [splu(matrix).solve(dense) for matrix in matrices])
    return Row(
        f"Four shifted solves of eight channels, {name}", 1, cost_of(ours).per(graphs), "SciPy's `splu`", peer, 30
    )


def _pass_cost(layers: list[nn.Module], edges: Callable[[], Tensor], nodes: int) -> Cost:
    def forward_and_back() -> None:
        x = torch.randn(nodes, WIDTH, requires_grad=True)
        edge_index = edges()
        for layer in layers:
            x = layer(x, edge_index).relu()
        x.square().mean().backward()

    return cost_of(forward_and_back, at_least_seconds=0)


def _graphs(nodes: int) -> dict[str, Callable[[], Tensor]]:
    random = to_undirected(torch.randint(nodes, (2, 3 * nodes)))
    mesh = remove_self_loops(grid(nodes // 250, 250)[0])[0]
    return {
        "random": lambda: random,
        "random, new at every call": lambda: torch.randperm(nodes)[random],
        "a mesh": lambda: mesh,
    }


def rows(quick: bool) -> Iterator[Row]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield _shifted_solves("case14" if quick else "case118")
    torch.set_num_threads(threads := 1 if quick else 2)
    for nodes in (500,) if quick else (10_000, 100_000):
        for shape, edges in _graphs(nodes).items():
            peer = _pass_cost([GCNConv(WIDTH, WIDTH) for _ in range(10)], edges, nodes)
            for layer, target in ((ConsensusConv(WIDTH), None), (RationalFractionalConv(WIDTH, WIDTH), 1 / 4)):
                work = f"`{type(layer).__name__}`, forward and back, {nodes:,} nodes, {shape}"
                yield Row(work, threads, _pass_cost([layer], edges, nodes), "ten `GCNConv`", peer, target)
