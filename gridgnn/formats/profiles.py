"""Reading profiles: from a file, from tables, or from a SimBench network."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from gridgnn.caching import derived
from gridgnn.errors import SettingError, TableError, require
from gridgnn.formats import simbench
from gridgnn.formats.decimals import is_number, read_numbers
from gridgnn.formats.profile_columns import EXPECTED, KINDS_BY_FIELD, TOTALS, profiles_of
from gridgnn.formats.spreadsheet import Sheet, read_sheet
from gridgnn.grid import Grid
from gridgnn.grid.profiles import Profiles, Series
from gridgnn.grid.scenarios import Dispatch
from gridgnn.spelling import key

type ProfileSource = Any  # a file, "simbench", {(element, column): table}, a table like a file, or scales

_NO_SCALES = ("mw", "mvar", "kw", "kvar", "vm_pu")  # how the names of powers and set-points end
_SUMMARY_LABELS = ("total", "totals", "grand_total", "subtotal", "sum", "mean", "average", "summe", "gesamt")
_FLAGS = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "yes", "on", "wahr"), 1.0),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "no", "off", "falsch"), 0.0),
}


def read_profiles(grid: Grid, source: ProfileSource) -> Profiles:
    """None is one step, at the grid's stored dispatch."""
    if source is None:
        return Profiles(grid, np.zeros(1, dtype=np.int64))
    if isinstance(source, str) and key(source) == "simbench":
        return _from_tables(grid, simbench.absolute_tables(grid))
    if isinstance(source, str | os.PathLike):
        return _from_file(grid, Path(source))
    if isinstance(source, pd.Series):
        name = key(source.name)
        source = source.to_frame(source.name if _is_value(name) or name.endswith(_NO_SCALES) else "scale")
    if isinstance(source, pd.DataFrame):
        time = next((name for name in source if key(name) == "time"), None)
        table = source if time is None else source.set_index(time)
        return _from_columns(grid, "profiles", table.index, [str(name) for name in table], _numbers(table, "profiles"))
    require(isinstance(source, Mapping) and source, "profiles is a file, or tables such as {('load', 'p_mw'): table}.")
    is_relative = set(source) == set(simbench.TABLES)
    return _from_tables(grid, simbench.absolute_tables(grid, source) if is_relative else source)


def _is_value(name: str) -> bool:
    return name in TOTALS or "." in name.strip(".")


def _from_file(grid: Grid, path: Path) -> Profiles:
    def is_header(names: set[str]) -> bool:
        return "time" in names and any(map(_is_value, names))

    sheet = read_sheet(path, is_header, f"a column time, and {EXPECTED}")
    time, date = sheet.column("time"), sheet.column("date")
    assert time is not None
    others = {
        column for column, name in enumerate(sheet.header) if column not in (time, date) and not _is_value(key(name))
    }
    labels = []
    with_text = set[int]()
    with_numbers = set[int]()
    for row, cells in enumerate(sheet):
        if cells[time] == "":
            raise sheet.error(row, "the cell under 'time' is empty.")
        if key(cells[time]).rstrip(":") in _SUMMARY_LABELS:
            raise sheet.error(row, f"{cells[time]!r} is not a time step. Remove that row.")
        day = "" if date is None else str(cells[date]).removesuffix(" 00:00:00")
        labels.append(f"{day} {cells[time]}" if day else cells[time])
        for column in (column for column in others - with_text if cells[column] != ""):
            (with_numbers if is_number(cells[column]) else with_text).add(column)
    # A column of remarks is passed over. One of numbers must be understood, as a typo would leave a load unchanged.
    for column in sorted(with_numbers - with_text):
        raise TableError(f"{sheet.source}, column {sheet.header[column]!r}: expected {EXPECTED}. Rename or remove it.")
    columns = [column for column in range(len(sheet.header)) if column not in (time, date, *others)]
    flags = [column for column in columns if key(sheet.header[column]).endswith(".in_service")]
    columns = [column for column in columns if column not in flags]
    are_small = {column for column in columns if key(sheet.header[column]).endswith(("scale", "vm_pu", ".tap", "_ka"))}
    values = [*(read_numbers(sheet, columns, are_small) if columns else ()), *_read_flags(sheet, flags)]
    columns += flags
    names = [sheet.header[column] for column in columns]
    profiles = _from_columns(grid, sheet.source, pd.Index(labels), names, values)
    return replace(profiles, notes=(*sheet.notes([time, date, *columns]), *profiles.notes))


