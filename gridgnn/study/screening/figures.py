"""The screening's plots."""

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import StrMethodFormatter

from gridgnn.reports.drawing import draw_grid
from gridgnn.reports.plots import Plot, drawn, style
from gridgnn.study.screening.conclusions import Conclusions
from gridgnn.study.screening.digest import LOADING_EDGES, period_of_step

_CURVES = 5
_POINTS = 400
_HEAT_ROWS = 25
_LABEL_LENGTH = 34


def _short(label: str) -> str:
    return label if len(label) <= _LABEL_LENGTH else label[: _LABEL_LENGTH - 1] + "…"


def duration_curves(found: Conclusions) -> list[Plot]:
    unit = "Time steps" if found.step_hours is None else "Hours"
    curves = _loading_curves(found, f"{unit} at or above"), _voltage_curves(found, f"{unit} at or beyond")
    return [plot for plot in curves if plot is not None]


def _as_durations(axes: Axes) -> None:
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))


def _loading_curves(found: Conclusions, xlabel: str) -> Plot | None:
    """Of the branch that goes furthest, and then of those that are overloaded most often, or come closest."""
    limit = found.study.limits.overload
    worst = found.digest.extremes[0]
    rows = np.flatnonzero((worst.score > 0) & np.isfinite(worst.details["limit"]))
    share = worst.score[rows] / worst.details["limit"][rows]
    rows = rows[np.lexsort((-share, -found.digest.steps_violated[0, rows], share < share.max(initial=0)))[:_CURVES]]
    if not len(rows):
        return None
    plot = Plot("loading_duration", "The most loaded branches, each with its worst contingency at every time step.")
    with drawn(plot, xlabel, "Loading (%)") as axes:
        for number, row in enumerate(rows):
            counts = found.digest.loading_counts[row]
            bins = np.flatnonzero(counts)[::-1]
            durations = np.r_[0, counts[bins].cumsum()] * (found.step_hours or 1)
            line = style(number)
            line.update(markevery=0.25, label=_short(limit.labels[row]), drawstyle="steps-pre")
            axes.plot(durations, np.minimum(LOADING_EDGES[np.r_[bins[0], bins]], worst.score[row]), **line)
        for level in set(worst.details["limit"][rows]):
            axes.axhline(level, color="#1c2530", linestyle="--", linewidth=0.8)
        _as_durations(axes)
    return plot


def _voltage_curves(found: Conclusions, xlabel: str) -> Plot | None:
    maxima = found.digest.by_step.maxima
    plot = Plot("voltage_duration", "The highest and lowest voltage of any bus.")
    if np.isnan(maxima["max_vm_pu"]).all():
        return None
    with drawn(plot, xlabel, "Voltage (p.u.)") as axes:
        for number, (name, sign, word) in enumerate((("max_vm_pu", 1, "Highest"), ("min_vm_pu", -1, "Lowest"))):
            for prefix, case, linestyle in (("", "worst contingency", "-"), ("intact_", "intact grid", ":")):
                values = -np.sort(-maxima[prefix + name])
                shown = np.unique(np.linspace(0, len(values) - 1, _POINTS).astype(int))
                durations = np.r_[0, shown + 1] * (found.step_hours or 1)
                line = style(number)
                line.update(marker="", linestyle=linestyle, drawstyle="steps-pre")
                axes.plot(durations, sign * values[np.r_[0, shown]], label=f"{word}, {case}", **line)
        _as_durations(axes)
    return plot


def heat_map(found: Conclusions) -> list[Plot]:
    heat = found.digest.heat_tally.total()
    times = found.study.profiles.times
    leading = found.by_contingency[found.by_contingency.number.isin(heat.owner)].head(_HEAT_ROWS)
    if leading.empty:
        return []
    period = period_of_step(found.study, np.arange(len(times)))
    sizes = np.bincount(period)
    heat = heat.rows(np.isin(heat.owner, leading.number))
    values = 100 * heat.occurrences / sizes[heat.other]
    label = "Time steps (%)"
    if len(sizes) == len(times):  # a share would be all or nothing. No solution counts as the worst.
        values = np.where(heat.score > 0, heat.score, heat.score.max() or 1)
        label = "Severity"
    cells = np.full((len(leading), len(sizes)), np.nan)
    cells[pd.Index(leading.number).get_indexer(heat.owner), heat.other] = values
    caption = "When the leading contingencies add a violation, or have no solution. White is never."
    plot = Plot("heat_map", caption, is_wide=True)
    with drawn(plot, "Time", height=max(1.1 + 0.17 * len(leading), 2)) as axes:
        image = axes.imshow(cells, colormaps["viridis_r"], aspect="auto", interpolation="none", vmin=0)
        axes.figure.colorbar(image, ax=axes, label=label)
        axes.set_yticks(range(len(leading)), [_short(name) for name in leading.contingency])
        ticks = np.unique(np.linspace(0, len(sizes) - 1, 4).astype(int))
        axes.set_xticks(ticks, [time_text(time)[:20] for time in pd.Index(times[np.searchsorted(period, ticks)])])
        axes.grid(False)
    return [plot]


def time_text(time: object) -> str:
    if isinstance(time, pd.Timestamp):
        return f"{time:%Y-%m-%d %H:%M:%S}".removesuffix(":00")
    return "" if time is None else str(time)


def grid_drawings(found: Conclusions) -> list[Plot]:
    grid = found.study.grid
    loading, low, _ = found.digest.extremes
    figures = []
    if grid.elements.rated.any():
        by_branch = np.where(grid.branches.element >= 0, loading.score[grid.branches.element], np.nan)
        caption = "Each branch's highest loading over all scenarios. Grey branches have no rating."
        figures.append(draw_grid("loading", caption, grid, "Highest loading (%)", branches=by_branch))
    by_node = np.full(len(grid.nodes), np.nan)
    supplied = grid.buses.node >= 0
    by_node[grid.buses.node[supplied]] = -low.score[supplied]
    caption = "Each bus's lowest voltage over all scenarios."
    return [*figures, draw_grid("voltage", caption, grid, "Lowest voltage (p.u.)", nodes=by_node, low_is_bad=True)]
