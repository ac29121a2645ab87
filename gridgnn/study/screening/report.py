"""The screening's page, and its few lines for the terminal."""

from pathlib import Path

import numpy as np
import pandas as pd

from gridgnn.powerflow.acceptance import LOADING_ERROR_PERCENT, VOLTAGE_ERROR_PU
from gridgnn.reports.page import PageTable, Section, versions, write_page
from gridgnn.study.rows import STATUSES
from gridgnn.study.screening.conclusions import Conclusions
from gridgnn.study.screening.figures import duration_curves, grid_drawings, heat_map, time_text
from gridgnn.study.screening.verdict import details, findings, value_text
from gridgnn.study.violations import KINDS, UNITS

_PAGE_ROWS = 500
_WORST_STEPS = 100
_TERMINAL_ROWS = 5  # of each kind
_MEANINGS = {
    "unverified": "The model's raw answer, not checked",
    "slack_lost": "The last slack, or more than half of the load, is lost",
    "diverged": "No solution was found",
    "violation": "A limit is violated, perhaps by the intact grid too",
    "islanded": "Some buses have no supply",
    "unrated": "No limit is violated, but no branch has a rating",
    "secure": "Every checked limit holds and every bus is supplied",
}
_LIMIT_TABLES = {
    "Branches": KINDS[:1],
    "Buses": KINDS[1:3],
    "Generators' active power": KINDS[3:4],
    "Generators' reactive power": KINDS[4:],
}
_STEP_TITLES = {
    "steps_with_new_violation": "Steps in violation",
    "steps_without_q_limits": "Solved only without Q limits",
    "steps_diverged": "Steps without a solution",
    "steps_slack_lost": "Steps without a slack",
}
_LOST_TITLES = {"steps_with_lost_load": "Steps with load cut off", "lost_load_mw": "Load cut off (MW)"}


def _table(found: Conclusions, rows: pd.DataFrame, titles: dict[str, str], caption: str = "") -> PageTable:
    """The leading rows. Zeros are left empty, and so a column of nothing else is left out."""
    if len(rows) > _PAGE_ROWS:
        caption = f"{caption}{': the' if caption else 'The'} first {_PAGE_ROWS} of {len(rows):,}"
    columns = {}
    rows = rows.head(_PAGE_ROWS)
    for name, title in titles.items():
        if name in rows and (len(found.study.profiles) > 1 or not name.startswith(("steps_", "worst_time"))):
            column = rows[name].map(time_text) if name.endswith("time") else rows[name]
            if (is_filled := column.notna() & ~column.isin((0, ""))).any():
                columns[title] = column.where(is_filled, None if column.dtype.kind not in "iuf" else np.nan)
    decimals = {title: _decimals(rows[name], title) for name, title in titles.items() if title in columns}
    return PageTable(pd.DataFrame(columns), caption, decimals=decimals, is_sortable=True)


def _decimals(column: pd.Series, title: str) -> int:
    if column.dtype.kind != "f" or (title == "Hours" and not (column % 1).any()):
        return 0
    if "p.u." in title or ("MW" in title and column[column > 0].min() < 0.1):
        return 4
    return 2 if title == "Hours" else 1


def _limit_tables(found: Conclusions, rows: pd.DataFrame) -> list[PageTable]:
    """One for each unit."""
    tables = []
    for caption, kinds in _LIMIT_TABLES.items():
        unit = UNITS[KINDS.index(kinds[0])]
        titles = {
            "element": "Where",
            **({"violation": "Kind"} if len(kinds) > 1 else {}),
            "steps_in_violation": "Time steps",
            "hours_in_violation": "Hours",
            "steps_in_intact_violation": "Steps when intact",
            "worst_value": f"Worst ({unit})",
            "intact_value": f"Intact then ({unit})",
            "limit": f"Limit ({unit})",
            "worst_contingency": "Worst contingency",
            "worst_time": "Worst time",
            "contingencies": "Causes",
            "main_causes": "Main causes" + ", with their steps" * (len(found.study.profiles) > 1),
            "joined_buses": "Joined buses",
        }
        if len(own := rows[rows.violation.isin(kinds)]):
            tables.append(_table(found, own, titles, caption))
    return tables


def _identity_titles(rows: pd.DataFrame) -> dict[str, str]:
    return {"contingency": "Contingency"} | (
        {} if rows.contingency.equals(rows.elements) else {"elements": "Takes out"}
    )


def _contingencies(found: Conclusions) -> list[Section]:
    rows = found.by_contingency.query("steps_with_new_violation + steps_diverged + steps_slack_lost > 0")
    if rows.empty:
        return []
    shown = rows.head(_PAGE_ROWS).query("worst_violation != ''")
    worst = {
        row.Index: f"{value_text(row.worst_violation, row.worst_value)} at {row.worst_element}"
        for row in shown.itertuples()
    }
    lacks = {name: rows[f"steps_{name}"] > 0 for name in ("diverged", "slack_lost", "without_q_limits")}
    status = np.select(list(lacks.values()), ["diverged", "slack_lost", "none within reactive limits"], "")
    rows = rows.assign(worst=pd.Series(worst, dtype=object), status=status)
    has_steps = len(found.study.profiles) > 1
    titles = _identity_titles(rows) | (_STEP_TITLES if has_steps else {"status": "Solution"}) | _LOST_TITLES
    titles |= {"worst": "Worst new violation", "worst_time": "Worst time"}
    text = "Those that add or worsen a violation, or have no answer. by_contingency.csv has the others too."
    figures = heat_map(found) if has_steps else []
    return [Section("Contingencies", text, [_table(found, rows, titles)], figures, leads_with_tables=True)]


