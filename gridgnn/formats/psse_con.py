"""PSS/E's contingency lists."""

import re
from pathlib import Path

from gridgnn.errors import TableError
from gridgnn.formats.circuits import Circuits, circuits_of
from gridgnn.grid import Grid

_VALUE = r"""('[^']*'|"[^"]*"|\S+)"""
_OUT = r"(?:OPEN|TRIP|DISCONNECT|REMOVE)"
_BRANCH = re.compile(
    rf"{_OUT} (?:BRANCH|LINE) FROM BUS {_VALUE} TO BUS {_VALUE}(?: TO BUS {_VALUE})?(?: (?:CKT|CIRCUIT) {_VALUE})?",
    re.I,
)
_UNIT = re.compile(rf"{_OUT} (MACHINE|UNIT|LOAD|SHUNT|SWSHUNT)(?: {_VALUE})? (?:FROM|AT) BUS {_VALUE}", re.I)
_BUS = re.compile(rf"{_OUT} BUS {_VALUE}", re.I)
_TABLES = {"MACHINE": "gen", "UNIT": "gen", "LOAD": "load", "SHUNT": "shunt", "SWSHUNT": "switched shunt"}
_STATEMENT = re.compile(r"""(?:'[^']*'|"[^"]*"|[^/])*""")  # a slash starts a comment


def read_con(grid: Grid, path: Path) -> list[tuple[str, list[int]]]:
    """Each contingency's name and members."""
    found: list[tuple[str, list[int]]] = []
    is_open = False
    for number, line in enumerate(path.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        statement = " ".join(_STATEMENT.match(line)[0].split())  # type: ignore[index]
        word, _, rest = statement.partition(" ")
        try:
            if word.upper() == "CONTINGENCY":
                if is_open:
                    raise TableError(f"the contingency {found[-1][0]!r} has no END.")
                found.append((_unquoted(rest) or f"line {number} of {path.name}", []))
                is_open = True
            elif statement.upper() == "END":
                is_open = False
            elif word.upper() not in ("", "COM") and not word.startswith("@!"):
                members = _event(circuits_of(grid), statement)
                if not is_open:
                    raise TableError("this outage stands outside CONTINGENCY and END.")
                found[-1][1].extend(members)
        except TableError as error:
            raise TableError(f"{path.name}, line {number}: {error}") from None
    if is_open or not found:
        raise TableError(f"{path.name} ends inside {found[-1][0]!r}." if found else f"{path.name} has no CONTINGENCY.")
    return found


def _unquoted(text: str | None) -> str:
    return (text or "").strip("'\" ")


def _event(circuits: Circuits, statement: str) -> list[int]:
    """As in PSS/E, a branch without a circuit is circuit 1, and a load or shunt without an id is all at its bus."""
    if branch := _BRANCH.fullmatch(statement):
        buses = [_unquoted(bus) for bus in branch.groups()[:3] if bus]
        return [circuits.find("branch", buses, _unquoted(branch[4]) or "1")]
    if unit := _UNIT.fullmatch(statement):
        table = _TABLES[unit[1].upper()]
        buses = [_unquoted(unit[3])]
        if unit[2] is None and table != "gen":
            return list(circuits.all_at(table, buses).values())
        return [circuits.find(table, buses, _unquoted(unit[2]))]
    if bus := _BUS.fullmatch(statement):
        return [circuits.bus(_unquoted(bus[1]))]
    if statement.upper().startswith(("SINGLE", "DOUBLE")):
        raise TableError(f"{statement!r} needs a subsystem file. Use n-1 or n-2, with outage_areas or outage_min_kv.")
    raise TableError(
        f"{statement[:80]!r} is not supported. Branches, buses, machines, loads and shunts can be taken out."
    )
