"""Reads and validates a command line before the parser, without importing torch."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from gridgnn.errors import ModelError, SettingError

DEFAULT_MODEL = "ConsensusGNN"
# The shortest abbreviation of each option that selects the model.
_ABBREVIATIONS = {"--co": "--config", "--ck": "--ckpt_path"}
_PARSER_KEYS = ("help", "dict_kwargs")  # under `--model`, and not parameters of a constructor


@dataclass
class ModelSelection:
    """What the command line and its config files specify about the model.

    Attributes:
        class_names: Every explicit model class, in order.
        option_names: The constructor parameters that are set.
        pretrained: The last value of `model.pretrained`.
        ckpt_path: The command line's value, or else the last config's. A run's config.yaml has one too.
        is_complete: False if a config can be read only by the parser, such as one from a pipe.
    """

    class_names: list[str] = field(default_factory=list)
    option_names: list[str] = field(default_factory=list)
    pretrained: str | None = None
    ckpt_path: str | None = None
    is_complete: bool = True

    @classmethod
    def from_arguments(cls, arguments: list[str]) -> ModelSelection:
        selection = cls()
        options = list(split_options(arguments))
        for name, value in options:
            selection._add(name.removeprefix("--"), value)
        if (ckpt_path := dict(options).get("--ckpt_path")) not in (None, "null"):
            selection.ckpt_path = ckpt_path
        return selection

    def _add(self, key: str, value: Any) -> None:
        key = key.replace(".init_args", "").partition(":")[0]  # `--model:keep` and `--model:discard` set a class too
        if key == "config":
            if (config := _load_mapping(value)) is None:
                self.is_complete = False
                return
            for child_key, child_value in config.items():
                self._add(str(child_key), child_value)
        elif key in ("model", "model.class_path") and value is not None:
            if (config := _load_mapping(value)) is None:
                self.class_names.append(str(value))
                return
            for child_key, child_value in config.items():
                self._add(f"model.{child_key}", child_value)
        elif key == "ckpt_path":
            self.ckpt_path = None if value in (None, "null") else str(value)
        elif key == "model.pretrained":
            self.pretrained = None if value in (None, "null") else str(value)
        elif key.startswith("model.") and (name := key.split(".")[1].removesuffix("+")) not in _PARSER_KEYS:
            self.option_names.append(name)


def _load_mapping(source: Any) -> dict[Any, Any] | None:
    """Return the mapping that `source` is, names as a file, or holds as YAML. Return None for anything else."""
    if isinstance(source, str):
        try:
            is_file = "{" not in source and Path(source).expanduser().is_file()
            source = yaml.safe_load(Path(source).expanduser().read_bytes() if is_file else source)
        except OSError, RuntimeError, ValueError, yaml.YAMLError:  # the parser reports these
            return None
    return source if isinstance(source, dict) else None


def split_options(arguments: list[str]) -> Iterator[tuple[str, str | None]]:
    """Yield the name of each long option, and the argument that would be its value. `-c` counts as `--config`."""
    for index, argument in enumerate(arguments):
        if argument == "--":
            return
        next_argument = arguments[index + 1] if index + 1 < len(arguments) else None
        name, separator, value = argument.partition("=")
        if argument.startswith("-c"):
            yield "--config", argument[2:].removeprefix("=") or next_argument
        elif name.startswith("--") and " " not in name:
            yield _expand_abbreviation(name), value if separator else next_argument


def _expand_abbreviation(name: str) -> str:
    for abbreviation, option in _ABBREVIATIONS.items():
        if name.startswith(abbreviation) and option.startswith(name):
            return option
    return name


def normalize_hyphens(arguments: list[str]) -> list[str]:
    """Spell `--max-loading-percent` as `--max_loading_percent`."""
    normalized = []
    for argument in arguments:
        name, separator, value = argument.partition("=")
        if name.startswith("--"):
            name = "--" + name[2:].replace("-", "_")
        normalized.append(name + separator + value)
    return normalized


def validate_option_names(
    arguments: list[str], options: Collection[str], model_options: Mapping[str, Collection[str]] | None = None
) -> None:
    """Raise `SettingError` for a name that is not one of `options`, an abbreviation of one, or nested under one.

    The error suggests a name in `model_options`, which lists each model's parameters, if that was given elsewhere.
    """
    # `--data` lists its members, whereas those of `--trainer.callbacks` depend on a class.
    groups = {option.rpartition(".")[0] for option in options if not option.endswith(".help")}
    nested_prefixes = tuple(f"{option}." for option in options if option not in groups)
    for name, _ in split_options(arguments):
        if name.startswith(nested_prefixes) or any(option.startswith(name) for option in options):
            continue
        member = name.removeprefix("--").rpartition(".")[2]
        if any(member in parameters for parameters in (model_options or {}).values()):
            raise SettingError(f"Unknown option {name}. Did you mean --model.{member}?")
        raise SettingError(f"Unknown option {name}.{_suggest_option(name, options)}")


def validate_model_options(arguments: list[str], model_options: Mapping[str, Collection[str]]) -> None:
    """Raise an error for an unknown model, and for an option that the selected model lacks.

    A model that is not in `model_options`, or that a checkpoint selects, is left to the parser.

    Args:
        arguments: The command line after the command.
        model_options: The constructor parameters of each built-in model, by class name.
    """
    values = dict(split_options(arguments))
    if "--model.help" in values:  # the options after it belong to the class that it names
        return
    class_name = values.get("--model")
    if class_name and class_name.isidentifier() and class_name not in model_options:
        names = ", ".join(model_options)
        raise ModelError(f"Unknown model {class_name!r}. The models are {names}, or your own module.Class.")
    selection = ModelSelection.from_arguments(arguments)
    is_default = not selection.class_names
    if not selection.is_complete or (is_default and (selection.pretrained or selection.ckpt_path)):
        return
    class_names = selection.class_names or [DEFAULT_MODEL]
    if any(name not in model_options for name in class_names):
        return
    options = [f"--model.{option}" for name in class_names for option in model_options[name]]
    for name in selection.option_names:
        if f"--model.{name}" in options:
            continue
        message = f"{class_names[-1]} has no option --model.{name}."
        alternatives = [f"--model {model}" for model, parameters in model_options.items() if name in parameters]
        if is_default and alternatives:
            raise SettingError(f"The default model {message} Add {' or '.join(alternatives)}.")
        raise SettingError(message + _suggest_option(f"--model.{name}", options))


def _suggest_option(name: str, options: Collection[str]) -> str:
    """Return a sentence that names the option closest to `name`, or an empty string if none is close."""
    group, _, member = name.removeprefix("--").rpartition(".")
    members = {option.removeprefix("--").rpartition(".")[2]: option for option in options}
    if group:  # a shared prefix would make any two members of a group similar
        members = {option.removeprefix(f"--{group}."): option for option in options if option.startswith(f"--{group}.")}
    matches = [members[match] for match in get_close_matches(member, members, n=1)]
    if not members:
        matches = get_close_matches(name, options, n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
