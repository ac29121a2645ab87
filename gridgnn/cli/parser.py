"""Options come from typed signatures."""

import re
from typing import Any, NoReturn

from jsonargparse import ArgumentParser

from gridgnn.cli.arguments import normalize_hyphens, validate_option_names
from gridgnn.errors import SettingError

# What jsonargparse says of the other members of a union, around the cause.
_ASIDES = re.compile(
    r"Does not validate against any of the Union subtypes.*?Errors: - | - Expected a <class 'NoneType'>"
    r"| Given value type: <class '[^']*'>| Given value: (?:NestedArg|Namespace).*"
    r"|Problem with given class_path |Parser key "
    r"|- Expected a path but \S+ either not accessible or invalid - "
)
_TYPES = re.compile(r"a typing\.Literal\[(?P<choices>[^]]*)\]|a <class '(?P<name>int|float|bool|str)'>")
_TYPE_WORDS = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "a text"}


def _in_words(named: re.Match[str]) -> str:
    return _TYPE_WORDS[named["name"]] if named["name"] else f"one of {named['choices']}"


class Parser(ArgumentParser):
    """Reports a mistake in one message, without the usage text."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        message = _ASIDES.sub("", " ".join(message.split()))
        raise SettingError(_TYPES.sub(_in_words, message))

    def options(self, arguments: list[str]) -> dict[str, Any]:
        """The values of a command's arguments. `--max-loading-percent` is `--max_loading_percent`."""
        arguments = normalize_hyphens(arguments[1:])
        validate_option_names(arguments, get_option_names(self))
        return self.parse_args(arguments).as_dict()


def get_option_names(parser: ArgumentParser) -> list[str]:
    return sorted(name for name in parser._option_string_actions if name.startswith("--"))


def replace_lightning_help(parser: ArgumentParser) -> None:
    """Refer to Lightning's docs for its options. Its own text states defaults that gridgnn changes."""
    titles = {"trainer": "Options of Lightning's Trainer", "ckpt_path": "Options of the Trainer's method"}
    for group in parser._action_groups:
        actions = group._group_actions
        if actions and actions[0].dest in titles:
            group.title, group.description = titles[actions[0].dest], None
            for action in actions:
                action.help = "See Lightning's docs."


def add_network_option(parser: ArgumentParser) -> None:
    purpose = "The class of your own network or block, such as mine.MyNet, to open its checkpoint. Repeat it for more."
    parser.add_argument("--network", action="append", metavar="CLASS", help=purpose)
