"""Outages beyond branches and generators, the lists that planners have, and regions."""

import numpy as np
import pandapower as pp
import pandapower.networks
import pandas as pd
import pytest

import gridgnn
from gridgnn.errors import SettingError, TableError
from gridgnn.formats.contingency_lists import read_contingencies
from tests.grids import (
    EXACT,
    OVERHEAD,
    assert_agrees,
    double_busbar,
    every_element,
    ring,
    runpp,
    switches_and_transformers,
)

CASE = """function mpc = four
mpc.baseMVA = 100;
mpc.bus = [10 3 0 0 0 0 1 1 0 220 1 1.1 0.9; 30 2 20 5 0 0 1 1 0 220 1 1.1 0.9;
           20 1 60 20 1 15 2 1 0 220 1 1.1 0.9; 40 1 30 10 0 0 2 1 0 110 1 1.1 0.9];
mpc.gen = [10 0 0 99 -99 1.02 100 1 300 0; 30 30 0 50 -50 1.01 100 1 60 0; 30 10 0 20 -20 1.01 100 1 30 0];
mpc.branch = [10 30 .01 .1 .02 90 0 0 0 0 1; 10 20 .01 .1 .02 90 0 0 0 0 1; 20 10 .02 .2 .02 90 0 0 0 0 1;
              30 20 .01 .1 .02 90 0 0 0 0 1; 20 40 0 .1 0 50 0 0 .98 0 1];
mpc.gen_name = {'Lake' 'U1' 'Hydro'; 'Hill A' 'U2' 'Gas'; 'Hill B' 'U3' 'Gas'};
"""


def saved(name, text):
    with open(name, "w") as file:
        file.write(text)
    return name


@pytest.fixture
def four():
    return gridgnn.load_grid(saved("four.m", CASE))


def listed(grid, source):
    found = read_contingencies(grid, source)
    return list(found.take(np.arange(len(found))).names(grid))


@pytest.mark.parametrize("make", [every_element, switches_and_transformers, double_busbar])
def test_every_bus_outage_agrees_with_runpp(make):
    net = make()
    result = gridgnn.solve(net, "n-1-buses", **EXACT)
    buses = net.bus.index[net.bus.in_service]
    assert len(result.summary) == len(buses)
    for row in np.flatnonzero(result.summary.status != "slack_lost"):
        solved = runpp(net, [("bus", buses[row])])
        if len(net.trafo3w) and buses[row] in net.trafo3w[["mv_bus", "lv_bus"]].to_numpy():  # runpp gives no loading
            assert result.loading_percent["trafo3w", 0][row] > 5
            solved.res_trafo3w["loading_percent"] = result.loading_percent["trafo3w", 0][row]
        assert_agrees(result, row, solved)
        if make is not every_element:
            lost_mw = net.load.p_mw.sum() - solved.res_load.p_mw.sum()
            assert result.summary.lost_load_mw[row] == pytest.approx(lost_mw, abs=1e-6)
            assert not lost_mw > 1e-6 or result.summary.status[row] != "secure"


@pytest.mark.parametrize("slack", ["limited", "distributed"])
def test_a_bus_outage_in_the_list_changes_no_other_answer(slack):
    net = double_busbar()
    net.switch["in_ka"] = 0.01
    alone, beside = (
        gridgnn.solve(net, [[], [("line", 3)], [("line", 0)], *more], slack=slack)
        for more in ([], [[("bus", bus)] for bus in double_busbar().bus.index])
    )
    np.testing.assert_allclose(beside.vm_pu[:3], alone.vm_pu, atol=2e-5)
    assert list(beside.summary.status[:3]) == list(alone.summary.status)


def test_generators_on_both_sides_of_couplers_reach_their_limits_as_one():
    net = pp.networks.case30()
    for gen in net.gen.copy().itertuples():
        bar = pp.create_bus(net, net.bus.vn_kv[gen.bus])
        pp.create_switch(net, gen.bus, bar, "b")
        pp.create_gen(net, bar, 1, gen.vm_pu, min_q_mvar=-1, max_q_mvar=4)
        net.line.loc[net.line.index[net.line.from_bus == gen.bus][:1], "from_bus"] = bar
    net.gen["max_q_mvar"] /= 2
    outages = [*(f"line {line}" for line in net.line.index), "bus 5", "bus 9"]
    fused, tied = gridgnn.solve(net, outages), gridgnn.solve(net, [*outages, *(f"bus {bus}" for bus in net.gen.bus)])
    assert fused.summary.generators_at_q_limit.nunique() > 1
    np.testing.assert_allclose(tied.vm_pu[: len(outages)], fused.vm_pu, atol=2e-5)
    assert "reactive_power" not in set(tied.violations.violation[tied.violations.scenario >= len(outages)])


