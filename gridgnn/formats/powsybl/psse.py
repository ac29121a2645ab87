"""What PowSyBl leaves out of a PSS/E case: voltage limits, the ratings after an outage, and some devices."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gridgnn.errors import GridError
from gridgnn.formats.powsybl.tables import PowsyblTables

# In the order of a .raw file, under their names in a .rawx file. Switching devices came with version 34.
_SECTIONS = (
    *("bus", "load", "fixshunt", "generator", "acline", "sysswd", "transformer", "area", "twotermdc", "vscdc"),
    *("impcor", "ntermdc", "msline", "zone", "iatrans", "owner", "facts", "swshunt", "gne", "indmach"),
)
_DROPPED = {"ntermdc": "a multi-terminal DC line", "gne": "a GNE device", "indmach": "an induction machine"}
_SECTION_END = re.compile(r"\s*(?:0\s*(?:/.*)?|Q\s*)")
_FIELD = re.compile(r"""\s*('[^']*'|"[^"]*"|[^\s,/]*)\s*,?""")

Record = dict[str, Any]


class PsseExtras(NamedTuple):
    voltage_limits: dict[str, tuple[float, ...]]  # by bus number: high and low, and the same after an outage
    ratings: dict[str, list[tuple[float, ...]]]  # by PowSyBl's id without its spaces: three for each winding
    devices: dict[str, int]  # how many records of these sections would change the answer

    def refuse_dropped(self, tables: PowsyblTables, name: str) -> None:
        kept = {
            "facts": ("a FACTS device", len(tables.static_var_compensators)),
            "vscdc": ("a VSC DC line", len(tables.vsc_converter_stations)),
            "sysswd": ("a system switching device", len(tables.switches)),
            "impcor": ("a transformer with an impedance correction table", 0),
        }
        for section, (device, count) in (kept | {section: (device, 0) for section, device in _DROPPED.items()}).items():
            if self.devices.get(section, 0) > count:
                raise GridError(f"{name} has {device}, which PowSyBl does not read, and so is not supported.")


NO_EXTRAS = PsseExtras({}, {}, {})


def read_extras(path: Path) -> PsseExtras:
    text = path.read_text("utf-8-sig", errors="replace")
    records = _from_json(text) if path.suffix.lower() == ".rawx" else _from_text(text)
    limits = {str(bus["ibus"]): _numbers(bus, "nvhi", "nvlo", "evhi", "evlo") for bus in records["bus"]}
    ratings = {_id("L", line): [_numbers(line, "rate1", "rate2", "rate3")] for line in records["acline"]}
    corrected = 0
    for trafo in records["transformer"]:
        windings = (1, 2, 3) if _is_set(trafo, "kbus") else (1,)
        ratings[_id("T", trafo)] = [_numbers(trafo, *(f"wdg{own}rate{n}" for n in (1, 2, 3))) for own in windings]
        corrected += bool(records["impcor"]) and any(_is_set(trafo, f"tab{own}") for own in windings)
    devices = {section: len(records[section]) for section in (*_DROPPED, "sysswd")}
    devices |= {"facts": sum(_is_set(device, "mode") for device in records["facts"]), "impcor": corrected}
    return PsseExtras(limits, ratings, devices | {"vscdc": bool(records["vscdc"])})


def _numbers(record: Record, *names: str) -> tuple[float, ...]:
    """NaN for what is empty or zero."""
    return tuple(float(record.get(name) or 0) or np.nan for name in names)


def _is_set(record: Record, name: str) -> bool:
    return bool(float(record.get(name) or 0))


def _id(letter: str, record: Record) -> str:
    buses = [str(abs(int(record[name]))) for name in ("ibus", "jbus", "kbus") if _is_set(record, name)]
    return "-".join([letter, *buses, str(record.get("ckt") or 1)]).replace(" ", "")


def _from_json(text: str) -> dict[str, list[Record]]:
    records = defaultdict[str, list[Record]](list)
    for section, table in json.loads(text)["network"].items():
        if section in _SECTIONS:
            records[section] = [dict(zip(table["fields"], row, strict=False)) for row in table["data"]]
    return records


def _fields(line: str) -> list[str]:
    fields = []
    position = 0
    while (field := _FIELD.match(line, position)) and field.end() > position:
        fields.append(field[1].strip("'\" "))
        position = field.end()
    return fields


def _from_text(text: str) -> dict[str, list[Record]]:
    lines = [line for line in text.splitlines() if not line.startswith("@!")]
    version = int(float(_fields(lines[0])[2]))
    body = iter(lines[3:])
    records = defaultdict[str, list[Record]](list)
    sections = [name for name in _SECTIONS if version >= 34 or name != "sysswd"]
    has_system_data = version >= 35 or not _fields(lines[3])[0].isdigit() or "SYSTEM-WIDE" in lines[3].upper()
    for section in ["system"] * has_system_data + sections:
        for line in body:
            if _SECTION_END.fullmatch(line):
                break
            if line.strip():
                records[section].append(_record(section, _fields(line), body, version))
    return records


def _record(section: str, fields: list[str], further: Iterator[str], version: int) -> Record:
    """The fields that are needed here. A transformer has a line for its impedances, and one for each winding."""
    is_recent = version >= 34
    places = {
        "bus": {"ibus": 0, "nvhi": 9, "nvlo": 10, "evhi": 11, "evlo": 12},
        "acline": {"ibus": 0, "jbus": 1, "ckt": 2} | {f"rate{n}": 5 + is_recent + n for n in (1, 2, 3)},
        "transformer": {"ibus": 0, "jbus": 1, "kbus": 2, "ckt": 3},
        "facts": {"mode": 3},
    }
    record = _picked(fields, places.get(section, {}))
    if section == "transformer":
        next(further)
        for winding in (1, 2, 3) if _is_set(record, "kbus") else (1, 2):
            table = {f"tab{winding}": 23 if version >= 35 else 22 if is_recent else 13}
            record |= _picked(_fields(next(further)), {f"wdg{winding}rate{n}": 2 + n for n in (1, 2, 3)} | table)
    return record


def _picked(fields: list[str], places: dict[str, int]) -> Record:
    return {name: fields[place] for name, place in places.items() if place < len(fields)}
