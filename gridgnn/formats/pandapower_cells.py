"""The cells of a pandapower network's tables, checked before pandapower's own errors can hide the cause."""

import inspect
from functools import cache
from numbers import Real
from typing import Any

import numpy as np
import pandapower
import pandas as pd
from numpy import ndarray as Array
from pandapower.network_structure import get_structure_dict

from gridgnn.errors import GridError

_WINDINGS = [f"{value}_{side}_{unit}" for side in ("hv", "mv", "lv") for value, unit in (("sn", "mva"), ("vn", "kv"))]
_PHASES = [f"{power}_{phase}_{unit}" for phase in "abc" for power, unit in (("p", "mw"), ("q", "mvar"))]
_WARD = ["ps_mw", "qs_mvar", "pz_mw", "qz_mvar"]
# The tables of a power flow, and the columns in which what is in service needs a finite number.
NEEDED = {
    "bus": ["vn_kv"],
    "line": ["length_km", "r_ohm_per_km", "x_ohm_per_km", "c_nf_per_km", "g_us_per_km", "parallel"],
    "trafo": ["sn_mva", "vn_hv_kv", "vn_lv_kv", "vk_percent", "vkr_percent", "pfe_kw", "i0_percent", "parallel"],
    "trafo3w": [
        *_WINDINGS,
        "pfe_kw",
        "i0_percent",
        *(f"{vk}_{side}_percent" for vk in ("vk", "vkr") for side in ("hv", "mv", "lv")),
    ],
    "impedance": ["rft_pu", "xft_pu", "rtf_pu", "xtf_pu", "sn_mva"],
    "switch": [],
    "ext_grid": ["va_degree"],
    "gen": ["p_mw", "scaling"],
    **{kind: ["p_mw", "q_mvar", "scaling"] for kind in ("sgen", "load", "storage")},
    **{kind: [*_PHASES, "scaling"] for kind in ("asymmetric_load", "asymmetric_sgen")},
    "shunt": ["p_mw", "q_mvar", "step"],
    "motor": ["pn_mech_mw", "loading_percent", "cos_phi", "efficiency_percent", "scaling"],
    "ward": _WARD,
    "xward": [*_WARD, "r_ohm", "x_ohm", "vm_pu"],
    "dcline": ["p_mw", "loss_percent", "loss_mw", "vm_from_pu", "vm_to_pu"],
}
_UNITS = ("_mw", "_mvar", "_mva", "_pu", "_percent", "_ka", "_kv", "_km", "_kw", "_ohm", "_degree")
_PLAIN_NUMBERS = (
    "scaling",
    "parallel",
    "df",
    "slack_weight",
    "step",
    "tap_pos",
    "tap_neutral",
    "tap_min",
    "tap_max",
    "cos_phi",
)
_FLAGS = ("controllable", "reactive_capability_curve", "id_q_capability_characteristic", "tap_dependency_table")
_BUSES = ("bus", "from_bus", "to_bus", "hv_bus", "mv_bus", "lv_bus")
_SWITCHED = {"b": "bus", "l": "line", "t": "trafo", "t3": "trafo3w"}
EMERGENCY_COLUMNS = ("max_loading_percent_nminus1", "max_loading_nminus1_percent")
_CONTINGENCY_COLUMNS = (*EMERGENCY_COLUMNS, "min_vm_nminus1_pu", "max_vm_nminus1_pu")
_MAKERS = {"trafo": "transformer", "trafo3w": "transformer3w"}


_structure = cache(get_structure_dict)  # each call builds every table's schema


def empty_table(kind: str) -> pd.DataFrame:
    """As in a new network, which takes a hundred times as long to make."""
    return pd.DataFrame({column: pd.Series(dtype=dtype) for column, dtype in _structure()[kind].items()})


@cache
def known_columns(kind: str) -> set[str]:
    """Those of a new table, and those that creating an element can add."""
    makers = (maker for name, maker in vars(pandapower).items() if name.startswith(f"create_{_MAKERS.get(kind, kind)}"))
    optional = {name for maker in makers for name in inspect.signature(maker).parameters}
    return {*_structure()[kind], *optional, *_CONTINGENCY_COLUMNS}


