"""`screen`: a study of any size, streamed to files."""

import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy import ndarray as Array
from tqdm import tqdm

from gridgnn.errors import require
from gridgnn.formats import GridSource
from gridgnn.staging import staged_result
from gridgnn.study.executors import run_jobs
from gridgnn.study.jobs import solve_job
from gridgnn.study.options import Options
from gridgnn.study.rows import summary_rows, violation_rows
from gridgnn.study.screening.conclusions import SPREADSHEET_ROWS, Conclusions
from gridgnn.study.screening.digest import Digest, Findings, findings_of
from gridgnn.study.study import Job, Study
from gridgnn.study.violations import find_violations, joined
from gridgnn.tables import Columns, CsvText, arrow_table, csv_writer, parquet_writer, write_csv

RowFormat = Literal["csv", "parquet", "none"]

_VALUES_PER_JOB = 4_000_000
_STREAMED = ("summary", "violations", "intact_violations")
# How a job encodes its rows, and what appends them to a file.
_ROW_FORMATS: dict[str, tuple[Any, Any]] = {"csv": (CsvText.of, csv_writer), "parquet": (arrow_table, parquet_writer)}
_FILES = (
    "report.html",
    *(f"{name}.{suffix}" for name in _STREAMED for suffix in _ROW_FORMATS),
    *(f"{name}.csv" for name in ("reinforce", "causes", "by_contingency", "by_time", "branches", "buses")),
    *(f"figures/{name}.svg" for name in ("loading", "voltage", "loading_duration", "voltage_duration", "heat_map")),
)
# Digits beyond these are below the default tolerance, and would double the files.
_DECIMALS = {
    **dict.fromkeys(("max_loading_percent", "slack_p_mw", "redispatch_mw", "severity"), 4),
    **dict.fromkeys(("min_vm_pu", "max_vm_pu", "value", "intact_value", "lost_load_mw", "lost_generation_mw"), 8),
}


@dataclass(frozen=True)
class Screening:
    """What `screen` found. The rest is in its folder.

    Attributes:
        folder: Where the report and the tables are.
        statuses: The number of scenarios with each status.
        worst: The contingencies with the worst new violations.
        text: What the command prints.
        reinforce: A row per limit that is ever violated, as in reinforce.csv.
    """

    folder: Path
    statuses: dict[str, int]
    worst: pd.DataFrame
    text: str
    reinforce: pd.DataFrame

    def __str__(self) -> str:
        return self.text


class Screened(NamedTuple):
    """A job's result."""

    rows: list[Any]  # encoded for the streamed files
    findings: Findings


def screen(net: GridSource, out: str = "screening", rows: RowFormat = "csv", **options: Any) -> Screening:
    """Check every outage at every time step, and write the tables and the report. Returns a `Screening`.

    Args:
        net: A network of pandapower or pypowsybl, a grid file, or a `pandapower.networks` name.
        out: The folder for the results. They replace earlier ones only once they are complete.
        rows: How the rows per scenario and per violation are written: csv, parquet or none.
        **options: The arguments of `Options`.
    """
    from gridgnn.study.screening.report import terminal_text, write_report  # `solve` does without matplotlib

    require(rows in (*_ROW_FORMATS, "none"), f"rows is csv, parquet or none, not {rows!r}.")
    started = time.perf_counter()
    study = Study.of(net, Options.of(options))
    with staged_result(Path(out), "screening", _FILES) as stage:
        found = Conclusions(study, _stream(study, stage, rows))
        tables = found.files()
        for name, table in tables.items():
            write_csv(stage / f"{name}.csv", table)
        write_report(stage, found, time.perf_counter() - started)
        for path in list(stage.glob("*.partial")):  # only now, so that a kill leaves nothing that looks complete
            path.rename(path.with_suffix(f".{rows}"))
    text = terminal_text(found)
    if rows == "csv" and len(study) > SPREADSHEET_ROWS:
        text += "\n\nsummary.csv is too long for a spreadsheet. Open reinforce.csv, by_contingency.csv or by_time.csv."
    return Screening(Path(out), dict(found.digest.statuses), found.digest.worst.frame(), text, tables["reinforce"])


def _stream(study: Study, folder: Path, rows: RowFormat) -> Digest:
    digest: Digest | None = None
    with ExitStack() as stack:
        paths = [folder / f"{name}.partial" for name in _STREAMED if rows in _ROW_FORMATS]
        appenders = [stack.enter_context(_ROW_FORMATS[rows][1](path)) for path in paths]
        progress = stack.enter_context(
            tqdm(
                desc=f"Screening {study.grid.name}",
                total=len(study),
                unit=" scenarios",
                leave=False,
                delay=1,
                disable=None,
            )
        )
        outcomes = run_jobs(partial(screen_job, rows), study, study.jobs(_VALUES_PER_JOB))
        for encoded, findings in stack.enter_context(closing(outcomes)):
            for append, own in zip(appenders, encoded, strict=True):
                append(own)
            if digest is None:
                digest = Digest(study, findings)
            else:
                digest.add(findings)
            progress.update(findings.job.size)
    assert digest is not None
    return digest


def screen_job(rows: RowFormat, study: Study, job: Job) -> Screened:
    readings = study.intact.solver.new_readings(job.size)
    solved = solve_job(study, job, readings._replace(va_degree=readings.va_degree[:0]))
    parts, tally = find_violations(study, solved.answers, solved.intact)
    summary = summary_rows(study, solved, tally)
    found = joined(parts)
    caused = found.compress(found["is_new"])
    listed = violation_rows(study.intact.violation_labels, caused)
    new = {name: summary[name].take(listed["scenario"]) for name in ("time", "contingency")}
    new = _rounded(new | {name: column for name, column in listed.items() if name not in ("scenario", "is_new")})
    intact = joined(find_violations(study, solved.intact, solved.intact)[0] if job.opens_its_steps else [])
    findings = findings_of(study, solved, summary, new, caused, found, intact)
    if rows not in _ROW_FORMATS:
        return Screened([], findings)
    tables = _rounded(summary), new, _rounded(_intact_rows(study, summary, intact))
    return Screened([_ROW_FORMATS[rows][0](table) for table in tables], findings)


def _intact_rows(study: Study, summary: Columns, found: Array) -> Columns:
    rows = violation_rows(study.intact.violation_labels, found)
    times = summary["time"]._replace(codes=rows["scenario"])
    return {"time": times} | {name: rows[name] for name in ("violation", "element", "value", "limit")}


def _rounded(table: Columns) -> dict[str, Any]:
    return {name: np.round(column, _DECIMALS[name]) if name in _DECIMALS else column for name, column in table.items()}
