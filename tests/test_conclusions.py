"""What `screen` concludes, against the same from `solve`'s rows; and where its jobs run."""

import multiprocessing
import os
import pickle
import signal
import socket
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pandapower as pp
import pandas as pd
import pytest

import gridgnn
from gridgnn.study import executors
from gridgnn.study.screening import digest, streaming, tallies
from tests.conftest import cli, error_of
from tests.grids import double_busbar, ring

TIMES = pd.date_range("2031-03-01", periods=9, freq="30min")
YEAR = {"profiles": pd.Series(np.linspace(0.5, 1.2, 9)[[3, 8, 0, 6, 1, 7, 2, 5, 4]], TIMES), "max_loading_percent": 90}
SUMMARIES = ("reinforce", "causes", "by_contingency", "by_time", "branches", "buses")


def tables(folder, names=SUMMARIES):
    return {name: pd.read_csv(f"{folder}/{name}.csv") for name in names}


@pytest.mark.parametrize("values_per_job", [1, 4_000_000])
def test_the_summaries_equal_those_of_the_rows(values_per_job, monkeypatch, no_page):
    monkeypatch.setattr(streaming, "_VALUES_PER_JOB", values_per_job)  # 1 cuts each step into several jobs
    gridgnn.screen("case30", "out", outages="n-2", rows="none", **YEAR)
    result, intact = gridgnn.solve("case30", "n-2", **YEAR), gridgnn.solve("case30", None, **YEAR)
    rows, intact_rows = (
        own.violations.join(own.summary[["time", "contingency"]], "scenario") for own in (result, intact)
    )
    found, place = tables("out"), ["element", "violation"]
    reinforce, every = found["reinforce"].set_index(place), pd.concat([rows, intact_rows]).groupby(place)
    assert reinforce.steps_in_violation.to_dict() == every.time.nunique().to_dict()
    assert reinforce.steps_in_violation.is_monotonic_decreasing and reinforce.steps_in_violation.nunique() > 4
    assert list(reinforce.hours_in_violation) == list(reinforce.steps_in_violation / 2)
    assert reinforce.steps_in_intact_violation.sum() == len(intact_rows) > 0
    overloads = reinforce.query("violation == 'overload'")
    np.testing.assert_allclose(overloads.worst_value, every.value.max()[overloads.index])
    new = rows[rows.is_new]
    assert (
        found["causes"].set_index([*place, "contingency"]).steps.to_dict()
        == new.groupby([*place, "contingency"]).size().to_dict()
    )
    summary = result.summary.assign(is_new=result.summary.new_violations > 0)
    by_contingency, expected = (
        found["by_contingency"].set_index("contingency").sort_index(),
        summary.groupby("contingency"),
    )
    assert list(by_contingency.steps_with_new_violation) == list(expected.is_new.sum())
    np.testing.assert_allclose(by_contingency.min_vm_pu, expected.min_vm_pu.min(), rtol=1e-6)
    assert list(found["by_time"].contingencies_with_new_violation) == list(summary.groupby("time").is_new.sum())
    assert list(found["by_time"].worst_contingency) == list(
        summary.contingency[summary.groupby("time").severity.idxmax()]
    )
    np.testing.assert_allclose(
        found["by_time"].intact_max_loading_percent, intact.summary.max_loading_percent, rtol=1e-6
    )


def test_duration_curves_and_the_heat_map_count_each_step_once(monkeypatch):
    seen = []
    monkeypatch.setattr("gridgnn.study.screening.report.write_report", lambda _, found, __: seen.append(found.digest))
    monkeypatch.setattr(streaming, "_VALUES_PER_JOB", 1)
    gridgnn.screen("case30", "out", outages="n-2", rows="none", **YEAR)
    result = gridgnn.solve("case30", "n-2", **YEAR)
    highest = result.loading_percent.groupby(result.summary.time).max()
    assert list(seen[0].loading_counts[:, digest.LOADING_EDGES > 50].sum(axis=1)) == list((highest > 50).sum())
    is_hot = (result.summary.new_violations > 0) | result.summary.status.isin(["diverged", "slack_lost"])
    assert seen[0].heat_tally.total().occurrences.sum() == is_hot.sum()


def test_too_many_causes_keep_the_leading_ones_of_each_place(monkeypatch, no_page):
    whole = gridgnn.screen("case30", "whole", outages="n-2").reinforce
    monkeypatch.setattr(tallies, "MOST_PAIRS", 4 * len(whole))
    cut = gridgnn.screen("case30", "cut", outages="n-2")
    assert "too many causes" in cut.text and list(cut.reinforce.main_causes) == list(whole.main_causes)


