"""`Grid`: what the equations need of a grid, and how that maps to the user's own tables."""

import hashlib
import io
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.caching import CacheOwner
from gridgnn.errors import GridError
from gridgnn.grid.tables import (
    NO_CONTROLLERS,
    NO_CURVES,
    NO_RATINGS,
    NO_SECTIONS,
    NO_SHUNTS,
    NO_SWITCHES,
    Branches,
    Buses,
    Curves,
    Elements,
    Named,
    Nodes,
    Ratings,
    Rows,
    Sections,
    Shunts,
    Switches,
    TapControllers,
    Units,
)

PLACEHOLDER_RATING_MVA = 9900.0
INTACT = "intact"
GENERATING_KINDS = ("gen", "sgen")
_TIE_SHARE = 2e-7  # of the median impedance. Much less would drown a mismatch in float64's rounding.

_TABLES: dict[str, type[Rows]] = {
    "buses": Buses,
    "elements": Elements,
    "units": Units,
    "nodes": Nodes,
    "branches": Branches,
    "switches": Switches,
    "curves": Curves,
    "shunts": Shunts,
    "sections": Sections,
    "ratings": Ratings,
}


class Edits(NamedTuple):
    """What to change in a grid's file before it is read again. Rows are (table, index)."""

    switched_in: tuple[tuple[str, Any], ...] = ()
    taps: tuple[tuple[str, Any, float], ...] = ()  # with the position
    apart: tuple[Any, ...] = ()  # buses that get a node of their own, with a tie for each of their closed switches


