"""What a checkpoint says of the trainer that made it."""

from typing import Any

from lightning.pytorch import Trainer, callbacks

from gridgnn.models.own import class_path, kept_options, plain_items
from gridgnn.training.optimization import Optimization, WarmUpAndDecay
from gridgnn.training.slurm import SlurmJob
from gridgnn.training.timer import get_time_limit_seconds
from gridgnn.training.watch import StopOnNaN

# Those that can change the weights, or which of them are kept.
TRAINER_OPTIONS = (
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "accumulate_grad_batches",
    "precision",
    "limit_train_batches",
    "limit_val_batches",
    "overfit_batches",
    "val_check_interval",
    "check_val_every_n_epoch",
    "min_epochs",
    "min_steps",
)
_ONLOOKERS = (
    callbacks.Checkpoint,
    callbacks.DeviceStatsMonitor,
    callbacks.LearningRateMonitor,
    callbacks.ModelSummary,
    callbacks.ProgressBar,
    callbacks.Timer,
    SlurmJob,
    StopOnNaN,
)
_NO_SETTINGS = ("last_epoch", "verbose", "fused", "foreach", "capturable", "differentiable")


def budget(trainer: Trainer) -> dict[str, Any]:
    seconds = get_time_limit_seconds(trainer)
    return {"max_epochs": trainer.max_epochs, "max_steps": trainer.max_steps, "seconds": seconds and round(seconds)}


def trainer_settings(trainer: Trainer, chosen: Optimization) -> dict[str, Any]:
    """With the optimiser and the scheduler in use, whoever configured them."""
    settings = {name: getattr(trainer, name) for name in TRAINER_OPTIONS} | {"processes": trainer.world_size}
    settings["gradient_clip_algorithm"] = getattr(trainer.gradient_clip_algorithm, "value", "norm")
    is_default = any(isinstance(config.scheduler, WarmUpAndDecay) for config in trainer.lr_scheduler_configs)
    for optimizer in trainer.optimizers[:1]:
        settings |= _described("optimizer", optimizer, {} if is_default else optimizer.defaults)
    settings["lr_scheduler"] = None
    for config in trainer.lr_scheduler_configs[:1]:
        options = kept_options(config.scheduler) | (chosen.lr_scheduler or {}).get("init_args", {})
        settings |= _described("lr_scheduler", config.scheduler, options) | {"lr_scheduler_interval": config.interval}
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if not isinstance(callback, _ONLOOKERS):
            settings |= _described(type(callback).__name__, callback, kept_options(callback))
    return plain_items(settings)


def _described(name: str, instance: object, options: dict[str, Any]) -> dict[str, Any]:
    own = {f"{name}.{option}": value for option, value in options.items() if option not in _NO_SETTINGS}
    return {name: class_path(type(instance))} | own
