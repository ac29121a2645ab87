"""Options, training and output that the experiments share."""

import argparse
import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning
import pandas as pd
import torch

import gridgnn
from gridgnn.reports.plots import Plot, drawn, style

# The direct models as the two methods describe them, around a classical first guess.
SINGLE_READ_OUT = {"feedback": False, "start": "intact", "width": 32, "mismatch_weight": 0.0, "learning_rate": 5e-3}
COMPARED_SCENARIOS = 1500
QUICK_DIVISOR = 25  # of the steps: what is left still shows the largest differences


@dataclass(frozen=True)
class Experiment:
    folder: Path
    quick: bool

    @staticmethod
    def parser(name: str, description: str | None) -> argparse.ArgumentParser:
        parser = argparse.ArgumentParser(prog=f"python -m experiments.{name}", description=description)
        parser.add_argument("--quick", action="store_true", help="one seed at tiny sizes")
        parser.add_argument("--out", type=Path, default=Path("results"))
        return parser

    @classmethod
    def from_arguments(cls, name: str, description: str | None) -> Experiment:
        return cls.of(name, cls.parser(name, description).parse_args())

    @classmethod
    def of(cls, name: str, options: argparse.Namespace) -> Experiment:
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module="lightning")
        folder = options.out / (name + "_quick" * options.quick)
        folder.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        return cls(folder, options.quick)

    @property
    def seeds(self) -> range:
        return range(1, 2 if self.quick else 4)

    def train(
        self,
        name: str,
        make: Callable[[], lightning.LightningModule],
        grid: str,
        steps: int,
        batch: int = 64,
        recipe: dict[str, Any] | None = None,
    ) -> list[Path]:
        """One run folder per seed, with the weights after so many batches."""
        folders = [self.folder / grid / name / f"run_{seed}" for seed in self.seeds]
        for seed, folder in zip(self.seeds, folders, strict=True):
            lightning.seed_everything(seed, verbose=False)
            trainer = lightning.Trainer(
                max_steps=steps // QUICK_DIVISOR if self.quick else steps,
                gradient_clip_val=1.0,
                limit_val_batches=0,
                devices=1,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
            data = gridgnn.GridDataModule(grid, batch_size=batch, samples=640 if self.quick else None, **recipe or {})
            trainer.fit(make(), data)
            trainer.save_checkpoint(folder / "best.ckpt", weights_only=False)
            print(f"Trained {name} on {grid} with seed {seed}", flush=True)
        return folders

    def evaluate(self, runs: list[Path], grid: str) -> dict[str, pd.DataFrame]:
        evaluation = gridgnn.evaluate(runs, grid, self.folder / grid / "report", samples=60 if self.quick else None)
        print(evaluation)
        return evaluation.tables

    def compare(self, name: str, runs: list[Path], grid: str, **options: Any) -> None:
        """A report, and from it the mismatch by number of outages and the paired differences."""
        samples = 60 if self.quick else COMPARED_SCENARIOS
        tables = gridgnn.evaluate(runs, grid, self.folder / name / "report", samples, **options).tables
        errors = tables["breakdowns"].query("breakdown == 'outages' and quantity == 'mismatch_mva'")
        overall = tables["models"].set_index("model")[["mismatch_mva", "mismatch_mva_interval", "flow_error_mva"]]
        self.table(f"{name}_mismatch_mva", overall.join(errors.pivot(index="model", columns="group", values="mean")))
        differences = tables["differences"].query("quantity == 'mismatch_mva'").drop(columns="quantity")
        self.table(f"{name}_differences", differences)

    def table(self, name: str, table: pd.DataFrame) -> None:
        table.to_csv(self.folder / f"{name}.csv")
        print(f"\n{name}\n{table.to_string(float_format=lambda value: f'{value:.4g}')}", flush=True)

    def plot(self, name: str, table: pd.DataFrame, xlabel: str, ylabel: str, log: str = "") -> None:
        """A line per column, against the index."""
        with drawn(plot := Plot(name, ""), xlabel, ylabel, log) as axes:
            for number, column in enumerate(table):
                look = style(number) | {"markevery": max(len(table) // 10, 1), "label": str(column)}
                axes.plot(table.index, table[column], **look, linestyle="-" if number < 7 else "--")
        (self.folder / f"{name}.svg").write_bytes(plot.svg)


def both_directions(ends: torch.Tensor) -> torch.Tensor:
    return torch.cat([ends, ends.flip(0)], dim=1)


def dense_laplacian(edge_index: torch.Tensor, weight: torch.Tensor | None = None) -> torch.Tensor:
    nodes = int(edge_index.max()) + 1
    weight = torch.ones(edge_index.shape[1]) if weight is None else weight
    adjacency = torch.zeros(nodes, nodes).double().index_put_(tuple(edge_index), weight.double(), accumulate=True)
    return adjacency.sum(1).diag() - adjacency


def saved_megabytes(forward: Callable[[], torch.Tensor]) -> float:
    """What autograd holds for the backward pass, which is what makes a training step's peak."""
    storages: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        forward()
    return sum(storage.nbytes() for storage in storages.values()) / 1e6
