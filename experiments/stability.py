"""The unclipped consensus step around 2/λmax: where instability begins, and how fast disagreement decays."""

from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import gridgnn
from experiments.common import SINGLE_READ_OUT, Experiment, both_directions, dense_laplacian
from gridgnn.nn import ActiveGraph, ConsensusConv

MULTIPLES = (0.5, 0.9, 1.1, 1.5)
WIDTH, LAYERS = 16, 60


@torch.no_grad()
def passes(edge_index: Tensor, correction: str, alpha: float, messages: bool, norm: bool, layers: int) -> np.ndarray:
    """[layers, 2] the disagreement that enters one untrained layer, again and again, and that in front of its norm."""
    torch.manual_seed(0)
    layer = ConsensusConv(WIDTH, correction=correction, step_size=alpha, clip=None, norm=False).double()
    layer.lin_update.weight *= messages
    h = torch.randn(int(edge_index.max()) + 1, WIDTH).double()
    found = []
    for _ in range(layers):
        h = torch.nn.functional.layer_norm(h, (WIDTH,)) if norm else (h - h.mean(0)) / h.std(0).mean()
        entering = (h - h.mean(0)).square().sum(1).mean()
        h = layer(h, edge_index, lambda_max=1.0)
        found.append([entering.item(), layer.disagreement.item()])
    return np.array(found)


def ratios(edge_index: Tensor, correction: str, alpha: float, messages: bool, layers: int = LAYERS) -> np.ndarray:
    entering, leaving = passes(edge_index, correction, alpha, messages, False, layers).T
    return leaving / entering


def onset(edge_index: Tensor, bound: float, messages: bool) -> float:
    """The first multiple of the bound at which disagreement grows, and 5 % faster than at half the bound."""

    def growth(multiple: float) -> float:
        return ratios(edge_index, "laplacian", multiple * bound, messages)[-10:].mean()

    threshold = max(1, 1.05 * growth(0.5))
    return next((multiple for multiple in np.arange(0.6, 1.6, 0.02) if growth(multiple) > threshold), np.nan)


def with_fixed_step(alpha: float) -> gridgnn.ConsensusGNN:
    module = gridgnn.ConsensusGNN(correction="laplacian", step_size=alpha, clip=None, **SINGLE_READ_OUT)
    for layer in module.network.blocks:
        layer.raw_step_size.requires_grad_(False)
        layer.lin_consensus.requires_grad_(False)
    return module


if __name__ == "__main__":
    experiment = Experiment.from_arguments("stability", __doc__)
    decay = {}
    onsets = {}
    bounds = {}
    settings = {"alone": False, "with messages": True}
    for grid in ("case14",) if experiment.quick else ("case14", "case118"):
        edge_index = both_directions(torch.tensor(gridgnn.load_grid(grid).branches.ends.T))
        spectrum = torch.linalg.eigvalsh(dense_laplacian(edge_index)).numpy()
        estimate = ActiveGraph.of(torch.zeros(len(spectrum), 1), edge_index).lambda_max(5).item()
        bounds[grid] = bound = 2 / estimate
        onsets[grid] = {"estimate over true λmax": estimate / spectrum[-1]}
        onsets[grid] |= {name: onset(edge_index, bound, messages) for name, messages in settings.items()}
        for correction, rate in (("laplacian", spectrum[1]), ("mean", 1.0)):
            for multiple in MULTIPLES:
                run = partial(
                    ratios, edge_index, correction, multiple * bound, layers=LAYERS if experiment.quick else 1000
                )
                decay[grid, correction, multiple] = {"law": (1 - multiple * bound * rate) ** 2}
                decay[grid, correction, multiple] |= {name: run(on)[-10:].mean() for name, on in settings.items()}
                behind, in_front = passes(edge_index, correction, multiple * bound, False, True, LAYERS)[-1]
                decay[grid, correction, multiple] |= {"D behind LayerNorm": behind, "D in front of it": in_front}
        curves = {
            f"{m} × 2/λmax": ratios(edge_index, "laplacian", m * bound, messages=False).cumprod() for m in MULTIPLES
        }
        experiment.plot(
            f"{grid}_growth",
            pd.DataFrame(curves, range(1, LAYERS + 1)).iloc[:30],
            "Layer",
            "Disagreement over its start",
            "y",
        )
    experiment.table("onset", pd.DataFrame(onsets).T)
    experiment.table("ratio_per_layer", pd.DataFrame(decay).T)
    runs = [
        experiment.train(f"step-{m}", partial(with_fixed_step, m * bounds["case14"]), "case14", 500) for m in MULTIPLES
    ]
    experiment.evaluate([run for group in runs for run in group], "case14")
