"""A checkpoint's settings as command-line options. None of them may name anything to import."""

import json
from typing import Any

from torch import optim

from gridgnn.errors import ModelError, require
from gridgnn.models import Checkpoint
from gridgnn.models.own import imported, short_name
from gridgnn.training import MODULES
from gridgnn.training.record import TRAINER_OPTIONS
from gridgnn.training.task import OWN_MODULE_OPTIONS

_NEVER_STORED = ("grid", "path", "pretrained", "class_path", "init_args", "dict_kwargs", "help")
_KNOWN_CHOICES = {
    *(f"torch.optim.{name}" for name in vars(optim)),
    *(f"torch.optim.lr_scheduler.{name}" for name in vars(optim.lr_scheduler)),
    "lightning.pytorch.cli.ReduceLROnPlateau",
    "gridgnn.training.soap.Soap",
}


def get_model_name(checkpoint: Checkpoint) -> str:
    """Return the name of the built-in model class that `checkpoint` holds."""
    name = checkpoint.record["module"]
    if name not in MODULES:
        raise ModelError(f"{checkpoint.path} holds a {name}, which is not one of gridgnn's models.")
    return name


def model_options(checkpoint: Checkpoint, given_model: str | None, arguments: list[str]) -> list[str]:
    """A subclass's own options count only where the user names that subclass."""
    record = checkpoint.record
    name = get_model_name(checkpoint)
    kind = MODULES[name]
    if given_model and given_model not in MODULES and short_name(given_model) == short_name(record["subclass"] or ""):
        name = given_model
        kind = imported(given_model)
    known = kind.options().keys() - {OWN_MODULE_OPTIONS.get(record["module"])}
    settings = {option: value for option, value in record["module_settings"].items() if option in known}
    for option, value in settings.items():
        is_given = any(argument.startswith(f"--model.{option}") for argument in arguments)
        is_usable = _is_inert(value) or is_given or value == kind.options()[option]
        require(is_usable, f"{checkpoint.path} has {option} {value!r}. Give --model.{option} again.")
    return [f"--model={name}", f"--seed_everything={record['seed'] % 2**32}", *_options("model", settings)]


def data_options(checkpoint: Checkpoint) -> list[str]:
    settings = checkpoint.record["data"]
    profile = [f"--data.load_profile={path}"] if (path := settings.get("load_profile")) else []
    return [*_options("data", settings), *profile]


def fit_options(checkpoint: Checkpoint) -> list[str]:
    """The trainer's, and those of an optimiser and a scheduler that torch itself has."""
    record = checkpoint.record
    options = _options("trainer", {name: own for name, own in record["trainer"].items() if name in TRAINER_OPTIONS})
    for name in ("optimizer", "lr_scheduler"):
        choice = record["optimization"].get(name)
        if choice and choice["class_path"] in _KNOWN_CHOICES and all(map(_is_inert, choice["init_args"].values())):
            options += [f"--{name}={choice['class_path']}", *_options(name, choice["init_args"])]
    is_by_step = record["optimization"].get("lr_scheduler_interval") == "step"
    return options + ["--lr_scheduler_interval=step"] * is_by_step


def _options(group: str, settings: dict[str, Any]) -> list[str]:
    return [
        f"--{group}.{name}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in settings.items()
        if name.isidentifier() and name not in _NEVER_STORED and _is_inert(value)
    ]


def _is_inert(value: Any) -> bool:
    """The parser takes a dotted text for a class or a file, and a dict for a class with its arguments."""
    if isinstance(value, list | tuple):
        return all(map(_is_inert, value))
    if isinstance(value, str):
        return not set(value) & set(".{:")
    return value is None or isinstance(value, int | float)
