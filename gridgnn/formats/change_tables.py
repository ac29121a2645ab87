"""MATPOWER's change tables, as far as they take something out."""

from pathlib import Path

import numpy as np

from gridgnn.errors import GridError, TableError
from gridgnn.formats.catalogue import FAILABLE, catalogue_of
from gridgnn.formats.matlab import read_variables
from gridgnn.formats.matlab_names import COLUMN_NAMES
from gridgnn.grid import Grid

_CT, _BUS = COLUMN_NAMES["idx_ct"], COLUMN_NAMES["idx_bus"]
# By table, column, kind of change and new value.
_OUTAGES = {
    (_CT["CT_TBUS"], _BUS["BUS_TYPE"], _CT["CT_REP"], _BUS["NONE"]): "bus",
    **{
        (_CT[table], column, _CT[change], 0): kind
        for change in ("CT_REP", "CT_REL")
        for table, column, kind in (
            ("CT_TBRCH", COLUMN_NAMES["idx_brch"]["BR_STATUS"], "branch"),
            ("CT_TGEN", COLUMN_NAMES["idx_gen"]["GEN_STATUS"], "gen"),
            ("CT_TLOAD", _CT["CT_LOAD_ALL_PQ"], "load"),
            ("CT_TLOAD", _CT["CT_LOAD_FIX_PQ"], "load"),
        )
    },
}


def read_change_table(grid: Grid, path: Path) -> list[tuple[str, list[int]]]:
    """Each label, and its members."""
    if not (grid.elements.kind == "branch").all():
        raise TableError(f"{path.name} counts the rows of a MATPOWER case, and {grid.name} is not one.")
    try:
        outputs, variables = read_variables(path.read_text("utf-8-sig", errors="replace"), path.name)
    except GridError as error:
        raise TableError(str(error)) from None
    table = variables.get(outputs[0] if outputs else "chgtab")
    if not (isinstance(table, np.ndarray) and table.dtype == float and table.shape[1] == 7 and len(table)):
        raise TableError(f"{path.name} is not a change table: it returns no table of seven columns.")
    found: dict[float, list[int]] = {}
    for number, (label, _, which, row, *change) in enumerate(table.tolist(), 1):
        try:
            found.setdefault(label, []).append(_member(grid, _OUTAGES.get((which, *change)), row))
        except TableError as error:
            raise TableError(f"{path.name}, row {number}: {error}") from None
    return [(f"{label:.15g}", members) for label, members in found.items()]


def _member(grid: Grid, kind: str | None, row: float) -> int:
    if kind is None or not (row >= 1 and row.is_integer()):
        raise TableError("this is no outage of one branch, generator, bus or load. Other changes belong in a profile.")
    if kind in ("branch", "gen"):
        return catalogue_of(grid).find(kind, int(row), FAILABLE)
    if row > len(grid.buses):
        raise TableError(f"mpc.bus has no row {row:.0f}.")
    return catalogue_of(grid).find(kind, grid.buses.index[int(row) - 1], FAILABLE)
