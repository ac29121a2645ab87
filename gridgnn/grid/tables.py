"""The tables of a `Grid`.

*Buses* and *elements* are the user's. *Nodes* and *branches* are the equations': closed switches fuse buses
into one node, and a three-winding transformer is one element of three branches around a node of its own.
"""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy import ndarray as Array

LEAST_REACTANCE = 0.02  # of a branch's impedance, in decoupled models
APPARENT_POWER, CURRENT, ACTIVE_POWER = range(3)  # what a rating measures


@dataclass(frozen=True, eq=False)
class Rows:
    """Arrays that share their first axis."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def columns(self) -> dict[str, Array]:
        return {column.name: getattr(self, column.name) for column in fields(self)}

    def rows(self, which: Array) -> Self:
        return type(self)(**{name: column[which] for name, column in self.columns().items()})

    @classmethod
    def of(cls, count: Any, **columns: Any) -> Self:
        """A table from arrays, and from single values that hold for every row."""
        return cls(**{k: np.full(count, v) if np.ndim(v) == 0 else np.array(v) for k, v in columns.items()})

    @classmethod
    def stacked(cls, parts: list[Self]) -> Self:
        parts = [part for part in parts if len(part)] or parts[:1]  # an empty table's columns can have any type
        return cls(**{c.name: np.concatenate([getattr(part, c.name) for part in parts]) for c in fields(cls)})


@dataclass(frozen=True, eq=False)
class Named(Rows):
    """Rows of the user's own tables."""

    kind: Array  # the table: "bus", "line", "gen", …
    index: Array  # whole numbers, or PowSyBl's ids
    name: Array  # "" where there is none
    in_service: Array

    @cached_property
    def labels(self) -> Array:
        """What reports call each row: `line 3`, or `line 3 (North-South)`."""
        rows = zip(self.kind.tolist(), self.index.tolist(), self.name.tolist(), strict=True)
        return np.array([f"{k} {i} ({name})" if name else f"{k} {i}" for k, i, name in rows], dtype=object)


@dataclass(frozen=True, eq=False)
class Buses(Named):
    node: Array  # -1 without supply
    min_vm_pu: Array  # NaN where the file has no limit
    max_vm_pu: Array
    emergency_min_vm_pu: Array  # after an outage; NaN where the file has none
    emergency_max_vm_pu: Array
    position: Array  # [buses, 2]; NaN where unknown
    kv: Array  # NaN where unknown
    area: Array  # "" where there is none


@dataclass(frozen=True, eq=False)
class Sections(Named):
    """Bus-bar sections, in a file that tells them from its buses."""

    bus: Array


@dataclass(frozen=True, eq=False)
class Elements(Named):
    """Lines, transformers and impedances: what fails as one."""

    rated: Array
    limit_percent: Array  # inf where only an emergency rating is given
    emergency_limit_percent: Array  # after an outage
    rate_c_limit_percent: Array  # MATPOWER's third rating; NaN without one
    buses: Array  # [elements, 3] from, to, and a third winding's; -1 for none
    stays_charged: Array  # whether it stays connected at its other end when one of its buses fails


@dataclass(frozen=True, eq=False)
class Ratings(Rows):
    """Ratings of branches beside their own, such as one of power beside one of current."""

    branch: Array
    rating: Array  # [ratings, 2] p.u. at the two ends; inf at an end that has none
    measure: Array  # CURRENT, APPARENT_POWER or ACTIVE_POWER


@dataclass(frozen=True, eq=False)
class Shunts(Named):
    """Those that can fail. `Nodes.shunt` includes them."""

    node: Array  # -1 when out of service or without supply
    bus: Array
    admittance: Array  # complex, p.u.


@dataclass(frozen=True, eq=False)
class Switches(Named):
    """Closed switches with a rated current."""

    branch: Array  # the one whose current it carries; -1 if there is none, as between fused buses
    rating: Array  # [switches, 2] p.u. of current at the branch's two ends; inf at an end that does not count


