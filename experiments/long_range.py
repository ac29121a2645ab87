"""Node classification with labels 10 to 20 hops away: the rational layer against PyG's baselines at equal width."""

import time
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import APPNP, GCN, GCN2Conv, SimpleConv, TAGConv

from experiments.common import Experiment, both_directions, saved_megabytes
from gridgnn.nn import RationalFractionalConv
from gridgnn.nn.linalg.backend import plain_torch
from gridgnn.nn.linalg.schedule import analyse

CLASSES, WIDTH, NODES, NOISE = 4, 16, 4000, 0.01


def chains(diameter: int, rng: np.random.Generator) -> Batch:
    """Paths with a source every 41 nodes that shows its class. Nodes 10 to 20 hops from the nearest must name it."""
    graphs = []
    place = np.arange(diameter + 1)
    for _ in range(NODES // len(place)):
        sources = place[rng.integers(min(41, len(place))) :: 41]
        classes = rng.integers(CLASSES, size=len(sources))
        hops = np.abs(place[:, None] - sources)
        x = rng.normal(0, NOISE, (len(place), CLASSES))
        x[sources, classes] += 1
        asked = torch.tensor((hops.min(axis=1) >= 10) & (hops.min(axis=1) <= 20))
        edge_index = both_directions(torch.tensor(np.stack([place[:-1], place[1:]])))
        graphs.append(
            Data(torch.tensor(x).float(), edge_index, y=torch.tensor(classes[hops.argmin(axis=1)]), asked=asked)
        )
    return Batch.from_data_list(graphs)


class GCNII(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(GCN2Conv(WIDTH, 0.1, 0.5, depth + 1) for depth in range(layers))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        h = x
        for layer in self.layers:
            h = layer(h, x, edge_index).relu()
        return h


class MaxPropagation(nn.Module):
    """Each node takes the largest value among itself and its neighbours, again and again. It has no weights."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.step = SimpleConv("max", combine_root="self_loop")

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for _ in range(self.steps):
            x = self.step(x, edge_index)
        return x


class Classifier(nn.Module):
    """The same embedding and head around every method. The batch norm lets a faint signal count."""

    def __init__(self, propagation: nn.Module) -> None:
        super().__init__()
        self.embed = nn.Linear(CLASSES, WIDTH, bias=False)
        self.propagation = propagation
        self.head = nn.Sequential(
            nn.BatchNorm1d(WIDTH, track_running_stats=False),
            nn.Linear(WIDTH, WIDTH),
            nn.ReLU(),
            nn.Linear(WIDTH, CLASSES),
        )

    def forward(self, data: Batch) -> Tensor:
        extra = {"batch": data.batch} if isinstance(self.propagation, RationalFractionalConv) else {}
        return self.head(self.propagation(self.embed(data.x), data.edge_index, **extra)[data.asked])


# With the sparse products of one forward pass, which follow each other.
BASELINES: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "GCN, 2 layers": (lambda: GCN(WIDTH, WIDTH, 2), 2),
    "APPNP, 20 steps": (lambda: APPNP(20, 0.1), 20),
    "polynomial, degree 20": (lambda: TAGConv(WIDTH, WIDTH, 20), 20),
    "max propagation, 20 steps": (lambda: MaxPropagation(20), 20),
    "GCNII, 8 layers": (lambda: GCNII(8), 8),
    "GCNII, 16 layers": (lambda: GCNII(16), 16),
}


def trial(make: Callable[[], nn.Module], diameter: int, seed: int, epochs: int) -> tuple[dict[str, float], list[float]]:
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    model = Classifier(make())
    train, test = chains(diameter, rng), chains(diameter, rng)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    losses = []
    megabytes = saved_megabytes(lambda: model(train))
    started = time.process_time()
    for _ in range(epochs):
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(train), train.y[train.asked])
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    milliseconds = 1e3 * (time.process_time() - started) / epochs
    accuracy = (model(test).argmax(1) == test.y[test.asked]).float().mean()
    return {"accuracy": accuracy.item(), "ms per epoch": milliseconds, "saved MB": megabytes}, losses


def rational_work(shifts: int, data: Batch) -> dict[str, float]:
    """With conjugate gradients, whose solves could run side by side; and the factorisation's sequential levels."""
    layer = RationalFractionalConv(CLASSES, CLASSES, shifts=shifts, solver="cg")
    with plain_torch():  # whose iterations are sparse products. The CPU's preconditioner would solve a path at once.
        layer(data.x, data.edge_index, batch=data.batch)
    levels = len(analyse(data.edge_index, data.num_nodes).levels(data.x.device))
    iterations = layer.filter.iterations
    return {"sparse products": sum(iterations), "sequential steps": max(iterations), "levels of the factor": levels}


if __name__ == "__main__":
    experiment = Experiment.from_arguments("long_range", __doc__)
    diameters, epochs = ((40,), 30) if experiment.quick else ((20, 40, 80, 160), 120)
    methods = {name: make for name, (make, _) in BASELINES.items()}
    work = {name: {"sparse products": count, "sequential steps": count} for name, (_, count) in BASELINES.items()}
    for count in (2, 4, 8):
        methods[f"rational, m = {count}"] = lambda count=count: RationalFractionalConv(WIDTH, WIDTH, shifts=count)
        work[f"rational, m = {count}"] = rational_work(count, chains(diameters[-1], np.random.default_rng(0)))
    trials = {
        (name, d, seed): trial(make, d, seed, epochs)
        for name, make in methods.items()
        for d in diameters
        for seed in experiment.seeds
    }
    results = pd.DataFrame({key: figures for key, (figures, _) in trials.items()}).T
    accuracy = results.accuracy.groupby(level=[0, 1], sort=False)
    experiment.table(
        "accuracy", pd.concat({"mean": accuracy.mean().unstack(), "deviation": accuracy.std().unstack()}, axis=1)
    )
    experiment.table("cost", results.drop(columns="accuracy").groupby(level=0).median().join(pd.DataFrame(work).T))
    experiment.plot("accuracy", accuracy.mean().unstack(0), "Diameter", "Test accuracy")
    curves = pd.DataFrame({key: losses for key, (_, losses) in trials.items()}).xs(diameters[-1], level=1, axis=1)
    experiment.plot("loss", curves.T.groupby(level=0).mean().T, "Epoch", "Training loss")