def check_cells(net: Any, name: str) -> None:
    if not (isinstance(net.sn_mva, Real) and 0 < float(net.sn_mva) < np.inf):
        raise GridError(f"{name}: sn_mva must be a number above zero, not {net.sn_mva!r}.")
    tables = {kind: net[kind] for kind in NEEDED if len(net[kind])}
    for kind, table in tables.items():
        if table.index.inferred_type != "integer" or table.index.min() < 0:
            raise GridError(f"{name}: the index of {kind} must be whole numbers from 0, not {table.index.min()!r}.")
        if table.index.has_duplicates:
            raise GridError(f"{name} has {kind} {table.index[table.index.duplicated()][0]} twice.")
    for kind, table in tables.items():
        _check_types(table, kind, f"{name}: {kind}")
        is_on = table["closed" if kind == "switch" else "in_service"].to_numpy()
        for column in NEEDED[kind]:
            if column not in table:
                raise GridError(f"{name}: the table {kind} has no column {column}.")
            values = table[column].to_numpy(float, na_value=np.nan)
            _refuse(table, ~np.isfinite(values) & is_on, column, f"{name}: {kind}", "which is not a number")
            if column.startswith(("vn_", "sn_", "vk_", "parallel")):
                is_impossible = values <= 0 if column.startswith(("vn_", "parallel")) else values == 0
                _refuse(table, is_impossible & is_on, column, f"{name}: {kind}", "which is impossible")
        for column in (column for column in _BUSES if column in table):
            is_unknown = ~np.isin(table[column].to_numpy(), net.bus.index.to_numpy())
            _refuse(table, is_unknown, column, f"{name}: {kind}", "and the grid has no such bus")
    if (trafo := tables.get("trafo")) is not None:
        is_beyond = (trafo.vkr_percent.abs() > trafo.vk_percent.abs()) & trafo.in_service
        _refuse(trafo, is_beyond.to_numpy(), "vkr_percent", f"{name}: trafo", "which is above its vk_percent")
    if (switch := tables.get("switch")) is not None:
        _refuse(switch, ~switch.et.isin(_SWITCHED).to_numpy(), "et", f"{name}: switch", "which is not b, l, t or t3")
        for code, kind in _SWITCHED.items():
            exists = np.isin(switch.element.to_numpy(), net[kind].index.to_numpy())
            is_unknown = (switch.et.to_numpy() == code) & ~exists
            _refuse(switch, is_unknown, "element", f"{name}: switch", f"and the grid has no such {kind}")


def _check_types(table: pd.DataFrame, kind: str, where: str) -> None:
    for column, dtype in table.dtypes.items():
        if column in ("in_service", "closed") and dtype.kind != "b":
            raise GridError(f"{where}.{column} must be of type bool, not {dtype}.")
        if column in ("slack", "tap_at_star_point") and dtype.kind != "b":
            _refuse(table, ~table[column].isin((True, False)).to_numpy(), column, where, "which is not True or False")
        holds_numbers = str(column).endswith(_UNITS) or column in (*_PLAIN_NUMBERS, *_FLAGS, *_BUSES)
        if dtype.kind == "O" and holds_numbers and column in known_columns(kind):
            cells = table[column]
            is_text = pd.to_numeric(cells, errors="coerce").isna() & cells.notna()
            if column in NEEDED[kind]:  # pandapower computes with these as they are
                is_text |= np.array([isinstance(cell, str) for cell in cells])
            _refuse(table, is_text.to_numpy(), column, where, "which is not a number")


def _refuse(table: pd.DataFrame, is_wrong: Array, column: str, where: str, cause: str) -> None:
    for row in np.flatnonzero(is_wrong):
        value = table[column].iloc[row : row + 1].tolist()[0]
        raise GridError(f"{where} {table.index[row]} has {column} {value!r}, {cause}.")
