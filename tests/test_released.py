"""What earlier releases stored still opens, with the same answers."""

from dataclasses import fields

import numpy as np
import pandas as pd
import pytest

import gridgnn
from gridgnn.datasets.labels import scenarios_of
from gridgnn.datasets.store import Dataset
from gridgnn.grid import Grid
from gridgnn.powerflow.plain import solve_newton
from tests.conftest import ROOT, TINY, cli

pytestmark = pytest.mark.usefixtures("no_page", "quick_scenarios")
RELEASED = ROOT / "tests/released"


def test_a_dataset_opens_whole_and_trains():
    dataset, stored = Dataset(RELEASED / "dataset_1"), np.load(RELEASED / "dataset_1/grid.npz")
    assert [len(split) for split in dataset.splits.values()] == [64, 16, 24]
    again = Grid.from_bytes(dataset.grid.to_bytes())
    for table, _, column in (name.partition(".") for name in stored if "." in name):
        np.testing.assert_array_equal(getattr(getattr(again, table), column), stored[f"{table}.{column}"])
    assert {len(getattr(again.units, column.name)) for column in fields(again.units)} == {len(again.units)}
    test = dataset.splits["test"][:]
    np.testing.assert_allclose(solve_newton(dataset.grid, scenarios_of(test))[0], test["vm"], atol=1e-8)
    cli("fit", "--model", "RefinerGNN", "--data.path", dataset.folder, "--trainer.max_steps", 2)


@pytest.mark.parametrize("model", ["ConsensusGNN", "RationalGNN"])
def test_format_5_checkpoint_gives_its_predictions(model):
    expected = pd.read_csv(RELEASED / "case14_line_3_out_5.csv").query("model == @model")
    result = gridgnn.solve("case14", [[("line", 3)]], model=RELEASED / f"{model}_5.ckpt", verify=False)
    np.testing.assert_allclose(result.vm_pu.iloc[0], expected.vm_pu, atol=1e-6)
    np.testing.assert_allclose(result.va_degree.iloc[0], expected.va_degree, atol=1e-4)


@pytest.mark.parametrize("model", ["ConsensusGNN", "RationalGNN", "RefinerGNN"])
def test_a_checkpoint_gives_its_answers(model, capsys):
    expected = pd.read_csv(RELEASED / "case14_line_3_out.csv").query("model == @model")
    result = gridgnn.solve("case14", [[("line", 3)]], model=RELEASED / f"{model}_1.ckpt", verify=False)
    np.testing.assert_allclose(result.vm_pu.iloc[0], expected.vm_pu, atol=1e-6)
    np.testing.assert_allclose(result.va_degree.iloc[0], expected.va_degree, atol=1e-4)
    cli("test", "--ckpt_path", RELEASED / f"{model}_1.ckpt", "--trainer.enable_progress_bar", "false")
    assert "mismatch_mva" in capsys.readouterr().out
    cli("fit", "--model.pretrained", RELEASED / f"{model}_1.ckpt", *TINY, "--trainer.max_steps", 1)
    cli("fit", "--ckpt_path", "runs", "--trainer.max_steps", 2, "--trainer.enable_progress_bar", "false")
    assert type(gridgnn.load_model("runs")) is type(gridgnn.load_model(RELEASED / f"{model}_1.ckpt"))
