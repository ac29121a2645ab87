"""The LightningDataModule."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule

from gridgnn.datasets.recipe import Recipe
from gridgnn.datasets.sampling import perturbed
from gridgnn.datasets.store import Dataset, cached, open_unchanged
from gridgnn.errors import require, require_positive
from gridgnn.formats import GridSource, load_grid
from gridgnn.formats.loading import is_grid_name
from gridgnn.grid import Grid
from gridgnn.models import Checkpoint
from gridgnn.models.batch import GridBatch
from gridgnn.models.grid_tensors import tensors_of
from gridgnn.powerflow.plain import stored_solution, with_solvable_dispatch
from gridgnn.training.batches import Batches, SplitReader

DEFAULT_GRID = "case118"
_CPU_BATCH_ROWS = 32_000  # nodes times scenarios
_LARGE_BATCH_DEVICE = "cuda"
_LARGE_BATCH_FACTOR = 4
_CPU_EVALUATION_FACTOR = 4  # without a gradient, a larger batch saves the overhead per call


class GridDataModule(LightningDataModule):
    """Solved outage scenarios, as batches of masked graphs. Datasets are generated once, and cached.

    Args:
        grid: A `pandapower.networks` name or a grid file, or a list of them. A `.ckpt` file stands for the grids
            that it was trained on. Default: case118.
        path: A folder from `gridgnn generate` or gridfm-datakit, instead of `grid` and the options that draw scenarios.
        batch_size: Scenarios per step and process. Default: 64 on a CPU, and fewer on grids above 500 buses. A GPU
            takes four times as many, and passes over the data four times per epoch, to keep the number of steps.
        siblings: Also train on this many perturbed copies of each grid.
        **recipe: The arguments of `Recipe`.
    """

    def __init__(
        self,
        grid: GridSource = None,
        path: str | None = None,
        batch_size: int | None = None,
        siblings: int = 0,
        **recipe: Any,
    ) -> None:
        super().__init__()
        require_positive(batch_size=batch_size)
        require(siblings >= 0, f"siblings must not be negative, and is {siblings}.")
        self.recipe = Recipe(**recipe)
        self.grid, self.path, self._batch_size, self.siblings = grid, path, batch_size, siblings
        self.notes: list[str] = []  # what the grids' files have beside a power flow
        self._passes = 0

    @property
    def batch_size(self) -> int:
        """The first grid's, as Lightning's `Tuner` reads and sets it."""
        return self._batch_size or self._size(self.datasets[0].grid)

    @batch_size.setter
    def batch_size(self, size: int | None) -> None:
        self._batch_size = size

    @property
    def batch_factor(self) -> int:
        """The default batch size over a CPU's, and so the passes over the data in an epoch."""
        is_enlarged = self._batch_size is None and self._get_device().type == _LARGE_BATCH_DEVICE
        return _LARGE_BATCH_FACTOR if is_enlarged else 1

    @cached_property
    def sources(self) -> list[GridSource]:
        if isinstance(self.grid, str) and self.grid.endswith(".ckpt"):
            return Checkpoint.open(self.grid).grids()
        require(not isinstance(self.grid, list) or self.grid, "The list of grids is empty.")
        return self.grid if isinstance(self.grid, list) else [DEFAULT_GRID if self.grid is None else self.grid]

    @cached_property
    def datasets(self) -> list[Dataset]:
        """The given grids' first, then their siblings'."""
        if self.path is not None:
            return [self._stored(self.path)]
        grids = [load_grid(source) for source in self.sources]
        self.notes = [note for grid in grids for note in grid.notes_on_unused]
        grids += [sibling for grid in grids for sibling in islice(_solvable_siblings(grid), self.siblings)]
        return [cached(grid, self.recipe) for grid in grids]

    def _stored(self, path: str) -> Dataset:
        dataset = open_unchanged(path, self.recipe)
        require(not self.siblings, "siblings need a grid, not a stored dataset.")
        if self.grid is not None:
            is_same = [load_grid(source).signature for source in self.sources] == [dataset.grid.signature]
            require(is_same, f"{path} holds {dataset.grid.name}, not {self.grid}. Give either a grid or a path.")
        return dataset

    def prepare_data(self) -> None:
        _ = self.datasets

    def record(self) -> dict[str, Any]:
        """What a checkpoint needs to make the same data again, with the grids that have no name inside it."""
        sources = [None] if self.path is not None else self.sources
        grids = [
            source if is_grid_name(source) else torch.frombuffer(bytearray(dataset.grid.to_bytes()), dtype=torch.uint8)
            for source, dataset in zip(sources, self.datasets, strict=False)
        ]
        settings = {"batch_size": self._batch_size, "siblings": self.siblings, **self.datasets[0].recipe.plain()}
        names = [dataset.grid.name for dataset in self.datasets[: len(sources)]]
        path = self.path and str(Path(self.path).resolve())
        return {"grids": grids, "grid_names": names, "data": settings, "data_path": path}

    def transfer_batch_to_device(self, batch: GridBatch, device: torch.device, dataloader_idx: int) -> GridBatch:
        """Batches are made on their device."""
        return batch

    def train_dataloader(self) -> Batches:
        trainer = self.trainer
        batches = self._batches("train")
        seed = torch.initial_seed() % 2**32
        seed = trainer.strategy.broadcast(seed) if trainer else seed
        batches.repeats = self.batch_factor
        batches.seeds = partial(self._seeds, seed)
        return batches

    def _seeds(self, seed: int) -> list[int]:
        """By the epoch while a trainer fits, so that a resumed run goes on alike."""
        if self.trainer and self.trainer.state.status == "running":
            return [seed, self.trainer.current_epoch]
        self._passes += 1
        return [seed, self._passes - 1]

    def example(self, device: torch.device) -> GridBatch:
        """Two scenarios of the first grid."""
        dataset = self.datasets[0]
        return GridBatch.of(tensors_of(dataset.grid, device), max(dataset.splits.values(), key=len)[:2])

    def val_dataloader(self) -> Batches:
        return self._batches("val")

    def test_dataloader(self) -> Batches:
        return self._batches("test")

    def predict_dataloader(self) -> Batches:
        """The whole test set in every process, so that the first can write it in order."""
        return Batches(self.test_dataloader().readers)

    def _get_device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    def _batches(self, split: str) -> Batches:
        trainer, device = self.trainer, self._get_device()
        # On a GPU every split has the same batch size, so that one compiled block serves them all.
        larger = _CPU_EVALUATION_FACTOR if split != "train" and device.type == "cpu" else 1
        require(
            len(self.datasets[0].splits[split]),
            f"{self.path} has too few load scenarios to keep some apart for {split}: training needs at least three. "
            "`gridgnn evaluate --data` takes the folder as it is.",
        )
        size = sum(dataset.splits[split].nbytes for dataset in self.datasets)
        resident = device.type == "cuda" and size < torch.cuda.mem_get_info(device)[0] / 4
        readers = [
            SplitReader(
                dataset.splits[split], tensors_of(dataset.grid, device), larger * self._size(dataset.grid), resident
            )
            for dataset in self.datasets
        ]
        return Batches(readers, trainer.global_rank, trainer.world_size) if trainer else Batches(readers)

    def _size(self, grid: Grid) -> int:
        if self._batch_size is not None:
            return self._batch_size
        cpu_size = min(64, max(16, _CPU_BATCH_ROWS // len(grid.nodes) // 16 * 16))
        return self.batch_factor * cpu_size


def _solvable_siblings(grid: Grid) -> Iterator[Grid]:
    solvable = with_solvable_dispatch(grid)
    for seed in range(1000):
        if stored_solution(sibling := perturbed(solvable, seed)) is not None:
            yield sibling
