"""`fit` on two DDP processes against one, each with one thread: the training steps alone, and the whole command."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.measuring import Cost, Row, process_cost

SAMPLES = 50_000


def _costs(model: str, *options: object) -> tuple[Cost, Cost]:
    """Per training sample, and of the whole process."""
    sizes = "--data.samples", SAMPLES, "--data.val_samples", 500, "--data.test_samples", 300, "--trainer.max_epochs", 1
    with tempfile.TemporaryDirectory() as folder:
        fit = "-m", "gridgnn", "fit", "--model", model, *sizes, "--trainer.default_root_dir", folder
        whole = process_cost(*fit, *options, threads=1)
        events = EventAccumulator(str(Path(folder) / "run_1")).Reload()
    return Cost(1 / events.Scalars("train/samples_per_second")[-1].value), whole


def rows(quick: bool) -> Iterator[Row]:
    for model in () if quick else ("ConsensusGNN", "RefinerGNN"):
        steps_of_two, whole_of_two = _costs(model, "--trainer.devices", 2, "--trainer.strategy", "ddp")
        steps_of_one, whole_of_one = _costs(model)
        work = f"`{model}` on two processes"
        yield Row(f"{work}, per training sample", 2, steps_of_two, "one process", steps_of_one, 1.7)
        yield Row(f"{work}, `fit` with an epoch of {SAMPLES:,}", 2, whole_of_two, "one process", whole_of_one)
