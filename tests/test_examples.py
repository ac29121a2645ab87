"""The examples write what the docs quote."""

import runpy
import sys

import pandas as pd
import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.usefixtures("no_page", "quick_scenarios")


@pytest.mark.parametrize(("name", "rows"), [("gatv2", {"GATv2": 1}), ("own_block", {"difference": 3, "GATv2": 3})])
def test_an_example_reports_on_its_own_models_beside_ours(name, rows, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, "2"])
    monkeypatch.setattr("gridgnn.training.modules.DEFAULT_PASSES", 3)
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    table = pd.read_csv("report/models.csv").set_index("model")
    assert rows.items() <= table.seeds.to_dict().items() and table.failures["rational"] == 0
    assert name != "gatv2" or len((ROOT / "examples/gatv2.py").read_text().splitlines()) < 40


def test_the_sensitivity_example_agrees_with_newton():
    table = runpy.run_path(str(ROOT / "examples/sensitivity.py"))["table"]
    assert list(table.model) == pytest.approx(list(table.newton), rel=1e-4)
