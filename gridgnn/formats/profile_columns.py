"""What the columns of a profile mean, and which values they can have."""

from dataclasses import replace
from itertools import chain

import numpy as np
from numpy import ndarray as Array

from gridgnn.errors import GridGNNError, TableError, require
from gridgnn.formats.catalogue import BRANCH_KINDS, catalogue_of
from gridgnn.grid import Grid
from gridgnn.grid.profiles import AreaLoad, Profiles, Series
from gridgnn.grid.regions import buses_of_area
from gridgnn.grid.scenarios import Dispatch
from gridgnn.spelling import key

KINDS_BY_FIELD = {
    "p_mw": ("load", "gen", "sgen", "storage"),
    "q_mvar": ("load", "sgen", "storage"),
    "vm_pu": ("gen", "ext_grid"),
    "in_service": (*BRANCH_KINDS, "gen", "sgen", "ext_grid", "load", "storage", "shunt"),
    "tap_pos": ("trafo", "trafo3w"),
    "tap": ("branch",),
    "max_i_ka": ("line",),
    "rate_a": ("branch",),
    "rating_scale": BRANCH_KINDS,
}
TOTALS = ("scale", "total_mw")
EXPECTED = "scale, total_mw or columns such as load.7.p_mw"
_TAPS = ("tap_pos", "tap")
_RATINGS = ("max_i_ka", "rate_a", "rating_scale")


def profiles_of(grid: Grid, source: str, times: Array, series: list[Series], columns: dict[str, Array]) -> Profiles:
    """From `columns` by their names, and from series that need no parsing."""
    totals = {name: values for name, values in columns.items() if _is_total(name)}
    series = series + _named_series(grid, source, {name: columns[name] for name in columns if name not in totals})
    merged = {field: _merged(grid, source, field, series) for field in {one.field for one in series}}
    ratings = [_rating_shares(grid, source, merged[field]) for field in _RATINGS if field in merged]
    profiles = Profiles(
        grid,
        times,
        series=tuple(one for one in series if one.field in Dispatch._fields),
        in_service=_flags(grid, source, times, merged["in_service"]) if "in_service" in merged else None,
        taps=next((merged[field] for field in _TAPS if field in merged), None),
        ratings=_merged(grid, source, "a rating", ratings) if ratings else None,
    )
    for field, rows, values in (merged[field] for field in ("vm_pu", "tap", *_RATINGS) if field in merged):
        for row in rows[(values <= 0).any(axis=1)]:
            what = "the voltage set-point" if field == "vm_pu" else field
            raise TableError(f"{source}: {what} of {_label(grid, field, row)} must be above zero.")
    check_setpoints(source, profiles)
    _refuse_idle_units(source, profiles)
    return _with_totals(source, replace(profiles, notes=_without_effect(source, profiles)), totals)


def _is_total(name: str) -> bool:
    return key(name) in TOTALS or key(name.partition(".")[0]) in ("area", "zone")


def _label(grid: Grid, field: str, row: int) -> str:
    return str(grid.units.labels[row] if field in Dispatch._fields else grid.labels[row])


def _named_series(grid: Grid, source: str, columns: dict[str, Array]) -> list[Series]:
    found: dict[str, list[tuple[int, Array]]] = {}
    for name, values in columns.items():
        kind, _, rest = name.partition(".")
        reference, _, field = rest.rpartition(".")
        try:
            if not reference or (field := key(field)) not in KINDS_BY_FIELD:
                raise TableError(f"expected {EXPECTED}, ending in one of {', '.join(KINDS_BY_FIELD)}.")
            member = catalogue_of(grid).find(kind, reference.strip(), KINDS_BY_FIELD[field])
        except TableError as error:
            raise TableError(f"{source}, column {name!r}: {error}") from None
        found.setdefault(field, []).append((member - len(grid.elements) * (field in Dispatch._fields), values))
    return [Series(field, *map(np.array, zip(*pairs, strict=True))) for field, pairs in found.items()]


def _merged(grid: Grid, source: str, field: str, series: list[Series]) -> Series:
    """All of one field. Powers are only checked, as they are too large to copy."""
    own = [one for one in series if one.field == field]
    rows = np.concatenate([one.rows for one in own])
    if (counts := np.bincount(rows)).max() > 1:
        raise TableError(f"{source}: {_label(grid, field, int(counts.argmax()))} has {field} twice.")
    return own[0] if field in ("p_mw", "q_mvar") else Series(field, rows, np.concatenate([one.values for one in own]))


def _flags(grid: Grid, source: str, times: Array, series: Series) -> Series:
    for place, step in np.argwhere((series.values != 0) & (series.values != 1)):
        value, label = series.values[place, step], grid.labels[series.rows[place]]
        raise TableError(f"{source}: in_service of {label} is {value:g} at time {times[step]}. It is 1 or 0.")
    return series._replace(values=series.values == 1)


def _rating_shares(grid: Grid, source: str, series: Series) -> Series:
    """Of the stored ratings. A branch that is out of service has its rating in the file alone."""
    elements = grid.elements
    stored = np.ones(len(series.rows))
    if series.field == "max_i_ka":
        require(grid.net is not None, f"{source}: max_i_ka is pandapower's. For {grid.name}, give rating_scale.")
        stored = grid.net.line.max_i_ka[elements.index[series.rows]].to_numpy(float)
    if series.field == "rate_a":
        whole = grid if elements.in_service[series.rows].all() else grid.edited(grid.switching_in(series.rows))
        rating = np.full(len(elements), np.inf)
        rating[whole.branches.element] = whole.branches.rating[:, 0] * grid.base_mva
        stored = np.where(np.isfinite(elements.limit_percent), rating, np.inf)[series.rows]
    for row in series.rows[~(elements.rated[series.rows] & np.isfinite(stored))]:
        raise TableError(f"{source}: {elements.labels[row]} has no rating to change. Give it one in the grid.")
    return Series("a rating", series.rows, series.values / stored[:, None])


