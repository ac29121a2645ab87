"""The robustness report's plots."""

from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from gridgnn.evaluation.tables import RANKED_BY, ReportTables
from gridgnn.models.accuracy import QUANTITIES
from gridgnn.reports.drawing import draw_grid
from gridgnn.reports.plots import Plot, drawn, style

TITLES = dict(
    zip(QUANTITIES, ("Magnitude error (p.u.)", "Angle error (°)", "Flow error (MVA)", "Mismatch (MVA)"), strict=True)
)


def _styles(tables: ReportTables) -> dict[str, dict[str, Any]]:
    styles: dict[str, dict[str, Any]] = {}
    for is_baseline in (False, True):
        names = [name for name in tables.runs_by_model if tables.is_baseline(name) == is_baseline]
        styles |= {name: style(number, is_baseline) | {"label": name} for number, name in enumerate(names)}
    return styles


def _points(look: dict[str, Any]) -> dict[str, Any]:
    return look | {"linestyle": ""}


def against(tables: ReportTables, breakdown: str, quantity: str, xlabel: str, caption: str) -> Plot:
    """Mean error against a numeric breakdown. A band is the 95 % interval between seeds."""
    rows = tables.breakdowns[(tables.breakdowns.breakdown == breakdown) & (tables.breakdowns.quantity == quantity)]
    plot = Plot(f"{quantity}_by_{breakdown}", caption)
    with drawn(plot, xlabel, TITLES[quantity], log="y") as axes:
        for name, look in _styles(tables).items():
            own = rows[rows.model == name]
            if name == "no-outage" and breakdown == "outages":
                own = own[own.group != "0"]  # exact there, which would squash the plot
            x, mean, interval = own.group.astype(float).to_numpy(), own["mean"].to_numpy(), own.interval.to_numpy()
            axes.plot(x, mean, **look)
            if np.isfinite(interval).any():
                axes.fill_between(
                    x, np.maximum(mean - interval, mean / 10), mean + interval, color=look["color"], alpha=0.15, lw=0
                )
        if breakdown == "outages":
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return plot


def distribution(tables: ReportTables, quantity: str) -> Plot:
    plot = Plot(f"{quantity}_distribution", "The share of scenarios with a larger error. The lower right is the tail.")
    with drawn(plot, TITLES[quantity], "Share of scenarios above (%)", log="xy") as axes:
        for name, look in _styles(tables).items():
            errors = np.sort(tables.errors[name][QUANTITIES.index(quantity)][:, tables.headline], axis=None)[::-1]
            ranks = np.unique(np.geomspace(1, max(0.8 * len(errors), 1), 60).astype(int))
            axes.plot(errors[ranks - 1], 100 * ranks / len(errors), markevery=8, **look)
    return plot


def predicted_against_true(tables: ReportTables, quantity: str, unit: str) -> Plot:
    plot = Plot(
        f"{quantity}_predicted", f"Predicted against true {unit.split()[0]}, for a sample of buses and scenarios."
    )
    with drawn(plot, f"True {unit}", f"Predicted {unit}") as axes:
        for name, look in _styles(tables).items():
            true, predicted = tables.runs_by_model[name][0].points[quantity]
            is_baseline = tables.is_baseline(name)
            axes.plot(
                true,
                predicted,
                **_points(look),
                markersize=3,
                alpha=0.6,
                zorder=2 + (not is_baseline),
            )
        if len(true):
            axes.axline((true[0], true[0]), slope=1, color="#1c2530", linewidth=0.6)
            span = np.ptp(true) / 4 + 1e-6
            axes.set_ylim(true.min() - span, true.max() + span)
    return plot


def accuracy_against_time(tables: ReportTables) -> Plot:
    plot = Plot("accuracy_against_time", "Lower left is better. Times are for raw answers in batches.")
    with drawn(plot, "Time per scenario (µs)", TITLES[RANKED_BY], log="xy") as axes:
        models = tables.models.set_index("model")
        for name, look in _styles(tables).items():
            axes.plot(models.microseconds[name], models[RANKED_BY][name], **_points(look), markersize=8)
    return plot


def by_layer(tables: ReportTables, name: str, solid: str, dashed: str | None, ylabel: str, caption: str) -> Plot:
    plot = Plot(name, caption)
    with drawn(plot, "Layer", ylabel) as axes:
        for model, look in _styles(tables).items():
            rows = tables.layers[tables.layers.model == model].dropna(subset=solid)
            if len(rows):
                axes.plot(rows.layer, rows[solid], **look)
            if len(rows) and dashed in rows:
                axes.plot(rows.layer, rows[dashed], color=look["color"], linestyle="--")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_ylim(bottom=0, top=1.1 * axes.get_ylim()[1])
    return plot


def layer_plots(tables: ReportTables) -> list[Plot]:
    plots = []
    if "disagreement" in tables.layers:
        caption = "The mean squared distance of the node states from their mean."
        plots.append(by_layer(tables, "disagreement", "disagreement", None, "Disagreement D", caption))
    if "alpha" in tables.layers:
        caption = "The learned step before its clip, and dashed the clip."
        plots.append(by_layer(tables, "alpha", "alpha_unclipped", "alpha_clip", "Step α", caption))
        caption = "The consensus correction's measured contraction, and dashed the law's, which takes W_c as identity."
        columns = "contraction_correction", "contraction_predicted"
        plots.append(by_layer(tables, "contraction", *columns, "Ratio of D, after to before", caption))
    return plots


def error_map(tables: ReportTables, name: str, number: int) -> Plot:
    caption = f"The mean angle error of {name} at each bus."
    return draw_grid(
        f"grid_{number}",
        caption,
        tables.measured.grid,
        TITLES["va_error_degree"],
        tables.node_errors(name)[1],
        log=True,
    )
