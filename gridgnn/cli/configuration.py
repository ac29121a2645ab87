"""The options of the training commands, from the command line, config files and a checkpoint."""

import json
from dataclasses import replace
from inspect import Parameter
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

from jsonargparse import ArgumentError, ArgumentParser, Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from gridgnn.cli import stored
from gridgnn.cli.arguments import DEFAULT_MODEL, ModelSelection, validate_model_options, validate_option_names
from gridgnn.cli.launcher import detect_launch
from gridgnn.cli.parser import Parser, add_network_option, get_option_names, replace_lightning_help
from gridgnn.errors import GridGNNError, ModelError, SettingError, require
from gridgnn.models import Checkpoint
from gridgnn.models.devices import best_device
from gridgnn.models.own import describe, imported, naming_failures_of, plain_items, short_name
from gridgnn.models.stack import BlockKind
from gridgnn.training import MODULES, GridDataModule
from gridgnn.training.optimization import Interval, Optimization
from gridgnn.training.task import OWN_MODULE_OPTIONS, PowerFlowTask

DEFAULT_EPOCHS = 4
DEFAULT_CPU_STEPS = 400  # of a model with feedback, whose four epochs take a CPU several minutes
_DESCRIPTION = (
    f"The models are {', '.join(MODULES)}. The default is {DEFAULT_MODEL}, and --model.help NAME lists a model's own "
    f"options, such as --model.compile_step. Unlike a plain Trainer, fit takes {DEFAULT_EPOCHS} epochs by default, and "
    f"on a CPU at most {DEFAULT_CPU_STEPS} steps of a model with feedback. Progress bars appear only in a terminal."
)


