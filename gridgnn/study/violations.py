"""Which limits a scenario violates, and which of those violations are new."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.caching import derived
from gridgnn.compiled import kernel
from gridgnn.grid import Grid
from gridgnn.grid.limits import ROUNDING
from gridgnn.lanes import WIDTH
from gridgnn.powerflow.generators import generators_of
from gridgnn.study.intact import Answers
from gridgnn.study.power_limits import Breaches, beyond_active_limits, beyond_reactive_limits
from gridgnn.study.study import Study

KINDS = ("overload", "undervoltage", "overvoltage", "active_power", "reactive_power")
UNITS = ("%", "p.u.", "p.u.", "MW", "Mvar")
ACTIVE_POWER, REACTIVE_POWER = 3, 4
# Severity is in per cent of loading. 0.01 p.u. of voltage weighs as much as 10, and so does a tenth of the grid's load.
_SEVERITY_PER_PU = 1000.0
WORSE_BY = 0.1  # in severity: by how much an outage must worsen a violation of the intact grid for it to be new

# `row` is a place in `IntactGrid.violation_labels`. `severity` is zero unless the violation is new.
VIOLATION = np.dtype(
    [
        *((name, "u4") for name in ("scenario", "row")),
        *((name, "f8") for name in ("value", "limit", "intact_value", "severity")),
        ("kind", "u1"),
        ("intact_violates", "?"),
        ("is_new", "?"),
    ],
    align=True,
)


class Tally(NamedTuple):
    """Each [scenarios]."""

    violations: Array
    new_violations: Array
    severity: Array  # of the worst new one


@derived
def severity_weights(grid: Grid) -> Array:
    """For each of KINDS."""
    per_mw = 100 / (grid.load_mw or grid.base_mva)
    return np.array([1.0, _SEVERITY_PER_PU, _SEVERITY_PER_PU, per_mw, per_mw])


def find_violations(study: Study, answers: Answers, intact: Answers) -> tuple[list[Array], Tally]:
    """Records of `VIOLATION`, in an array for each kind that occurs."""
    grid, tables, results = study.grid, answers.tables, answers.results
    first_bus = len(study.limits.overload.labels)
    first_unit = first_bus + len(grid.buses)
    tally = Tally(*(np.zeros(len(tables.tasks), dtype) for dtype in (np.int64, np.int64, float)))
    parts = []

    def add(found: Array, kind: int, first_row: int) -> None:
        _rate(found, kind, first_row, severity_weights(grid)[kind], answers.has_outage, tally)
        parts.append(found)

    for kind, limit in enumerate(study.limits):
        if groups := np.count_nonzero(is_breached := results.is_breached[kind]):
            found = np.empty(groups * WIDTH, VIOLATION)
            readings = *_readings(answers, kind), *_readings(intact, kind)
            bounds = float(limit.sign), limit.normal, limit.emergency
            count = _beyond(*readings, is_breached, *bounds, answers.step, answers.has_outage, found)
            found.resize(count, refcheck=False)
            add(found, kind, first_bus if kind else 0)
    generators = generators_of(grid, study.options.physics)
    if generators.shares_active:
        add(_records(beyond_active_limits(grid, answers, intact)), ACTIVE_POWER, first_unit)
    if generators.limits_reactive and (answers.is_unlimited | answers.is_taken_over).any():
        add(_records(beyond_reactive_limits(study, answers, intact)), REACTIVE_POWER, first_unit)
    return parts, tally


def joined(parts: list[Array]) -> Array:
    """As bytes, which NumPy copies many times faster than records."""
    parts = [part for part in parts if len(part)] or [np.empty(0, VIOLATION)]
    return parts[0] if len(parts) == 1 else np.concatenate([part.view(np.uint8) for part in parts]).view(VIOLATION)


def _records(breaches: Breaches) -> Array:
    found = np.empty(len(breaches.row), VIOLATION)
    for name, column in breaches._asdict().items():
        found[name] = column
    return found


def _readings(answers: Answers, kind: int) -> tuple[Array, int]:
    return answers.results.vm_pu if kind else answers.results.loading_percent, answers.results.first_column


@kernel
def _beyond(
    values: Array,
    first: int,
    intact_values: Array,
    intact_first: int,
    is_breached: Array,
    sign: float,
    normal: Array,
    emergency: Array,
    step: Array,
    has_outage: Array,
    found: Array,
) -> int:
    """Fills `found`, and returns how many it holds."""
    count = 0
    hits = np.empty(WIDTH + 1, np.int64)
    for row in range(len(is_breached)):
        usual, relaxed = normal[row], emergency[row]
        for group in range(is_breached.shape[1]):
            if not is_breached[row, group]:
                continue
            hit_count = 0
            for s in range(group * WIDTH, min((group + 1) * WIDTH, len(step))):
                hits[hit_count] = s  # without a branch, which the processor could not predict
                hit_count += sign * (values[row, first + s] - (relaxed if has_outage[s] else usual)) > ROUNDING
            for place in range(hit_count):
                s, one = hits[place], found[count]
                one.scenario = s
                one.row = row
                one.value = values[row, first + s]
                one.limit = relaxed if has_outage[s] else usual
                one.intact_value = intact_values[row, intact_first + step[s]]
                one.intact_violates = sign * (one.intact_value - usual) > ROUNDING
                count += 1
    return count


@kernel
def _rate(found: Array, kind: int, first_row: int, weight: float, has_outage: Array, tally: Tally) -> None:
    """Completes the records with what is new and how severe, and counts them."""
    violations, new_violations, worst = tally
    for place in range(len(found)):
        one = found[place]
        outward = weight if one.value > one.limit else -weight
        severity = outward * (one.value - one.limit)
        worsening = outward * (one.value - one.intact_value) - WORSE_BY
        severity = min(severity, worsening) if one.intact_violates else severity
        one.kind = kind
        one.row += first_row
        one.is_new = (severity > 0) & has_outage[one.scenario]
        one.severity = severity if one.is_new else 0.0
        violations[one.scenario] += 1
        new_violations[one.scenario] += one.is_new
        worst[one.scenario] = max(worst[one.scenario], one.severity)