def test_joined_buses_count_once_and_lost_load_stays_visible(no_page):
    net = double_busbar()
    found = gridgnn.screen(net, "out", outages=["line 8", "bus 200"], min_vm_pu=1.09, max_vm_pu=1.2)
    assert len(found.reinforce.query("violation == 'undervoltage'")) == 6 < len(net.bus)
    assert "cut off up to 8 MW" in found.text and found.statuses == {"violation": 2}


def test_without_a_violation_the_closest_is_named(no_page):
    text = gridgnn.screen(ring(), "out", outages=["line 30"], slack="single", min_vm_pu=0.5, max_vm_pu=1.5).text
    summary = gridgnn.solve(ring(), ["line 30"], slack="single").summary.iloc[0]
    assert f"The closest is {summary.max_loading_at}, at {summary.max_loading_percent:.1f} %" in text


def test_parquet_holds_the_same_rows_and_replaces_the_csv(no_page, monkeypatch):
    monkeypatch.setattr(streaming, "_VALUES_PER_JOB", 1)
    gridgnn.screen("case30", "out", **YEAR)
    expected = tables("out", streaming._STREAMED)
    gridgnn.screen("case30", "out", rows="parquet", **YEAR)
    for name, table in expected.items():
        ours = pd.read_parquet(f"out/{name}.parquet").replace("", np.nan)
        pd.testing.assert_frame_equal(ours, table.assign(time=pd.to_datetime(table.time)), check_dtype=False)
        assert not os.path.exists(f"out/{name}.csv")


def assert_same_files(first, second):
    for name in (*SUMMARIES, *streaming._STREAMED):
        with open(f"{first}/{name}.csv") as ours, open(f"{second}/{name}.csv") as theirs:
            assert ours.read() == theirs.read()


def test_any_executor_gives_the_same_results():
    net = ring()
    pp.create_transformer(net, 5, pp.create_bus(net, 20), "25 MVA 110/20 kV")
    pp.control.DiscreteTapControl(net, 0, 1.02, 1.04)
    net["callback"] = lambda: None  # which no worker needs
    expected = gridgnn.solve(net, "n-1", **YEAR)
    for executor in (ThreadPoolExecutor(2), ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))):
        with executor:
            result = gridgnn.solve(net, "n-1", executor=executor, **YEAR)
        for name in ("summary", "vm_pu", "loading_percent", "violations", "p_from_mw"):
            pd.testing.assert_frame_equal(getattr(result, name), getattr(expected, name))


def test_a_result_can_be_pickled():
    with ThreadPoolExecutor(1) as executor:
        result = gridgnn.solve(ring(), ([("line", line)] for line in (3, 9)), model="dc", executor=executor)
    again = pickle.loads(pickle.dumps(result))
    pd.testing.assert_frame_equal(again.q_to_mvar, result.q_to_mvar)


def test_a_dask_cluster_gives_the_same_files_though_a_worker_is_killed(monkeypatch, no_page):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(streaming, "_VALUES_PER_JOB", 1)
    YEAR["profiles"].rename_axis("time").to_csv("year.csv", header=["scale"])
    command = "screen", "case30", "--outages", "n-2", "--profiles", "year.csv", "--out"
    cli(*command, "here")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        add, victim = digest.Digest.add, cluster.workers[0].pid

        def add_and_kill(self, part):
            if part.job == (range(1, 2), range(205)):
                os.kill(victim, signal.SIGKILL)
                monkeypatch.setattr(digest.Digest, "add", add)
            add(self, part)

        monkeypatch.setattr(digest.Digest, "add", add_and_kill)
        cli(*command, "there", "--scheduler", cluster.scheduler_address)
    assert digest.Digest.add is add
    assert_same_files("here", "there")


def test_a_scheduler_that_does_not_answer_is_named(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(executors, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        assert f"No Dask scheduler answers at {address}" in error_of("screen", "case14", "--scheduler", address)
    assert not os.path.exists("screening")


def test_the_verdict_names_the_furthest_overload_and_what_may_be_a_collapse(no_page):
    profile = pd.DataFrame(
        {"line.3.rating_scale": [1, 1, 0.01], "line.9.rating_scale": 0.2, "line.30.rating_scale": 0.05}
    )
    found = gridgnn.screen(ring(), "out", outages=["line 31"], profiles=profile)
    assert "Furthest: line 3 (7-40) in 1 time steps" in found.text
    net = ring()
    net.gen[["min_q_mvar", "max_q_mvar"]] = -900, -800
    assert "Solved only without reactive limits: 1." in gridgnn.screen(net, "out", outages="line 31").text
    assert pd.read_csv("out/summary.csv").without_q_limits.all()
