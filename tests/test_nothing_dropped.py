"""Every part of a user's input is used, named as ignored, or refused."""

import copy
import datetime
import os
import re
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import openpyxl
import pandapower as pp
import pandapower.networks as pn
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gridgnn
from gridgnn.errors import TableError
from gridgnn.formats import spreadsheet
from gridgnn.formats.pandapower_cells import NEEDED
from gridgnn.study import in_memory
from tests.grids import EXACT, assert_agrees, every_element, ring, runpp
from tests.test_grid_files import BRANCH, BUS, GEN, script, two_bus_voltage

LIST = "contingency,element,index,remark\n"


def solved(kind, text, name="table.csv"):
    Path(name).write_text(text, "utf-8")
    return gridgnn.solve("case9", **{kind: name})


def workbook(*sheets):
    book = openpyxl.Workbook()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"S{number}")
        for row in rows:
            sheet.append(row)
    book.save("table.xlsx")
    return "table.xlsx"


@pytest.mark.parametrize(
    ("kind", "text", "cause"),
    [
        ("outages", LIST + 'A,line,4,"old line\nB,line,7,x\nC,line,8,y\n', "row 2: .*quotation mark"),
        ("outages", LIST + 'A,line,4,old\nB,line,7,"\nC,line,8,"\n', "row 3: a quoted cell runs on"),
        ("profiles", 'time;scale;remark\n1;1,0;"night\n2;1,1;x\n3;2,0;peak\n', "row 2: .*quotation mark"),
        ("outages", LIST + 'A,line,4\n"""",line,7\n', "row 3: .* is no name"),
        ("outages", LIST + "#N/A,line,4\n#N/A,line,7\n", "row 2: '#N/A' under 'contingency' is no name"),
        ("outages", LIST + "A,line,4,line 7\n", "'line 7' under 'remark' names a further element"),
        ("outages", LIST + "A,line,4,Line_4 + GEN 1\n", "names a further element"),
        ("profiles", "time\tload.0.p_mw\n1\t1.050\n2\t90\n", "row 2: '1.050' could have decimals or thousands"),
    ],
)
def test_what_could_be_misread_is_refused(kind, text, cause):
    with pytest.raises(TableError, match=cause):
        solved(kind, text)


def test_remarks_are_passed_over_and_named():
    text = 'The "north study\n' + LIST + 'A,line,4,"old,\nand weak"\nA,line,7,line 4\nB,line,8,line 7 is beside it\n'
    with pytest.warns(UserWarning, match="Ignored in table.csv: the column 'remark', 1 row above the header"):
        assert list(solved("outages", text).summary.contingency) == ["A", "B"]
    profile = workbook([["time", "scale", "who"], [1, 1.1, "me"], [2, 1.0, 7]], [["other", "things"]])
    printed = str(gridgnn.screen("case9", outages="table.csv", profiles=profile))
    assert all(part in printed for part in ("'remark'", "the column 'who', the sheet 'S1'", "poly_cost"))
    assert solved("profiles", "time\tscale\n1\t1.050\n").vm_pu.equals(solved("profiles", "time,scale\n1,1.05\n").vm_pu)


def test_a_name_is_one_however_its_accents_are_encoded():
    assert len(solved("outages", "contingency,element,index\nS\u00fcd,line,4\nSu\u0308d,line,7\n").summary) == 1


def test_a_workbook_without_stored_values_or_of_an_old_format_says_so():
    with pytest.raises(TableError, match="the cell A3 is a formula without a stored value"):
        gridgnn.solve("case9", profiles=workbook([["time", "scale"], [1, 1.0], ["=A2+1", "=B2*2"]]))
    with pytest.raises(TableError, match=r"format \.xls"):
        solved("profiles", "", "old.xls")


@pytest.mark.parametrize(
    ("time", "shown"),
    [
        (datetime.datetime(2024, 1, 1, 0, 59, 59, 999000), "2024-01-01 01:00:00"),
        (datetime.time(1), "01:00:00"),
        (datetime.timedelta(hours=25), "25:00:00"),
    ],
)
def test_excels_times_are_written_as_excel_shows_them(time, shown):
    gridgnn.screen("case9", outages=[[]], profiles=workbook([["time", "scale"], [time, 1.0]]))
    assert pd.read_csv("screening/summary.csv").time[0] == shown


