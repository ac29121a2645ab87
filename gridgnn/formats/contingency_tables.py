"""Contingency lists in a spreadsheet: by element and index, by buses and circuit, or by our own labels."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gridgnn.errors import NoHeaderError, TableError
from gridgnn.formats.catalogue import BRANCH_KINDS, FAILABLE, catalogue_of
from gridgnn.formats.circuits import circuits_of
from gridgnn.formats.spreadsheet import Sheet, read_sheet
from gridgnn.grid import Grid
from gridgnn.spelling import key

_AND = re.compile(r"\s*(?:[+&;,/]|\band\b)\s*", re.I)
_NO_NAME = re.compile(r"[\W_]+|ditt?o\.?|dto\.?|#(?:N/A|[A-Z/0]+[!?])", re.I)  # ditto marks, and Excel's errors
_FILL_IT = "Write the value in every row, without merged cells or ditto marks."
_GROUP_COLUMNS = ("contingency", "contingency_name", "contingency_id", "outage", "case")
_KIND_COLUMNS = ("element", "element_type", "type", "kind")
_INDEX_COLUMNS = ("index", "element_index")
_FROM_COLUMNS = ("from_bus", "from", "from_bus_number", "frombus", "fbus", "f_bus")
_TO_COLUMNS = ("to_bus", "to", "to_bus_number", "tobus", "tbus", "t_bus")
_THIRD_COLUMNS = ("third_bus", "last_bus", "last_bus_number")
_CIRCUIT_COLUMNS = ("circuit", "ckt", "circuit_id", "id")
_OF_OUR_FILES = {"elements", "status", "violation"}  # beside them, a contingency is a label
_REMARKED = (*BRANCH_KINDS, "gen", "sgen", "ext_grid")  # a remark may well name a bus or a load
_EXPECTED = "the columns contingency, element and index; or from bus, to bus and circuit"


class Listed(NamedTuple):
    names: list[str] | None
    members: list[list[int]]
    notes: tuple[str, ...] = ()


def _has_indices(names: set[str]) -> bool:
    return bool(names & set(_KIND_COLUMNS) and names & {*_INDEX_COLUMNS, "name", "element_name"})


def _has_buses(names: set[str]) -> bool:
    return bool(names & set(_FROM_COLUMNS) and names & set(_TO_COLUMNS))


def _has_labels(names: set[str]) -> bool:
    return "elements" in names or ("contingency" in names and bool(names & _OF_OUR_FILES))


def read_contingency_table(grid: Grid, path: Path) -> Listed:
    """A single column `contingency` is tried last, as it may be a title above another header."""
    try:
        sheet = read_sheet(
            path, lambda names: _has_indices(names) or _has_buses(names) or _has_labels(names), _EXPECTED
        )
    except NoHeaderError:
        sheet = read_sheet(path, lambda names: names in ({"contingency"}, {"outage"}), _EXPECTED)
    names = set(map(key, sheet.header))
    return (_by_index if _has_indices(names) else _by_buses if _has_buses(names) else _by_label)(grid, sheet)


def _grouped(
    grid: Grid, sheet: Sheet, used: Sequence[int | None], members_of: Callable[[list[Any]], list[int]]
) -> Listed:
    """The first of the columns that are `used` names the contingency."""
    group = used[0]
    grouped: dict[Any, tuple[str, list[int]]] = {}
    owners: list[list[int]] = []  # each row's contingency
    for row, cells in enumerate(sheet):
        try:
            label = "" if group is None else str(_filled(sheet, cells, group))
            if group is not None and _NO_NAME.fullmatch(label):
                raise TableError(f"{label!r} under {sheet.header[group]!r} is no name. {_FILL_IT}")
            members = members_of(cells)
        except TableError as error:
            raise sheet.error(row, str(error)) from None
        owners.append(grouped.setdefault(row if group is None else key(label), (label, []))[1])
        owners[-1].extend(members)
    _refuse_further_elements(grid, sheet, used, owners)
    labels, lists = map(list, zip(*grouped.values(), strict=True))
    return Listed(None if group is None else labels, lists, sheet.notes(used))


def _filled(sheet: Sheet, cells: list[Any], column: int) -> Any:
    if cells[column] == "":
        raise TableError(f"the cell under {sheet.header[column]!r} is empty. {_FILL_IT}")
    return cells[column]


def _by_index(grid: Grid, sheet: Sheet) -> Listed:
    catalogue = catalogue_of(grid)
    group, kind, index, name = _index_columns(sheet)

    def members_of(cells: list[Any]) -> list[int]:
        reference = index if name is None or (index is not None and cells[index] != "") else name
        assert reference is not None
        given = _filled(sheet, cells, kind), _filled(sheet, cells, reference)
        member = catalogue.find(*given, FAILABLE, is_name=reference == name)
        if name is not None and (named := catalogue.named(member, cells[name])) and member not in named:
            raise TableError(f"the index says {grid.labels[member]}, and the name says {grid.labels[named[0]]}.")
        return [member]

    return _grouped(grid, sheet, (group, kind, index, name), members_of)


def _by_buses(grid: Grid, sheet: Sheet) -> Listed:
    group = sheet.column(*_GROUP_COLUMNS, "name")
    first, second, third, circuit = (
        sheet.column(*names) for names in (_FROM_COLUMNS, _TO_COLUMNS, _THIRD_COLUMNS, _CIRCUIT_COLUMNS)
    )
    used = group, first, second, third, circuit
    _refuse_other_columns(sheet, used, "contingency, from bus, to bus and circuit")

    def members_of(cells: list[Any]) -> list[int]:
        buses = [_filled(sheet, cells, column) for column in (first, second) if column is not None]
        buses += [] if third is None or cells[third] in ("", "0", 0) else [cells[third]]
        return [circuits_of(grid).find("branch", buses, "" if circuit is None else cells[circuit])]

    return _grouped(grid, sheet, used, members_of)


def _by_label(grid: Grid, sheet: Sheet) -> Listed:
    """Our own files have a contingency in many rows. It counts once."""
    labels, names = sheet.column("elements", "contingency", "outage"), sheet.column("contingency", "outage")
    assert labels is not None
    found: dict[str, list[int]] = {}
    known: dict[str, list[int]] = {}
    for row, cells in enumerate(sheet):
        try:
            label = str(_filled(sheet, cells, labels))
            name = label if names is None else str(_filled(sheet, cells, names))
            if label not in known:
                known[label] = catalogue_of(grid).labelled(label)
        except TableError as error:
            hint = " For contingencies with names of your own, give by_contingency.csv." * (names == labels)
            raise sheet.error(row, f"{error}{hint * bool(sheet.other_columns([labels]))}") from None
        found[name] = list(dict.fromkeys([*found.get(name, []), *known[label]]))
    return Listed(None if names in (None, labels) else list(found), list(found.values()))


def _refuse_further_elements(grid: Grid, sheet: Sheet, used: Sequence[int | None], owners: list[list[int]]) -> None:
    """A remark that is nothing but other elements, such as `line 7`, was meant to fail too."""
    others = sheet.other_columns(used)
    catalogue = catalogue_of(grid)
    for row, cells in enumerate(sheet if others else ()):
        for column in others:
            listed = [catalogue.meant(part, _REMARKED) for part in _AND.split(str(cells[column]))]
            if all(listed) and any(set(members).isdisjoint(owners[row]) for members in listed):
                raise sheet.error(
                    row,
                    f"{str(cells[column])!r} under {sheet.header[column]!r} names a further element. Give each element "
                    "a row; rows of one contingency fail together. Or remove that column.",
                )


def _index_columns(sheet: Sheet) -> tuple[int | None, int, int | None, int | None]:
    """Those of the contingency, and of the element's kind, index and name."""
    group, kind, index = (sheet.column(*names) for names in (_GROUP_COLUMNS, _KIND_COLUMNS, _INDEX_COLUMNS))
    assert kind is not None
    name, plain_name = sheet.column("element_name", "name"), sheet.column("name")
    if group is None and plain_name is not None and plain_name < kind and (index, name) != (None, plain_name):
        group = plain_name  # in front of the element, it names the contingency
        name = sheet.column("element_name")
    _refuse_other_columns(sheet, (group, kind, index, name), "contingency, element and index")
    return group, kind, index, name


def _refuse_other_columns(sheet: Sheet, used: Sequence[int | None], expected: str) -> None:
    """A column that is passed over must not be able to join rows, or to list a further element."""
    for column in sheet.other_columns(used):
        if used[0] is None or _lists_elements(sheet, column):
            raise TableError(
                f"{sheet.source}: the column {sheet.header[column]!r} is not understood. Give each element a row under "
                f"{expected}; rows of one contingency fail together."
            )


def _lists_elements(sheet: Sheet, column: int) -> bool:
    is_named_so = re.match(r"element|index|(from|to)_?bus_?\d", key(sheet.header[column]))
    return bool(is_named_so) or any(key(cells[column]) in _REMARKED for cells in sheet)
