"""The fields of a MATPOWER case, from a `.m` or a `.mat` file."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matpowercaseframes.constants import COLUMNS
from numpy import ndarray as Array
from scipy.io import loadmat

from gridgnn.errors import GridError
from gridgnn.formats.matlab import read_variables
from gridgnn.formats.matpower import BRANCH_EXTRAS, Case
from gridgnn.grid.model import Grid

_NEEDED_COLUMNS = {"bus": 13, "gen": 10, "branch": 11}
_DCLINE_COLUMNS = 17
_USED = ("version", "baseMVA", *_NEEDED_COLUMNS, "dcline", *BRANCH_EXTRAS)
_UNSUPPORTED = {
    "a three-phase part": ("bus3p", "buslink", "line3p", "gen3p", "load3p", "xfmr3p", "shunt3p"),
    "a FACTS device": ("svc", "tcsc", "ssc"),
    "a DC grid": ("vsc", "bus_dc", "branch_dc", "busdc", "convdc", "branchdc", "dcbus", "dcconv", "dcbranch"),
}


def read_matpower(path: Path) -> Grid:
    case = _read_script(path) if path.suffix.lower() == ".m" else _read_binary(path)
    for key in ("baseMVA", *_NEEDED_COLUMNS):
        if key not in case:
            raise GridError(f"{path} is not a MATPOWER case: it has no mpc.{key}.")
    filled = [key for key, value in case.items() if not isinstance(value, np.ndarray) or value.size]
    for part, keys in _UNSUPPORTED.items():
        for key in (key for key in keys if key in filled):
            raise GridError(f"{path} has {part} (mpc.{key}), which is not supported.")
    bus, gen, branch = (_table(case, key, needed, path) for key, needed in _NEEDED_COLUMNS.items())
    for key in (key for key in BRANCH_EXTRAS if key in filled):
        if np.size(case[key]) != len(branch):
            raise GridError(f"{path}: mpc.{key} has {np.size(case[key])} values for {len(branch)} branches.")
        branch[key] = np.ravel(case[key])
    if np.size(case["baseMVA"]) != 1 or isinstance(case["baseMVA"], str):
        raise GridError(f"{path}: mpc.baseMVA must be one number.")
    used = list(_USED)
    for key, table in (("bus_name", bus), ("gen_name", gen)):
        if (names := _names(case.get(key, []), len(table))) is not None:
            table["NAME"] = names
            used.append(key)
    dcline = _table(case, "dcline", _DCLINE_COLUMNS, path) if "dcline" in filled else None
    unused = tuple(dict.fromkeys(f"mpc.{key.partition('.')[0]}" for key in filled if key not in used))
    return Case(path.name, float(np.squeeze(case["baseMVA"])), bus, gen, branch, dcline, unused=unused).grid()


def _names(cells: Any, count: int) -> Array | None:
    """The first column of a cell array with this many rows. Further ones hold such things as the fuel."""
    texts = np.ravel(np.asarray(cells, dtype=object))
    return texts[:: len(texts) // count].astype(str) if count and len(texts) and len(texts) % count == 0 else None


def _read_script(path: Path) -> dict[str, Any]:
    """Format 1 returns its tables one by one, and format 2 as the fields of one variable."""
    outputs, variables = read_variables(path.read_text("utf-8-sig", errors="replace"), str(path))
    if len(outputs) > 1:
        fields = zip(("baseMVA", *_NEEDED_COLUMNS, *outputs[4:]), outputs, strict=False)
        return {field: variables[name] for field, name in fields if name in variables}
    prefix = f"{outputs[0] if outputs else 'mpc'}."
    return {name.removeprefix(prefix): value for name, value in variables.items() if name.startswith(prefix)}


def _read_binary(path: Path) -> dict[str, Any]:
    try:
        content = loadmat(path, simplify_cells=True)
    except NotImplementedError:
        raise GridError(f"{path} is in MATLAB's format 7.3, which cannot be read. Save it with -v7.") from None
    except ValueError as error:
        raise GridError(f"{path} is not in MATLAB's binary format ({error}). Save it with -v7.") from None
    cases = {name: value for name, value in content.items() if isinstance(value, dict) and "bus" in value}
    if len(cases) > 1:
        raise GridError(f"{path} holds several cases: {', '.join(cases)}. Save one of them alone.")
    return cases.popitem()[1] if cases else {name: value for name, value in content.items() if name[:2] != "__"}


def _table(case: dict[str, Any], key: str, needed: int, path: Path) -> pd.DataFrame:
    if not isinstance(case[key], np.ndarray) or case[key].dtype.kind not in "fiuc":
        raise GridError(f"{path}: mpc.{key} is not a table of numbers.")
    values = np.atleast_2d(case[key].real.astype(float))
    if values.shape[1] < needed:
        raise GridError(f"{path}: mpc.{key} has {values.shape[1]} columns, and needs {needed}.")
    # In format 1, the columns after these are an optimal power flow's results.
    present = needed if key == "gen" and values.shape[1] == 14 else min(values.shape[1], len(COLUMNS[key]))
    return pd.DataFrame(values[:, :present], columns=COLUMNS[key][:present])
