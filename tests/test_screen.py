import numpy as np
import pandapower as pp
import pandas as pd
import pytest
from pandapower.contingency import run_contingency

import gridgnn
from gridgnn.study.screening import report, streaming
from gridgnn.tables import write_csv
from tests.conftest import cli, error_of
from tests.grids import EXACT, ring


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.usefixtures("no_page")
def test_streamed_files_equal_solve(tmp_path, monkeypatch, capsys):
    (tmp_path / "day.csv").write_text("time;scale\nmorning;0,8\nnoon;1,15\nnight;0,5\n")
    monkeypatch.setattr(streaming, "_VALUES_PER_JOB", 1)
    cli("screen", "case30", "--outages", "n-2", "--profiles", "day.csv", "--out", "out", "--max-loading-percent", 90)
    result, summary = gridgnn.solve("case30", "n-2", "day.csv", max_loading_percent=90), pd.read_csv("out/summary.csv")
    pd.testing.assert_frame_equal(summary, result.summary.replace("", np.nan), check_dtype=False, atol=1e-4)
    new, intact = pd.read_csv("out/violations.csv"), pd.read_csv("out/intact_violations.csv")
    assert len(new) == summary.new_violations.sum() > 0
    assert len(intact) == gridgnn.solve("case30", None, "day.csv", max_loading_percent=90).summary.violations.sum() > 0
    assert f"The worst is {summary.contingency[summary.severity.idxmax()]}:" in capsys.readouterr().out


@pytest.mark.usefixtures("no_page")
def test_worst_cases_equal_pandapowers_contingency_module():
    net = ring()
    net.line["max_loading_percent"] = 100.0
    gridgnn.screen(net, out="out", outages="n-1-branches", **EXACT)
    expected = run_contingency(net, {"line": {"index": net.line.index.values}}, numba=False, lightsim2grid=False)
    branches, buses = pd.read_csv("out/branches.csv"), pd.read_csv("out/buses.csv")
    np.testing.assert_allclose(branches.max_loading_percent, expected["line"]["max_loading_percent"], atol=1e-4)
    assert [int(name.split()[1]) for name in branches.cause_contingency] == list(expected["line"]["cause_index"])
    for name in ("min_vm_pu", "max_vm_pu"):
        np.testing.assert_allclose(buses[name], expected["bus"][name], atol=1e-6)


def test_an_interrupt_leaves_earlier_results_and_nothing_else(tmp_path, monkeypatch):
    pp.to_json(ring(), "grid.json")
    cli("screen", "grid.json", "--out", "out")
    before = files(tmp_path / "out")

    def interrupt(*_):
        assert not list(tmp_path.glob("*/.partial*/summary.csv"))  # nor would a kill leave one
        raise KeyboardInterrupt

    monkeypatch.setattr(report, "write_report", interrupt)
    for out in ("out", "new"):
        with pytest.raises(SystemExit, match="130"):
            cli("screen", "grid.json", "--outages", "n-2", "--out", out)
    assert files(tmp_path / "out") == before and not (tmp_path / "new").exists()


@pytest.mark.usefixtures("no_page")
def test_formulas_stay_text(tmp_path):
    cells = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "-5", "plain", 'a,"b"\nc']
    write_csv(tmp_path / "t.csv", pd.DataFrame({"text": cells, "number": -1.5}))
    table = pd.read_csv(tmp_path / "t.csv")
    assert list(table.text) == ["'" + cell for cell in cells[:5]] + cells[5:] and (table.number == -1.5).all()
    gridgnn.screen(ring(), outages={"=cmd()": [("line", 3)]}, out="out")
    assert pd.read_csv("out/summary.csv").contingency[0] == "'=cmd()"


def test_mistakes_stop_before_any_work(tmp_path):
    (tmp_path / "list.csv").write_text("contingency,element,index\nA,line,412\n")
    assert "row 2: the grid has no line 412" in error_of("screen", "case14", "--outages", "list.csv")
    assert "Cannot write" in error_of("screen", "case14", "--out", "list.csv")
    assert "grid" in error_of("screen")
    (tmp_path / "branches.csv").write_text("mine")
    assert "would be overwritten" in error_of("screen", "case14", "--out", ".")
    (tmp_path / "summary.csv").write_text("mine too")
    assert "would be overwritten" in error_of("screen", "case14", "--out", ".")
    assert not (tmp_path / "screening").exists()


def test_no_violation_is_missed_or_invented_against_newton(reference):
    from benchmarks.verdicts import compare_verdicts

    counts = compare_verdicts(reference / "grids/pglib_opf_case118_ieee.m", pairs=1500)
    assert counts["solve"]["violations"] > 10_000
    assert counts["solve"]["missed"] == counts["solve"]["invented"] == 0 < counts["dc"]["missed"]
