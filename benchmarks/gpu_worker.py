"""One measurement of `benchmarks.gpu`, in a process of its own. It also runs on the baseline commit's code.

It prints `ready` after its warm-up, waits for a line on standard input, measures, and prints its result as JSON.
"""

import argparse
import json
import time
import warnings
from typing import Any

import lightning
import numpy as np
import torch

import gridgnn
from gridgnn.datasets.labels import scenarios_of
from gridgnn.datasets.store import Dataset
from gridgnn.models.predictor import Predictor

WARM_UP_STEPS = 24  # SOAP renews its bases in each of the first 20
PREDICTION_SECONDS = 1.5


def read_clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def wait_for_start_signal() -> None:
    print("ready", flush=True)
    input()


class StepTimer(lightning.Callback):
    """Times the warm-up, the steps of the first epoch, and the whole run with its validation."""

    def __init__(self) -> None:
        self.result: dict[str, float] = {}
        self.start = read_clock()

    def on_train_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        self.last_timed_step = min(trainer.estimated_stepping_batches, trainer.num_training_batches)

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        if trainer.global_step == WARM_UP_STEPS:
            self.result["warm_up_seconds"] = read_clock() - self.start
            wait_for_start_signal()
            self.start = read_clock()
        if trainer.global_step == self.last_timed_step:
            self.result["step_seconds"] = (read_clock() - self.start) / (trainer.global_step - WARM_UP_STEPS)

    def on_train_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        self.result |= {"run_seconds": read_clock() - self.start, "steps": trainer.global_step}


def measure_training(options: argparse.Namespace) -> dict[str, float]:
    """Train for `steps` without validation or, without `steps`, for the four epochs of the configs, and test."""
    module = getattr(gridgnn, options.model)(**{"compile_step": True} if options.compile else {})
    data = gridgnn.GridDataModule(path=options.dataset, batch_size=options.batch_size)
    timer = StepTimer()
    budget = {"max_steps": options.steps, "limit_val_batches": 0} if options.steps else {"max_epochs": 4}
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        devices=1, gradient_clip_val=1.0, num_sanity_val_steps=0, callbacks=[timer], **budget, **quiet
    )
    trainer.fit(module, datamodule=data)
    timer.result["batch_size"] = data.batch_size
    if not options.steps:
        trainer.test(module, datamodule=data, verbose=False)
        timer.result["mismatch_mva"] = module.last_errors["mismatch_mva"]
    return timer.result


def measure_prediction(options: argparse.Namespace) -> dict[str, float]:
    """From NumPy arrays to NumPy arrays, as `solve` calls a model."""
    dataset = Dataset(options.dataset)
    split = dataset.splits["train"]
    scenarios = scenarios_of(split[np.arange(options.batch_size) % len(split)])
    start = read_clock()
    if options.compile:
        from gridgnn.models.execution import executor

        executor.MIN_PREDICTIONS_TO_COMPILE = 0
    predict = Predictor.of(options.model.removesuffix("GNN").lower() + "-general", dataset.grid, None, 16)
    predict(scenarios)
    warm_up_seconds = read_clock() - start
    wait_for_start_signal()
    durations: list[float] = []
    while sum(durations) < PREDICTION_SECONDS:
        start = read_clock()
        predict(scenarios)
        durations.append(read_clock() - start)
    return {"warm_up_seconds": warm_up_seconds, "scenario_seconds": float(np.median(durations)) / options.batch_size}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["train", "predict"])
    parser.add_argument("model")
    parser.add_argument("dataset")
    parser.add_argument("--batch_size", type=int)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--compile", action="store_true", help="compile however little work there is")
    options = parser.parse_args()
    warnings.filterwarnings("error", "The compiled step failed")  # or eager timings would pass for compiled ones
    lightning.seed_everything(0, verbose=False)
    print(json.dumps(measure_training(options) if options.task == "train" else measure_prediction(options)), flush=True)


if __name__ == "__main__":
    main()
