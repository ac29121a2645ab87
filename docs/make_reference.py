"""Writes reference.md from the signatures and docstrings of the public names: `python docs/make_reference.py`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import docstring_parser

import gridgnn
import gridgnn.nn
from gridgnn.datasets.recipe import Recipe
from gridgnn.evaluation import Evaluation
from gridgnn.study import Result, Screening
from gridgnn.study.options import Options
from gridgnn.training import MODULES
from gridgnn.training.modules import DirectTask, MessageTask

PAGE = Path(__file__).with_name("reference.md")
SECTIONS = {
    "Studies": [gridgnn.solve, gridgnn.screen, Options, Result, Screening, gridgnn.load_grid],
    "Data": [gridgnn.GridDataModule, gridgnn.PowerFlowDataset, Recipe],
    "Models to train": [*MODULES.values(), MessageTask, DirectTask],
    "Trained models": [gridgnn.evaluate, Evaluation, gridgnn.load_model, gridgnn.make_batch],
    "The AC mismatch": [gridgnn.mismatch_loss, gridgnn.power_mismatch],
    "Layers": [getattr(gridgnn.nn, name) for name in gridgnn.nn.__all__],
    "Errors": [gridgnn.GridGNNError],
}
_LINKED = {entry.__name__ for entries in SECTIONS.values() for entry in entries}
_INTRODUCTION = """# Reference

The public names, from their docstrings. A command takes the same options as its function or class, and
`python -m gridgnn COMMAND --help` lists them. [Words](conventions.md#words) explains the terms.
"""


def _link(name: str) -> str:
    return f"[`{name}`](#{name.lower()})"


def _linked(text: str) -> str:
    return re.sub(r"`(\w+)`", lambda found: _link(found[1]) if found[1] in _LINKED else found[0], text)


def _cell(text: str) -> str:
    return _linked(" ".join(text.split())).replace("|", "\\|")


def _path(entry: Any) -> str:
    """Where to import it from."""
    for package in (gridgnn, gridgnn.nn):
        if entry.__name__ in package.__all__:
            return f"{package.__name__}.{entry.__name__}"
    return f"{entry.__module__}.{entry.__name__}"


def _default(parameter: inspect.Parameter) -> str:
    if parameter.kind is parameter.VAR_KEYWORD:
        return ""
    return "required" if parameter.default is parameter.empty else f"`{parameter.default!r}`"


def _arguments(entry: Any, described: dict[str, str]) -> Iterator[str]:
    """Every one must be described."""
    yield "| Argument | Default | |\n|---|---|---|"
    for name, parameter in inspect.signature(entry).parameters.items():
        shown = f"**{name}" if parameter.kind is parameter.VAR_KEYWORD else name
        yield f"| `{shown}` | {_default(parameter)} | {_cell(described[shown])} |"


def _attributes(entry: type, described: dict[str, str]) -> Iterator[str]:
    """With the properties and methods that have a docstring."""
    members = {name: own.__doc__ for name, own in vars(entry).items() if name[0] != "_"}
    yield "| Attribute | |\n|---|---|"
    for name, text in (described | members).items():
        if text:
            yield f"| `{name}` | {_cell(text)} |"


def _paragraphs(entry: Any) -> Iterator[str]:
    parsed = docstring_parser.parse(entry.__doc__, docstring_parser.DocstringStyle.GOOGLE)
    described = {own.arg_name: own.description for own in parsed.params}
    yield f"### {entry.__name__}"
    yield f"`{_path(entry)}`"
    for paragraph in filter(None, parsed.description.split("\n\n")):
        yield textwrap.fill(_linked(paragraph), 120, break_long_words=False, break_on_hyphens=False)
    if any(own.args[0] == "attribute" for own in parsed.params):
        yield "\n".join(_attributes(entry, described))
    elif described:
        yield "\n".join(_arguments(entry, described))
    elif entry in MODULES.values():
        yield f"It takes the arguments of {_link(entry.__base__.__name__)}."


def page() -> str:
    contents = [
        f"- {title}: {', '.join(_link(own.__name__) for own in entries)}" for title, entries in SECTIONS.items()
    ]
    parts = [_INTRODUCTION, "\n".join(contents)]
    for title, entries in SECTIONS.items():
        parts.append(f"## {title}")
        parts += [paragraph for entry in entries for paragraph in _paragraphs(entry)]
    return "\n\n".join(part.strip() for part in parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
