"""Our datasets as PyG's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch_geometric.data import Data, Dataset

from gridgnn.datasets import store
from gridgnn.datasets.recipe import SPLITS, WIDE, Recipe
from gridgnn.errors import require, require_positive
from gridgnn.formats import GridSource, load_grid
from gridgnn.formats.loading import is_grid_name, net_makers
from gridgnn.models.batch import GridBatch
from gridgnn.models.graphs import EDGE_FEATURES, NODE_FEATURES, as_labelled_graphs
from gridgnn.models.grid_tensors import tensors_of


class PowerFlowDataset(Dataset):
    """Solved outage scenarios, each an ordinary PyG `Data` of its active graph.

    Args:
        grid: A `pandapower.networks` name, a grid file or a network. Or a folder from `generate` or gridfm-datakit.
        split: train, val or test.
        transform: Applied to each graph as it is read.
        wide: Take the defaults from configs/wide.yaml.
        out: The folder to generate into. Default: the cache that `fit` uses.
        threads: For generating. Default: all cores.
        **recipe: The arguments of `Recipe`.
    """

    node_features = NODE_FEATURES
    edge_features = EDGE_FEATURES

    def __init__(
        self,
        grid: GridSource = "case118",
        split: str = "train",
        transform: Callable[[Data], Data] | None = None,
        wide: bool = False,
        out: str | Path | None = None,
        threads: int | None = None,
        **recipe: Any,
    ) -> None:
        require(split in SPLITS, f"split is one of {', '.join(SPLITS)}, not {split!r}.")
        require_positive(threads=threads)
        super().__init__(transform=transform)
        wanted = Recipe.of((WIDE if wide else {}) | recipe)
        if _is_folder(grid):
            require(out is None, f"{grid} is already a dataset. Leave out `out`.")
            stored = store.open_unchanged(grid, wanted)
        elif out is None:
            stored = store.cached(load_grid(grid), wanted, threads)
        else:
            stored = store.generate(load_grid(grid), wanted, Path(out), threads)
        self.grid = stored.grid
        self.scenarios = stored.splits[split]
        require(len(self.scenarios), f"{grid} has too few load scenarios to keep some apart for {split}.")

    def len(self) -> int:
        return len(self.scenarios)

    def get(self, idx: int) -> Data:
        return self._graphs([idx])[0]

    def __getitems__(self, indices: list[int]) -> list[Data]:
        """A loader's whole batch in one read. A subclass may have its own `get`, and so reads one by one."""
        if type(self) is not PowerFlowDataset:
            return [self[index] for index in indices]
        graphs = self._graphs([self.indices()[index] for index in indices])
        return graphs if self.transform is None else list(map(self.transform, graphs))

    def _graphs(self, rows: list[int]) -> list[Data]:
        return as_labelled_graphs(GridBatch.of(tensors_of(self.grid), self.scenarios[np.array(rows)]))


def _is_folder(source: GridSource) -> bool:
    """A network's name wins over a folder of that name, which `./name` still reaches."""
    is_folder = isinstance(source, str | Path) and Path(source).is_dir()
    return is_folder and not (is_grid_name(source) and source in net_makers())