def _read_flags(sheet: Sheet, columns: list[int]) -> Array:
    """[columns, rows]."""
    values = np.empty((len(columns), len(sheet)))
    for row, cells in enumerate(sheet if columns else ()):
        values[:, row] = flags = [_FLAGS.get(str(cells[column]).lower(), np.nan) for column in columns]
        for column in np.compress(np.isnan(flags), columns):
            raise sheet.error(row, f"{str(cells[column])!r} under {sheet.header[column]!r} is not 1, 0, true or false.")
    return values


def _from_tables(grid: Grid, tables: Mapping[Any, Any]) -> Profiles:
    for what, table in tables.items():
        is_table = isinstance(table, pd.DataFrame | Mapping) or getattr(table, "name", None) is not None
        require(is_table, f"profiles[{what!r}] must be a DataFrame, with a row per step and a column per element.")
    frames = {what: table if isinstance(table, pd.DataFrame) else pd.DataFrame(table) for what, table in tables.items()}
    filled = {what: frame for what, frame in frames.items() if len(frame.columns)}  # the grid may lack a kind
    frames = filled or frames
    index = next(iter(frames.values())).index
    series: list[Series] = []
    names: list[str] = []
    columns: list[Array] = []
    for what, frame in frames.items():
        if not (isinstance(what, tuple) and len(what) == 2):
            raise SettingError(f"A key of profiles is like ('load', 'p_mw'), not {what!r}.")
        if not frame.index.equals(index):
            raise TableError(f"profiles[{what!r}] has other time steps than the first table.")
        kind, field = what
        values = _numbers(frame, f"profiles[{what!r}]")
        if (units := _plain_units(grid, kind, field, frame.columns.tolist())) is None:
            names += [f"{kind}.{column}.{field}" for column in frame.columns]
            columns += list(values)
        else:
            series.append(Series(field, units, values.copy(order="K")))  # a result may be read after the table changes
    times = _times("profiles", index, len(series) + len(names))
    return profiles_of(grid, "profiles", times, series, _by_name("profiles", names, columns))


def _plain_units(grid: Grid, kind: Any, field: Any, columns: list[Any]) -> Array | None:
    """Columns that are the indices of units need no parsing."""
    if field not in Dispatch._fields or kind not in KINDS_BY_FIELD[field]:
        return None
    units = list(map(_units_by_index(grid, kind).get, columns))
    return np.array(units) if units and None not in units else None


@derived
def _units_by_index(grid: Grid, kind: str) -> dict[int, int]:
    rows = np.flatnonzero(grid.units.kind == kind)
    return dict(zip(grid.units.index[rows].tolist(), rows.tolist(), strict=True))


def _numbers(table: pd.DataFrame, source: str) -> Array:
    """[columns, steps]."""
    values = table.to_numpy()
    if values.dtype.kind in "mM":
        raise TableError(f"{source} holds times where numbers are needed.")
    if values.dtype != float:
        values = table.apply(pd.to_numeric, errors="coerce").to_numpy(float, na_value=np.nan)
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise TableError(f"{source}, row {table.index[row]}: column {table.columns[column]} is empty or not a number.")
    return values.T


def _times(source: str, index: pd.Index, columns: int) -> Array:
    if not columns or not len(index):
        raise TableError(f"{source} has no time steps or no columns.")
    is_plain = index.inferred_type in ("string", "integer", "floating", "datetime64") and not index.hasnans
    return np.asarray(index) if is_plain else np.array([str(label) for label in index], dtype=object)


def _from_columns(grid: Grid, source: str, index: pd.Index, names: list[str], values: Iterable[Array]) -> Profiles:
    return profiles_of(grid, source, _times(source, index, len(names)), [], _by_name(source, names, values))


def _by_name(source: str, names: list[str], values: Iterable[Array]) -> dict[str, Array]:
    for name in (name for name, count in Counter(names).items() if count > 1):
        raise TableError(f"{source} has the column {name!r} twice.")
    return dict(zip(names, values, strict=True))