@dataclass(frozen=True, eq=False, repr=False)
class Grid(CacheOwner):
    """A grid, ready to solve. `load_grid` makes one."""

    name: str
    base_mva: float
    buses: Buses
    elements: Elements
    units: Units
    nodes: Nodes
    branches: Branches
    notes: tuple[str, ...] = ()  # what the reader had to decide, for the user to know
    switches: Switches = NO_SWITCHES
    curves: Curves = NO_CURVES
    shunts: Shunts = NO_SHUNTS
    sections: Sections = NO_SECTIONS
    ratings: Ratings = NO_RATINGS
    controllers: TapControllers = NO_CONTROLLERS  # This and what follows are not stored.
    net: Any = field(default=None)  # the pandapower network that it came from, for audits
    reread: Callable[[Edits], Grid] | None = None  # None for a stored grid
    unused: tuple[str, ...] = ()  # the file's tables that play no part in a power flow

    def __post_init__(self) -> None:
        """Much is derived from a grid and kept, and named grids are shared."""
        for table in _TABLES:
            for column in getattr(self, table).columns().values():
                column.flags.writeable = False

    def __repr__(self) -> str:
        return f"Grid({self.name!r}, {len(self.buses)} buses, {len(self.elements)} branches)"

    @property
    def notes_on_unused(self) -> tuple[str, ...]:
        return (f"Ignored in {self.name}: {', '.join(self.unused)}.",) if self.unused else ()

    @property
    def members(self) -> tuple[Named, ...]:
        """What can fail. `Contingencies` numbers the rows of these tables, one after the other."""
        return self.elements, self.units, self.shunts, self.buses, self.sections

    @cached_property
    def first_shunt(self) -> int:
        """Among the members."""
        return len(self.elements) + len(self.units)

    @cached_property
    def first_bus(self) -> int:
        return self.first_shunt + len(self.shunts)

    @cached_property
    def bus_of_member(self) -> Array:
        """For the members from `first_bus` on."""
        return np.r_[np.arange(len(self.buses)), self.sections.bus]

    @cached_property
    def member_in_service(self) -> Array:
        return np.concatenate([table.in_service for table in self.members])

    @cached_property
    def node_of_member(self) -> Array:
        """For the members after the elements; -1 without supply."""
        return np.r_[self.units.node, self.shunts.node, self.buses.node[self.bus_of_member]]

    @cached_property
    def labels(self) -> Array:
        """Of the members."""
        return np.concatenate([table.labels for table in self.members])

    @cached_property
    def held_node(self) -> Array:
        """[units] the node whose voltage each one holds, if it holds any."""
        remote = np.append(self.buses.node, -1)[self.units.regulated_bus]
        return np.where((remote >= 0) & (self.units.node >= 0), remote, self.units.node)

    @cached_property
    def has_remote_control(self) -> bool:
        return bool((self.holders & (self.held_node != self.units.node)).any())

    def edited(self, edits: Edits) -> Grid:
        if self.reread is None:
            raise GridError(f"{self.name} was stored without its file. Switching, taps and bus outages need that file.")
        return replace(self.reread(edits), controllers=self.controllers)

    def switching_in(self, members: Array) -> Edits:
        rows = [row for table in self.members for row in zip(table.kind.tolist(), table.index.tolist(), strict=True)]
        return Edits(switched_in=tuple(rows[member] for member in members))

    def renumbered(self, members: Array, edited: Grid) -> Array:
        """As members of an edited form of this grid. Its rows are the same, but for some units that cannot fail."""
        return np.where(members >= self.first_shunt, members + edited.first_shunt - self.first_shunt, members)

    @cached_property
    def generators(self) -> Array:
        """Which units are generators in service."""
        return (self.units.node >= 0) & np.isin(self.units.kind, GENERATING_KINDS)

    @cached_property
    def holders(self) -> Array:
        """Which units are in service, and hold a voltage."""
        return (self.units.node >= 0) & np.isfinite(self.units.vm_pu)

    @cached_property
    def slacks(self) -> Array:
        """Which units are slacks in service."""
        return (self.units.node >= 0) & self.units.slack

    @cached_property
    def loads(self) -> Array:
        """Which units are loads in service."""
        return (self.units.node >= 0) & np.isin(self.units.kind, ("load", "other"))

    @cached_property
    def stranded_buses(self) -> Array:
        """Which buses are in service, and have no supply even in the intact grid."""
        return self.buses.in_service & (self.buses.node < 0)

    @cached_property
    def has_stranded_buses(self) -> bool:
        return bool(self.stranded_buses.any())

    @cached_property
    def stranded_loads(self) -> Array:
        return self.units.in_service & (self.units.node < 0) & np.isin(self.units.kind, ("load", "other"))

    @cached_property
    def load_mw(self) -> float:
        return float(np.maximum(-self.units.p_mw * self.units.factor, 0)[self.loads].sum())

    @cached_property
    def signature(self) -> str:
        """Equal for grids with the same branches and voltage control, whatever their loads, names and limits."""
        held = np.unique(self.units.node[np.isfinite(self.units.vm_pu)])
        admittance = np.round(np.log(np.abs(self.branches.mutual_admittance)), 3) + 0.0  # no negative zero
        parts = self.branches.ends.astype("<i8"), held.astype("<i8"), admittance.astype("<f4")
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:16]

    @cached_property
    def content_hash(self) -> str:
        digest = hashlib.sha256()
        for key, array in self._arrays().items():
            digest.update(b"" if key == "name" else array.tobytes())
        return digest.hexdigest()

    def _arrays(self) -> dict[str, Array]:
        arrays = _as_arrays(**{name: getattr(self, name) for name in _TABLES})
        scalars = {key: np.array(getattr(self, key)) for key in ("name", "base_mva")}
        return arrays | scalars | {"notes": np.array(self.notes, dtype=str)}

    def to_bytes(self) -> bytes:
        """The grid as a NumPy archive without pickles."""
        buffer = io.BytesIO()
        np.savez_compressed(buffer, allow_pickle=False, **self._arrays())
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Grid:
        arrays = dict(np.load(io.BytesIO(content), allow_pickle=False))
        if "units.min_p_mw" not in arrays:
            arrays |= _added_by_format_2(arrays)
        if "buses.kv" not in arrays:
            arrays |= _added_by_format_4(arrays)
        tables: dict[str, Any] = {
            name: table(**{c.name: arrays[f"{name}.{c.name}"] for c in fields(table)})
            for name, table in _TABLES.items()
        }
        scalars = {key: arrays[key].item() for key in ("name", "base_mva")}
        return cls(**tables, **scalars, notes=tuple(arrays["notes"].tolist()))

    def checked(self) -> Grid:
        """Refuse what no solver can take."""
        branches, units = self.branches, self.units
        usable = (np.isfinite(branches.impedance + branches.charging) & (branches.impedance != 0)).all(axis=1)
        for row in np.flatnonzero(~(usable & np.isfinite(branches.tap + branches.shift))):
            label = self.elements.labels[branches.element[row]] if branches.element[row] >= 0 else "a switch or ward"
            raise GridError(f"{self.name}: {label} has an impedance of zero, or a value that is not a number.")
        for row in np.flatnonzero((units.node >= 0) & ~np.isfinite(units.p_mw + units.q_mvar + units.factor)):
            raise GridError(f"{self.name}: {units.labels[row]} has a power that is not a number.")
        for row in np.flatnonzero(self.holders & (units.vm_pu <= 0)):
            raise GridError(f"{self.name}: {units.labels[row]} has no voltage set-point above zero.")
        for bus in self.buses.labels[np.isin(self.buses.node, np.flatnonzero(~np.isfinite(self.nodes.shunt)))]:
            raise GridError(f"{self.name}: a shunt or ward at {bus} has a value that is not a number.")
        if not self.slacks.any():
            raise GridError(f"{self.name} has no slack: it needs an external grid or a slack generator in service.")
        if not len(branches):
            raise GridError(f"{self.name} has no branch in service that is connected to a slack.")
        return self

    def with_ties(self) -> Grid:
        """Its ties get a reactance that changes voltages by less than their accepted error."""
        branches = self.branches
        if not branches.is_tie.any():
            return self
        others = np.abs(branches.impedance[~branches.is_tie, 0])
        reactance = _TIE_SHARE * (np.median(others) if len(others) else 1.0)
        impedance = np.where(branches.is_tie[:, None], 1j * reactance, branches.impedance)
        return replace(self, branches=replace(branches, impedance=impedance))

    def only(self, nodes: Array, branches: Array) -> Grid:
        """The grid with these nodes, and with those of these branches that join them. The user's tables stay whole."""
        branches = branches & nodes[self.branches.ends].all(axis=1)
        new_node, new_branch = _renumbering(nodes), _renumbering(branches)
        kept = self.branches.rows(branches)
        switches = self.switches.rows(np.append(branches, True)[self.switches.branch])
        ratings = self.ratings.rows(branches[self.ratings.branch])
        return replace(
            self,
            nodes=self.nodes.rows(nodes),
            branches=replace(kept, ends=new_node[kept.ends]),
            buses=replace(self.buses, node=new_node[self.buses.node]),
            units=replace(self.units, node=new_node[self.units.node]),
            switches=replace(switches, branch=new_branch[switches.branch]),
            shunts=replace(self.shunts, node=new_node[self.shunts.node]),
            ratings=replace(ratings, branch=new_branch[ratings.branch]),
        )


