"""`predict`'s CSV file."""

import glob
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightning.pytorch import Callback, LightningModule, Trainer

from gridgnn.grid.contingencies import Contingencies
from gridgnn.models.accuracy import wrapped
from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.staging import staged_result
from gridgnn.tables import CsvText, csv_writer


class PredictionWriter(Callback):
    """A row per test scenario and bus, under the grid's own indices. A bus without supply has empty voltages."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._files = ExitStack()
        self._written = 0

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            names = (f"predictions{f'_{number}' if number > 1 else ''}.csv" for number in count(1))
            self.path = self.path or next(
                p for name in names if not (p := Path(trainer.default_root_dir) / name).exists()
            )
            path = self.path.absolute()
            stage = self._files.enter_context(staged_result(path.parent, path.name, [glob.escape(path.name)]))
            self._append = self._files.enter_context(csv_writer(stage / path.name))

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Voltages, batch: GridBatch, *_: Any, **__: Any
    ) -> None:
        if not trainer.is_global_zero:
            return
        grid, scenarios = batch.tensors.grid, batch.num_scenarios
        buses = grid.buses
        supplied = batch.node_mask.cpu().numpy()[grid.buses.node] & (grid.buses.node >= 0)[:, None]
        failures = batch.arrays("failed", "failed_unit", "further_units", "failed_bus")
        outages = Contingencies.of_failures(grid, failures).names(grid)
        numbers = batch.own_number.cpu().numpy() if "own_number" in batch else self._written + np.arange(scenarios)
        table = {
            "grid": grid.name,
            "scenario": np.repeat(numbers, len(buses)),
            "outages": np.repeat(outages, len(buses)),
            "bus": np.tile(buses.index, scenarios),
        }
        for prefix, (vm, va) in (("", outputs), ("true_", batch.labels())):
            for name, values in (("vm_pu", vm), ("va_degree", wrapped(va).rad2deg())):
                table[prefix + name] = np.where(supplied, values.cpu().numpy()[buses.node], np.nan).T.ravel()
        self._append(CsvText.of(pd.DataFrame(table)))
        self._written += scenarios

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._files.close()
        if trainer.is_global_zero:
            print(f"Wrote {self._written:,} scenarios to {self.path}")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._files.__exit__(type(exception), exception, None)