def _lost_load(found: Conclusions) -> list[Section]:
    rows = found.by_contingency.query("steps_with_lost_load > 0")
    if rows.empty:
        return []
    rows = rows.sort_values("lost_load_mw", ascending=False, kind="stable")
    text = "With or without a violation, each at its most."
    return [Section("Load cut off", text, [_table(found, rows, _identity_titles(rows) | _LOST_TITLES)])]


def _worst_steps(found: Conclusions) -> list[Section]:
    rows = found.by_time.assign(rank=found.step_severity[found.kept_steps]).query("rank > 0")
    if rows.empty:
        return []
    titles = {
        "time": "Time",
        "contingencies_with_new_violation": "Contingencies with a new violation",
        "contingencies_without_q_limits": "Solved only without Q limits",
        "contingencies_diverged": "Without a solution",
        "worst_contingency": "Worst contingency",
        "max_loading_percent": "Highest loading (%)",
        "intact_max_loading_percent": "When intact (%)",
        "min_vm_pu": "Lowest voltage (p.u.)",
        "max_vm_pu": "Highest voltage (p.u.)",
        "lost_load_mw": "Load cut off (MW)",
    }
    text = (
        f"Of {len(rows):,} with a violation, by how far the worst goes beyond its limit. 10 % of loading weighs as "
        "much as 0.01 p.u., or as a power of a tenth of the grid's load. by_time.csv has every step."
    )
    return [Section("The worst time steps", text, [_table(found, rows.nlargest(_WORST_STEPS, "rank"), titles)])]


def _status_table(found: Conclusions) -> pd.DataFrame:
    statuses = found.digest.statuses
    rows = [(status, statuses[status], _MEANINGS[status]) for status in STATUSES if statuses[status]]
    return pd.DataFrame(rows, columns=["Status", "Scenarios", "Meaning"])


def _sections(found: Conclusions) -> list[Section]:
    if len(found.reinforce):
        text = "A cause is a contingency that adds the violation or worsens it. causes.csv has them all."
        sections = [Section("What must be reinforced", text, _limit_tables(found, found.reinforce))]
    else:
        sections = [Section("Closest to a limit", "", _limit_tables(found, found.closest))] * bool(len(found.closest))
    sections += [*_contingencies(found), *_lost_load(found)]
    if len(found.study.profiles) > 1:
        curves = duration_curves(found)
        sections += [*_worst_steps(found), *[Section("Duration curves", figures=curves)] * bool(curves)]
    return [
        *sections,
        Section("The grid", figures=grid_drawings(found)),
        Section("Statuses", tables=[PageTable(_status_table(found))]),
        Section("Details and assumptions", "\n".join(details(found))),
    ]


def terminal_text(found: Conclusions) -> str:
    parts = ["\n".join([*findings(found), *details(found)]), _status_table(found).to_string(index=False)]
    rows = found.reinforce.groupby("violation").head(_TERMINAL_ROWS)
    if len(rows := rows.sort_values("violation", key=lambda kinds: kinds.map(KINDS.index), kind="stable")):
        table = {"Where": rows.element} | ({"Steps": rows.steps_in_violation} if len(found.study.profiles) > 1 else {})
        for title, name in (("Worst", "worst_value"), ("Intact then", "intact_value"), ("Limit", "limit")):
            table[title] = list(map(value_text, rows.violation, rows[name], strict=True))
        table["Worst contingency"] = rows.worst_contingency
        parts.append("To reinforce:\n" + pd.DataFrame(table).to_string(index=False))
    return "\n\n".join(parts)


def write_report(folder: Path, found: Conclusions, seconds: float) -> None:
    study, digest = found.study, found.digest
    grid, options = study.grid, study.options
    errors = f"{VOLTAGE_ERROR_PU:.5f} p.u. and {LOADING_ERROR_PERCENT} points of loading"
    accuracy = f"{study.tolerance_mva:.3g} MVA at every bus, {errors}"
    chosen = {name: getattr(options.physics, name) for name in ("enforce_q_lims", "slack")}
    chosen |= {name: getattr(options, name) for name in ("regulate_taps", "emergency_rating")}
    solver = "Newton"
    if study.predictor is not None:
        solver = f"{study.predictor.name}; Newton went on in {digest.counts['by_newton']:,} of {len(study):,} scenarios"
    facts = {
        "Grid": f"{grid.name}: {len(grid.buses):,} buses, {len(grid.elements):,} branches",
        "Solved by": solver,
        "Options": ", ".join(f"{name}={value}" for name, value in chosen.items()),
        "Accepted within": accuracy if options.verify else "not checked",
        "Largest mismatch": f"{digest.peaks['mismatch_mva']:.3g} MVA",
        "Worsened means": "by more than 0.1 % of loading, 0.0001 p.u., or 0.1 % of the grid's load",
        "Time": f"{seconds:.1f} s",
        "Versions": versions(),
    }
    write_page(folder, f"Contingency screening: {grid.name}", findings(found), _sections(found), facts)
