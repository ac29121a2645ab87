"""Training steps against the plain ways of writing the same models."""

import logging
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle, product

import lightning
import torch
from torch import Tensor, nn
from torch_geometric.loader import DataLoader

import gridgnn
from benchmarks.measuring import Cost, Row, cost_of, costs_in_turn
from benchmarks.plain_pyg import PlainFeedback, as_data_objects
from gridgnn.datasets.recipe import WIDE

BATCH = 64
SCHEDULE_PERIOD = 12  # steps, after which the numbers of passes without a gradient repeat


def steps_of(
    model: nn.Module, loss: Callable[..., Tensor], batches: Iterable[object], steps: int
) -> Callable[[], None]:
    """So many training steps, with loading and the optimiser."""
    optimiser = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    stream = (batch for _ in cycle([0]) for batch in batches)

    def train() -> None:
        for _ in range(steps):
            optimiser.zero_grad()
            loss(next(stream)).backward()
            optimiser.step()

    return train


class ThreadSwitcher(lightning.Callback):
    """Alternates between one and two threads, and times each period of the training schedule."""

    def __init__(self) -> None:
        self.step_seconds: dict[int, list[float]] = {1: [], 2: []}
        self.start = time.perf_counter()
        torch.set_num_threads(1)

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: object) -> None:
        if trainer.global_step % SCHEDULE_PERIOD == 0:
            thread_count = torch.get_num_threads()
            self.step_seconds[thread_count].append((time.perf_counter() - self.start) / SCHEDULE_PERIOD)
            torch.set_num_threads(3 - thread_count)
            self.start = time.perf_counter()


def compare_threads(model: str, grid: str, batch_size: int, period_count: int) -> Row:
    """Time whole steps under Lightning, with loading, clipping and SOAP, in `period_count` periods for each side."""
    data = gridgnn.GridDataModule(grid, samples=SCHEDULE_PERIOD * batch_size, batch_size=batch_size, **WIDE)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options = {"max_steps": 2 * period_count * SCHEDULE_PERIOD, "gradient_clip_val": 1.0, "limit_val_batches": 0}
    switcher = ThreadSwitcher()
    lightning.Trainer(accelerator="cpu", callbacks=[switcher], **options, **quiet).fit(getattr(gridgnn, model)(), data)
    one, two = switcher.step_seconds.values()
    note = f"ratio of the medians: {statistics.median(one) / statistics.median(two):.2f}"
    work = f"A step of `{model}`, {grid}, batch {batch_size}"
    return Row(work, 2, Cost(min(two)), "one thread", Cost(min(one)), 1.4, note)


def rows(quick: bool) -> Iterator[Row]:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    if quick:
        yield compare_threads("ConsensusGNN", "case14", 4, period_count=1)
    else:
        for model, batch_size in product(("ConsensusGNN", "RationalGNN"), (BATCH, 16)):
            yield compare_threads(model, "case118", batch_size, period_count=20)
    grid, steps = ("case14", 1) if quick else ("case118", 8)
    batches = gridgnn.GridDataModule(grid, samples=8 * BATCH, batch_size=BATCH, **WIDE).train_dataloader()
    consensus = gridgnn.ConsensusGNN()
    rational = gridgnn.RationalGNN()
    unrolled = gridgnn.RationalGNN(gradient="unrolled")
    graphs = [graph for batch in batches for graph in as_data_objects(batch)]
    plain = PlainFeedback(*(consensus.hparams[name] for name in ("width", "layers", "training_passes")))
    for threads in (1,) if quick else (1, 2):
        torch.set_num_threads(threads)
        ours_steps = steps_of(consensus, consensus.training_loss, batches, steps)
        plain_steps = steps_of(plain, plain.loss, DataLoader(graphs, BATCH, shuffle=True), steps)
        ours, peer = (cost.per(steps * BATCH) for cost in costs_in_turn([ours_steps, plain_steps], 0 if quick else 6))
        yield Row(f"Training `ConsensusGNN`, {grid}", threads, ours, "the plain way", peer, 3)
        ours = cost_of(steps_of(rational, rational.training_loss, batches, steps)).per(steps * BATCH)
        peer = cost_of(steps_of(unrolled, unrolled.training_loss, batches, 1)).per(BATCH)
        yield Row(f"Training `RationalGNN`, {grid}", threads, ours, "unrolled CG", peer, 10)