@dataclass(frozen=True, eq=False)
class Units(Named):
    """Everything that injects power or holds a voltage."""

    node: Array  # -1 when out of service or without supply
    bus: Array  # -1 for what stands at no single bus
    p_mw: Array  # as the user's table has it
    q_mvar: Array
    factor: Array  # sign and scaling: what turns the table's value into an injection
    vm_pu: Array  # NaN unless it holds a voltage
    regulated_bus: Array  # whose voltage that is; -1 for its own
    regulation_weight: Array  # its part of the reactive power, where units at several nodes hold one bus
    partner: Array  # the unit at the other end of its DC line, without which it gives nothing; or -1
    slack: Array
    dispatchable: Array  # whether it can take a share of the imbalance
    slack_weight: Array  # 0 where the file has none
    min_p_mw: Array  # NaN where the file has no limit
    max_p_mw: Array
    min_q_mvar: Array
    max_q_mvar: Array

    @classmethod
    def fixed(cls, count: Any, **columns: Any) -> Units:
        """Units that hold no voltage and have no limits, unless the columns say otherwise."""
        absent = dict.fromkeys(("vm_pu", "min_p_mw", "max_p_mw", "min_q_mvar", "max_q_mvar"), np.nan)
        passive = {"slack": False, "dispatchable": False, "slack_weight": 0.0, "bus": -1, "partner": -1}
        local = {"regulated_bus": -1, "regulation_weight": 1.0}
        return cls.of(count, **absent | passive | local | columns)


@dataclass(frozen=True, eq=False)
class Curves(Rows):
    """The points of reactive capability curves, by unit and then by active power."""

    unit: Array
    p_mw: Array
    min_q_mvar: Array
    max_q_mvar: Array


@dataclass(frozen=True, eq=False)
class TapControllers(Rows):
    """A row for each transformer and level of a controller."""

    group: Array  # the controller
    level: Array  # lower ones settle first
    element: Array
    bus: Array  # whose voltage it keeps
    is_continuous: Array
    low_pu: Array  # its band; both are a continuous one's set-point
    high_pu: Array
    tolerance: Array  # of a continuous one, relative
    lowering: Array  # 1 if a higher position lowers that voltage, else -1
    step_pu: Array  # what one position changes
    position: Array
    least: Array
    most: Array
    is_bounded: Array


@dataclass(frozen=True, eq=False)
class Nodes(Rows):
    shunt: Array  # complex admittance, p.u.
    stored_voltage: Array  # complex: the file's own guess. It holds the slacks' angles.


@dataclass(frozen=True, eq=False)
class Branches(Rows):
    """Pi models behind an ideal transformer at the from end. Pairs are (from end, to end)."""

    ends: Array  # [branches, 2] nodes
    impedance: Array  # [branches, 2] series r + jx in p.u., as seen from each end
    charging: Array  # [branches, 2] shunt g + jb in p.u.
    tap: Array
    shift: Array  # radians
    element: Array  # -1 for what cannot fail: a switch's impedance, the inside of a ward
    rating: Array  # [branches, 2] p.u. of current or of power; inf without one
    rated_by_current: Array
    is_tie: Array  # stands for no impedance at all

    @cached_property
    def admittances(self) -> Array:
        """[branches, 4] own and mutual at the from end, and the same at the to end."""
        return np.stack([self.own_admittance, self.mutual_admittance], axis=-1).reshape(-1, 4)

    @cached_property
    def own_admittance(self) -> Array:
        """[branches, 2] current into an end per volt at that end."""
        return (1 / self.impedance + self.charging) / np.stack([self.tap**2, np.ones(len(self))], axis=1)

    @cached_property
    def own_series_admittance(self) -> Array:
        """[branches, 2] `own_admittance` without the charging."""
        return 1 / self.impedance / np.stack([self.tap**2, np.ones(len(self))], axis=1)

    @cached_property
    def mutual_admittance(self) -> Array:
        """[branches, 2] current into an end per volt at the other end."""
        ratio = self.tap * np.exp(1j * self.shift)
        return -1 / self.impedance / np.stack([ratio.conj(), ratio], axis=1)

    @cached_property
    def reactance(self) -> Array:
        """The series reactance for decoupled models, kept off zero so that a pure resistor has a weight."""
        z = self.impedance[:, 0]
        return np.where(np.abs(z.imag) < LEAST_REACTANCE * np.abs(z), LEAST_REACTANCE * np.abs(z), z.imag)


NO_SWITCHES = Switches.of(0, kind="switch", index=0, name="", in_service=True, branch=0, rating=np.empty((0, 2)))
NO_SECTIONS = Sections.of(0, kind="busbar_section", index=0, name="", in_service=True, bus=0)
NO_SHUNTS = Shunts.of(0, kind="shunt", index=0, name="", in_service=True, node=0, bus=0, admittance=0j)
NO_RATINGS = Ratings.of(0, branch=0, rating=np.empty((0, 2)), measure=0)
NO_CONTROLLERS = TapControllers.of(
    0,
    **{column.name: 0 for column in fields(TapControllers)} | {"is_continuous": False, "is_bounded": False},
)
NO_CURVES = Curves.of(0, unit=0, p_mw=0.0, min_q_mvar=0.0, max_q_mvar=0.0)
