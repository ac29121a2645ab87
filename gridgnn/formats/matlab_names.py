"""The names and operators that a MATPOWER case file may use."""

from collections.abc import Callable

import numpy as np
from matpowercaseframes.constants import COLUMNS
from numpy import ndarray as Array


def _numbered(table: str, returned: list[str]) -> dict[str, int]:
    return {name: COLUMNS[table].index(name) + 1 for name in returned}


def _counted(names: str, first: int = 1) -> dict[str, int]:
    return {f"CT_{name}": number for number, name in enumerate(names.split(), first)}


_GEN, _BRANCH = COLUMNS["gen"], COLUMNS["branch"]
# What each of MATPOWER's functions returns, in its order. That is not always the order of the columns.
COLUMN_NAMES = {
    "idx_bus": {"PQ": 1, "PV": 2, "REF": 3, "NONE": 4} | _numbered("bus", COLUMNS["bus"]),
    "idx_gen": _numbered("gen", [*_GEN[:10], *_GEN[21:25], *_GEN[10:21]]),
    "idx_brch": _numbered("branch", [*_BRANCH[:11], *_BRANCH[13:19], *_BRANCH[11:13], *_BRANCH[19:21]]),
    "idx_ct": {
        **_counted("LABEL PROB TABLE"),
        **_counted("TBUS TGEN TBRCH TAREABUS TAREAGEN TAREABRCH"),
        **_counted("ROW COL CHGTYPE", first=4),
        **_counted("REP REL ADD"),
        **_counted("NEWVAL", first=7),
        **_counted("TLOAD TAREALOAD", first=7),
        **_counted("LOAD_ALL_PQ LOAD_FIX_PQ LOAD_DIS_PQ LOAD_ALL_P LOAD_FIX_P LOAD_DIS_P"),
        **_counted("TGENCOST TAREAGENCOST", first=9),
        "CT_MODCOST_F": -1,
        "CT_MODCOST_X": -2,
    },
}
CONSTANTS = {"pi": np.pi, "Inf": np.inf, "inf": np.inf, "NaN": np.nan, "nan": np.nan, "true": True, "false": False}
FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    **{name: getattr(np, name) for name in ("abs", "sqrt", "exp", "log", "sin", "cos", "tan", "isinf", "isnan")},
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "find": lambda values: np.flatnonzero(values.T).reshape((1, -1) if len(values) == 1 else (-1, 1)) + 1.0,
}
# From the loosest to the tightest. A range has no function.
_LEVELS: list[dict[str, Callable[[Array, Array], Array] | None]] = [
    {"||": np.logical_or},
    {"&&": np.logical_and},
    {"|": np.logical_or},
    {"&": np.logical_and},
    {"==": np.equal, "~=": np.not_equal, "<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal},
    {":": None},
    {"+": np.add, "-": np.subtract},
    {"*": np.multiply, ".*": np.multiply, "/": np.divide, "./": np.divide},
    {"^": np.power, ".^": np.power},
]
PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs}
BINARY = {sign: function for signs in _LEVELS for sign, function in signs.items() if function is not None}
