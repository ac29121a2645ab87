"""From a name, a file or a network to a `Grid`."""

import difflib
import inspect
import os
import random
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from gridgnn.errors import GridError, GridGNNError
from gridgnn.grid.model import Grid

type GridSource = Any  # a name, a path, a Grid, or a network of pandapower or pypowsybl

MAX_FILE_BYTES = 500_000_000
_POWSYBL_SUFFIXES = (".raw", ".rawx", ".xiidm", ".uct", ".zip")
_SUFFIXES = (".json", ".m", ".mat", *_POWSYBL_SUFFIXES)


def load_grid(source: GridSource) -> Grid:
    """Read a grid once. The result goes wherever a grid does, and saves each call the conversion and the base case.

    Args:
        source: A `pandapower.networks` name, a network of pandapower or pypowsybl, or a grid file: pandapower's
            .json, MATPOWER's .m or .mat, or .raw, .rawx, .xiidm, .uct or a CGMES .zip.
    """
    if isinstance(source, Grid):
        return source
    grid = _read(source)
    for note in grid.notes:
        warnings.warn(f"{grid.name}: {note}", stacklevel=2)
    return grid


def _read(source: GridSource) -> Grid:
    if isinstance(source, dict) and "bus" in source:
        from gridgnn.formats.pandapower_net import from_pandapower

        return from_pandapower(source, str(source.get("name") or "grid"))
    if type(source).__module__.startswith("pypowsybl.network"):
        from gridgnn.formats.powsybl.files import from_powsybl

        return from_powsybl(source)
    if not isinstance(source, str | os.PathLike):
        raise GridError(
            f"A grid is a name, a file, or a network of pandapower or pypowsybl, not {type(source).__name__}."
        )
    return _named_grid(str(source)) if is_grid_name(source) else _grid_file(Path(source))


def is_grid_name(source: GridSource) -> bool:
    return isinstance(source, str) and source.isidentifier()


def _grid_file(path: Path) -> Grid:
    suffix = path.suffix.lower()
    if not os.path.isfile(path):  # which, unlike `Path`, takes a name that is too long
        raise GridError(f"There is no grid file {path}.")
    if suffix not in _SUFFIXES:
        raise GridError(f"{path}: grid files end in {', '.join(_SUFFIXES)}. Save it with to_json or savecase.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise GridError(f"{path} is larger than {MAX_FILE_BYTES // 10**6} MB, the limit for a grid file.")
    try:
        if suffix == ".json":
            from gridgnn.formats.pandapower_json import read_json
            from gridgnn.formats.pandapower_net import from_pandapower

            return from_pandapower(read_json(path), path.name)
        if suffix in _POWSYBL_SUFFIXES:
            from gridgnn.formats.powsybl.files import read_powsybl

            return read_powsybl(path)
        from gridgnn.formats.matpower_files import read_matpower

        return read_matpower(path)
    except GridGNNError:
        raise
    except Exception as error:  # the parsers raise a different type for every kind of damage
        raise GridError(f"{path} cannot be read as a grid: {error}") from error


@lru_cache(maxsize=16)
def _named_grid(name: str) -> Grid:
    from gridgnn.formats.pandapower_net import from_pandapower

    return from_pandapower(named_net(name), name)


def net_makers() -> dict[str, Any]:
    """The functions of `pandapower.networks` that need no argument."""
    import pandapower.networks

    return {
        name: function
        for name, function in inspect.getmembers(pandapower.networks, inspect.isfunction)
        if function.__module__.startswith("pandapower.networks")
        and all(
            p.default is not p.empty or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
            for p in inspect.signature(function).parameters.values()
        )
    }


def named_net(name: str) -> Any:
    """A network of `pandapower.networks`. The random ones come out the same every time."""
    makers = net_makers()
    if name not in makers:
        close = difflib.get_close_matches(name.lower(), makers) or ["case14", "case118"]
        raise GridError(f"Unknown grid {name!r}. Give a file, or a pandapower network such as {', '.join(close)}.")
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        net = makers[name]()
    except Exception as error:
        raise GridError(f"pandapower.networks.{name}() failed: {error}") from error
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
    if not isinstance(net, dict) or "bus" not in net:
        raise GridError(f"pandapower.networks.{name}() does not return a network.")
    return net
