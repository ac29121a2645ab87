"""A user's own modules: what a checkpoint says of one, and how it is made again from a class that the user gives."""

import copy
import hashlib
import inspect
import pkgutil
import traceback
import warnings
from annotationlib import Format
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import is_dataclass
from enum import Enum
from functools import cache
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, TypedDict, cast

import numpy as np
import torch
import torch_geometric.nn
from torch import Tensor, nn

from gridgnn.errors import GridGNNError, ModelError

# A class, a module, a function that returns one, or the dotted name of any of them. Or a list of those.
type NetworkSource = Any

GIVE_IT_MADE = "Give the module itself, or a function without arguments that returns it as it was trained."
_DESCRIPTION = "_gridgnn_description"
_LIBRARIES = ("torch", "gridgnn", "jsonargparse", "contextlib")
_COMPILED = "_orig_mod"  # where `torch.compile` keeps a module
_CHANGING = ("training", "channels", "in_channels", "in_features", "num_features")  # the widths, in lazy layers


class Description(TypedDict):
    name: str  # the class's, with its module
    options: dict[str, Any]  # the constructor's arguments, as far as they are known and plain
    traits: dict[str, Any]  # the plain attributes of all its parts, which tell whether it was made alike


def class_path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def short_name(path: str) -> str:
    return path.rpartition(".")[2]


def is_plain(value: object) -> bool:
    """Whether a checkpoint can hold it and still open without running code."""
    if type(value) in (list, tuple):
        return all(map(is_plain, value))  # type: ignore[call-overload]
    if isinstance(value, dict):
        return type(value) is dict and is_plain(list(value.items()))
    return value is None or type(value) in (bool, int, float, str)


def plain_items(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if is_plain(value)}


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """A user's annotations may name what is imported only for a type checker."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def kept_options(instance: object) -> dict[str, Any]:
    """The constructor's arguments that an object keeps under their own names, as torch's and PyG's do."""
    parameters = signature_of(type(instance)).parameters
    kept = {name: value for name, value in vars(instance).items() if name in parameters}
    # None is also what an attribute holds until the first call.
    return plain_items({name: own for name, own in kept.items() if own is not None or parameters[name].default is None})


def default_options(kind: type) -> dict[str, Any]:
    return plain_items({name: own.default for name, own in signature_of(kind).parameters.items()})


def describe(module: nn.Module, given: Mapping[str, Any] | None = None) -> Description:
    """As it was when first described, before any training. `given` are the constructor's arguments."""
    module = getattr(module, _COMPILED, module)
    if _DESCRIPTION not in vars(module):
        options = kept_options(module) if given is None else plain_items(default_options(type(module)) | dict(given))
        vars(module)[_DESCRIPTION] = Description(name=class_path(type(module)), options=options, traits=_traits(module))
    return vars(module)[_DESCRIPTION]


def own_descriptions(settings: dict[str, Any]) -> dict[str, Description]:
    """Those among a model's settings, by the option that takes the module."""
    return {role: cast(Description, value) for role, value in settings.items() if isinstance(value, dict)}


def fingerprint(description: Description) -> str:
    return hashlib.sha256(repr(sorted(description["traits"].items())).encode()).hexdigest()[:8]


def _traits(module: nn.Module) -> dict[str, Any]:
    """Of all that is no weight. A library's private attributes are its own business."""
    traits: dict[str, Any] = {}
    for path, part in module.named_modules():
        is_the_users = not type(part).__module__.startswith(("torch", "gridgnn."))
        unstored = {name: part._buffers.get(name) for name in part._non_persistent_buffers_set if is_the_users}
        for name, value in (vars(part) | unstored).items():
            is_shown = name[0] != "_" or (is_the_users and name not in _attributes_of_base_classes())
            if is_shown and name not in _CHANGING and (summary := _summary(value)) is not None:
                traits[f"{path}.{name}".lstrip(".")] = summary
        traits[path or "class"] = type(part).__name__.removeprefix("Lazy")
    return traits


@cache
def _attributes_of_base_classes() -> set[str]:
    """torch's and PyG's."""
    return {*vars(torch_geometric.nn.SimpleConv()), "_compiled_call_impl"}


def _summary(value: Any) -> str | None:
    if is_plain(value) or isinstance(value, Enum | PurePath):
        return repr(value)
    if inspect.isroutine(value) or isinstance(value, type):
        return value.__name__
    if isinstance(value, Tensor | np.ndarray):
        is_numbers = value.layout == torch.strided if isinstance(value, Tensor) else value.dtype.kind in "biufc"
        size = float(abs(torch.as_tensor(value).detach() * 1.0).double().sum()) if is_numbers else 0
        return f"an array of {list(value.shape)} whose sizes sum to {size:.4g}"
    is_a_record = isinstance(value, Namespace | SimpleNamespace) or is_dataclass(value)
    items = value if isinstance(value, Mapping) else vars(value) if is_a_record and hasattr(value, "__dict__") else None
    return None if items is None else repr(plain_items(items))