def _renumbering(keep: Array) -> Array:
    """Each row's new number. Dropped rows become -1, and -1 stays."""
    return np.append(np.where(keep, np.cumsum(keep) - 1, -1), -1)


def _added_by_format_2(arrays: dict[str, Array]) -> dict[str, Array]:
    """For a stored grid of format 1, in which none of these limits is stated."""
    unknown = {
        "buses": ("emergency_min_vm_pu", "emergency_max_vm_pu"),
        "elements": ("rate_c_limit_percent",),
        "units": ("min_p_mw",),
    }
    added = {
        f"{table}.{column}": np.full(len(arrays[f"{table}.index"]), np.nan)
        for table, columns in unknown.items()
        for column in columns
    }
    added["units.dispatchable"] = np.isin(arrays["units.kind"], ("gen", "ext_grid"))
    added["units.slack_weight"] = np.zeros(len(arrays["units.kind"]))
    return added | _as_arrays(switches=NO_SWITCHES, curves=NO_CURVES)


def _added_by_format_4(arrays: dict[str, Array]) -> dict[str, Array]:
    """For an earlier stored grid, which names no places, shunts or remote control."""
    defaults: dict[str, dict[str, Any]] = {
        "buses": {"kv": np.nan, "area": ""},
        "elements": {"buses": [-1, -1, -1], "stays_charged": False},
        "units": {"bus": -1, "regulated_bus": -1, "regulation_weight": 1.0, "partner": -1},
    }
    added = {
        f"{table}.{column}": np.repeat([value], len(arrays[f"{table}.index"]), axis=0)
        for table, columns in defaults.items()
        for column, value in columns.items()
    }
    added["branches.is_tie"] = np.zeros(len(arrays["branches.tap"]), bool)
    return added | _as_arrays(shunts=NO_SHUNTS, sections=NO_SECTIONS, ratings=NO_RATINGS)


def _as_arrays(**tables: Rows) -> dict[str, Array]:
    return {f"{name}.{column}": values for name, table in tables.items() for column, values in table.columns().items()}