def _refuse_idle_units(source: str, profiles: Profiles) -> None:
    """Zeros, and the grid's own value, say nothing new of a unit that is out of service."""
    grid = profiles.grid
    switched = () if profiles.in_service is None else profiles.in_service.rows - len(grid.elements)
    for field, units, values in profiles.series:
        for place in np.flatnonzero(~grid.units.in_service[units]):
            unit = units[place]
            if unit not in switched and not np.isin(values[place], (0, getattr(grid.units, field)[unit])).all():
                raise TableError(
                    f"{source} sets {field} of {grid.units.labels[unit]}, which is out of service. "
                    f"Switch it in with a column {grid.units.kind[unit]}.{grid.units.index[unit]}.in_service, "
                    "or remove its column."
                )


def _without_effect(source: str, profiles: Profiles) -> tuple[str, ...]:
    grid = profiles.grid
    has_none = {"p_mw": grid.slacks, "vm_pu": grid.generators & ~grid.holders}
    reasons = {"p_mw": "a slack", "vm_pu": "at a load bus"}
    ignored = [
        f"{field} of {label}, which is {reasons[field]}"
        for field, units, _ in profiles.series
        if field in has_none
        for label in grid.units.labels[units[has_none[field][units]]]
    ]
    return (f"Ignored in {source}: {'; '.join(ignored)}.",) if ignored else ()


def check_setpoints(source: str, profiles: Profiles) -> None:
    """A bus has one voltage: the units that hold it must agree."""
    if not any(one.field == "vm_pu" for one in profiles.series):
        return
    grid = profiles.grid
    units = grid.units
    node = grid.held_node
    holding = grid.holders.nonzero()[0]
    holding = holding[np.bincount(node[holding])[node[holding]] > 1]
    if not len(holding):
        return
    series = (zip(one.rows.tolist(), one.values, strict=True) for one in profiles.series if one.field == "vm_pu")
    given = dict(chain.from_iterable(series))
    on = profiles.unit_on(slice(None))
    for unit in sorted(given.keys() & holding.tolist()):
        for other in holding[node[holding] == node[unit]]:
            differ = np.abs(given[unit] - given.get(other, units.vm_pu[other])) > 1e-9
            for step in np.flatnonzero(differ if on is None else differ & on[unit] & on[other]):
                raise TableError(
                    f"{source}: at time {profiles.times[step]}, {units.labels[unit]} and {units.labels[other]} "
                    "hold one bus at different voltages. Give them the same vm_pu."
                )


def _with_totals(source: str, profiles: Profiles, totals: dict[str, Array]) -> Profiles:
    """With the scale of the whole grid, or those of areas."""
    grid = profiles.grid
    areas = []
    is_set = np.zeros(len(grid.units), bool)
    for one in profiles.series:
        is_set[one.rows] = True
    for name, values in totals.items():
        for step in np.flatnonzero(values < 0):
            raise TableError(f"{source}: {name!r} is negative at time {profiles.times[step]}.")
        if key(name) in TOTALS:
            others = [own for own in totals if own != name]
            others += [_column_name(grid, one) for one in profiles.series]
            for other in others:
                raise TableError(f"{source}: {name!r} scales the whole grid, so {other!r} cannot stand beside it.")
            everywhere = np.ones(len(grid.units), bool)
            return replace(profiles, scale=_scale(profiles, key(name), values.copy(), everywhere, grid.name))
        area, _, field = name.partition(".")[2].rpartition(".")
        try:
            require(area and key(field) in TOTALS, "an area has a scale or a total_mw, as in area.1.total_mw.")
            inside = np.append(buses_of_area(grid, area), False)[grid.units.bus]
            loads = np.flatnonzero(inside & (grid.units.kind == "load"))
            for unit in loads[is_set[loads]]:
                raise TableError(f"another column sets {grid.units.labels[unit]} too.")
            areas.append(AreaLoad(loads, _scale(profiles, key(field), values.copy(), inside, f"Area {area}")))
        except GridGNNError as error:
            raise TableError(f"{source}, column {name!r}: {error}") from None
        is_set[loads] = True
    return replace(profiles, areas=tuple(areas))


def _column_name(grid: Grid, series: Series) -> str:
    return f"{grid.units.kind[series.rows[0]]}.{grid.units.index[series.rows[0]]}.{series.field}"


def _scale(profiles: Profiles, field: str, values: Array, inside: Array, name: str) -> Array:
    """For the loads among the units `inside`. Motors and wards count towards a total, and are not scaled."""
    if field == "scale":
        return values
    grid = profiles.grid
    on = profiles.unit_on(slice(None))
    is_supplied = grid.loads
    if on is not None:  # then any load may have a supply at some step
        is_switched_in = np.isin(np.arange(len(grid.units)), profiles.switched_in() - len(grid.elements))
        is_supplied = is_supplied | grid.stranded_loads | is_switched_in
    demand = np.where(inside & is_supplied, -grid.units.p_mw * grid.units.factor, 0)
    is_load = grid.units.kind == "load"
    fixed = demand[grid.units.kind == "other"].sum()
    scalable = demand[is_load].sum() if on is None else demand[is_load] @ on[is_load]
    require(np.all(scalable > 0), f"{name} has no load to scale to a total.")
    require(values.min() >= fixed, f"total_mw falls below the {fixed:.4g} MW of motors and wards, which stay fixed.")
    return (values - fixed) / scalable
