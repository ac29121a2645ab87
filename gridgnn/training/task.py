"""What every LightningModule here does: optimise a network, measure it, and describe it in its checkpoints."""

import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from gridgnn.errors import ModelError, require, require_positive
from gridgnn.models import Checkpoint
from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.models.checkpoint import FORMAT_VERSION, StorableModel, network_weights
from gridgnn.models.execution import Executor
from gridgnn.models.execution.weights import list_trainable
from gridgnn.models.hyperparameters import hyperparameters
from gridgnn.models.own import (
    NetworkSource,
    class_path,
    default_options,
    describe,
    first_difference,
    kept_options,
    naming_failures_of,
    own_descriptions,
    plain_items,
    renamed_for,
    signature_of,
)
from gridgnn.training.data import GridDataModule
from gridgnn.training.metrics import OutageErrors
from gridgnn.training.optimization import Optimization, WarmUpAndDecay
from gridgnn.training.record import budget, trainer_settings
from gridgnn.training.timer import get_time_limit_seconds, synchronize_timer
from gridgnn.training.watch import STEPS_BETWEEN_CHECKS, StopOnNaN

OWN_MODULE_OPTIONS = {"CustomGNN": "network", "FeedbackGNN": "block"}  # where these take a module of the user's
_STEPS_PER_SECOND = 5  # of `max_time`, counted so low that compiling takes a small part of a timed run
_OTHER_DATA: dict[str, Any] = {"grids": [], "grid_names": [], "data": {}, "data_path": None}


