"""What fails together: every outage of a kind, a user's lists, or a file."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from gridgnn.caching import derived
from gridgnn.errors import SettingError, TableError, require
from gridgnn.formats.catalogue import FAILABLE, catalogue_of
from gridgnn.formats.change_tables import read_change_table
from gridgnn.formats.contingency_tables import Listed, read_contingency_table
from gridgnn.formats.psse_con import read_con
from gridgnn.formats.spreadsheet import check_file
from gridgnn.grid import Grid
from gridgnn.grid.contingencies import Contingencies
from gridgnn.grid.regions import EVERYWHERE, Region
from gridgnn.spelling import key

type OutageSource = Any  # "n-1", a label, a file, lists of labels or (element, index), or such lists by name

MAX_CONTINGENCIES = 20_000_000
_EVERY = ("n-1", "n-1-branches", "n-1-generators", "n-1-buses", "n-2")
_CHOICES = ", ".join(_EVERY)
_SCRIPTS = {".con": read_con, ".m": read_change_table}
_LABEL = re.compile(rf"(?:{'|'.join(FAILABLE)}) .*(?<!\.csv)(?<!\.xlsx)(?<!\.con)(?<!\.m)|intact", re.I | re.S)


def read_contingencies(grid: Grid, source: OutageSource, region: Region = EVERYWHERE) -> Contingencies:
    """None is the intact grid alone."""
    if source is None:
        return Contingencies.none()
    if isinstance(source, str) and (name := key(source).replace("_", "-")) in _EVERY:
        return _pairs(grid, region) if name == "n-2" else _singles(grid, name, region)
    listed = _listed(grid, source)
    return listed if region == EVERYWHERE else _within(grid, listed, region)


def _listed(grid: Grid, source: OutageSource) -> Contingencies:
    if isinstance(source, str) and _LABEL.fullmatch(source) and not os.path.exists(source):
        return _from_lists(grid, [source], None)
    if isinstance(source, str | os.PathLike):
        is_file = Path(source).suffix or os.path.exists(source)
        require(is_file, f"outages is {_CHOICES}, a label such as 'line 3' or a file, not {str(source)!r}.")
        return _from_file(grid, Path(source))
    if not isinstance(source, Iterable) or isinstance(source, pd.DataFrame):
        raise SettingError(f"outages is {_CHOICES}, a file, a list or a dict, not a {type(source).__name__}.")
    if isinstance(source, Mapping) or (isinstance(source, pd.Series) and source.index.inferred_type == "string"):
        lists = [outage for _, outage in source.items()]
        return _from_lists(grid, lists, np.array([str(name) for name, _ in source.items()], dtype=object))
    return _from_lists(grid, list(source), None)


def _where(region: Region) -> str:
    return "" if region == EVERYWHERE else f" {region}"


def _singles(grid: Grid, name: str, region: Region) -> Contingencies:
    if name == "n-1-buses":
        members = grid.first_bus + np.flatnonzero(_bus_bars(grid))
    else:
        is_branch = grid.elements.in_service & (name != "n-1-generators")
        members = np.flatnonzero(np.r_[is_branch, grid.generators & (name != "n-1-branches")])
    members = members[region.members(grid)[members]]
    require(len(members), f"{name} is empty, as {grid.name} has none of those in service{_where(region)}.")
    return Contingencies(members, np.arange(len(members) + 1))


def _bus_bars(grid: Grid) -> Array:
    """For the buses and then the sections. Where a node has sections, its other buses are only their bays."""
    node = grid.buses.node[grid.bus_of_member]
    is_section = np.arange(len(node)) >= len(grid.buses)
    return (node >= 0) & (is_section | ~np.isin(node, node[is_section]))


def _pairs(grid: Grid, region: Region) -> Contingencies:
    branches = np.flatnonzero(grid.elements.in_service & region.members(grid)[: len(grid.elements)]).astype(np.int32)
    count = len(branches) * (len(branches) - 1) // 2
    require(count, f"{grid.name} has no pair of branches in service{_where(region)}.")
    require(count <= MAX_CONTINGENCIES, f"n-2 is {count:,} contingencies here, and the limit is {MAX_CONTINGENCIES:,}.")
    members = np.stack([branches[side] for side in np.triu_indices(len(branches), 1)], axis=1)
    return Contingencies(members.ravel(), np.arange(0, 2 * count + 1, 2))


def _within(grid: Grid, listed: Contingencies, region: Region) -> Contingencies:
    """Those with a member there, and the intact grid."""
    is_kept = listed.sizes == 0
    is_kept[listed.owners[region.members(grid)[listed.members]]] = True
    require(is_kept.any(), f"None of the outages lies {region}.")
    names = None if listed.given_names is None else listed.given_names[is_kept]
    return replace(listed.take(np.flatnonzero(is_kept)), given_names=names, notes=listed.notes)


def _from_lists(grid: Grid, lists: list[Any], names: Array | None) -> Contingencies:
    require(lists, "outages is empty. The intact grid alone is [[]].")
    try:
        sizes = np.fromiter(map(len, lists), np.int64, len(lists))
        members = np.fromiter(map(_failable(grid).__getitem__, chain.from_iterable(lists)), np.int64)
    except KeyError, TypeError:  # labels, names, other spellings or a mistake: look closely
        return _of_members([_members(grid, outage, place) for place, outage in enumerate(lists)], names)
    return Contingencies.of_sizes(members, sizes, names)


def _of_members(lists: list[list[int]], names: Array | None) -> Contingencies:
    sizes = np.array([len(members) for members in lists])
    return Contingencies.of_sizes(np.fromiter(chain.from_iterable(lists), np.int64), sizes, names)


@derived
def _failable(grid: Grid) -> dict[tuple[str, int], int]:
    return {pair: member for pair, member in catalogue_of(grid).by_index.items() if pair[0] in FAILABLE}


def _members(grid: Grid, outage: Any, place: int) -> list[int]:
    catalogue = catalogue_of(grid)
    members = []
    try:
        for part in [outage] if isinstance(outage, str) or not isinstance(outage, Iterable) else outage:
            if isinstance(part, str) and _LABEL.fullmatch(part.strip()):
                members += catalogue.labelled(part)
            elif isinstance(part, tuple | list) and len(part) == 2:
                members.append(catalogue.find(part[0], part[1], FAILABLE))
            else:
                break
        else:
            return members
    except TableError as error:
        raise TableError(f"outages[{place}]: {error}") from None
    raise TableError(
        f"outages[{place}] must be a list of pairs such as [('line', 3)], or a label such as 'line 3', not {outage!r}."
    )


def _from_file(grid: Grid, path: Path) -> Contingencies:
    if read := _SCRIPTS.get(path.suffix.lower()):
        check_file(path)
        found = read(grid, path)
        listed = Listed([name for name, _ in found], [members for _, members in found])
    else:
        listed = read_contingency_table(grid, path)
    names = None if listed.names is None else np.array(listed.names, dtype=object)
    return replace(_of_members(listed.members, names), notes=listed.notes)
