import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import gridgnn
from gridgnn.evaluation import run as evaluation_run
from gridgnn.evaluation.statistics import CLEAR, NOISE, ONE_SEED, compare, summarise
from tests.conftest import ROOT, cli, error_of
from tests.test_screen import files


@pytest.fixture(scope="module")
def report(runs, tmp_path_factory):
    return gridgnn.evaluate(
        [runs / "run_1", "case14", runs / "run_2", runs], out=tmp_path_factory.mktemp("report"), samples=600
    )


def test_seeds_are_grouped_and_models_ranked(report):
    models = report.tables["models"].set_index("model")
    assert [name for name in models.index if name in ("case14", "fast-decoupled", "dc")] == [
        "case14",
        "fast-decoupled",
        "dc",
    ]
    assert [name for name in models.index if "newton" in name] == [f"newton-{steps}" for steps in (8, 4, 3, 2, 1)]
    assert len(models) == 10 and models.flow_error_mva.is_monotonic_increasing
    assert models.seeds["ConsensusGNN"] == 2 and models.flow_error_mva_interval["ConsensusGNN"] > 0
    assert f"the most accurate model is {models.index[0]}" in str(report)
    assert "Of the trained ones, the most accurate model is case14" in str(report)


def test_errors_at_the_labels_own_are_a_tie():
    cli("generate", "--grid", "case14", "--samples", 8, "--test_samples", 30, "--test_outages", 2, "--out", "data")
    report = str(gridgnn.evaluate(["rational-general"], data="data", passes=40))
    tied = report.partition("as exact as the labels, and tie: ")[2].partition(".")[0].split(", ")
    assert {"rational-general", "newton-8"} <= set(tied) and " against rational-general." in report


def test_a_radial_grids_verdict_says_that_it_covers_no_outage():
    report = str(gridgnn.evaluate(["consensus-general"], "case33bw", samples=30, passes=1))
    assert "of 30 newly drawn scenarios" in report and "None of those has a branch out." in report
    assert "ignoring the outage" not in report


def test_every_breakdown_follows_from_the_per_scenario_table(report):
    scenarios = pd.read_csv(report.folder / "scenarios.csv")
    table = report.tables["breakdowns"].set_index(["breakdown", "group", "model", "quantity"])
    dc = scenarios[scenarios.model == "dc"]
    connected = dc[(dc.suite == "test") & ~dc.islanded]
    chosen = {
        ("outages", "3"): connected[connected.k == 3],
        ("outage sets", "held-out pairs"): connected[connected.held_out],
        ("events", "islanding"): dc[(dc.suite == "test") & dc.islanded],
        ("events", "generator outage"): dc[dc.generator_out & ~dc.islanded],
        ("shifts", "shifted impedances"): dc[(dc.suite == "shifted impedances") & ~dc.islanded],
    }
    for group, rows in chosen.items():
        row, errors = table.loc[*group, "dc", "va_error_degree"], rows.va_error_degree
        assert (row["scenarios"], row["mean"], row["max"]) == pytest.approx((len(rows), errors.mean(), errors.max()))
    assert table["mean"]["outages", "0", "no-outage", "flow_error_mva"] < 1e-6
    last_load = report.tables["rejected"].iloc[-1]
    assert last_load.load_from > 2 and last_load.no_solution > 8 * last_load.kept


def test_the_files_hold_every_number(report):
    metrics = json.loads((report.folder / "metrics.json").read_text())
    for name, table in report.tables.items():
        assert len(metrics[name]) == len(pd.read_csv(report.folder / f"{name}.csv")) == len(table) > 0
    assert len(list(report.folder.glob("figures/*.svg"))) >= 12
    assert "pandapower" in metrics["facts"]["Versions"] and "seed 2" in metrics["facts"]["Model: ConsensusGNN"]


@pytest.mark.usefixtures("no_page")
def test_lightnings_test_and_the_report_agree(runs):
    metrics = json.loads((runs / "run_1/metrics.json").read_text())
    rows = pd.DataFrame(metrics["breakdowns"]).set_index(["breakdown", "group", "model", "quantity"])["mean"]
    assert rows["outages", "2", "ConsensusGNN", "flow_error_mva"] == pytest.approx(
        metrics["test"]["k=2/flow_error_mva"], rel=1e-4
    )