def test_loads_shunts_and_several_generators_fail():
    net = every_element()
    pp.create_shunt(net, 40, 2, 0.3, vn_kv=100, step=2, max_step=3)
    outages = [[("load", 2)], [("shunt", 0)], [("shunt", 1), ("line", 3)], [("gen", 4), ("sgen", 0), ("storage", 0)]]
    result = gridgnn.solve(net, outages, **EXACT)
    for row, outage in enumerate(outages):
        assert_agrees(result, row, runpp(net, outage))
    assert list(result.summary.lost_load_mw) == pytest.approx([21, 0, 0, 0])
    with pytest.raises(SettingError, match="raw answer knows no other taps or shunts"):
        gridgnn.solve(net, outages, model="dc", verify=False)


def test_matpower_outages_equal_the_edited_file(four):
    edits = {"bus 40": ("40 1 30 10", "40 4 30 10"), "shunt 20": ("20 1 15", "20 0 0"), "load 30": ("2 20 5", "2 0 0")}
    result = gridgnn.solve(four, list(edits), **EXACT)
    for row, edit in enumerate(edits.values()):
        expected = gridgnn.solve(saved("edited.m", CASE.replace(*edit)), **EXACT)
        np.testing.assert_allclose(result.vm_pu.iloc[row], expected.vm_pu.iloc[0], atol=1e-7)
    assert list(result.summary.status) == ["islanded", "secure", "secure"]


def test_matpower_labels_say_where(four):
    assert listed(four, "n-1")[3:6] == ["branch 4 (30-20, 220 kV)", "branch 5 (20-40, 220/110 kV)", "gen 1 (Lake)"]


def test_every_label_can_be_given_back(four):
    net = ring()
    net.line.loc[3, "name"] = "A + B (old), v1.2"
    for grid in (four, gridgnn.load_grid(net)):
        for every in ("n-1", "n-2", "n-1-buses"):
            labels = listed(grid, every)
            pd.DataFrame({"Contingency": labels}).to_csv("labels.csv", index=False)
            assert listed(grid, labels) == listed(grid, [[label] for label in labels]) == labels
            assert listed(grid, "labels.csv") == labels and listed(grid, labels[1]) == labels[1:2]
    assert listed(grid, ["intact", "LINE 9+gen Hill"]) == ["intact", "line 9 (23-7) + gen 4 (Hill)"]
    with pytest.raises(TableError, match="no line named"):
        listed(grid, ["line 9 (another)"])


def test_our_own_files_can_be_given_back(no_page):
    named = {"North": [("line", 3), ("gen", 4)], "South": [("bus", 61)]}
    gridgnn.screen(ring(), "named", outages=named)
    gridgnn.screen(ring(), "all", profiles=pd.Series([1, 0.9]))
    again = read_contingencies(gridgnn.load_grid(ring()), "named/by_contingency.csv")
    assert dict(zip(again.given_names, again.sizes, strict=True)) == {"North": 2, "South": 1}
    assert listed(gridgnn.load_grid(ring()), "all/summary.csv") == listed(gridgnn.load_grid(ring()), "n-1")


CON = """COM a remark
CONTINGENCY 'Both / north'   / and another
 open branch from bus 10 to bus 20 ckt 1
 TRIP LINE FROM BUS    10 TO BUS 20 CIRCUIT '2 '
END
/* more */
CONTINGENCY PLANT
 REMOVE MACHINE 2 FROM BUS 30
 REMOVE LOAD FROM BUS 30
 REMOVE SHUNT 1 FROM BUS 20
END
CONTINGENCY BAR
 DISCONNECT BUS 40
END
END
"""
CHANGES = """function chgtab = changes
define_constants;
chgtab = [7 0 CT_TBRCH 2 BR_STATUS CT_REP 0; 9 0 CT_TGEN 3 GEN_STATUS CT_REP 0; 7 0 CT_TBRCH 3 BR_STATUS CT_REP 0;
          9 0 CT_TLOAD 2 CT_LOAD_ALL_PQ CT_REL 0; 1 0 CT_TBUS 4 BUS_TYPE CT_REP NONE];
"""
BUSES = "Contingency;From Bus;To Bus;Ckt\nBoth;10;20;1\nBoth;10;20;02\nStep-down;40;20;\n"


