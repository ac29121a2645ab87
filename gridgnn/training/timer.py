"""`max_time` without a broadcast, and so a host synchronization, at every step."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.strategies import ParallelStrategy

MAX_BATCHES_BETWEEN_BROADCASTS = 500
_MAX_PROGRESS_BETWEEN_BROADCASTS = 0.05  # bounds the overrun if batches become slower


class SynchronizedTimer(Timer):
    """A `Timer` for several ranks that broadcasts rank 0's clock at intervals, and extrapolates it in between.

    Progress is the elapsed fraction of the time limit. Every decision depends only on broadcast values and on batch
    counts, so all ranks compute the same progress and stop at the same step.

    Args:
        timer: The timer to replace. Its limit, interval and elapsed time carry over.
    """

    def __init__(self, timer: Timer) -> None:
        vars(self).update(vars(timer))
        self._progress = 0.0  # at the last broadcast
        self._progress_per_batch = 0.0
        self._batches_since_broadcast = 0
        self._batch_count = 0
        self._broadcast_interval = 1.0

    @property
    def state_key(self) -> str:
        """`Timer`'s key, so that a checkpoint resumes with any number of ranks."""
        return Timer.__qualname__

    def estimate_progress(self) -> float:
        return self._progress + self._batches_since_broadcast * self._progress_per_batch

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._synchronize(trainer)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._batch_count += 1
        self._batches_since_broadcast += 1
        if self._batches_since_broadcast >= self._broadcast_interval and not trainer.should_stop:
            self._synchronize(trainer)
            if self._progress >= 1:
                super().on_train_batch_end(trainer, *args, **kwargs)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Synchronize before and after validation, whose duration must not count towards the time per batch."""
        super().on_validation_start(trainer, pl_module)
        self._synchronize(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        self._synchronize(trainer)

    def _synchronize(self, trainer: Trainer) -> None:
        progress = _broadcast_progress(trainer, self)
        if self._batches_since_broadcast:
            self._progress_per_batch = (progress - self._progress) / self._batches_since_broadcast
        self._progress = progress
        self._batches_since_broadcast = 0
        # At most doubling at the start, where the time per batch is uncertain, and halving towards the limit.
        self._broadcast_interval = min(self._batch_count, MAX_BATCHES_BETWEEN_BROADCASTS)
        if self._progress_per_batch > 0:
            allowed_progress = min(_MAX_PROGRESS_BETWEEN_BROADCASTS, (1 - progress) / 2)
            self._broadcast_interval = min(self._broadcast_interval, allowed_progress / self._progress_per_batch)


def synchronize_timer(trainer: Trainer) -> None:
    """Replace the `Timer` of a trainer with a parallel strategy. A single-device strategy broadcasts nothing."""
    timer = _find_timer(trainer)
    if isinstance(trainer.strategy, ParallelStrategy) and type(timer) is Timer:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        callbacks[callbacks.index(timer)] = SynchronizedTimer(timer)


def get_time_progress(trainer: Trainer) -> float | None:
    """Return the elapsed fraction of the time limit, which is equal on all ranks, or None without a limit."""
    timer = _find_timer(trainer)
    if timer is None:
        return None
    if isinstance(timer, SynchronizedTimer) and timer.start_time() is not None:
        return timer.estimate_progress()
    return _broadcast_progress(trainer, timer)


def get_time_limit_seconds(trainer: Trainer) -> float | None:
    timer = _find_timer(trainer)
    return None if timer is None else timer.time_elapsed() + timer.time_remaining()


def _broadcast_progress(trainer: Trainer, timer: Any) -> float:
    elapsed_seconds = timer.time_elapsed()
    remaining_seconds = timer.time_remaining()
    progress = elapsed_seconds / (elapsed_seconds + remaining_seconds) if remaining_seconds > 0 else 1.0
    return trainer.strategy.broadcast(progress)


def _find_timer(trainer: Trainer) -> Any:
    """Return the first `Timer` callback that has a limit, or None."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, Timer) and callback.time_remaining() is not None:
            return callback
    return None
