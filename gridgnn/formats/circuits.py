"""Finding elements as PSS/E names them: by their buses, and a circuit or id."""

import re
from collections import defaultdict
from typing import Any

from gridgnn.caching import derived
from gridgnn.errors import TableError
from gridgnn.formats.catalogue import catalogue_of
from gridgnn.grid import Grid
from gridgnn.spelling import key

# The ids that PowSyBl gives to what it reads from PSS/E.
_PSSE_BRANCH = re.compile(r"[LT]-(\d+)-(\d+)(?:-(\d+))?-(.{1,2})")
_PSSE_UNIT = re.compile(r"B(\d+)-(G|L|SH|SwSH)(.{0,2})")
_TABLES = {"gen": ("gen", "sgen", "ext_grid"), "load": ("load",), "shunt": ("shunt",), "switched shunt": ("shunt",)}
_PSSE_TABLES = {"G": "gen", "L": "load", "SH": "shunt", "SwSH": "switched shunt"}

Place = tuple[str, frozenset[str]]  # what stands there, and its buses


def _plain(value: Any) -> str:
    """`1`, `01`, `1.0` and `'1 '` are one circuit."""
    text = str(value).strip("'\" ").casefold()
    return str(int(whole[1])) if (whole := re.fullmatch(r"(\d{1,18})(?:[.,]0)?", text)) else text


class Circuits:
    """In a file without circuits, parallel branches and the units of a bus count from 1, in the file's order."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._found = defaultdict[Place, dict[str, int]](dict)
        self._psse_buses: set[str] = set()
        catalogue = catalogue_of(grid)
        names = [_plain(index) for index in grid.buses.index.tolist()]
        buses = [*grid.elements.buses.tolist(), *([bus] for bus in (*grid.units.bus, *grid.shunts.bus))]
        for member, rows in enumerate(buses):
            kind = catalogue.kinds[member]
            index = str(catalogue.indices[member])
            if branch := _PSSE_BRANCH.fullmatch(index):
                self._add_psse("branch", [bus for bus in branch.groups()[:3] if bus], branch[4], member)
            elif unit := _PSSE_UNIT.fullmatch(index):
                self._add_psse(_PSSE_TABLES[unit[2]], [unit[1]], unit[3], member)
            else:
                tables = ["branch"] if member < len(grid.elements) else [t for t in _TABLES if kind in _TABLES[t]]
                for table in tables:
                    there = self._found[table, frozenset(names[row] for row in rows if row >= 0)]
                    there[str(len(there) + 1)] = member

    def _add_psse(self, table: str, buses: list[str], circuit: str, member: int) -> None:
        self._found[table, frozenset(buses)][_plain(circuit)] = member
        self._psse_buses.update(buses)

    def bus(self, reference: Any) -> int:
        """Its member."""
        return catalogue_of(self._grid).find("bus", reference, ("bus",))

    def _bus_key(self, reference: Any) -> str:
        if _plain(reference) in self._psse_buses:
            return _plain(reference)
        own = _plain(catalogue_of(self._grid).indices[self.bus(reference)])
        return own[1:] if own[1:] in self._psse_buses else own

    def all_at(self, table: str, buses: list[Any]) -> dict[str, int]:
        """Members by their circuit. `table` is branch, gen, load, shunt or switched shunt."""
        there = self._found.get((table, frozenset(map(self._bus_key, buses))))
        if not there:
            raise TableError(f"the grid has no {table} {_place(buses)}.")
        return there

    def find(self, table: str, buses: list[Any], circuit: Any = "") -> int:
        """The circuit can be left out where there is only one."""
        there = self.all_at(table, buses)
        word = "circuit" if table == "branch" else "id"
        if key(circuit) == "" and len(there) == 1:
            return next(iter(there.values()))
        if _plain(circuit) not in there:
            cause = f"has no {word} {circuit}" if key(circuit) else f"needs its {word}"
            raise TableError(f"the {table} {_place(buses)} {cause}. The grid has {', '.join(there).upper()}.")
        return there[_plain(circuit)]


def _place(buses: list[Any]) -> str:
    return f"at bus {buses[0]}" if len(buses) == 1 else "from bus " + " to bus ".join(map(str, buses))


@derived
def circuits_of(grid: Grid) -> Circuits:
    return Circuits(grid)
