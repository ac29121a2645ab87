"""What a pandapower network must not hold, and what plays no part in its power flow, by name."""

from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from gridgnn.errors import GridError
from gridgnn.formats.pandapower_cells import EMERGENCY_COLUMNS, NEEDED, check_cells, known_columns
from gridgnn.formats.pandapower_controllers import count_others

ELEMENT_KINDS = ("line", "trafo", "trafo3w", "impedance")
_UNSUPPORTED_TABLES = ("svc", "tcsc", "ssc", "vsc", "vsc_stacked", "vsc_bipolar", "b2b_vsc", "line_dc")
USED_TABLES = (*NEEDED, "trafo_characteristic_table", "shunt_characteristic_table", "q_capability_curve_table")
_TAP_CHANGERS = ("Ratio", "Symmetrical", "Ideal")
_RATING_COLUMNS = ("max_i_ka", "in_ka", "sn_mva", "sn_hv_mva", "sn_mv_mva", "sn_lv_mva", "max_loading_percent")
_UNSUPPORTED_OPTIONS = {
    "enforce_q_lims": "as solve and screen have that option themselves",
    "distributed_slack": "and give slack='distributed' to solve or screen",
    "enforce_p_lims": "to go without",
    "tdpf": "to go without",
}
# Options that say how to find the solution, and not what it is.
_SOLVER_OPTIONS = ("algorithm", "init", "lightsim2grid", "max_iteration", "numba", "recycle", "tolerance_mva")


def numbers(table: pd.DataFrame, name: str, default: Any = np.nan) -> Array:
    """A column, with the default where it is empty or missing."""
    values = table[name].to_numpy(float, na_value=np.nan) if name in table else np.full(len(table), np.nan)
    return np.where(np.isnan(values), default, values)


def refuse_unsupported(net: Any, name: str) -> None:
    for table in _UNSUPPORTED_TABLES:
        if table in net and len(net[table]) and net[table].in_service.any():
            raise GridError(f"{name} has a {table} in service. FACTS devices and DC grids are not supported.")
    check_cells(net, name)
    _check_tables(net, name)
    _check_options(net, name)


def _check_tables(net: Any, name: str) -> None:
    for kind in ("bus", *ELEMENT_KINDS, "ext_grid", "gen", "sgen", "load", "storage"):
        table = net[kind]
        for index in table.index[numbers(table, "df", 1.0) <= 0]:
            raise GridError(f"{name}: {kind} {index} has a derating factor df that is not above zero.")
    for kind in ("line", "trafo", "trafo3w", "switch"):
        for column in (*_RATING_COLUMNS, *EMERGENCY_COLUMNS):
            for index in net[kind].index[numbers(net[kind], column) < 0] if column in net[kind] else ():
                raise GridError(f"{name}: {kind} {index} has a negative {column}. Zero stands for no rating.")
    for kind in ("gen", "ext_grid"):
        vm_pu = numbers(net[kind], "vm_pu")
        for index in net[kind].index[net[kind].in_service.values & ~((vm_pu > 0) & (vm_pu < np.inf))]:
            raise GridError(f"{name}: {kind} {index} has no voltage set-point above zero.")


def _check_options(net: Any, name: str) -> None:
    options = net.get("user_pf_options", {})
    for option, way_out in _UNSUPPORTED_OPTIONS.items():
        if options.get(option):
            raise GridError(f"{name} sets {option} in user_pf_options, which is not supported. Remove it, {way_out}.")
    for group in ("pf_options", "pf_options_nminus1"):
        for option, value in (options.get(group) or {}).items():
            if not option.startswith(_SOLVER_OPTIONS) and value != options.get(option):
                raise GridError(
                    f"{name} sets {option} under {group} in user_pf_options, which is not supported: "
                    "the same options hold with and without an outage. Remove it, or set it for both."
                )
    if not options.get("ac", True):
        raise GridError(f"{name} sets ac=False in user_pf_options. Only AC power flows are supported.")
    for column in net.load.columns if options.get("voltage_depend_loads", True) else ():
        if column.startswith("const_") and (rows := numbers(net.load, column, 0) * net.load.in_service.values).any():
            index = net.load.index[rows.nonzero()[0][0]]
            raise GridError(f"{name}: load {index} is voltage-dependent ({column}), which is not supported.")


def notes_on(net: Any) -> tuple[str, ...]:
    """What `runpp` passes over too, though its owner may think that it acts."""
    notes = []
    if count := count_others(net):
        notes.append(f"Controllers in service are ignored, as by runpp: {count:,}. Only those of taps can act.")
    for kind in ("trafo", "trafo3w"):
        table = net[kind]
        position = numbers(table, "tap_pos")
        is_off_neutral = np.isfinite(position) & (position != numbers(table, "tap_neutral", 0))
        if is_off_neutral.any() and "tap_changer_type" in table:
            is_typed = table.tap_changer_type.isin(_TAP_CHANGERS) | (numbers(table, "tap_dependency_table", 0) > 0)
            has_effect = is_typed & table.tap_side.isin(("hv", "mv", "lv")) & table.tap_neutral.notna()
            if len(idle := table.index[is_off_neutral & ~has_effect & table.in_service]):
                notes.append(
                    f"tap_pos is ignored, as by runpp, in {len(idle):,} rows such as {kind} {idle[0]}. It needs a "
                    f"tap_neutral, a tap_side in lower case, and a tap_changer_type: {', '.join(_TAP_CHANGERS)}."
                )
    return tuple(notes)


def unused_parts(net: Any) -> tuple[str, ...]:
    """Other tables than a power flow's, and the columns in those that pandapower does not know."""
    filled = [name for name, table in net.items() if isinstance(table, pd.DataFrame) and len(table)]
    tables = [
        name for name in filled if name not in (*USED_TABLES, "controller") and not name.startswith(("res_", "_"))
    ]
    own = ((kind, column) for kind in filled if kind in NEEDED for column in net[kind])
    columns = [f"{kind}.{column}" for kind, column in own if column not in known_columns(kind)]
    return (*tables, *columns)
