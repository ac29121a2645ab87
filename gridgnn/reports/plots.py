"""Plots as SVG, in one style."""

import io
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers differ too, for print.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "osD^vPX*"
_BASELINES: tuple[Any, ...] = ((":", "x", "#8a8a8a"), ("-.", "+", "#666666"), ("--", "1", "#333333"))
_BASELINES += tuple(((0, (1, 1)), marker, "#8c6d31") for marker in "<>^v*")
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "gridgnn",
    "text.parse_math": False,  # a dollar sign in a user's name is text
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e4e8ec",
    "lines.markersize": 4.5,
    "lines.linewidth": 1.4,
}


@dataclass
class Plot:
    name: str
    caption: str
    svg: bytes = field(default=b"", repr=False)
    is_wide: bool = False


def style(number: int, is_baseline: bool = False) -> dict[str, Any]:
    """Keywords for `Axes.plot`. Baselines are dashed: the first three grey, and the others brown."""
    if is_baseline:
        return dict(zip(("linestyle", "marker", "color"), _BASELINES[number % len(_BASELINES)], strict=True))
    return {"color": _COLOURS[number % len(_COLOURS)], "marker": _MARKERS[number % len(_MARKERS)]}


def plain_log_labels(axis: Axis) -> None:
    """Matplotlib's own labels are formulas, which the style turns off."""
    low, high = sorted(axis.get_view_interval())
    labels = FuncFormatter(lambda value, _: f"{value:g}".replace("e-0", "e-").replace("e+0", "e"))
    axis.set_major_formatter(labels)
    axis.set_minor_formatter(labels if high < 8 * low else NullFormatter())


@contextmanager
def drawn(plot: Plot, xlabel: str = "", ylabel: str = "", log: str = "", height: float = 3.1) -> Iterator[Axes]:
    """Axes to draw on, which then become the plot's SVG. `log` names the logarithmic axes, such as "xy"."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(10 if plot.is_wide else 5, height), layout="constrained")
        axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel)
        yield axes
        for name, axis, set_scale in (("x", axes.xaxis, axes.set_xscale), ("y", axes.yaxis, axes.set_yscale)):
            if name in log and axis.get_data_interval()[1] > 0:
                set_scale("log", nonpositive="mask")
                plain_log_labels(axis)
        lines = [line for line in axes.get_lines() if not str(line.get_label()).startswith("_child")]
        if lines:
            labels = [textwrap.fill(str(line.get_label()), 34) for line in lines]
            columns = 3 if (longest := max(map(len, labels))) < 20 else 2 if longest < 30 else 1
            figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False)
            figure.set_figheight(height + 0.19 * -(-len(lines) // columns))
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        plot.svg = buffer.getvalue()
