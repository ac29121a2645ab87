"""The one reader of CSV and Excel tables, as spreadsheets save them."""

import csv
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from gridgnn.errors import NoHeaderError, TableError
from gridgnn.formats.workbook import Uncomputed, workbook_rows
from gridgnn.spelling import key

MAX_FILE_BYTES = 500_000_000
MAX_ROWS = 3_000_000
MAX_CELLS = 100_000_000
MAX_WORKBOOK_CELLS = 20_000_000
_ROWS_ABOVE_HEADER = 50
_SEPARATORS = ",;\t|"
_WORKBOOKS = (".xlsx", ".xlsm")
_OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")
_BETWEEN_CELLS = "\x1f"

NumberedRows = Iterator[
    tuple[int, list[Any]]
]  # those that are not empty, with their numbers as the user's program shows them
IsHeader = Callable[[set[str]], bool]


@dataclass(frozen=True)
class Sheet:
    """Iterating gives its rows, as wide as the header: stripped text, or Excel's numbers and dates."""

    source: str
    header: list[str]  # stripped; `key` compares them
    packed: list[str | list[Any]]  # a row of text is kept as one string, which takes an eighth of the memory
    row_numbers: list[int]
    separator: str  # none in a workbook
    ignored: tuple[str, ...]  # what lies beside the table

    def __len__(self) -> int:
        return len(self.packed)

    def __iter__(self) -> Iterator[list[Any]]:
        return (row.split(_BETWEEN_CELLS) if isinstance(row, str) else row for row in self.packed)

    def error(self, row: int, message: str) -> TableError:
        return TableError(f"{self.source}, row {self.row_numbers[row]}: {message}")

    def column(self, *names: str) -> int | None:
        """The first column with one of these names, tried in their order."""
        keys = [key(cell) for cell in self.header]
        return next((keys.index(name) for name in names if name in keys), None)

    def other_columns(self, used: Sequence[int | None]) -> list[int]:
        return sorted(set(range(len(self.header))) - set(used))

    def notes(self, used: Sequence[int | None]) -> tuple[str, ...]:
        """What a reader of these columns has passed over."""
        columns = [f"the column {self.header[place]!r}" for place in self.other_columns(used)]
        return (f"Ignored in {self.source}: {', '.join(ignored)}.",) if (ignored := [*columns, *self.ignored]) else ()


def read_sheet(path: Path, is_header: IsHeader, expected: str) -> Sheet:
    """The table under the first row that `is_header` accepts. `expected` describes such a row."""
    try:
        check_file(path)
        sheet = (_from_workbook if path.suffix.lower() in _WORKBOOKS else _from_text)(path, is_header)
    except TableError:
        raise
    except UnicodeDecodeError as error:
        raise TableError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8', or as an .xlsx workbook.") from error
    except Exception as error:  # openpyxl raises a different type for every kind of damage
        raise TableError(f"{path} cannot be read as a table: {error}") from error
    if sheet is None:
        raise NoHeaderError(f"{path} has no header row with {expected}.")
    return sheet


