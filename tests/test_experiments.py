"""Each experiment's quick mode shows those of its findings that need no long training. docs/experiments.md has them."""

import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.usefixtures("no_page", "quick_scenarios")


@pytest.fixture
def run(monkeypatch):
    """Runs an experiment, and returns the reader of its tables."""

    def tables_of(name):
        monkeypatch.setattr(sys, "argv", [name, "--quick"])
        runpy.run_module(f"experiments.{name}", run_name="__main__")
        return lambda table, levels=1: pd.read_csv(f"results/{name}_quick/{table}.csv", index_col=list(range(levels)))

    return tables_of


def test_every_experiment_is_here():
    names = {path.stem for path in (ROOT / "experiments").glob("*.py")} - {"__init__", "common"}
    assert all(f'run("{name}")' in Path(__file__).read_text("utf-8") for name in names)


def test_shipped_models_reach_rounding_and_newton_is_best_near_collapse(run):
    mismatch = run("accuracy")("mismatch_mva")
    assert mismatch["median"]["rational-general"] < 1e-12
    assert mismatch["4 and 5"]["rational-general"] < mismatch["4 and 5"]["consensus-general"] < 1e-3
    assert mismatch["near collapse"].idxmin() == "newton-8"


def test_one_rational_layer_reaches_labels_that_averaging_cannot(run):
    table = run("long_range")
    accuracy = table("accuracy")["mean"]
    assert accuracy.filter(like="rational").min() > 0.95
    assert accuracy.filter(regex="GCN|APPNP").max() < 0.35  # chance is 0.25
    assert accuracy["max propagation, 20 steps"] > 0.99
    steps = table("cost")["sequential steps"]
    assert steps["max propagation, 20 steps"] < steps["rational, m = 4"]


def test_the_refiner_beats_fast_decoupled_on_both_grids_and_newton_beats_every_model(run):
    table = run("models")
    for grid in ("case14", "case14_on_case9"):
        mismatch = table(f"{grid}_mismatch_mva").mismatch_mva
        assert mismatch["RefinerGNN"] < mismatch["fast-decoupled"] / 5
        assert set(mismatch.nsmallest(2).index) == {"newton-4", "newton-8"}
    disagreement = table("case14_disagreement").drop(columns="deviation_between_seeds")
    assert disagreement.loc["refiner"].std() < 1e-6  # it sees the base case alone
    assert disagreement.loc["consensus-mean"].mean() > disagreement.loc["gate-alone"].mean() / 2


def test_four_shifts_fit_the_power_only_if_they_span_the_spectrum(run):
    table = run("rational")
    worst = table("fit_error_percent", 3).xs("worst", level=2)
    for graph in ("cycle", "case118"):
        assert worst["4"][graph, "across the spectrum"] < 2
        assert min(worst["1"][graph, "across the spectrum"], worst["4"][graph, "0.01 to 100 λmax"]) > 50
    conditioning = table("conditioning", 2)
    assert list(conditioning["inverse norm"]) == pytest.approx(list(conditioning["predicted norm"]), rel=1e-4)
    assert list(conditioning["condition"]) == pytest.approx(list(conditioning["predicted condition"]), rel=1e-4)
    assert all(by_exponent.is_monotonic_increasing for _, by_exponent in table("influence_percent", 2).iterrows())
    gradients = table("gradients")
    assert gradients["relative error"].filter(like="implicit").max() < 1e-4
    assert gradients["saved MB"]["cg, unrolled"] > 100 * gradients["saved MB"]["cg, implicit"]


def test_one_resolvent_has_half_the_parameters_of_the_fractional_power(run):
    table = run("rational_parts")
    models = table("case14/report/models")
    assert models.parameters["one-resolvent-unshifted"] < 0.55 * models.parameters["fractional"]
    assert len(models.query("seeds > 0 and failures == 0")) == 6


def test_the_mismatch_term_matters_more_than_the_block(run):
    mismatch = run("read_out")("case14_mismatch_mva").mismatch_mva
    assert mismatch.filter(like="with-mismatch").max() < mismatch.filter(like="voltages").min() / 1.5


def test_the_shipped_refiner_beats_the_untrained_one_which_beats_fast_decoupled(run):
    mismatch = run("refiner_accuracy")("mismatch_mva", 3)["0 to 2 outages"]["case14"]
    assert 2 * mismatch["case14", 4] < mismatch["untrained", 4] < mismatch["fast-decoupled", 4] / 5
    assert mismatch["fast-decoupled"].is_monotonic_decreasing


def test_every_refiner_beats_fast_decoupled_and_extrapolation_helps(run):
    mismatch = run("refiner_parts")("mismatch_mva").mean(axis=1)
    variants = mismatch.drop(["dc", "no-outage", "fast-decoupled", *mismatch.filter(like="newton").index])
    assert len(variants) == 6 and variants.max() < mismatch["fast-decoupled"] / 2
    assert variants.idxmax() == "no-extrapolation"


def test_instability_begins_at_the_bound_and_disagreement_decays_by_the_law(run):
    table = run("stability")
    assert list(table("onset").loc["case14", ["alone", "with messages"]]) == pytest.approx([1, 1], abs=0.05)
    ratios = table("ratio_per_layer", 3).loc["case14"]
    unstable = [("laplacian", 1.1), ("laplacian", 1.5)]
    assert (ratios.alone[unstable] > 1.4).all()
    stable = ratios.drop(unstable)
    assert list(stable.alone) == pytest.approx(list(stable.law), rel=0.01)
    assert (stable["with messages"] > 1.1 * stable.law).all()