def test_a_named_series_sets_what_it_names_and_an_empty_table_nothing():
    (net := pn.case9()).load.loc[0, "p_mw"] = 1.5
    table = pd.DataFrame({"load.0.p_mw": [1.5]})
    with_empty = {("storage", "p_mw"): pd.DataFrame(), ("load", "p_mw"): pd.DataFrame({0: [1.5]})}
    for profiles in (table["load.0.p_mw"], with_empty):
        assert_agrees(gridgnn.solve("case9", profiles=profiles, **EXACT), 0, runpp(net))
    with pytest.raises(TableError, match="p_mw"):
        gridgnn.solve("case9", profiles=pd.Series([1.5], name="p_mw"))


def test_a_profile_without_effect_is_refused_or_named():
    pp.create_sgen(net := pn.case9(), 4, 0, in_service=False)
    with pytest.raises(TableError, match="sgen 0, which is out of service"):
        gridgnn.solve(net, profiles=pd.DataFrame({"sgen.0.p_mw": [0, 100]}))
    Path("two.m").write_text(script())
    with pytest.warns(UserWarning, match="p_mw of gen 1, which is a slack"):
        gridgnn.solve("two.m", profiles=pd.DataFrame({"gen.1.p_mw": [30]}))


def test_a_column_that_pandapower_does_not_know_is_named():
    net = every_element()
    net.line["max_loading"], net.line["level_kv"] = 50.0, "110/20"
    assert gridgnn.load_grid(net).unused == ("line.max_loading", "line.level_kv")


def test_a_screening_says_that_the_intact_grid_has_no_solution():
    printed = str(gridgnn.screen("case9", profiles=pd.Series([1, 9, 10]), slack="single"))
    assert "The intact grid itself has no solution at 2 time steps." in printed


def test_a_tap_without_a_changer_is_named():
    net = pn.simple_four_bus_system()
    net.trafo["tap_pos"], net.trafo["tap_changer_type"] = 2, None
    with pytest.warns(UserWarning, match="tap_pos is ignored.*trafo 0"):
        assert_agrees(result := gridgnn.solve(net, **EXACT), 0, runpp(net))
    assert "tap_pos is ignored" in repr(result)


def test_motors_and_wards_without_supply_are_lost_load():
    bus = pp.create_bus(net := pn.case9(), 345)
    pp.create_motor(net, bus, 4, 0.9, efficiency_percent=80)
    pp.create_ward(net, bus, 2, 1, 0, 0)
    pp.create_ward(net, bus, 30, 1, 0, 0, in_service=False)
    assert gridgnn.solve(net).summary.lost_load_mw[0] == pytest.approx(7)


def test_a_grid_owns_its_data():
    grid = gridgnn.load_grid(net := ring())
    net.load["p_mw"] *= 2
    net.line["length_km"] *= 2
    assert grid.net.line.equals(ring().line)
    with pytest.raises(ValueError, match="read-only"):
        gridgnn.load_grid("case14").units.p_mw[0] = 1


def test_labels_of_runpp_are_judged_too(monkeypatch):
    monkeypatch.setattr("gridgnn.datasets.labels._REJECTIONS_AT_FIRST", 5)
    grid = gridgnn.load_grid(ring())
    grid.net.line["length_km"] *= 2
    with pytest.raises(gridgnn.GridGNNError, match="Only 0 of"):
        gridgnn.PowerFlowDataset(grid, samples=1, solver="runpp", outages=0)


@pytest.mark.parametrize("option", ["min_vm_pu", "max_vm_pu", "max_loading_percent", "tolerance_mva", "threads"])
def test_text_in_place_of_a_number_is_named(option):
    with pytest.raises(gridgnn.GridGNNError, match=option):
        gridgnn.solve("case9", **{option: "0,95"})


