"""A drawing of the grid, coloured by a value per node or per branch."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import Collection, LineCollection
from matplotlib.colors import LogNorm, Normalize
from numpy import ndarray as Array
from scipy import sparse
from scipy.sparse.csgraph import shortest_path

from gridgnn.caching import derived
from gridgnn.grid import Grid
from gridgnn.reports.plots import Plot, drawn, plain_log_labels

_PIVOTS = 120
_NAMED = 3
_GREY = "#b4bcc4"


def draw_grid(
    name: str,
    caption: str,
    grid: Grid,
    label: str,
    nodes: Array | None = None,
    branches: Array | None = None,
    low_is_bad: bool = False,
    log: bool = False,
) -> Plot:
    """The worst values are the darkest, lie on top, and are named."""
    position = node_positions(grid)
    values = nodes if branches is None else branches
    assert values is not None
    segments = position[grid.branches.ends]
    size = float(np.clip(40 / np.sqrt(len(position)), 0.5, 4))
    shown = np.flatnonzero(np.isfinite(values) & ((values > 0) | (not log)))
    shown = shown[np.argsort(-values[shown] if low_is_bad else values[shown])]
    x, y = position.T
    colours: dict[str, Any] = {
        "cmap": colormaps["viridis" if low_is_bad else "viridis_r"],
        "norm": LogNorm() if log else Normalize(),
    }
    plot = Plot(name, caption)
    with drawn(plot, height=4) as axes:
        axes.add_collection(LineCollection(list(segments), colors=_GREY, linewidths=size / 5, zorder=1))
        coloured: Collection
        if branches is None:
            axes.scatter(x, y, s=size**2 / 2, color=_GREY, linewidths=0)
            coloured = axes.scatter(
                x[shown], y[shown], c=values[shown], s=2.5 * size**2, linewidths=0, zorder=3, **colours
            )
            bus_of = dict(zip(grid.buses.node.tolist(), grid.buses.labels, strict=True))
            named = [(bus_of[node], position[node]) for node in shown[-_NAMED:] if node in bus_of]
        else:
            coloured = LineCollection(
                list(segments[shown]), array=values[shown], linewidths=size / 1.8, zorder=2, **colours
            )
            axes.add_collection(coloured)
            axes.scatter(x, y, s=size**2 / 2, color="#4a5663", linewidths=0, zorder=3)
            named = [
                (grid.elements.labels[grid.branches.element[b]], segments[b].mean(axis=0)) for b in shown[-_NAMED:]
            ]
        for rank, (text, point) in enumerate(sorted(named, key=lambda pair: pair[1][1])):
            to_left = point[0] > position[:, 0].mean()
            axes.annotate(
                text[:32],
                point,
                xytext=(-14 if to_left else 14, 13 * (rank - 1)),
                textcoords="offset points",
                ha="right" if to_left else "left",
                va="center",
                fontsize=8,
                zorder=4,
                arrowprops={"arrowstyle": "-", "linewidth": 0.6},
                bbox={"color": "white", "alpha": 0.8, "pad": 1},
            )
        axes.set_axis_off()
        if len(shown):
            bar = axes.figure.colorbar(coloured, ax=axes, label=label, shrink=0.8)
            if log:
                plain_log_labels(bar.ax.yaxis)
    return plot


@derived
def node_positions(grid: Grid) -> Array:
    """[nodes, 2] from the grid's own coordinates if every bus has them, else from its topology."""
    buses = grid.buses.rows(grid.buses.node >= 0)
    ends = grid.branches.ends
    if not np.isfinite(buses.position).all() or not np.ptp(buses.position, axis=0).all():
        return _layout(ends, len(grid.nodes))
    position = np.full((len(grid.nodes), 2), np.nan)
    position[buses.node] = buses.position
    for own, neighbour in (ends.T, ends.T[::-1]):  # an auxiliary node lies at a neighbour
        missing = np.isnan(position[own, 0]) & np.isfinite(position[neighbour, 0])
        position[own[missing]] = position[neighbour[missing]]
    return position


def _layout(ends: Array, count: int) -> Array:
    """Distances in the plane follow hop counts: to a few pivots by classical scaling, then refined by stress."""
    graph = sparse.csr_array((np.ones(len(ends)), tuple(ends.T)), shape=(count, count))
    rng = np.random.default_rng(0)
    pivots = rng.permutation(count)[:_PIVOTS]
    hops = shortest_path(graph, directed=False, unweighted=True, indices=pivots)
    hops[np.isinf(hops)] = hops[np.isfinite(hops)].max() + 1
    centred = hops**2 - (hops**2).mean(axis=0) - (hops**2).mean(axis=1, keepdims=True) + (hops**2).mean()
    _, strength, directions = np.linalg.svd(centred, full_matrices=False)
    z = np.array([1, 1j]) @ (directions[:2] * np.sqrt(strength[:2, None]))
    z = z * hops.max() / 2 / np.abs(z).max() + rng.normal(0, 0.05, (count, 2)) @ [1, 1j]
    # Each node moves to where its pivots and its neighbours would have it.
    own = np.r_[np.tile(np.arange(count), len(pivots)), ends.ravel()]
    other, wanted = np.r_[np.repeat(pivots, count), ends[:, ::-1].ravel()], np.r_[hops.ravel(), np.ones(ends.size)]
    weight = np.divide(1, wanted**2, out=np.zeros_like(wanted), where=wanted > 0)
    mean = sparse.csr_array((weight / np.bincount(own, weight)[own], (own, np.arange(len(own)))))
    for _ in range(int(np.clip(5e6 / len(own), 10, 60))):
        apart = z[own] - z[other]
        z = mean @ (z[other] + wanted * apart / (np.abs(apart) + 1e-9))
    return np.stack([z.real, z.imag], axis=1)
