"""Batches as rows of stored arrays: nothing is collated, and no Python runs per scenario."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from gridgnn.datasets.store import Split
from gridgnn.models.batch import GridBatch
from gridgnn.models.grid_tensors import GridTensors


@dataclass
class SplitReader:
    """One split of one grid. If `resident`, it is copied to the device of its tensors once and indexed there."""

    split: Split
    tensors: GridTensors
    batch_size: int
    resident: bool = False
    _resident: dict[str, Tensor] = field(default_factory=dict)

    def batch(self, rows: Array) -> GridBatch:
        if not self.resident:
            return GridBatch.of(self.tensors, self.split[rows])
        if not self._resident:
            with torch.inference_mode(False):
                self._resident = {k: torch.from_numpy(v).to(self.tensors.device) for k, v in self.split[:].items()}
        index = torch.from_numpy(rows).to(self.tensors.device, non_blocking=True)
        return GridBatch.of(
            self.tensors, {name: tensor.index_select(-1, index) for name, tensor in self._resident.items()}
        )


@dataclass
class Batches:
    """One process's share of every step. Together the processes see each scenario `repeats` times.

    With `seeds`, each pass shuffles the scenarios and takes the grids in random turns.
    """

    readers: list[SplitReader]
    rank: int = 0
    processes: int = 1
    seeds: Callable[[], list[int]] | None = None
    repeats: int = 1

    @property
    def dataset(self) -> range:
        """Lightning's `Tuner` stops at a batch of this length."""
        return range(max(len(reader.split) for reader in self.readers))

    def _steps(self, reader: SplitReader) -> int:
        return -(-len(reader.split) // (reader.batch_size * self.processes))

    def __len__(self) -> int:
        return self.repeats * sum(map(self._steps, self.readers))

    def __iter__(self) -> Iterator[GridBatch]:
        order = np.random.default_rng(self.seeds()).permutation if self.seeds else np.arange
        for _ in range(self.repeats):
            yield from self._iterate_once(order)

    def _iterate_once(self, order: Callable[[int], Array]) -> Iterator[GridBatch]:
        steps = [
            (reader, rows)
            for reader in self.readers
            for rows in np.array_split(order(len(reader.split)), self._steps(reader))
        ]
        for step in order(len(steps)):
            reader, rows = steps[step]
            share = np.array_split(rows, self.processes)[self.rank]
            # Every process must take every step. One that has no scenario left takes one that does not count.
            batch = reader.batch(share if len(share) else rows[:1])
            batch.counted = len(share) > 0
            yield batch
