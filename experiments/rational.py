"""The rational approximation: its error, its conditioning, its reach, and the two ways to differentiate it."""

import time

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import gridgnn
from experiments.common import Experiment, both_directions, dense_laplacian, saved_megabytes
from gridgnn.nn import FractionalFilter
from gridgnn.nn.linalg.resolvent import Resolvent
from gridgnn.nn.linalg.schedule import analyse

NODES = 128
RING = torch.stack([torch.arange(NODES), (torch.arange(NODES) + 1) % NODES])
CYCLE = both_directions(RING)
SHIFT_RANGES = {"0.01 to 100 λmax": (0.01, 100.0), "across the spectrum": None}


def fit_errors(
    operator: FractionalFilter, edge_index: Tensor, weight: Tensor | None = None, grounded: Tensor | None = None
) -> dict[str, float]:
    """Against A^-0.5 from an eigendecomposition, in per cent."""
    matrix = dense_laplacian(edge_index, weight)
    free = torch.ones(len(matrix), dtype=torch.bool) if grounded is None else ~grounded
    values, vectors = torch.linalg.eigh(matrix[free][:, free])
    ours = (
        vectors.T
        @ operator.double()(torch.eye(len(matrix)).double(), edge_index, weight, grounded)[free][:, free]
        @ vectors
    ).diag()
    true = (values + operator.tau) ** -0.5
    return {
        "worst": 100 * (ours / true - 1).abs().max().item(),
        "overall": 100 * ((ours - true).norm() / true.norm()).item(),
    }


def conditioning(tau: float, shift: float) -> dict[str, float]:
    """Of one shifted system on the cycle, whose Laplacian has eigenvalues from 0 to 4."""
    ones = torch.ones(NODES, 1).double()
    inverse = Resolvent.factored(analyse(RING, NODES), RING, ones, (tau + shift) * ones, ones.bool())(
        torch.eye(NODES).double()[..., None]
    )
    sizes = torch.linalg.svdvals(inverse[..., 0])
    measured = {"inverse norm": sizes[0].item(), "condition": (sizes[0] / sizes[-1]).item()}
    return measured | {"predicted norm": 1 / (tau + shift), "predicted condition": 1 + 4 / (tau + shift)}


def influence(**options: object) -> dict[str, float]:
    """The share of an impulse's response that lies beyond eight hops, in per cent."""
    response = FractionalFilter(**options).double()(torch.eye(NODES, 1).double(), CYCLE)[:, 0]
    return {
        name: 100 * (size[9:-8].sum() / size.sum()).item()
        for name, size in (("amplitude", response.abs()), ("energy", response**2))
    }


def gradient_costs(edge_index: Tensor, weight: Tensor, grounded: Tensor, repeats: int) -> pd.DataFrame:
    x = torch.randn(len(grounded), 256)
    probe = torch.randn(len(grounded), 256)
    rows = {}

    def gradient(operator: FractionalFilter, dtype: torch.dtype) -> Tensor:
        inputs = x.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_()
        loss = (operator(inputs[0], edge_index, inputs[1], grounded) * probe).sum()
        return torch.cat([part.flatten() / part.numel() ** 0.5 for part in torch.autograd.grad(loss, inputs)])

    true = gradient(FractionalFilter().double(), torch.float64)
    for name, options in {
        "factor, implicit": {},
        "cg, implicit": {"solver": "cg"},
        "cg, unrolled": {"gradient": "unrolled"},
    }.items():
        operator = FractionalFilter(**options)
        error = (gradient(operator, torch.float32) - true).norm() / true.norm()
        started = time.perf_counter()
        for _ in range(repeats):
            gradient(operator, torch.float32)
        rows[name] = {"relative error": error.item(), "ms": 1e3 * (time.perf_counter() - started) / repeats}
        rows[name]["saved MB"] = saved_megabytes(
            lambda operator=operator: operator(x.requires_grad_(), edge_index, weight.requires_grad_(), grounded)
        )
    return pd.DataFrame(rows).T


if __name__ == "__main__":
    experiment = Experiment.from_arguments("rational", __doc__)
    grid = gridgnn.load_grid("case118")
    weights = torch.tensor(1 / (grid.branches.reactance * grid.branches.tap)).repeat(2)
    slack = torch.tensor(np.isin(np.arange(len(grid.nodes)), grid.units.node[grid.units.slack]))
    graphs = {"cycle": (CYCLE,), "case118": (both_directions(torch.tensor(grid.branches.ends.T)), weights, slack)}
    counts = (1, 4) if experiment.quick else (1, 2, 4, 8, 16)
    errors = pd.DataFrame(
        {
            (graph, name, count): fit_errors(FractionalFilter(count, shift_range=span), *inputs)
            for graph, inputs in graphs.items()
            for name, span in SHIFT_RANGES.items()
            for count in counts
        }
    ).T
    experiment.table("fit_error_percent", errors.stack().unstack(2))
    worst = errors.worst.unstack(2).T
    experiment.plot(
        "fit_error",
        worst.set_axis([", ".join(names) for names in worst], axis=1),
        "Shifts m",
        "Worst relative error (%)",
        "y",
    )
    taus = (1e-3,) if experiment.quick else (1e-5, 1e-3, 1e-1)
    experiment.table(
        "conditioning", pd.DataFrame({(tau, mu): conditioning(tau, mu) for tau in taus for mu in (0, 0.04, 400)}).T
    )
    by_tau = {tau: fit_errors(FractionalFilter(tau=tau), CYCLE) | influence(tau=tau, shifts=16) for tau in taus}
    experiment.table("effect_of_tau", pd.DataFrame(by_tau).T)
    reach = {
        (name, exponent): influence(exponent=exponent, shift_range=span, shifts=8)
        for name, span in SHIFT_RANGES.items()
        for exponent in (0.2, 0.35, 0.5, 0.65, 0.8)
    }
    experiment.table("influence_percent", pd.DataFrame(reach).T.stack().unstack(1))
    experiment.table("gradients", gradient_costs(*graphs["case118"], repeats=1 if experiment.quick else 5))
