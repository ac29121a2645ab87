"""`fit`, `validate`, `test` and `predict`: LightningCLI, with run folders and reports."""

import logging
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.callbacks import Callback, ProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger

from gridgnn.cli import TERMINATED
from gridgnn.cli.arguments import DEFAULT_MODEL
from gridgnn.cli.configuration import ConfiguredCLI
from gridgnn.cli.precompile import precompile_in_background
from gridgnn.errors import SettingError, require
from gridgnn.files import staged_file, writable_folder
from gridgnn.training.metrics import errors_table
from gridgnn.training.predictions import PredictionWriter
from gridgnn.training.runs import BestAndLast, SafeCheckpointIO, new_run_folder
from gridgnn.training.slurm import SlurmJob
from gridgnn.training.task import OWN_MODULE_OPTIONS
from gridgnn.training.timer import synchronize_timer


def run(arguments: list[str]) -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.simplefilter("ignore", PossibleUserWarning)  # advice on workers and intervals that do not apply here
    warnings.filterwarnings("ignore", r"Be aware that when using `ckpt_path`.*\['BestAndLast'\]")  # only `fit` needs it
    command, *given = arguments
    try:
        _CLI(command, given).run()
    except MisconfigurationException as error:
        raise SettingError(str(error)) from error


def _let_threads_finish() -> None:
    """On Linux, a thread that wakes no longer pushes another of ours off its core. The other processes inherit that.

    Gloo's network thread would push aside the one whose lock it needs, and then spin for a time slice at each exchange.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # a container may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class _CLI(ConfiguredCLI):
    def instantiate_trainer(self, **kwargs: Any) -> Any:
        options = self.config
        callbacks: list[Callback] = []
        overrides: dict[str, Any] = {} if options.trainer.plugins else {"plugins": [SafeCheckpointIO()]}
        if options.trainer.logger in (None, True):  # `run_fit` adds TensorBoard, once the run has its folder
            overrides["logger"] = False
        given = self.config_init.trainer.callbacks or []
        has_bar = any(isinstance(own, ProgressBar) for own in (given if isinstance(given, list) else [given]))
        if not has_bar:
            if options.trainer.enable_progress_bar is None:
                overrides["enable_progress_bar"] = sys.stdout.isatty()
            if overrides.get("enable_progress_bar", options.trainer.enable_progress_bar):
                callbacks.append(TQDMProgressBar(refresh_rate=20))
        if self.command == "fit":
            self.root = Path(options.trainer.default_root_dir or ".")
            self.job = SlurmJob.from_environment(self.root, self.config_text)
            overrides["default_root_dir"] = self.job.directory if self.job else self.root
            if self.job:
                callbacks.append(self.job)
            self.keeper = BestAndLast(Path(), Path(options.ckpt_path) if options.ckpt_path else None)
            callbacks.append(self.keeper)
            overrides["enable_checkpointing"] = True
        if self.command == "predict":
            callbacks.append(PredictionWriter(options.out and Path(options.out)))
        self.trainer_defaults = {"callbacks": callbacks}
        trainer = super().instantiate_trainer(**kwargs | overrides)
        synchronize_timer(trainer)
        return trainer

    def run(self) -> None:
        try:
            getattr(self, f"run_{self.command}")()
        except SystemExit as stop:  # Lightning's way to end on a signal, with a status that does not tell
            if self.trainer.received_sigterm:
                raise SystemExit(TERMINATED) from stop
            raise

    def run_fit(self) -> None:
        self._check_input()
        if self.trainer.world_size > 1 and self.trainer.strategy.root_device.type == "cpu":
            _let_threads_finish()
        folder, checkpoint = self._open_run()
        self.trainer.fit(self.model, datamodule=self.datamodule, ckpt_path=checkpoint)
        self.trainer.strategy.barrier()
        if self.config.trainer.fast_dev_run:  # which stores no checkpoint to report on
            return
        self.trainer.test(self.model, self.datamodule, ckpt_path=self.keeper.best, verbose=False)
        if self.trainer.is_global_zero:
            errors = self.model.last_errors
            print(f"\nTest errors of the best checkpoint:\n{errors_table(errors)}\n")
            if self.config.report:
                from gridgnn.evaluation.run import report_on_run

                print(report_on_run(folder, self.datamodule.datasets[0], errors, self.model.network.own_module))
                print(f"\nReport: {folder / 'report.html'}")
            print(f"Run folder: {folder}")
            if self.job:
                self.job.remove_state()

    def _check_input(self) -> None:
        """Whatever can be wrong with the input shows before the run has a folder."""
        trainer, data = self.trainer, self.datamodule
        writable_folder(self.root)
        self._prepare_data()
        interval = trainer.val_check_interval
        steps = len(data.train_dataloader()) // trainer.world_size
        is_reached = not isinstance(interval, int) or interval <= steps or trainer.check_val_every_n_epoch is None
        require(is_reached, f"val_check_interval is {interval}, and an epoch has only {steps} steps.")
        self.model.try_out(data)
        self.model.configure_optimizers()

    def _prepare_data(self) -> None:
        """Generate the datasets. The first run after installing compiles the model's CPU kernels meanwhile."""
        if self.trainer.strategy.root_device.type != "cpu" or self.trainer.local_rank != 0:
            self.datamodule.prepare_data()
            return
        model_name = self.model.ancestor().__name__
        if model_name in OWN_MODULE_OPTIONS:  # they need the user's module, and share kernels with the default model
            model_name = DEFAULT_MODEL
        with precompile_in_background(model_name):
            self.datamodule.prepare_data()

    def _open_run(self) -> tuple[Path, str | Path | None]:
        """The run's folder, and the checkpoint to resume from."""
        trainer, data, job, checkpoint = self.trainer, self.datamodule, self.job, self.config.ckpt_path
        if job and (folder := job.find_requeued_run()):
            checkpoint = job.find_newest_checkpoint(folder)
            self.keeper.resumed_from = None
        else:
            folder = new_run_folder(self.root) if trainer.is_global_zero else self.root
            if job:
                job.remove_requeue_checkpoints()
        if job:
            job.run_name = folder.name
        self.keeper.folder = folder / "checkpoints"
        if self.config.trainer.logger is not False:
            trainer.loggers = [TensorBoardLogger(folder, "", "", default_hp_metric=False), *trainer.loggers]
        if trainer.is_global_zero:
            print(*data.datasets[: len(data.sources)], *data.notes, f"Run folder: {folder}", sep="\n")
            if self.has_default_step_limit:
                print(f"Training for at most {trainer.max_steps} steps. --trainer.max_epochs sets another limit.")
            if trainer.world_size > 1:
                print(f"Training on {trainer.world_size} processes.")
            sys.stdout.flush()
            with staged_file(folder / "config.yaml") as partial:
                partial.write_text(self.config_text, "utf-8")
        return folder, checkpoint

    def run_test(self) -> None:
        getattr(self.trainer, self.command)(self.model, self.datamodule, ckpt_path=self.config.ckpt_path, verbose=False)
        if self.trainer.is_global_zero:
            print(self.datamodule.datasets[0], errors_table(self.model.last_errors), sep="\n")

    run_validate = run_test

    def run_predict(self) -> None:
        self.trainer.predict(self.model, self.datamodule, return_predictions=False, ckpt_path=self.config.ckpt_path)
