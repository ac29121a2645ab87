"""One self-contained HTML page. The template escapes every text."""

import base64
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from importlib.resources import files
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from gridgnn.reports.plots import Plot

_LIBRARIES = ("gridgnn", "torch", "torch-geometric", "lightning", "pandapower", "lightsim2grid", "numba")


@dataclass(frozen=True)
class PageTable:
    rows: pd.DataFrame
    caption: str = ""
    folded: bool = False  # shown on request, and in print
    decimals: Mapping[str, int] = field(default_factory=dict)  # by column, in which NaN is then left empty
    is_sortable: bool = False  # and, if it is long, it can be filtered


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    tables: Sequence[PageTable] = ()
    figures: Sequence[Plot] = ()
    leads_with_tables: bool = False


def versions() -> str:
    return ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)


def cell(value: Any, decimals: int | None = None) -> str:
    """Three significant digits, unless told otherwise."""
    if decimals is not None and isinstance(value, Real):
        return "" if math.isnan(value) else f"{value:z,.{decimals}f}"
    if isinstance(value, Integral):
        return f"{int(value):,}"
    if not isinstance(value, Real):
        return "" if value is None else str(value)
    number = float(value)
    if not math.isfinite(number):
        return "–" if math.isnan(number) else "∞"
    if number and not 1e-3 <= abs(number) < 1e6:
        return f"{number:.2e}".replace("e-0", "e-").replace("e+0", "e")
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:#.3g}".rstrip(".") if number else "0"


def write_page(folder: Path, title: str, verdict: list[str], sections: list[Section], facts: dict[str, str]) -> None:
    """`report.html`, and each of its figures under `figures/`."""
    (folder / "figures").mkdir(exist_ok=True)
    for plot in (plot for section in sections for plot in section.figures):
        (folder / "figures" / f"{plot.name}.svg").write_bytes(plot.svg)
    environment = Environment(loader=PackageLoader("gridgnn.reports"), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"cell": cell, "base64": lambda content: base64.b64encode(content).decode()}
    environment.tests["numeric"] = pd.api.types.is_numeric_dtype
    script = (files("gridgnn.reports") / "templates/tables.js").read_text("utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()  # no other script can run
    content = {"title": title, "verdict": verdict, "sections": sections, "facts": facts}
    page = environment.get_template("report.html").render(content, script=script, script_hash=script_hash)
    (folder / "report.html").write_text(page, encoding="utf-8")
