"""Run folders and their checkpoints."""

import math
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer, callbacks
from lightning.pytorch.plugins import TorchCheckpointIO

from gridgnn.files import staged_file, writable_folder
from gridgnn.models.checkpoint import run_folders


def new_run_folder(root: Path) -> Path:
    """The next `run_N` under the root. Two runs that start together get different ones."""
    numbers = count(max(run_folders(writable_folder(root)), default=0) + 1)
    while True:
        with suppress(FileExistsError):
            (folder := root / f"run_{next(numbers)}").mkdir()
            return folder


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes that a kill cannot tear, and reads that run no code."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with staged_file(Path(path)) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return torch.load(path, map_location="cpu", weights_only=True)


class BestAndLast(callbacks.Checkpoint):
    """Keeps `best.ckpt`, by validation loss, and `last.ckpt`, to resume from. Every run ends with both."""

    def __init__(self, folder: Path, resumed_from: Path | None = None) -> None:
        self.folder, self.resumed_from, self.best_loss = folder, resumed_from, math.inf

    @property
    def best(self) -> Path:
        return self.folder / "best.ckpt"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.folder = trainer.strategy.broadcast(self.folder)

    def state_dict(self) -> dict[str, Any]:
        return {"best_loss": self.best_loss}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_loss = state_dict["best_loss"]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A resumed run starts with the best checkpoint of the run that it continues."""
        if self.resumed_from is not None and trainer.is_global_zero:
            earlier = self.resumed_from.with_name(self.best.name)
            for name, source in (
                (self.best.name, earlier if earlier.is_file() else self.resumed_from),
                ("last.ckpt", self.resumed_from),
            ):
                with staged_file(self.folder / name) as partial:
                    shutil.copyfile(source, partial)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # so that the last weights are validated, even within an epoch

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loss = float(trainer.callback_metrics.get("val/loss", math.nan))
        if trainer.state.fn == "fit" and not trainer.sanity_checking and loss < self.best_loss:
            self.best_loss = loss
            trainer.save_checkpoint(self.best, weights_only=False)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.save_checkpoint(self.folder / "last.ckpt", weights_only=False)
        if self.best_loss == math.inf:
            trainer.save_checkpoint(self.best, weights_only=False)
