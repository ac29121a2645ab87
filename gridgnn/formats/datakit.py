"""gridfm-datakit's folders of solved scenarios: `bus_data`, `gen_data` and `branch_data`, in Parquet."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.dataset
from numpy import ndarray as Array

from gridgnn.errors import DatasetError
from gridgnn.formats.matpower import Case
from gridgnn.grid import Grid
from gridgnn.grid.islands import zones
from gridgnn.grid.scenarios import Scenarios
from gridgnn.grid.topology import DEAD, PQ, PV, SLACK

BASE_MVA = 100.0
TABLES = ("bus_data", "gen_data", "branch_data")
_ROUNDING_MW = 0.1


class _Schema(NamedTuple):
    key: str
    fixed: tuple[str, ...]  # the same in every scenario
    varying: tuple[str, ...]
    optional: tuple[str, ...]


_SCHEMAS = {
    "bus_data": _Schema(
        "bus",
        ("GS", "BS"),
        ("Pd", "Qd", "Pg", "Qg", "Vm", "Va", "PQ", "PV", "REF"),
        ("load_scenario_idx", "min_vm_pu", "max_vm_pu"),
    ),
    "gen_data": _Schema("idx", ("bus",), ("p_mw", "in_service"), ("min_p_mw", "max_p_mw", "min_q_mvar", "max_q_mvar")),
    "branch_data": _Schema("idx", ("from_bus", "to_bus", "b", "tap", "shift"), ("r", "x", "br_status"), ("rate_a",)),
}

ByScenario = dict[str, Array]  # each column as [rows, scenarios]


class SolvedScenarios(NamedTuple):
    """Arrays have the scenarios on their last axis."""

    grid: Grid
    scenarios: Scenarios
    vm: Array
    va: Array
    numbers: Array  # the folder's own
    load_scenario: Array
    load_mw: Array
    branch_out: Array  # [elements, scenarios] of those that are in service in any scenario
    generator_out: Array  # [generators, scenarios] the same


def is_datakit_folder(folder: Path) -> bool:
    return any((folder / f"{name}.parquet").exists() for name in TABLES)


def datakit_files(folder: Path) -> list[Path]:
    """A table is one file, or a folder of partitions."""
    tables = [folder / f"{name}.parquet" for name in TABLES]
    for missing in (table for table in tables if not table.exists()):
        raise DatasetError(f"{folder} is not a whole gridfm-datakit folder: it has no {missing.name}.")
    return [path for table in tables for path in [table, *sorted(table.rglob("*"))] if path.is_file()]


def read_datakit(folder: Path) -> SolvedScenarios:
    bus, gen, branch = (_read(folder / f"{name}.parquet", _SCHEMAS[name]) for name in TABLES)
    numbers = bus["scenario"][0]
    for name, table in zip(TABLES[1:], (gen, branch), strict=True):
        if len(odd := np.setxor1d(numbers, table["scenario"][0])):
            raise DatasetError(f"{folder}: scenario {odd[0]:.0f} is in only one of bus_data and {name}.")
    role = np.select([bus["REF"] > 0, bus["PV"] > 0, bus["PQ"] > 0], [SLACK, PV, PQ], DEAD).astype(np.int8)
    for number in numbers[~(role == SLACK).any(axis=0)]:
        raise DatasetError(f"{folder}: scenario {number:.0f} has no bus marked REF.")
    _require_consistency(folder, bus, gen, role)
    grid = _grid(folder.resolve().name, bus, gen, branch, role)
    has_node = grid.buses.node >= 0
    rows = grid.branches.element
    role = role[has_node]
    branch_on = branch["br_status"][rows] > 0
    role *= zones(grid.branches.ends, branch_on, role == SLACK) > 0
    vm, va = (np.where(role != DEAD, values[has_node], 0) for values in (bus["Vm"], np.radians(bus["Va"])))
    stored = np.stack([grid.branches.impedance[:, :1].real, grid.branches.impedance[:, :1].imag])
    own = np.stack([branch["r"][rows], branch["x"][rows]])
    scenarios = Scenarios(
        p=(np.where(role == SLACK, 0, bus["Pg"][has_node]) - bus["Pd"][has_node]) / BASE_MVA,
        q=(np.where(role == PQ, bus["Qg"][has_node], 0) - bus["Qd"][has_node]) / BASE_MVA,
        vm_set=np.where(role >= PV, vm, 1),
        role=role,
        branch_on=branch_on & (role != DEAD)[grid.branches.ends].all(axis=1),
        impedance_factor=np.divide(own, stored, out=np.ones_like(own), where=(stored != 0) & branch_on),
    )
    is_off = branch["br_status"] <= 0, gen["in_service"] <= 0
    branch_out, generator_out = (off & ~off.all(axis=1, keepdims=True) for off in is_off)
    load_scenario = np.where(np.isnan(bus["load_scenario_idx"][0]), numbers, bus["load_scenario_idx"][0])
    load_mw = bus["Pd"].clip(min=0).sum(axis=0)
    return SolvedScenarios(grid, scenarios, vm, va, numbers, load_scenario, load_mw, branch_out, generator_out)


def _read(path: Path, schema: _Schema) -> ByScenario:
    needed = ["scenario", schema.key, *schema.fixed, *schema.varying]
    try:
        source = pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")
        for name in (name for name in needed if name not in source.schema.names):
            raise DatasetError(f"{path} has no column {name}.")
        frame = source.to_table([name for name in (*needed, *schema.optional) if name in source.schema.names])
        frame = frame.to_pandas().reindex(columns=[*needed, *schema.optional]).astype(float)
    except (pyarrow.ArrowException, OSError, ValueError, TypeError) as error:
        raise DatasetError(f"{path} cannot be read as a table of numbers: {str(error).splitlines()[0]}") from error
    for name in (name for name in needed if not np.isfinite(frame[name]).all()):
        number = frame.scenario[~np.isfinite(frame[name])].iloc[0]
        raise DatasetError(f"{path}: scenario {number:.0f} has a value of {name} that is not a number.")
    frame = frame.sort_values([schema.key, "scenario"])
    _require_every_row(path, frame, schema.key)
    table = {name: frame[name].to_numpy().reshape(frame[schema.key].nunique(), -1) for name in frame}
    for name in schema.fixed:
        for row in np.flatnonzero(~np.isclose(table[name], table[name][:, :1], rtol=1e-9, atol=1e-12).all(axis=1)):
            raise DatasetError(
                f"{path}: {name} of {schema.key} {table[schema.key][row, 0]:.0f} differs between scenarios. "
                "A folder holds one grid, of which only r, x and the outages may vary."
            )
    return table


def _require_every_row(path: Path, frame: pd.DataFrame, key: str) -> None:
    if frame.empty:
        raise DatasetError(f"{path} has no rows.")
    for row in frame[frame.duplicated(["scenario", key])].itertuples():
        raise DatasetError(f"{path}: scenario {row.scenario:.0f} has {key} {getattr(row, key):.0f} twice.")
    sizes = frame.scenario.value_counts()
    expected = frame[key].nunique()
    for number, size in sizes[sizes < expected].items():
        raise DatasetError(
            f"{path}: scenario {number:.0f} has {size} of {expected} rows. What is out of service must keep its row."
        )


def _require_consistency(folder: Path, bus: ByScenario, gen: ByScenario, role: Array) -> None:
    produced = np.zeros_like(bus["Pg"])
    at = pd.Index(bus["bus"][:, 0]).get_indexer(pd.Index(gen["bus"][:, 0]))
    np.add.at(produced, at[at >= 0], (gen["p_mw"] * (gen["in_service"] > 0))[at >= 0])
    faults = {
        "is marked as more than one of PQ, PV and REF": np.count_nonzero([bus["PQ"], bus["PV"], bus["REF"]], 0) > 1,
        "has another Pg than its generators' p_mw": (np.abs(produced - bus["Pg"]) > _ROUNDING_MW) & (role == PV),
    }
    for fault, is_wrong in faults.items():
        for row, column in np.argwhere(is_wrong):
            number, scenario = bus["bus"][row, 0], bus["scenario"][0, column]
            raise DatasetError(f"{folder}: bus {number:.0f} of scenario {scenario:.0f} {fault}.")


def _grid(name: str, bus: ByScenario, gen: ByScenario, branch: ByScenario, role: Array) -> Grid:
    """All that is ever in service, at its mean impedance, with the dispatch of the scenario that lacks the least."""
    column = (branch["br_status"].sum(axis=0) + gen["in_service"].sum(axis=0)).argmax()
    numbers = bus["bus"][:, 0]
    is_on = branch["br_status"] > 0
    kind = np.where(role[:, column] == SLACK, 3, np.where((role >= PV).any(axis=1), 2, 1))
    set_points = pd.Series(bus["Vm"][:, column], numbers)

    def renamed(table: ByScenario, **names: str) -> pd.DataFrame:
        return pd.DataFrame({new: table[old][:, column] for new, old in names.items()})

    def mean_in_service(values: Array) -> Array:
        return (values * is_on).sum(axis=1) / is_on.sum(axis=1).clip(min=1)

    buses = renamed(bus, BUS_I="bus", PD="Pd", QD="Qd", VM="Vm", VA="Va", VMIN="min_vm_pu", VMAX="max_vm_pu")
    buses = buses.assign(BUS_TYPE=kind, GS=BASE_MVA * bus["GS"][:, 0], BS=BASE_MVA * bus["BS"][:, 0])
    generators = renamed(
        gen, GEN_BUS="bus", PG="p_mw", PMIN="min_p_mw", PMAX="max_p_mw", QMIN="min_q_mvar", QMAX="max_q_mvar"
    )
    generators = generators.assign(QG=0.0, VG=generators.GEN_BUS.map(set_points), GEN_STATUS=gen["in_service"].max(1))
    branches = renamed(branch, F_BUS="from_bus", T_BUS="to_bus", BR_B="b", TAP="tap", SHIFT="shift", RATE_A="rate_a")
    branches = branches.assign(BR_R=mean_in_service(branch["r"]), BR_X=mean_in_service(branch["x"]))
    branches = branches.assign(BR_STATUS=is_on.any(axis=1).astype(float), RATE_B=0.0, RATE_C=0.0)
    return Case(name, BASE_MVA, buses, generators, branches, rows_from=0).grid()