def test_beyond_their_limits_tables_are_refused_and_violations_only_counted(monkeypatch):
    monkeypatch.setattr(spreadsheet, "MAX_CELLS", 4)
    with pytest.raises(TableError, match="4 cells"):
        solved("profiles", "time,scale\n1,1\n2,1\n3,1\n")
    whole = gridgnn.solve("case9", "n-1", max_vm_pu=0.5)
    monkeypatch.setattr(in_memory, "MAX_VIOLATIONS", 10)
    counted = gridgnn.solve("case9", "n-1", max_vm_pu=0.5)
    assert counted.summary.equals(whole.summary)
    with pytest.raises(gridgnn.GridGNNError, match=f"There are {len(whole.violations)} violations"):
        _ = counted.violations


whole_network = cache(every_element)
DAMAGE = ["", "x", "NaN", "inf", "-1", "0", "1e400", "7,5", "9999", '"', "1 2", "−", "2.5"]


@settings(max_examples=150)
@given(row=st.integers(0, 2), column=st.integers(0, 2), cell=st.sampled_from(DAMAGE), is_list=st.booleans())
def test_one_damaged_cell_of_a_table(row, column, cell, is_list):
    rows = [["A", "line", "1"], ["B", "gen", "0"], ["C", "line", "4"]] if is_list else [[t, "90", "30"] for t in "abc"]
    rows[row][column] = cell
    header = "contingency,element,index" if is_list else "time,load.0.p_mw,load.0.q_mvar"
    try:
        result = solved("outages" if is_list else "profiles", "\n".join([header, *map(",".join, rows)]))
    except TableError as error:
        assert re.search(rf"row {row + 2}\b", str(error))
        return
    if is_list:
        expected = gridgnn.solve("case9", [[(kind, int(index))] for _, kind, index in rows])
    else:
        table = pd.DataFrame([map(float, own[1:]) for own in rows], columns=header.split(",")[1:])
        expected = gridgnn.solve("case9", profiles=table)
    pd.testing.assert_frame_equal(result.vm_pu, expected.vm_pu)


@settings(max_examples=int(os.environ.get("GRIDGNN_NETWORKS", 100)))
@given(st.data())
def test_one_damaged_cell_of_a_pandapower_network(data):
    net = copy.deepcopy(whole_network())
    kind = data.draw(st.sampled_from([kind for kind in NEEDED if len(net[kind])]))
    index, column = data.draw(st.sampled_from(list(net[kind].index))), data.draw(st.sampled_from(list(net[kind])))
    value = data.draw(st.sampled_from([np.nan, np.inf, None, "x", "0,95", -1, 0, 9999]))
    with warnings.catch_warnings(action="ignore"):
        net[kind][column] = [value if row == index else own for row, own in net[kind][column].items()]
        try:
            result = gridgnn.solve(net, **EXACT)
        except gridgnn.GridGNNError:
            return
        try:
            expected = runpp(net).res_bus.vm_pu
        except Exception:  # without a reference, an answer must at least balance
            assert result.summary.status[0] in ("diverged", "slack_lost") or result.summary.max_mismatch_mva[0] < 1e-5
            return
    if not expected.min() < 0.5:  # below, runpp may have found a lower branch
        np.testing.assert_allclose(result.vm_pu.iloc[0], expected, atol=1e-6)


@settings(max_examples=150)
@given(st.data())
def test_one_damaged_cell_of_a_matpower_case(data):
    tables = {"bus": [*map(list, BUS)], "gen": [*map(list, GEN)], "branch": [*map(list, BRANCH)]}
    row = data.draw(st.sampled_from([row for rows in tables.values() for row in rows]))
    row[data.draw(st.integers(0, len(row) - 1))] = data.draw(
        st.sampled_from(["", "x", "NaN", "Inf", "7,5", "'", "1/0"])
    )
    Path("two.m").write_text(script(**tables))
    try:
        result = gridgnn.solve("two.m", **EXACT)
    except gridgnn.GridGNNError as error:
        assert "cannot be read" not in str(error)
    else:
        assert result.vm_pu[10][0] == pytest.approx(two_bus_voltage(0.1))
