"""The numbers of a table, with decimal points or commas."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy import ndarray as Array

from gridgnn.formats.spreadsheet import Sheet

_GROUPED = r"[+−-]?[1-9]\d{{0,2}}(?:[{}]\d{{3}})+"
_SPACES = " \u00a0\u202f'’"
_UNGROUPED = r"[+−-]?(?:\d+\{0}?\d*|\{0}\d+)(?:[eE][+-]?\d+)?"
# For each decimal mark, the numbers written with it: plain, or with their thousands grouped.
_NUMBER = {
    mark: re.compile(rf"{_UNGROUPED.format(mark)}|{_GROUPED.format(other + _SPACES)}(?:\{mark}\d*)?")
    for mark, other in ((".", ","), (",", "."))
}
_TO_PLAIN = {".": str.maketrans("−", "-", "," + _SPACES), ",": str.maketrans(",−", ".-", "." + _SPACES)}
_ONLY_PLAIN = {mark: re.compile(rf"[0-9eE+\-{mark}|]*") for mark in ".,"}
_USUAL_MARK = {",": ".", ";": ","}  # by separator. The others, and text in a workbook, go with either.


def is_number(cell: Any) -> bool:
    return not isinstance(cell, str) or any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


def read_numbers(sheet: Sheet, columns: Sequence[int], are_small: Collection[int] = ()) -> Array:
    """[columns, rows]. One decimal mark must fit the whole table. Columns that `are_small` have no thousands."""
    mark = _decimal_mark(sheet, columns, are_small)
    values = np.empty((len(sheet), len(columns)))
    for row, cells in enumerate(sheet):
        chosen = [cells[column] for column in columns]
        if not (sheet.separator and _fill_plain(values[row], chosen, mark)):
            values[row] = [_number(sheet, row, *pair, mark) for pair in zip(columns, chosen, strict=True)]
    return values.T


def _fill_plain(values: Array, cells: list[str], mark: str) -> bool:
    """A whole row at once, if it has nothing but digits and the mark."""
    joined = "|".join(cells)
    if not _ONLY_PLAIN[mark].fullmatch(joined) or joined.count("|") >= len(cells):
        return False
    try:
        values[:] = numbers = list(map(float, cells if mark == "." else joined.replace(",", ".").split("|")))
    except ValueError:
        return False
    return math.isfinite(sum(numbers))


def _number(sheet: Sheet, row: int, column: int, cell: Any, mark: str) -> float:
    number = float(cell.translate(_TO_PLAIN[mark])) if isinstance(cell, str) and _NUMBER[mark].fullmatch(cell) else cell
    if isinstance(number, bool) or not isinstance(number, int | float) or not math.isfinite(number):
        problem = "is empty" if cell == "" else f"holds {str(cell)!r}, which is not a number like the others"
        raise sheet.error(row, f"the cell under {sheet.header[column]!r} {problem}.")
    return number


def _decimal_mark(sheet: Sheet, columns: Sequence[int], are_small: Collection[int]) -> str:
    """The first number that can be read in only one way decides."""
    usual = _USUAL_MARK.get(sheet.separator)
    doubtful = None
    for row, cells in enumerate(sheet):
        for column in columns:
            if not isinstance(cell := cells[column], str) or not ("." in cell or "," in cell):
                continue
            marks = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell)]
            if len(marks) == 1 or (marks and column in are_small):
                return marks[0] if len(marks) == 1 else "." if "." in cell else ","
            if marks and (usual is None or usual not in cell):
                doubtful = doubtful or (row, cell)
    if doubtful:
        row, cell = doubtful
        raise sheet.error(
            row, f"{cell!r} could have decimals or thousands. Save it without thousands, or with four decimals."
        )
    return usual or "."
