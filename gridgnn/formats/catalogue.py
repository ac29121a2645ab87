"""Finding the user's elements by table and by index or name, or by the label that we print."""

import re
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from numbers import Real
from typing import Any

from gridgnn.caching import derived
from gridgnn.errors import TableError
from gridgnn.grid import Grid
from gridgnn.grid.model import INTACT
from gridgnn.spelling import key

BRANCH_KINDS = ("line", "trafo", "trafo3w", "impedance", "branch", "tie_line", "boundary_line")
FAILABLE = (*BRANCH_KINDS, "gen", "sgen", "ext_grid", "load", "storage", "shunt", "bus", "busbar_section")
_SYNONYMS = {
    "transformer": "trafo",
    "transformer3w": "trafo3w",
    "two_windings_transformer": "trafo",
    "three_windings_transformer": "trafo3w",
    "dangling_line": "boundary_line",
    "generator": "gen",
    "external_grid": "ext_grid",
    "battery": "storage",
    "shunt_compensator": "shunt",
    "busbar": "busbar_section",
    "bus_bar": "busbar_section",
}
_MOST_PLUSES_IN_A_NAME = 8


class Catalogue:
    """Finds the numbers of `Grid.members`."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.kinds = [kind for table in grid.members for kind in table.kind.tolist()]
        self.indices = [index for table in grid.members for index in table.index.tolist()]
        self._present = set(self.kinds)
        self._has_ids = grid.buses.index.dtype.kind == "U"
        self.by_index = {pair: n for n, pair in enumerate(zip(self.kinds, self.indices, strict=True))}

    @cached_property
    def _by_text(self) -> dict[tuple[str, str], int]:
        return {(kind, str(index)): number for (kind, index), number in self.by_index.items()}

    @cached_property
    def _by_name(self) -> dict[tuple[str, str], list[tuple[int, str]]]:
        """An id counts as a name too, as it can be typed in another case."""
        found = defaultdict(list)
        for number, name in enumerate(name for table in self.grid.members for name in table.name.tolist()):
            found[self.kinds[number], key(name)].append((number, name.strip()))
            if self._has_ids and key(self.indices[number]) != key(name):
                found[self.kinds[number], key(self.indices[number])].append((number, self.indices[number].strip()))
        return found

    @cached_property
    def _by_label(self) -> dict[str, int]:
        return {key(label): number for number, label in enumerate(self.grid.labels) if self.kinds[number] in FAILABLE}

    def named(self, like: int, name: Any) -> list[int]:
        """The rows with this name in the same table as the row `like`."""
        return [number for number, own in self._by_name.get((self.kinds[like], key(name)), []) if own]

    def meant(self, text: str, allowed: tuple[str, ...]) -> list[int]:
        """The rows that a text such as `line 7`, `Line North` or `North` can stand for. A bare number is none."""
        kind, reference = _kind_and_reference(text)
        with suppress(TableError):
            return [self.find(kind, reference, allowed)]
        names = (self._by_name.get((own, key(text)), []) for own in allowed if kind)
        return [number for found in names for number, _ in found]

    def labelled(self, text: str) -> list[int]:
        """The members of `line 3 (North) + gen 1`, with or without the names in brackets."""
        parts = re.split(r"(\s*\+\s*)", text.strip())
        members = []
        while parts and key(text) != INTACT:
            # A name may have pluses of its own, so the longest label that fits is taken.
            lengths = range(min(len(parts), 2 * _MOST_PLUSES_IN_A_NAME + 1), 0, -2)
            length = next((own for own in lengths if key("".join(parts[:own])) in self._by_label), 1)
            members.append(self._one_labelled("".join(parts[:length])))
            del parts[: length + 1]
        return members

    def _one_labelled(self, label: str) -> int:
        kind, reference = _kind_and_reference(label)
        if key(label) not in self._by_label and not (kind and reference):
            raise TableError(f"{label!r} is no element of the grid. Write it as reports do, such as {self._example!r}.")
        with suppress(TableError):
            return self.find(kind, reference, FAILABLE, is_exact=True)
        return self._by_label[key(label)] if key(label) in self._by_label else self.find(kind, reference, FAILABLE)

    @property
    def _example(self) -> str:
        return f"{self.kinds[0]} {self.indices[0]}"

    def find(
        self, kind: Any, reference: Any, allowed: tuple[str, ...], is_name: bool = False, is_exact: bool = False
    ) -> int:
        """`reference` is an index if it is a whole number, unless `is_name`. `is_exact` takes nothing but an index."""
        table = kind if kind in allowed else self._table(kind)
        if not is_name and table in allowed and (number := self._by_text.get((table, str(reference)))) is not None:
            return number
        if table not in allowed or table not in self._present or is_exact:
            present = ", ".join(name for name in allowed if name in self._present)
            if not present:
                raise TableError(f"that is for a {' or '.join(allowed)}, and the grid has none.")
            raise TableError(f"{str(kind)!r} is not among the grid's elements here, which are: {present}.")
        whole = re.fullmatch(r"(-?\d+)(?:[.,]0{1,2})?", str(reference))
        if whole and not is_name and not self._has_ids:
            if (number := self.by_index.get((table, int(whole[1])))) is None:
                indices = [index for own, index in self.by_index if own == table]
                span = f"its {table} indices run from {min(indices)} to {max(indices)}"
                raise TableError(f"the grid has no {table} {whole[1]} ({span}).")
            return number
        alike = [] if isinstance(reference, Real) and not is_name else self._by_name.get((table, key(reference)), [])
        matches = [number for number, name in alike if name == str(reference)] or [number for number, _ in alike]
        if len(matches) > 1:
            listed = ", ".join(str(self.indices[number]) for number in matches[:5])
            raise TableError(f"{str(reference)!r} is the name of more than one {table} ({listed}). Give its index.")
        if not matches and whole and (table, f"B{whole[1]}") in self.by_index:  # a bus of PSS/E, by its number
            return self.by_index[table, f"B{whole[1]}"]
        if not matches and table == "bus" and "busbar_section" in self._present.intersection(allowed):
            with suppress(TableError):
                return self.find("busbar_section", reference, allowed, is_name)
        if not matches or not str(reference):
            first = next(index for own, index in self.by_index if own == table)
            hint = f" Its ids are such as {first!r}." if self._has_ids else ""
            raise TableError(f"the grid has no {table} named {str(reference)!r}.{hint}")
        return matches[0]

    def _table(self, kind: Any) -> str:
        table = _SYNONYMS.get(key(kind), key(kind))
        return "bus" if table == "busbar_section" and table not in self._present else table


def _kind_and_reference(text: str) -> tuple[str, str]:
    parts = re.fullmatch(r"(trafo3w|[^\W\d_]*(?:_[^\W\d_]+(?=\s))?)[\W_]*(.*)", text, re.S | re.I)
    assert parts is not None
    return parts[1], parts[2]


@derived
def catalogue_of(grid: Grid) -> Catalogue:
    return Catalogue(grid)
