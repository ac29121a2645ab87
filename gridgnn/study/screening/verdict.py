"""The screening in sentences: what it found, and what it assumed."""

from typing import Any

import numpy as np
import pandas as pd

from gridgnn.grid.limits import DEFAULT_VM_PU, monitored
from gridgnn.grid.regions import EVERYWHERE
from gridgnn.study.periods import notes_on_hunting
from gridgnn.study.screening.conclusions import Conclusions
from gridgnn.study.study import Study
from gridgnn.study.violations import KINDS, UNITS

_SLACKS = {
    "limited": "the slack takes the imbalance up to its active limits, and other generators share the rest",
    "distributed": "all generators share the imbalance, within their active limits",
    "single": "the slack takes the whole imbalance",
}
_COUNTS = {
    "at_q_limit": "with a generator at a reactive limit",
    "redispatched": "with other generators sharing the imbalance",
    "taken_over": "with a generator taking over from the slack",
    "slack_over_limit": "with the slack above its maximum",
}
# The kinds of violation that are reported together.
_GROUPS = {
    "Overloaded branches": KINDS[:1],
    "Buses beyond a voltage limit": KINDS[1:3],
    "Generators beyond a limit": KINDS[3:],
}
_NAMED = 2


def value_text(violation: str, value: float) -> str:
    unit = UNITS[KINDS.index(violation)]
    decimals = 4 if unit == "p.u." or abs(value) < 1 else 1
    return "–" if np.isnan(value) else f"{value:z,.{decimals if value else 0}f} {unit}"


def _how_bad(found: Conclusions, row: Any) -> str:
    worst = value_text(row.violation, row.worst_value)
    if len(found.study.profiles) == 1:
        return f"{row.element} at {worst}"
    hours = "" if found.step_hours is None else f" ({row.hours_in_violation:,.10g} h)"
    return f"{row.element} in {row.steps_in_violation:,} time steps{hours}, at worst {worst}"


def _leading(found: Conclusions, rows: pd.DataFrame) -> str:
    """Those that are in violation most often, and the one that goes furthest."""

    def named(own: pd.DataFrame) -> str:
        return "; ".join(_how_bad(found, row) for row in own.itertuples()).removesuffix(".")

    if len(rows) <= _NAMED:
        return f"{named(rows)}."
    furthest = int(found.digest.violated.score[rows.place].argmax())
    lead = "Most often" if len(found.study.profiles) > 1 else "Most of all"
    return f"{lead} {named(rows[:_NAMED])}." + f" Furthest: {named(rows.iloc[[furthest]])}." * (furthest >= _NAMED)


def findings(found: Conclusions) -> list[str]:
    study, digest, reinforce = found.study, found.digest, found.reinforce
    statuses, grid = digest.statuses, study.grid
    steps = f" at {len(study.profiles):,} time steps" if study.profiles.is_given else ""
    lines = [f"{len(study.contingencies):,} contingencies of {grid.name}{steps}: {len(study):,} scenarios."]
    if not study.options.verify:
        lines.append("These are the model's raw answers, and none is verified.")
    elif unsolved := digest.counts["intact_unsolved"]:
        lines.append("The intact grid itself has no solution" + (f" at {unsolved:,} time steps." if steps else "."))
    for title, kinds in _GROUPS.items():
        if len(rows := reinforce[reinforce.violation.isin(kinds)]):
            lines.append(f"{title}: {rows.element.nunique():,}. {_leading(found, rows)}")
    if in_intact := np.count_nonzero(reinforce.steps_in_intact_violation):
        lines.append(f"The intact grid already violates {in_intact:,} of its limits.")
    if reinforce.empty and len(found.closest):
        row = found.closest.iloc[0]
        value, limit = (value_text(row.violation, own) for own in (row.worst_value, row.limit))
        closest = f"{row.element}, at {value} against {limit.removesuffix('.')}"
        lines.append(f"No solved scenario violates a limit. The closest is {closest}.")
    if statuses["diverged"] or statuses["slack_lost"]:
        lines.append(f"Without a solution: {statuses['diverged']:,}. Without a slack: {statuses['slack_lost']:,}.")
    if unlimited := digest.counts["without_q_limits"]:
        lines.append(
            f"Solved only without reactive limits: {unlimited:,}. Those may be voltage collapses, "
            "and their voltages and loadings can look milder than they are."
        )
    if losing := np.count_nonzero(lost_mw := np.nan_to_num(digest.by_contingency.maxima["lost_load_mw"])):
        lines.append(f"Outages cut off up to {lost_mw.max():.4g} MW of load. Contingencies that lose some: {losing:,}.")
    if len(stranded := grid.buses.labels[grid.stranded_buses]):
        lines.append(f"Buses without supply even in the intact grid: {len(stranded):,}, such as {stranded[0]}.")
    return [*lines, *notes_on_hunting(digest.counts["hunting"]), _unchecked(found)]


