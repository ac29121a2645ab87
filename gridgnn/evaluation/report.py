"""The sections of the robustness report's page."""

from dataclasses import replace
from pathlib import Path

from gridgnn.evaluation import figures
from gridgnn.evaluation.figures import TITLES
from gridgnn.evaluation.tables import RANKED_BY, ReportTables
from gridgnn.evaluation.verdict import headed, main_table, verdict
from gridgnn.models.accuracy import QUANTITIES
from gridgnn.reports.page import PageTable, Section, write_page

_MAPPED_MODELS, _WORST_SHOWN = 4, 5


def write_report(folder: Path, tables: ReportTables, facts: dict[str, str]) -> None:
    parts = _models, _outages, _distributions, _scatter, _layers, _speed_and_load, _worst, _unseen, _events
    sections = (part(tables) for part in (*parts, _shifts, _violations, _differences))
    filled = [section for section in sections if section.tables or section.figures]
    title = f"Outage robustness: {tables.measured.grid.name}"
    write_page(folder, title, verdict(tables), filled, facts)


def _by_group(tables: ReportTables, breakdown: str, prefix: str = "") -> list[PageTable]:
    """The flow error in view, and the rest folded."""

    def table(caption: str, quantity: str = RANKED_BY, value: str = "mean") -> PageTable:
        rows = tables.by_group(breakdown, quantity, value).rename(columns=lambda group: prefix + group.capitalize())
        return PageTable(
            rows.rename_axis("Model").reset_index(), caption, folded=(quantity, value) != (RANKED_BY, "mean")
        )

    if not (tables.breakdowns.breakdown == breakdown).any():
        return []
    return [
        table(TITLES[RANKED_BY]),
        *(table(TITLES[quantity], quantity) for quantity in QUANTITIES if quantity != RANKED_BY),
        table("Flow error as a multiple of the intact grid's", value="times_intact"),
        table("Scenarios in each group", value="scenarios"),
    ]


def _models(tables: ReportTables) -> Section:
    interval = " ± is the 95 % interval between seeds." if (tables.models.seeds > 1).any() else ""
    settings = tables.settings.map(lambda value: "" if value is None else str(value)).T.rename_axis("Setting")
    unlike = [PageTable(settings.reset_index(), "Settings that differ", folded=True)] if len(settings) else []
    return Section("Models", "Best first." + interval, [PageTable(main_table(tables)), *unlike])


def _outages(tables: ReportTables) -> Section:
    captions = {
        name: f"Mean {title.partition(' (')[0].lower()} by number of outages." for name, title in TITLES.items()
    }
    plots = [figures.against(tables, "outages", name, "Branches out", caption) for name, caption in captions.items()]
    return Section(
        "Error against outage count", "", _by_group(tables, "outages", "k = "), plots * bool(tables.connected.any())
    )


def _distributions(tables: ReportTables) -> Section:
    overall = tables.breakdowns[tables.breakdowns.breakdown == "overall"]
    tails = headed(overall[["model", "quantity", "mean", "p95", "p99", "max", "failures"]])
    return Section(
        "Error distributions",
        "Each value is a scenario's mean over its buses or branches.",
        [PageTable(tails, "Percentiles and maxima", folded=True)],
        [figures.distribution(tables, quantity) for quantity in (RANKED_BY, "mismatch_mva")],
    )


def _scatter(tables: ReportTables) -> Section:
    units = {"vm_pu": "magnitude (p.u.)", "va_degree": "angle (°)"}
    return Section(
        "Predicted against true", figures=[figures.predicted_against_true(tables, *q) for q in units.items()]
    )


def _layers(tables: ReportTables) -> Section:
    return Section(
        "Inside the networks",
        "Means over the first test scenarios. A refiner that looks at the base case alone is measured there.",
        [PageTable(headed(tables.layers), "Every value by layer", folded=True)] if len(tables.layers) else [],
        figures.layer_plots(tables),
    )


def _speed_and_load(tables: ReportTables) -> Section:
    caption = "From the test set's range up to where Newton stops converging, over the scenarios that it solves."
    by_load = [replace(t, caption=f"{t.caption}, by load level", folded=True) for t in _by_group(tables, "load", "× ")]
    plot = figures.against(tables, "load", RANKED_BY, "Load (× base case)", caption)
    return Section(
        "Speed, and heavier load" if by_load else "Speed",
        "",
        by_load,
        [figures.accuracy_against_time(tables), *[plot] * bool(by_load)],
    )


def _worst(tables: ReportTables) -> Section:
    names = tables.trained() or [tables.models.model[0]]
    outages, buses = (
        t[t.model.isin(names)].groupby("model").head(_WORST_SHOWN) for t in (tables.worst_outages, tables.buses)
    )
    outages = outages.assign(islanded=outages.islanded.map({True: "yes", False: "no"}))
    columns = ["model", "outages", "islanded", "load_level", RANKED_BY, "mismatch_mva"]
    return Section(
        "Where the errors are",
        tables=[PageTable(headed(outages[columns]), "The worst outages"), PageTable(headed(buses), "The worst buses")],
        figures=[figures.error_map(tables, name, number) for number, name in enumerate(names[:_MAPPED_MODELS], 1)],
    )


def _unseen(tables: ReportTables) -> Section:
    text = "A fifth of all outage pairs is never trained on."
    return Section("Seen and unseen outages", text, _by_group(tables, "outage sets"))


def _events(tables: ReportTables) -> Section:
    return Section(
        "Islanding, generator outages and collapse", "Errors count supplied buses only.", _by_group(tables, "events")
    )


def _shifts(tables: ReportTables) -> Section:
    text = (
        "Operating points with a shuffled merit order, wide set-points and Q apart from P; and impedances up to 50 % "
        "off. A model that knows only narrow scenarios loses its lead here."
    )
    return Section("Shifted conditions", text, _by_group(tables, "shifts"))


def _violations(tables: ReportTables) -> Section:
    def percent(share: float) -> str:
        """Rounded down, so that only a perfect score reads 100 %."""
        return f"{int(1e4 * share + 1e-9) / 100:.2f} %" if share >= 0 else "–"

    rows = tables.detection[tables.detection[["found", "missed", "invented"]].sum(axis=1) > 0]
    rows = rows.assign(recall=rows.recall.map(percent), precision=rows.precision.map(percent))
    text = "Over the whole test set and all seeds, against the limits in the grid's own file."
    return Section("Violations found and missed", text, [PageTable(headed(rows))] if len(rows) else [])


def _differences(tables: ReportTables) -> Section:
    rows = tables.differences[tables.differences.quantity == RANKED_BY].drop(columns="quantity")
    text = (
        "Paired differences of the flow error in MVA. The interval covers the choice of scenarios and, "
        "where there are several, of seeds."
    )
    return Section("Is the difference real?", text, [PageTable(headed(rows), "Every pair of models", len(rows) > 10)])
