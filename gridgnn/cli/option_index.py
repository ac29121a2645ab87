"""The help texts and option names of the commands that import torch, stored in `option_index.json`.

`python -m gridgnn.cli.option_index` regenerates that file. It is ignored unless its fingerprint is current.
"""

import json
import os
import sys
import zlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

from gridgnn.cli.arguments import normalize_hyphens, validate_model_options, validate_option_names

INDEX_PATH = Path(__file__).with_suffix(".json")
_TRAINING_COMMANDS = ("fit", "validate", "test", "predict")
# The modules whose signatures and docstrings define options.
_SOURCES = (
    "cli/configuration.py",
    "cli/evaluate.py",
    "cli/parser.py",
    "datasets/recipe.py",
    "evaluation/run.py",
    "training/__init__.py",
    "training/data.py",
    "training/modules.py",
    "training/own_modules.py",
)


def get_library_versions() -> dict[str, str]:
    """Return the versions that the options depend on. Of torch, only the list of optimizers in the help does."""
    torch_release = ".".join(version("torch").split(".")[:2])
    return {"jsonargparse": version("jsonargparse"), "lightning": version("lightning"), "torch": torch_release}


def compute_fingerprint() -> dict[str, Any]:
    package_directory = Path(__file__).parents[1]
    source = "".join((package_directory / name).read_text("utf-8") for name in _SOURCES)
    return {"versions": get_library_versions(), "source_checksum": zlib.crc32(source.encode())}


def handle_from_index(command: str, arguments: list[str]) -> None:
    """Print the help and exit, or raise an error for an unknown option. Return if the parser has to run."""
    if command not in (*_TRAINING_COMMANDS, "evaluate"):
        return
    index = json.loads(INDEX_PATH.read_bytes())
    if index["fingerprint"] != compute_fingerprint():
        return
    entry = index["commands"][command]
    if "--help" in arguments or "-h" in arguments:
        print(*entry["help"], sep="\n")
        sys.exit(0)
    if command == "evaluate":
        validate_option_names(normalize_hyphens(arguments), entry["options"])
    else:
        validate_option_names(arguments, entry["options"], index["models"])
        validate_model_options(arguments, index["models"])


def build_index() -> dict[str, Any]:
    """Build the index from the parsers. Needs a new process, as the help lists every subclass that is imported."""
    from gridgnn.cli import configuration, evaluate
    from gridgnn.cli.parser import get_option_names

    os.environ["COLUMNS"] = "100"
    os.environ["PYTHON_COLORS"] = "0"
    parsers = {command: configuration.build_parser(command) for command in _TRAINING_COMMANDS}
    commands = {
        command: {"options": get_option_names(parser), "help": parser.format_help().splitlines()}
        for command, parser in (parsers | {"evaluate": evaluate.build_parser()}).items()
    }
    return {"fingerprint": compute_fingerprint(), "models": configuration.get_model_options(), "commands": commands}


if __name__ == "__main__":
    INDEX_PATH.write_text(json.dumps(build_index(), indent=1, ensure_ascii=False) + "\n", "utf-8")