class PowerFlowTask(LightningModule):
    """The base of all models. To change the loss, override `scenario_error`. `hparams` holds the model's options."""

    def __init__(
        self, network: StorableModel, learning_rate: float, pretrained: str | None, settings: dict[str, Any]
    ) -> None:
        super().__init__()
        require_positive(learning_rate=learning_rate)
        self.network = network
        self.hparams.update(settings | {"learning_rate": learning_rate})
        self.optimization = Optimization()
        self.pretrained = pretrained
        if pretrained is not None:
            self._start_from(Checkpoint.open(pretrained, self._own_source()))
        self._executor: Executor | None = None
        self._tried_on: set[str] = set()  # signatures of grids
        self.errors = OutageErrors()
        self.last_errors: dict[str, float] = {}
        self._samples, self._since = 0, 0.0

    @property
    def executor(self) -> Executor:
        """Runs `network` as `compile_step` asks."""
        if self._executor is None or self._executor.model is not self.network:
            self._executor = Executor(self.network, self.hparams.get("compile_step"))
        return self._executor

    @property
    def learning_rate(self) -> float:
        return self.hparams["learning_rate"]

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self.hparams["learning_rate"] = float(rate)

    def _own_source(self) -> NetworkSource:
        """The user's module. With no option of its own, it stands for its class, which takes the stored options."""
        if (module := self.network.own_module) is None:
            return None
        has_defaults = describe(module)["options"].items() <= default_options(type(module)).items()
        return type(module) if has_defaults and describe(module)["options"] else module

    def _start_from(self, checkpoint: Checkpoint) -> None:
        """Take over its weights, and with them its architecture."""
        self.require_own(checkpoint)
        self.network = checkpoint.model.train()
        stored = {name: value for name, value in self.network.settings.items() if name in self.hparams}
        for name in stored.keys() - {"passes"}:
            if not np.array_equal(self.hparams[name], self.options()[name]):
                _require_unchanged(name, stored[name], self.hparams[name])
        self.hparams.update(stored)

    @classmethod
    def options(cls) -> dict[str, Any]:
        """The constructor's, with their defaults."""
        kinds = (
            kind for kind in reversed(cls.__mro__) if issubclass(kind, PowerFlowTask) and kind is not PowerFlowTask
        )
        parameters = (own for kind in kinds for own in signature_of(kind).parameters.values())
        return {own.name: own.default for own in parameters if own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL)}

    @classmethod
    def ancestor(cls) -> type[PowerFlowTask]:
        """gridgnn's own class, of which this one may be a subclass."""
        return next(kind for kind in cls.__mro__ if kind.__module__.startswith("gridgnn."))

    @classmethod
    def require_own(cls, checkpoint: Checkpoint) -> None:
        if (name := checkpoint.record["module"]) not in (cls.ancestor().__name__, cls.__name__):
            raise ModelError(f"{checkpoint.path} holds a {name}, not a {cls.__name__}. Give --model {name}.")

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, network: NetworkSource = None, **settings: Any
    ) -> Self:
        """Any trained model of this class. Unlike Lightning's own, this never imports what a file names."""
        checkpoint = Checkpoint.open(checkpoint_path, network)
        cls.require_own(checkpoint)
        for lightning_option in ("map_location", "weights_only", "strict"):
            settings.pop(lightning_option, None)
        stored = {name: value for name, value in checkpoint.record["module_settings"].items() if name in cls.options()}
        if role := OWN_MODULE_OPTIONS.get(cls.ancestor().__name__):
            stored[role] = checkpoint.model.own_module
        architecture = checkpoint.model.settings
        if "passes" in architecture and "passes" in stored:
            stored["passes"] = architecture["passes"]
        for name in settings.keys() & stored.keys() & {*architecture, "feedback"} - {"passes", role}:
            _require_unchanged(name, stored[name], settings[name])
        module = cls(**stored | settings)
        module._take_weights(checkpoint)
        return module

    def _take_weights(self, checkpoint: Checkpoint) -> None:
        """With all that is known of their training."""
        trained = checkpoint.model
        self.network.load_state_dict(trained.state_dict())
        self.load_state_dict(checkpoint.other_weights, strict=False)
        self.network.train()
        self.network.trained_on = trained.trained_on
        self.network.seen = trained.seen
        self.network.hyperparameters = trained.hyperparameters
        self.pretrained = str(checkpoint.path)

    def forward(self, batch: GridBatch) -> Voltages:
        self._require_our_batch(batch)
        return self.executor.predict(batch) if self.executor.is_accelerated(batch) else self.network(batch)

    def scenario_error(self, batch: GridBatch, voltages: Voltages) -> Tensor:
        """[scenarios], not negative. Both the training loss and the validation loss are made of it."""
        raise NotImplementedError

    def training_loss(self, batch: GridBatch) -> Tensor:
        return self.scenario_error(batch, self(batch)).mean()

    def scenario_loss(self, batch: GridBatch, voltages: Voltages) -> Tensor:
        """[scenarios]. Its mean over the validation set picks the best checkpoint."""
        return self.scenario_error(batch, voltages)

    def log_power_mean(
        self, errors: Tensor | list[Tensor], floor: float, power: float, earlier_weight: float
    ) -> Tensor:
        """Of the errors [iterations, scenarios] after the last iteration and, less and less, after earlier ones.

        They count from `floor`, which keeps the loss above zero, as Lightning's search for a learning rate needs.
        """
        stacked = errors if isinstance(errors, Tensor) else torch.stack(errors)
        means = ((stacked + floor) ** power).mean(1) / floor**power
        # The logarithm's value and gradient for all processes' scenarios together.
        trainer = self._attached_trainer()
        # Gathering is one exchange between them, where Lightning's `reduce` takes two.
        gathered = trainer.strategy.all_gather(means.detach()) if trainer else means.detach()
        overall = gathered.view(-1, len(means)).mean(0)
        weights = earlier_weight ** torch.arange(len(means) - 1, -1, -1, device=means.device)
        return (weights * (overall.log() + (means - means.detach()) / overall)).sum() / (power * weights.sum())

    def _attached_trainer(self) -> Trainer | None:
        with suppress(RuntimeError):
            return self.trainer
        return None

    def _data(self) -> GridDataModule | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, GridDataModule) else None

    def default_optimizer(self) -> torch.optim.Optimizer:
        parameters = list_trainable(self)
        # Lightning cannot clip gradients for a fused optimiser under mixed precision.
        fused = (trainer := self._attached_trainer()) is None or trainer.precision == "32-true"
        return torch.optim.Adam(parameters, self.learning_rate, betas=(0.9, 0.99), fused=fused)

    def choose_optimization(self, chosen: Optimization) -> None:
        """Refuses a choice that would silently override another."""
        is_overridden = type(self).configure_optimizers is not PowerFlowTask.configure_optimizers
        require(
            not (is_overridden and chosen.is_given),
            f"{type(self).__name__} has its own configure_optimizers. Leave out --optimizer and --lr_scheduler.",
        )
        require(
            not chosen.optimizer or self.learning_rate == self.options().get("learning_rate", self.learning_rate),
            "With --optimizer, the rate is --optimizer.lr. Leave out --model.learning_rate.",
        )
        self.optimization = chosen

    def configure_optimizers(self) -> Any:
        has_weights = any(parameter.requires_grad for parameter in self.parameters())
        require(has_weights, "The network has no weights to train. `gridgnn.evaluate` takes it as it is.")
        optimizer = self.default_optimizer()
        trainer = self._attached_trainer()
        if self.optimization.is_given or trainer is None:
            return self.optimization.configured(self, optimizer)
        scheduler = WarmUpAndDecay(optimizer, self, trainer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_callbacks(self) -> list[Callback]:
        has_one = any(isinstance(own, StopOnNaN) for own in self.trainer.callbacks)  # type: ignore[attr-defined]
        return [] if has_one else [StopOnNaN()]

    def setup(self, stage: str) -> None:
        synchronize_timer(self.trainer)
        is_apples = self.trainer.strategy.root_device.type == "mps"
        require(not is_apples, "Apple's GPUs have no float64, which the mismatch needs. Give accelerator='cpu'.")
        if data := self._data():
            self.try_out(data)

    def teardown(self, stage: str) -> None:
        self.executor.release_graphs()

    def try_out(self, data: GridDataModule) -> None:
        """One call of a user's code. It gives lazy layers their weights before the optimiser and DDP see them."""
        name = type(self).__name__
        is_stored = type(self).forward is PowerFlowTask.forward
        require(
            is_stored, f"{name} overrides forward, which no checkpoint would hold. Give CustomGNN a network instead."
        )
        has_own_code = self.network.own_module is not None or type(self) is not self.ancestor()
        if not has_own_code or data.datasets[0].grid.signature in self._tried_on:
            return
        self.to(self.device)  # in `setup`, Lightning already names the device to which it will move the weights
        batch = data.example(self.device)
        modes = [(part, part.training) for part in self.modules()]
        with naming_failures_of(f"On a batch of {batch.tensors.grid.name}, {name}"), torch.no_grad():
            error = self.scenario_error(batch, self.eval().network(batch))
        for part, is_training in modes:
            part.training = is_training
        is_usable = isinstance(error, Tensor) and error.shape == (batch.num_scenarios,) and not (error < 0).any()
        require(is_usable, f"{name}.scenario_error must give a tensor of [scenarios], with no value below zero.")
        self._tried_on.add(data.datasets[0].grid.signature)

    def _require_our_batch(self, batch: object) -> None:
        require(
            isinstance(batch, GridBatch),
            f"{type(self).__name__} takes its batches from a GridDataModule. PowerFlowDataset is for a training loop "
            "of your own, and `gridgnn.evaluate` takes a network that was trained so.",
        )

    def on_fit_start(self) -> None:
        if data := self._data():
            self.network.trained_on = frozenset(dataset.grid.signature for dataset in data.datasets)
            self.network.seen = np.union1d(self.network.seen, data.datasets[0].fingerprints("train", "val"))
        self.network.hyperparameters = hyperparameters(self.record())
        for logger in self.loggers:
            logger.log_hyperparams(self.network.hyperparameters)

    def on_train_start(self) -> None:
        data = self._data()
        remaining_steps = self.trainer.estimated_stepping_batches - self.global_step
        if (seconds := get_time_limit_seconds(self.trainer)) is not None:
            timed_steps = seconds * _STEPS_PER_SECOND
            remaining_steps = timed_steps if remaining_steps < 0 else min(remaining_steps, timed_steps)
        self.executor.planned_steps_per_grid = remaining_steps / (len(data.datasets) if data else 1)

    def on_train_epoch_start(self) -> None:
        self._samples = 0
        self._since = time.perf_counter()

    def training_step(self, batch: GridBatch, batch_idx: int) -> Tensor:
        self._require_our_batch(batch)
        loss = self.training_loss(batch)
        require(loss.requires_grad, "The loss depends on no weight. Does the network detach its output?")
        self._count_step(loss, batch, batch_idx)
        return loss

    @torch.compiler.disable  # which cannot follow `log`
    def _count_step(self, loss: Tensor, batch: GridBatch, batch_idx: int) -> None:
        self._samples += batch.num_scenarios * self.trainer.world_size
        if batch_idx % STEPS_BETWEEN_CHECKS == 0:
            self.log("train/loss", loss, prog_bar=True, batch_size=batch.num_scenarios)

    def on_validation_epoch_start(self) -> None:
        if self._samples:
            self._log_all({"train/samples_per_second": self._samples / (time.perf_counter() - self._since)})

    def validation_step(self, batch: GridBatch, batch_idx: int) -> None:
        self.test_step(batch, batch_idx)
        if batch_idx == 0 and self.trainer.is_global_zero:
            layers = enumerate(self.network.diagnostics(batch), start=1)
            self._log_all({f"{name}/layer_{depth}": value for depth, row in layers for name, value in row.items()})

    def test_step(self, batch: GridBatch, batch_idx: int) -> None:
        voltages = self(batch)
        if batch.get("counted", True):
            self.errors.update(batch, voltages, self.scenario_loss(batch, voltages))

    def on_validation_epoch_end(self) -> None:
        self._finish("val")
        self._samples = 0
        self._since = time.perf_counter()

    def on_test_epoch_end(self) -> None:
        self._finish("test")

    def _finish(self, stage: str) -> None:
        errors = self.errors.compute()
        self.errors.reset()
        self.last_errors = {name: float(value) for name, value in errors.items()}
        for name, value in self.last_errors.items():
            # Already summed over all processes: the maximum of equal values only quietens Lightning.
            self.log(f"{stage}/{name}", value, prog_bar=name == "mismatch_mva", sync_dist=True, reduce_fx="max")

    def _log_all(self, values: dict[str, float]) -> None:
        for logger in self.loggers if values else ():
            logger.log_metrics(values, self.global_step)

    def predict_step(self, batch: GridBatch, batch_idx: int) -> Voltages:
        return self(batch)

    def record(self) -> dict[str, Any]:
        """A checkpoint's entry `gridgnn`."""
        data = self._data()
        ancestor = self.ancestor()
        trainer = trainer_settings(self.trainer, self.optimization)
        trainer["trained_parameters"] = self.network.parameter_count()
        if data and data.batch_factor > 1:  # so that a report does not take a GPU's run for another seed of a CPU's
            trainer["batch_factor"] = data.batch_factor
        return {
            "format_version": FORMAT_VERSION,
            "module": ancestor.__name__,
            "subclass": None if type(self) is ancestor else class_path(type(self)),
            "module_settings": self._plain_hparams(),
            "network": type(self.network).__name__,
            "network_settings": self.network.settings,
            "trained_on": sorted(self.network.trained_on),
            "seen": torch.tensor(self.network.seen),
            "pretrained": self.pretrained and str(self.pretrained),
            "seed": torch.initial_seed(),
            "budget": budget(self.trainer),
            "trainer": trainer,
            "optimization": self.optimization.plain(),
        } | (data.record() if data else _OTHER_DATA)

    def _plain_hparams(self) -> dict[str, Any]:
        """With the options that a subclass keeps as attributes. Its `save_hyperparameters` may have added objects."""
        apart = "pretrained", "compile_step", OWN_MODULE_OPTIONS.get(self.ancestor().__name__)
        return {
            name: value for name, value in (kept_options(self) | plain_items(self.hparams)).items() if name not in apart
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["gridgnn"] = self.record()
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = self._plain_hparams()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = renamed_for(self, checkpoint["state_dict"])
        own = self.network.state_dict()
        stored = network_weights(checkpoint["state_dict"])
        made = (name for name, value in own.items() if not torch.nn.parameter.is_lazy(value))
        if own.keys() != stored.keys() or any(own[name].shape != stored[name].shape for name in made):
            raise ModelError("The model's options do not fit the weights in the checkpoint. Leave them out.")
        given = own_descriptions(self.network.settings)
        for role, described in own_descriptions(checkpoint["gridgnn"]["network_settings"]).items():
            if role in given and (difference := first_difference(described, given[role], "The checkpoint")):
                warnings.warn(difference, stacklevel=2)
        self.network.trained_on = frozenset(checkpoint["gridgnn"]["trained_on"])
        self.network.seen = np.union1d(self.network.seen, checkpoint["gridgnn"].get("seen", self.network.seen))


def _require_unchanged(name: str, stored: Any, given: Any) -> None:
    require(
        np.array_equal(given, stored),
        f"The pretrained model has {name} {stored}, which cannot become {given}. Leave that option out.",
    )
