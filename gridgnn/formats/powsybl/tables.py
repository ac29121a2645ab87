"""A pypowsybl network's tables, in its own units, and what they must not hold."""

import re
from html import unescape
from typing import Any, NamedTuple

from pandas import DataFrame

from gridgnn.errors import GridError

# Unless it is constant power after all.
_LOAD_MODEL = re.compile(
    r'<iidm:load id="([^"]*)"[^>]*(?<!/)>(?:(?!</iidm:load>).)*?<iidm:(?:zip|exponential)Model ([^>]*)>', re.S
)
_VOLTAGE_TERM = re.compile(r'\b(?:c[12][pq]|n[pq])="([^"]*)"')


class PowsyblTables(NamedTuple):
    """By the names of pypowsybl's getters."""

    bus_breaker_view_buses: DataFrame
    busbar_sections: DataFrame
    lines: DataFrame
    trafos: DataFrame
    trafos3w: DataFrame
    tie_lines: DataFrame
    boundary_lines: DataFrame
    generators: DataFrame
    batteries: DataFrame
    loads: DataFrame
    shunt_compensators: DataFrame
    static_var_compensators: DataFrame
    vsc_converter_stations: DataFrame
    lcc_converter_stations: DataFrame
    # No result has a row for these.
    voltage_levels: DataFrame
    substations: DataFrame
    switches: DataFrame
    hvdc_lines: DataFrame
    boundary_lines_generation: DataFrame
    loading_limits: DataFrame
    reactive_capability_curve_points: DataFrame
    ratio_tap_changers: DataFrame
    phase_tap_changers: DataFrame
    areas: DataFrame
    areas_voltage_levels: DataFrame
    extensions: dict[str, DataFrame]

    def in_the_order_of(self, other: PowsyblTables) -> PowsyblTables:
        """A copy of a network lists its elements in another order."""
        names = self._fields[: self._fields.index("voltage_levels")]
        return self._replace(**{name: getattr(self, name).loc[getattr(other, name).index] for name in names})


_GETTERS = {"trafos": "2_windings_transformers", "trafos3w": "3_windings_transformers"}
_EXTENSIONS = (
    "slackTerminal",
    "referencePriorities",
    "activePowerControl",
    "coordinatedReactiveControl",
    "hvdcAngleDroopActivePowerControl",
    "standbyAutomaton",
)


def read_tables(network: Any) -> PowsyblTables:
    def table(name: str) -> DataFrame:
        return getattr(network, f"get_{_GETTERS.get(name, name)}")(all_attributes=True)

    tables = {name: table(name) for name in PowsyblTables._fields[:-1]}
    return PowsyblTables(**tables, extensions={name: network.get_extensions(name) for name in _EXTENSIONS})


def refuse_unsupported(network: Any, tables: PowsyblTables, name: str) -> None:
    compensators = tables.static_var_compensators.query("connected")
    hvdc = tables.hvdc_lines
    droops, automata = (tables.extensions[own] for own in ("hvdcAngleDroopActivePowerControl", "standbyAutomaton"))
    buses = tables.bus_breaker_view_buses
    working = hvdc.index[hvdc.connected1 & hvdc.connected2]
    has_fictitious_load = (buses.fictitious_p0.fillna(0) != 0) | (buses.fictitious_q0.fillna(0) != 0)
    found = {
        "is part of a detailed DC grid": network.get_dc_nodes().index,
        "is an HVDC line that emulates an AC one": droops.index[droops.enabled].intersection(working),
        "is a static var compensator with a slope": compensators.index[compensators.slope.fillna(0) != 0],
        "is a static var compensator on standby": automata.index[automata.standby].intersection(compensators.index),
        "is a bus with a fictitious injection": buses.index[has_fictitious_load],
    }
    for cause, ids in found.items():
        if len(ids):
            raise GridError(f"{name}: {ids[0]} {cause}, which is not supported.")


def voltage_dependent_loads(network: Any, tables: PowsyblTables) -> list[str]:
    """No table shows a load's model."""
    text = network.save_to_string("XIIDM", {"iidm.export.xml.indent": "false", "iidm.export.xml.extensions": ""})
    models = _LOAD_MODEL.findall(text) if "Model " in text else []
    loads = (unescape(load) for load, terms in models if any(map(float, _VOLTAGE_TERM.findall(terms))))
    return [load for load in loads if tables.loads.connected[load]]