def test_the_lists_of_other_tools(four):
    both = "branch 2 (10-20, 220 kV) + branch 3 (20-10, 220 kV)"
    assert listed(four, saved("a.CON", CON)) == [both, "gen 3 (Hill B) + load 30 + shunt 20", "bus 40"]
    assert list(read_contingencies(four, "a.CON").given_names) == ["Both / north", "PLANT", "BAR"]
    assert listed(four, saved("changes.m", CHANGES)) == [both, "gen 3 (Hill B) + load 30", "bus 40"]
    assert listed(four, saved("buses.csv", BUSES)) == [both, "branch 5 (20-40, 220/110 kV)"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.con", CON.replace("ckt 1", "ckt 3"), "line 3: the branch from bus 10 to bus 20 has no circuit 3"),
        ("a.con", CON.replace("DISCONNECT BUS 40", "SET BUS 40 LOAD TO 5 MW"), "line 13: 'SET BUS .* not supported"),
        ("a.con", CON.replace("END\n/*", "/*"), "'Both / north' has no END"),
        ("a.con", CON.replace("END\nEND", ""), "ends inside 'BAR'"),
        ("a.con", "SINGLE BRANCH IN SUBSYSTEM 'A'\nEND", "needs a subsystem file"),
        ("a.m", CHANGES.replace("CT_REL 0", "CT_REL 1.1"), "row 4: this is no outage"),
        ("a.m", CHANGES.replace("CT_TGEN 3", "CT_TGEN 0"), "row 2: this is no outage"),
        ("a.m", CASE, "not a change table"),
        ("a.csv", "from,to\n10,20\n", "row 2: .* needs its circuit. The grid has 1, 2"),
        ("a.csv", "from,to\n10,40\n", "no branch from bus 10 to bus 40"),
    ],
)
def test_a_mistake_in_such_a_list_is_named(four, name, text, cause):
    with pytest.raises(TableError, match=cause):
        read_contingencies(four, saved(name, text))


def test_the_public_change_table_is_each_branch_alone(reference):
    grid = gridgnn.load_grid(reference / "grids/case_ACTIVSg200.m")
    assert listed(grid, reference / "contingencies/contab_ACTIVSg200.m") == listed(grid, "n-1-branches")


def test_regions_restrict_outages_and_monitoring(four):
    def outages(source="n-1", **region):
        return [" ".join(name.split()[:2]) for name in gridgnn.solve(four, source, **region).summary.contingency]

    assert outages(outage_max_kv=110) == ["branch 5"]
    assert outages(outage_areas=2) == ["branch 2", "branch 3", "branch 4", "branch 5"]
    assert outages("n-1-buses", outage_min_kv=200, outage_areas="2") == ["bus 20"]
    assert outages(["intact", "gen 2", "branch 5"], outage_areas=[2]) == ["intact", "branch 5"]
    tight = {"max_loading_percent": 1, "min_vm_pu": 1.09}
    whole, part = gridgnn.solve(four, **tight), gridgnn.solve(four, monitor_max_kv=110, **tight)
    assert list(part.violations.element) == ["branch 5 (20-40, 220/110 kV)", "bus 40"] and len(whole.violations) == 9
    assert (part.summary.max_vm_at[0], part.summary.unchecked_branches[0]) == ("bus 40", 4)
    pd.testing.assert_frame_equal(part.vm_pu, whole.vm_pu)
    for region, cause in (
        ({"outage_areas": 3}, "no area '3'. Its areas are 1, 2"),
        ({"monitor_min_kv": 400}, "no bus"),
    ):
        with pytest.raises(SettingError, match=cause):
            gridgnn.solve(four, "n-1", **region)


def test_datasets_draw_bus_outages_as_masked_nodes():
    net = switches_and_transformers()
    pp.create_line(net, 61, 100, 20, OVERHEAD)
    dataset = gridgnn.PowerFlowDataset(net, split="train", samples=60, outages=0, bus_outages=0.5)
    whole = len(gridgnn.load_grid(net).nodes)
    assert 15 < sum(data.num_nodes < whole for data in dataset) < 45


def test_a_dc_line_stops_with_either_end():
    net, outages = ring(), [[("bus", 61)], [("line", 8)]]
    without = gridgnn.solve(net, outages, **EXACT)
    pp.create_dcline(net, 61, 5, 20, 1, 0, 1.0, 1.03)
    result = gridgnn.solve(net, outages, **EXACT)
    np.testing.assert_allclose(result.vm_pu, without.vm_pu, atol=1e-7)
    assert_agrees(result, 1, runpp(result.to_pandapower(1)))
    gridgnn.PowerFlowDataset(net, split="train", samples=30, bus_outages=0.5)  # whose audit must pass
    with_line = CASE + "mpc.dcline = [40 20 1 25 0 0 0 1 1.03 0 99 -9 9 -9 9 0 0];"
    first, second = (gridgnn.solve(saved("a.m", text), "branch 5", **EXACT).vm_pu for text in (CASE, with_line))
    np.testing.assert_allclose(first, second, atol=1e-7)