class ConfiguredCLI(LightningCLI):
    """Parses and instantiates, and runs nothing.

    Lightning's own subcommands would let a checkpoint override the command line, and name classes to import.
    """

    checkpoint: Checkpoint | None = None
    has_default_step_limit = False
    model: PowerFlowTask
    datamodule: GridDataModule

    def __init__(self, command: str, arguments: list[str]) -> None:
        self.command = command
        super().__init__(
            PowerFlowTask,
            GridDataModule,
            subclass_mode_model=True,
            args=arguments,
            run=False,
            trainer_defaults={
                "devices": 1,  # all of a machine's would divide the steps by their number
                "default_root_dir": "runs",
                "gradient_clip_val": 1.0,
                "log_every_n_steps": 1,  # the models decide how often they log
                "num_sanity_val_steps": 0,
                "enable_model_summary": False,
            },
            seed_everything_default=0,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_kwargs={"prog": f"gridgnn {command}", "description": _DESCRIPTION, "exit_on_error": False},
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_method_arguments(Trainer, self.command, skip=set(self.subcommands()[self.command]))
        replace_lightning_help(parser)
        add_network_option(parser)
        parser.add_optimizer_args()
        parser.add_lr_scheduler_args()
        parser.add_argument("--lr_scheduler_interval", type=Interval, default="epoch", help="When the scheduler steps.")
        # In every command, so that each of them accepts a run's config.yaml.
        parser.add_argument("--report", type=bool, default=True, help="Whether fit writes the report after the test.")
        if self.command == "predict":
            parser.add_argument("--out", type=str | None, help="The CSV file. Default: a new one in the root folder.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Defaults go first: so the user's own options win, and no model inherits another's."""
        if not {"--help", "-h"} & set(args):
            validate_option_names(args, get_option_names(parser), get_model_options())
            validate_model_options(args, get_model_options())
        _check_class_names(args)
        selection = ModelSelection.from_arguments(args)
        if (source := selection.ckpt_path) is None:
            self._parse([f"--model={_select_initial_model(selection)}", *args])
            source = self.config.ckpt_path  # from a config that only the parser can read
        is_fit = self.command == "fit"
        require(
            source or is_fit, f"{self.command} needs a trained model: give --ckpt_path with a run folder or a name."
        )
        if source:
            self.checkpoint = checkpoint = Checkpoint.open(str(source), to_resume=is_fit)
            defaults = stored.model_options(checkpoint, _option_value(args, "--model"), args)
            defaults += stored.data_options(checkpoint) if _option_value(args, "--data.path") is None else []
            self._parse([*defaults, *(stored.fit_options(checkpoint) if is_fit else []), *args])
            self._take_over(checkpoint)
        else:
            require(not self.config.network, "--network opens a checkpoint. To train a network, give --model.network.")
        self._select_devices()
        seed = self.config.seed_everything
        require(0 <= seed < 2**32, f"seed_everything must be between 0 and {2**32 - 1}, not {seed}.")

    def _select_devices(self) -> None:
        """Default to one device per process of torchrun or srun, and to all with a strategy or several nodes."""
        trainer = self.config.trainer
        if trainer.accelerator == "auto":
            trainer.accelerator = best_device().type  # Lightning would select Apple's GPUs, which have no float64
        launch = detect_launch()
        if launch is None and trainer.strategy == "auto" and trainer.num_nodes == 1:
            return
        explicit = self.parser.parse_args(self.arguments, defaults=False)
        trainer.devices = explicit.get("trainer.devices", "auto")
        if launch is None:
            return
        if trainer.devices == "auto":
            trainer.devices = launch.processes_per_node
        trainer.num_nodes = explicit.get("trainer.num_nodes", launch.node_count)
        require(
            str(trainer.devices) != "1" or launch.processes_per_node == 1,
            f"trainer.devices is 1, but {launch.launcher} started {launch.processes_per_node} processes per node. "
            f"Give --trainer.devices {launch.processes_per_node}, or leave it out.",
        )
        require(
            trainer.num_nodes > 1 or launch.node_count == 1,
            f"trainer.num_nodes is 1, but {launch.launcher} started {launch.node_count} nodes. "
            f"Give --trainer.num_nodes {launch.node_count}.",
        )

    def _parse(self, arguments: list[str]) -> None:
        self.arguments = arguments
        try:
            self.config = self.parser.parse_args(arguments)
            if role := self._own_role():
                # The parser would also fill in its base classes' defaults, over what a layer itself passes to those.
                given = self.parser.parse_args(arguments, defaults=False).model.init_args[role]
                self.config.model.init_args[role].init_args = given.get("init_args", Namespace())
        except ArgumentError as error:
            Parser().error(str(error))

    def _own_role(self) -> str | None:
        """The model's option that names a user's module, if it is given."""
        options = self.config.model.get("init_args", {})
        return next((role for role in OWN_MODULE_OPTIONS.values() if isinstance(options.get(role), Namespace)), None)

    def _take_over(self, checkpoint: Checkpoint) -> None:
        options, record = self.config, checkpoint.record
        options.ckpt_path = str(checkpoint.path)
        if options.data.grid is None and options.data.path is None:
            if record["data_path"] and Path(record["data_path"]).is_dir():
                options.data.path = record["data_path"]
            elif record["grids"]:
                are_names = all(isinstance(grid, str) for grid in record["grids"])
                options.data.grid = record["grids"] if are_names else str(checkpoint.path.resolve())
        if self.command == "fit" and not self._has_budget():
            budget = record["budget"]
            options.trainer.max_epochs, options.trainer.max_steps = budget["max_epochs"], budget["max_steps"]
            options.trainer.max_time = budget["seconds"] and {"seconds": budget["seconds"]}

    def _has_budget(self) -> bool:
        trainer = self.config.trainer
        return trainer.max_epochs is not None or trainer.max_steps != -1 or trainer.max_time is not None

    def before_instantiate_classes(self) -> None:
        trainer = self.config.trainer
        if self.command == "fit" and not self._has_budget():
            trainer.max_epochs = DEFAULT_EPOCHS
            if trainer.accelerator == "cpu" and self.config.model.get("init_args.feedback"):
                trainer.max_steps = DEFAULT_CPU_STEPS
                self.has_default_step_limit = True
        require(trainer.accumulate_grad_batches >= 1, "accumulate_grad_batches must be at least 1.")
        require(0 not in (trainer.max_epochs, trainer.max_steps), "Training needs at least one epoch and one step.")
        require(
            str(trainer.precision) in ("None", "32", "32-true", "16-mixed", "bf16-mixed"),
            f"precision is 32-true, 16-mixed or bf16-mixed, not {trainer.precision}. The mismatch stays in float64.",
        )
        self.config_text = self.parser.dump(self.config, skip_none=False)

    def instantiate_classes(self) -> None:
        try:
            self._make_own_module()
            super().instantiate_classes()
        except ValueError as error:  # jsonargparse wraps what a constructor raises
            raise (error.__cause__ if isinstance(error.__cause__, GridGNNError) else SettingError(str(error))) from None

    def _make_own_module(self) -> None:
        """With its options noted for the checkpoint. Without options, a checkpoint's own serve."""
        options = self.config.model.get("init_args", {})
        role = self._own_role()
        if role and (self.checkpoint is None or options[role].init_args):
            options[role] = _made(options[role])
        elif self.checkpoint and (role := OWN_MODULE_OPTIONS.get(self.checkpoint.record["module"])) in options:
            sources = options[role].class_path if options[role] else self.config.network
            options[role] = replace(self.checkpoint, network=sources).model.own_module

    def after_instantiate_classes(self) -> None:
        model = self.model
        options = self.config.as_dict()
        if type(model) is not model.ancestor():
            model.hparams.update(plain_items(options["model"].get("init_args", {})) | dict(model.hparams))
        if self.checkpoint is not None:
            model.require_own(self.checkpoint)
            model.strict_loading = type(model) is not model.ancestor()  # a subclass may have stored more weights
        if self.command == "fit":
            choices = (options.get(name) for name in ("optimizer", "lr_scheduler", "lr_scheduler_interval"))
            model.choose_optimization(Optimization(*choices))
        if self.command == "fit" and self.checkpoint is not None:
            _require_same_training(model, self.checkpoint)


class _ParserOnlyCLI(ConfiguredCLI):
    """Builds the parser and the default configuration, and instantiates nothing."""

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self._parse([f"--model={DEFAULT_MODEL}"])

    def instantiate_classes(self) -> None:
        """Skip the instantiation."""

    def after_instantiate_classes(self) -> None:
        """Skip the checks of the instances."""


def build_parser(command: str) -> ArgumentParser:
    return _ParserOnlyCLI(command, []).parser


def get_model_options() -> dict[str, list[str]]:
    """Return the options of each built-in model, by class name. Only base classes have parameters without defaults."""
    return {
        name: sorted(option for option, default in module.options().items() if default is not Parameter.empty)
        for name, module in MODULES.items()
    }


def _select_initial_model(selection: ModelSelection) -> str:
    """Return the class to parse the `--model.*` options with, until an explicit class replaces it."""
    if selection.class_names:
        return selection.class_names[0] if selection.class_names[0] in MODULES else DEFAULT_MODEL
    if selection.pretrained:
        return stored.get_model_name(Checkpoint.open(selection.pretrained))
    return DEFAULT_MODEL


def _check_class_names(arguments: list[str]) -> None:
    """The parser's own messages hide the cause among every other way to read a name."""
    for option in ("--model", *(f"--model.{role}" for role in OWN_MODULE_OPTIONS.values())):
        name = _option_value(arguments, option) or DEFAULT_MODEL
        require(not name.endswith(".py"), f"{option} takes a class, such as {Path(name).stem}.MyNet, and not its file.")
        is_a_name = all(part.isidentifier() for part in name.split(".")) and not Path(name).is_file()
        if is_a_name and name not in (*MODULES, *get_args(BlockKind)) and not isinstance(imported(name), type):
            raise ModelError(f"{option} takes a class, such as mine.MyNet, and {name} is none.")
        if option == "--model" and is_a_name and name not in MODULES and not issubclass(imported(name), PowerFlowTask):
            raise ModelError(f"For a network of your own, give --model CustomGNN --model.network {name}.")


def _made(choice: Namespace) -> Any:
    parser = Parser()
    parser.add_argument("--module", type=imported(choice.class_path))
    with naming_failures_of(f"Making a {choice.class_path}"):
        module = parser.instantiate_classes(Namespace(module=choice)).module
    describe(module, vars(choice.init_args) | choice.get("dict_kwargs", {}))
    return module


def _require_same_training(model: PowerFlowTask, checkpoint: Checkpoint) -> None:
    """A run resumes with its own loss, optimiser and scheduler."""
    record, instead = checkpoint.record, "To train on in another way, give it as --model.pretrained."
    if (subclass := record["subclass"]) and short_name(subclass) != type(model).__name__:
        raise ModelError(f"{checkpoint.path} was trained by {subclass}. Give that as --model. {instead}")
    chosen = model.optimization.plain()
    for name in ("optimizer", "lr_scheduler"):
        before, now = (json.dumps(own.get(name), sort_keys=True) for own in (record["optimization"], chosen))
        if before != now:
            way = f"without --{name}" if before == "null" else f"with --{name} '{before}'. Give that again"
            raise SettingError(f"{checkpoint.path} was trained {way}. {instead}")


def _option_value(arguments: list[str], name: str) -> str | None:
    words = [
        part for argument in arguments for part in (argument.split("=", 1) if argument.startswith("--") else [argument])
    ]
    return next((value for option, value in reversed(list(pairwise(words))) if option == name), None)
