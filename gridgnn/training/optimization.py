"""The default schedule of the learning rate, and what `--optimizer` and `--lr_scheduler` put in its place."""

from dataclasses import dataclass
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import instantiate_class
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gridgnn.errors import SettingError, require
from gridgnn.models.execution.weights import list_trainable
from gridgnn.models.own import plain_items
from gridgnn.training.timer import get_time_progress, synchronize_timer

WARM_UP = 0.03
Interval = Literal["epoch", "step"]


class WarmUpAndDecay(LRScheduler):
    """Rises for 3 % of a run, and then falls to zero at its end, be that in steps or in time.

    It follows the trainer and the module's `learning_rate`, and so has no state: a resumed run may change either.
    """

    def __init__(self, optimizer: Optimizer, module: Any, trainer: Trainer) -> None:
        self.module, self.trainer, self.first_rate = module, trainer, module.learning_rate
        self._limits: tuple[float | None, ...] = ()
        self._total_steps: float = 0
        synchronize_timer(trainer)
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        progress = self._get_progress()
        factor = max(min(progress / WARM_UP + 0.01, 1 - progress), 1e-3) * self.module.learning_rate / self.first_rate
        return [peak * factor for peak in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def _get_progress(self) -> float:
        """Return the completed fraction of the run, by the step limit or the time limit, whichever is closer."""
        steps = self._get_total_steps()
        progress = (self.trainer.global_step + 0.5) / steps if steps > 0 else 0.0
        if (time_progress := get_time_progress(self.trainer)) is not None:
            return max(progress, time_progress)
        require(steps > 0 and steps != float("inf"), "Training needs an end: give max_epochs, max_steps or max_time.")
        return progress

    def _get_total_steps(self) -> float:
        """Return `trainer.estimated_stepping_batches`, which is slow, and so is cached until its inputs change."""
        trainer = self.trainer
        limits = trainer.max_epochs, trainer.max_steps, trainer.accumulate_grad_batches, trainer.num_training_batches
        if limits != self._limits:
            self._limits = limits
            self._total_steps = trainer.estimated_stepping_batches
        return self._total_steps


@dataclass(frozen=True)
class Optimization:
    """The command line's choices, each as `class_path` and `init_args`."""

    optimizer: dict[str, Any] | None = None
    lr_scheduler: dict[str, Any] | None = None
    lr_scheduler_interval: Interval = "epoch"

    @property
    def is_given(self) -> bool:
        return bool(self.optimizer or self.lr_scheduler)

    def plain(self) -> dict[str, Any]:
        """As a checkpoint holds it: without the options that are objects."""
        choices = {"optimizer": self.optimizer, "lr_scheduler": self.lr_scheduler}
        kept = {
            name: own and own | {"init_args": plain_items(own.get("init_args", {}))} for name, own in choices.items()
        }
        return kept | {"lr_scheduler_interval": self.lr_scheduler_interval}

    def configured(self, module: LightningModule, default: Optimizer) -> Any:
        """As in Lightning, an optimiser without a scheduler keeps its rate."""
        parameters = list_trainable(module)
        optimizer = default if self.optimizer is None else _made(parameters, self.optimizer)
        if self.lr_scheduler is None:
            return optimizer
        scheduler = _made(optimizer, self.lr_scheduler)
        timing = {"interval": self.lr_scheduler_interval, "monitor": getattr(scheduler, "monitor", None)}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **timing}}


def _made(first_argument: Any, choice: dict[str, Any]) -> Any:
    try:
        return instantiate_class(first_argument, choice)
    except (ValueError, TypeError) as error:
        raise SettingError(f"{choice['class_path']}: {error}") from error