def check_file(path: Path) -> None:
    if not path.is_file():
        raise TableError(f"There is no file {path}.")
    if path.suffix.lower() in _OTHER_WORKBOOKS:
        raise TableError(f"{path} is a workbook in the format {path.suffix}. Save it as .xlsx, or as 'CSV UTF-8'.")
    if path.suffix.lower() == ".parquet":
        raise TableError(
            f"{path} is a Parquet file. Give a CSV or .xlsx file, such as a screening's by_contingency.csv."
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise TableError(f"{path} is larger than {MAX_FILE_BYTES // 10**6} MB, the limit for a table.")


def _from_workbook(path: Path, is_header: IsHeader) -> Sheet | None:
    found = {}
    others = []
    for title, cells in workbook_rows(path):
        rows = _filled(cells)
        header, above = _find_header(rows, is_header)
        if header is not None:
            found[title] = _sheet(path.name, header, rows, "", above)
        elif above:
            others.append(f"the sheet {title!r}")
    if len(found) > 1:
        raise TableError(f"{path} has such a table on each of the sheets {', '.join(found)}. Join them on one sheet.")
    return next((replace(sheet, ignored=(*sheet.ignored, *others)) for sheet in found.values()), None)


def _from_text(path: Path, is_header: IsHeader) -> Sheet | None:
    for separator in _SEPARATORS:
        with closing(_lines(path)) as lines:
            # Line by line, so that a quote in a title cannot swallow the header.
            singly = (next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in lines)
            header, above = _find_header(_filled(_headings(singly)), is_header)
            if header is not None:
                rows = _filled(_records(path.name, lines, separator, header), start=header[0] + 1)
                return _sheet(path.name, header, rows, separator, above)
    return None


def _lines(path: Path) -> Generator[str]:
    with path.open(encoding="utf-8-sig") as file:
        yield from file


def _headings(rows: Iterator[list[str]]) -> Iterator[list[str]]:
    """With the wrong separator, a long header is one cell, and too long for the parser."""
    try:
        yield from rows
    except csv.Error:
        return


def _records(source: str, lines: Iterator[str], separator: str, header: tuple[int, list[Any]]) -> Iterator[list[str]]:
    number, names = header
    stray = "Is a quotation mark not closed? Remove it, or write it twice inside a quoted cell."
    try:
        for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True):
            # Two stray marks, as ditto marks are, quote everything between them.
            if any("\n" in cell and cell.count(separator) >= len(names) - 1 for cell in cells):
                raise TableError(f"{source}, row {number + 1}: a quoted cell runs on over further rows. {stray}")
            number += 1
            yield cells
    except csv.Error as error:
        raise TableError(f"{source}, row {number + 1}: {error}. {stray}") from None


def _filled(rows: Iterator[Sequence[Any]], start: int = 1) -> NumberedRows:
    for number, row in enumerate(rows, start):
        cells = [cell.strip() if isinstance(cell, str) else "" if cell is None else cell for cell in row]
        if cells.count("") < len(cells):
            yield number, cells


def _find_header(rows: NumberedRows, is_header: IsHeader) -> tuple[tuple[int, list[Any]] | None, int]:
    """The header, and how many rows stand above it."""
    above = 0
    for number, row in islice(rows, _ROWS_ABOVE_HEADER):
        if is_header({key(cell) for cell in row if cell != ""}):
            return (number, list(map(str, row))), above
        above += 1
    return None, above


def _sheet(source: str, header_row: tuple[int, list[Any]], rows: NumberedRows, separator: str, above: int) -> Sheet:
    header = header_row[1]
    named = [place for place, name in enumerate(header) if name]
    unnamed = set(range(len(header))) - set(named)
    keys = [key(header[place]) for place in named]
    if len(set(keys)) < len(keys):
        raise TableError(f"{source} has the column {next(k for k in keys if keys.count(k) > 1)!r} twice.")
    most_cells = MAX_CELLS if separator else MAX_WORKBOOK_CELLS
    packed: list[str | list[Any]] = []
    numbers = []
    has_counter = False
    for number, row in rows:
        if len(packed) >= min(MAX_ROWS, most_cells // len(named)):
            raise TableError(
                f"{source} has more than {MAX_ROWS:,} rows or {most_cells:,} cells, the limits for a table."
            )
        for cell in (cell for cell in row if isinstance(cell, Uncomputed)) if not separator else ():
            raise TableError(f"{source}: {cell} is a formula without a stored value. Open and save the file in Excel.")
        row += [""] * (len(header) - len(row))
        # A first column without a name is a row counter, as pandas writes one.
        has_counter |= 0 in unnamed and row[0] != ""
        if stray := [row[place] for place in (*unnamed - {0}, *range(len(header), len(row))) if row[place] != ""]:
            raise TableError(
                f"{source}, row {number}: {str(stray[0])!r} stands under no column. Is it a decimal comma?"
            )
        if row[: len(header)] != header:  # a header may repeat, where tables were joined
            packed.append(_packed([row[place] for place in named]) if separator else [row[place] for place in named])
            numbers.append(number)
    if not packed:
        raise TableError(f"{source} has no rows under its header.")
    ignored = ["the first column, which has no name"] * has_counter
    ignored += [f"{above} {'rows' if above > 1 else 'row'} above the header"] * (above > 0)
    return Sheet(source, [header[place] for place in named], packed, numbers, separator, tuple(ignored))


def _packed(cells: list[str]) -> str | list[str]:
    joined = _BETWEEN_CELLS.join(cells)
    return joined if joined.count(_BETWEEN_CELLS) < len(cells) else cells
