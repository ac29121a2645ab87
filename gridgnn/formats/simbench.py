"""The year that a SimBench network carries: relative profiles, and in each unit's row the name of its own."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from gridgnn.errors import TableError, require
from gridgnn.grid import Grid

TABLES = ("load", "powerplants", "renewables", "storage")
# For each kind and column: the tables that hold its profiles, and how their names end.
_SOURCES = {
    ("load", "p_mw"): (("load",), "_pload"),
    ("load", "q_mvar"): (("load",), "_qload"),
    ("gen", "p_mw"): (("powerplants", "renewables"), ""),
    ("sgen", "p_mw"): (("powerplants", "renewables"), ""),
    ("storage", "p_mw"): (("storage",), ""),
}


def absolute_tables(grid: Grid, relative: Mapping[str, Any] | None = None) -> dict[tuple[str, str], pd.DataFrame]:
    """As `simbench.get_absolute_values` gives them, but by date. Default: from the network's own `profiles`."""
    net = grid.net or {}
    relative = net.get("profiles") if relative is None else relative
    require(relative and net, f"{grid.name} is no SimBench network with profiles. Take it from get_simbench_net.")
    assert relative is not None
    filled = {name: table for name, table in relative.items() if isinstance(table, pd.DataFrame) and len(table)}
    require(filled and all("time" in table for table in filled.values()), "SimBench's profiles need their column time.")
    labels = next(iter(filled.values())).time
    dates = pd.to_datetime(labels, format="%d.%m.%Y %H:%M", errors="coerce")
    times = pd.Index(labels if dates.hasnans else dates)
    tables = {}
    for (kind, column), (names, ending) in _SOURCES.items():
        units = net[kind][grid.units.in_service[grid.units.kind == kind]]
        units = units[units.profile.notna()] if "profile" in units else units[:0]
        shapes = {shape: filled[name][shape] for name in names if name in filled for shape in filled[name]}
        values = {}
        for index, unit in units.iterrows():
            if len(shape := shapes.get(f"{unit.profile}{ending}", ())) != len(times):
                raise TableError(
                    f"{grid.name}: {kind} {index} has the profile {unit.profile!r}, which its tables lack."
                )
            values[index] = unit[column] * pd.to_numeric(shape, errors="coerce").to_numpy()
        tables[kind, column] = pd.DataFrame(values, times)
    return tables