@pytest.mark.usefixtures("no_page")
def test_violations_are_scored_only_against_real_limits():
    detection = (
        gridgnn.evaluate(["general"], "case30", samples=200).tables["detection"].set_index(["model", "violation"])
    )
    assert detection.recall["general", "overload"] > 0.99 > detection.recall["dc", "overload"]
    assert "overload" not in set(gridgnn.evaluate([], "case14", samples=30).tables["detection"].violation)


@pytest.mark.usefixtures("no_page")
def test_shifted_conditions_show_a_narrow_model():
    narrow = ROOT / "tests/released/ConsensusGNN_1.ckpt"
    report = gridgnn.evaluate([narrow], "case14", samples=300)
    errors = report.tables["breakdowns"].query("breakdown == 'shifts' and quantity == 'mismatch_mva'")
    errors = errors.set_index(["model", "group"])["mean"]["ConsensusGNN"]
    assert errors["shifted operating points"] > errors["as the test set"]
    assert "to shifted operating points" in str(report)


def test_a_failing_model_is_counted_not_dropped():
    content = torch.load(ROOT / "tests/released/ConsensusGNN_1.ckpt")
    content["state_dict"]["network.head.2.bias"] *= torch.nan
    torch.save(content, "nan.ckpt")
    report = gridgnn.evaluate(["nan.ckpt"], samples=40)
    last = report.tables["models"].iloc[-1]
    assert (last.model, last.failures, last.mismatch_mva) == ("ConsensusGNN", 40, np.inf)
    assert "not finite" in str(report)


def test_a_runs_own_report_is_not_replaced(runs):
    assert "holds a run" in error_of("evaluate", runs, "--out", runs / "run_1")


def test_intervals_are_students():
    errors = np.random.default_rng(0).random((4, 50))
    low, high = stats.ttest_1samp(errors.mean(axis=1), 0).confidence_interval()
    assert summarise(errors)["interval"] == pytest.approx((high - low) / 2)
    low, high = stats.ttest_rel(errors[0], errors[1]).confidence_interval()
    assert compare(errors[:1], errors[1:2], True, False)["interval"] == pytest.approx((high - low) / 2)


def test_a_difference_within_the_seeds_spread_is_called_noise():
    scenarios = np.random.default_rng(0).random(1000)
    lucky, steady = scenarios + np.array([[-0.3], [0.0], [0.1]]), scenarios + np.zeros((3, 1))
    assert compare(lucky, steady, True, False)["verdict"] == NOISE
    assert compare(lucky - 5, steady, True, False)["verdict"] == CLEAR
    assert compare(lucky[:1], steady[:1], True, True)["verdict"] == ONE_SEED


def test_a_few_huge_leads_do_not_hide_a_steady_one():
    better = np.random.default_rng(0).random((1, 1000))
    worse = 2 * better
    worse[0, 0] = 1e9
    assert compare(better, worse, True, False)["verdict"] == compare(worse, better, True, False)["verdict"] == CLEAR
    better[0, 1] = 1e8  # now each has its own failure, and which is larger is luck
    assert compare(better, worse, True, False)["verdict"] == compare(worse, better, True, False)["verdict"] == NOISE


@pytest.mark.parametrize("spread", [0.1, 1, 4])
@pytest.mark.parametrize("scenarios", [20, 1000])
def test_equal_models_are_seldom_told_apart(spread, scenarios):
    pairs = np.random.default_rng(0).lognormal(sigma=spread, size=(400, 2, 1, scenarios))
    assert np.mean([compare(*pair, True, False)["verdict"] == CLEAR for pair in pairs]) < 0.08


def test_a_bad_model_or_a_crash_leaves_the_earlier_report(tmp_path, monkeypatch):
    cli("evaluate", "case14", "--samples", 30)
    before = files(tmp_path / "report")
    monkeypatch.setattr(evaluation_run, "write_report", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cli("evaluate", "general", "--samples", 30)
    monkeypatch.setattr(evaluation_run, "measure", None)
    assert "'runs/typo'" in error_of("evaluate", "case14", "runs/typo")
    assert "Give a trained model" in error_of("evaluate")
    assert files(tmp_path / "report") == before