def details(found: Conclusions) -> list[str]:
    study, digest = found.study, found.digest
    if len(digest.worst.key):
        worst = digest.worst.frame().iloc[0]
        lines = [
            f"With a new or worsened violation: {digest.counts['with_new_violations']:,}. "
            f"The worst is {worst.contingency}: "
            f"{worst.violation} of {value_text(worst.violation, worst.value)} at {worst.element}."
        ]
    else:
        lines = ["No solved scenario adds or worsens a violation."]
    if of_generators := [f"{text}: {digest.counts[name]:,}" for name, text in _COUNTS.items() if digest.counts[name]]:
        lines.append("Scenarios " + "; ".join(of_generators) + ".")
    if digest.cause_tally.is_cut or digest.heat_tally.is_cut:
        lines.append("There are too many causes to keep. The leading ones are listed, and their counts may be too low.")
    return [*lines, _physics(study), *_default_voltages(study), *study.notes]


def _physics(study: Study) -> str:
    physics, taps = study.options.physics, study.taps
    reactive = "stay within their reactive limits" if physics.enforce_q_lims else "hold their voltages at any cost"
    parts = [f"generators {reactive}", _SLACKS[physics.slack]]
    if study.grid.has_remote_control:
        parts.append("some hold a remote bus" if physics.holds_remote_buses else "none holds a remote bus")
    if taps is not None and len(taps.controllers):
        parts.append("tap controllers act in the intact grid, and their taps stay there in outages")
    else:
        parts.append("taps stay as stored" if taps is None else "taps follow the profile")
    return f"Physics: {'; '.join(parts)}."


def _unchecked(found: Conclusions) -> str:
    """Limits that the file does not state, or that the options leave out."""
    study, options = found.study, found.study.options
    grid, physics, units = study.grid, options.physics, study.grid.units
    has_curve = np.isin(np.arange(len(units)), grid.curves.unit)
    has_range = np.isfinite(units.min_q_mvar) & np.isfinite(units.max_q_mvar)
    without_range = grid.generators & grid.holders & ~units.slack & ~has_range
    has_active_limits = physics.slack != "single"
    outside = study.profiles.outside_active_limits()
    unwatched = np.count_nonzero(monitored(grid).in_service & ~study.limits.overload.is_watched)
    counts = {
        "branches without a rating": int(found.digest.peaks["unchecked_branches"]) - unwatched,
        "generators without reactive limits": physics.enforce_q_lims * (without_range & ~has_curve).sum(),
        "generators scheduled outside their active limits": has_active_limits * outside.sum(),
        "slacks without a maximum": has_active_limits * (grid.slacks & ~np.isfinite(units.max_p_mw)).sum(),
    }
    regions = {"outages but those": options.outage_region, "branches and buses but those": options.monitored_region}
    parts = [f"all {what} {region}" for what, region in regions.items() if region != EVERYWHERE]
    parts += [f"{name} ({count:,})" for name, count in counts.items() if count]
    parts.append("the slack's reactive power" if physics.enforce_q_lims else "all reactive limits")
    if not has_active_limits:
        parts.append("all active limits")
    return f"Not checked: {', '.join(parts)}."


def _default_voltages(study: Study) -> list[str]:
    buses, options = study.grid.buses, study.options
    lacks_low = np.isnan(buses.min_vm_pu) & (options.min_vm_pu is None)
    lacks_high = np.isnan(buses.max_vm_pu) & (options.max_vm_pu is None)
    count = np.count_nonzero((lacks_low | lacks_high) & (buses.node >= 0) & study.limits.undervoltage.is_watched)
    low, high = DEFAULT_VM_PU
    return [f"Buses without a voltage limit of their own, held to {low} and {high} p.u.: {count:,}."] * bool(count)