def renamed_for(module: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under this module's names, which differ by what `torch.compile` has wrapped."""
    names = {name.replace(f"{_COMPILED}.", ""): name for name in module.state_dict()}
    return {names.get(name.replace(f"{_COMPILED}.", ""), name): value for name, value in weights.items()}


def copy_of[Module: nn.Module](module: Module) -> Module:
    """Unlike `deepcopy` alone, this takes a module that has kept a tensor of its last call."""
    kept = [value for part in module.modules() for value in vars(part).values() if isinstance(value, Tensor)]
    return copy.deepcopy(module, {id(tensor): tensor.detach() for tensor in kept if not tensor.is_leaf})


def imported(name: str) -> Any:
    """Only ever of a name that the user gave. PyG's own layers need no module."""
    try:
        return getattr(torch_geometric.nn, name, None) or pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise ModelError(
            f"Cannot import {name}: {error}. Give a layer of torch_geometric.nn, or module.Class, such as mine.MyNet "
            "for a file mine.py in the present folder or on PYTHONPATH."
        ) from error


@contextmanager
def naming_failures_of(what: str) -> Iterator[None]:
    """An error in a user's module as one of ours, with the line of theirs that it came through."""
    try:
        yield
    except GridGNNError:
        raise
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        theirs = [own for own in frames if not own.f_globals.get("__name__", "").startswith(_LIBRARIES)]
        place = f" in {PurePath(theirs[-1].f_code.co_filename).name}, line {theirs[-1].f_lineno}" if theirs else ""
        raise ModelError(f"{what} failed{place}: {type(error).__name__}: {' '.join(str(error).split())}") from error


def as_module(source: NetworkSource) -> nn.Module:
    """A module as it is. Anything else is called without arguments."""
    maker = imported(source) if isinstance(source, str) else source
    module = maker if isinstance(maker, nn.Module) or not callable(maker) else _called(maker, {})
    if not isinstance(module, nn.Module):
        raise ModelError(f"A network is a torch.nn.Module, or a class or function that makes one. {source} is not.")
    return module


def _called(maker: Callable[..., Any], options: Mapping[str, Any]) -> Any:
    try:
        return maker(**options)
    except (TypeError, ValueError) as error:
        raise ModelError(f"Cannot make a {getattr(maker, '__name__', maker)}: {error}. {GIVE_IT_MADE}") from error


def made_again(stored: Description, sources: NetworkSource, holder: object) -> nn.Module:
    """A new module for a checkpoint's weights, from the first of the user's sources that makes one of its kind."""
    name = stored["name"]
    unlike = []
    others = []
    for source in [] if sources is None else sources if isinstance(sources, list | tuple) else [sources]:
        maker = imported(source) if isinstance(source, str) else source
        is_class = isinstance(maker, type) and issubclass(maker, nn.Module)
        if is_class and source != name and not _is_same_class(class_path(maker), name):
            others.append(class_path(maker))
            continue
        module = _called(maker, stored["options"]) if is_class else copy_of(as_module(maker))
        own = describe(module, stored["options"] if is_class else None)
        if short_name(own["name"]) == short_name(name):
            if not (difference := first_difference(stored, own, holder)):
                return module
            unlike.append((is_class, module, difference))
    if not unlike:
        wanted = name.replace("__main__.", "YOUR_FILE.")
        raise ModelError(
            f"{holder} holds a {name}{''.join(f', not a {other}' for other in others)}, "
            "and a checkpoint never makes gridgnn import anything. "
            f"Give --network {wanted}, or network= in Python."
        )
    is_class, module, message = unlike[0]
    if is_class or len(unlike) > 1:
        raise ModelError(f"{message} {GIVE_IT_MADE}")
    warnings.warn(message, stacklevel=2)
    return module


def _is_same_class(path: str, other: str) -> bool:
    """A script's own classes are in `__main__` while it runs, and under the file's name once it is imported."""
    is_of_script = path.startswith("__main__.") or other.startswith("__main__.")
    return short_name(path) == short_name(other) if is_of_script else path == other


def first_difference(stored: Description, given: Description, holder: object) -> str | None:
    """An attribute that only one has may come from a later version of a library."""
    for name, value in stored["traits"].items():
        if (own := given["traits"].get(name, value)) != value:
            return f"{holder} holds a {stored['name']} whose {name} is {value}, and the given one's is {own}."
    return None
