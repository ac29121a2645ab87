"""Profiles that switch and set taps, ratings and areas; tap controllers; powers; and scenarios as networks."""

import copy

import numpy as np
import pandapower as pp
import pandas as pd
import pytest
from pandapower.control import ContinuousTapControl, DiscreteTapControl

import gridgnn
from gridgnn.errors import GridGNNError
from tests.grids import (
    AWKWARD,
    EXACT,
    assert_agrees,
    complex_voltages,
    double_busbar,
    every_element,
    ring,
    runpp,
    switches_and_transformers,
)
from tests.test_outages import CASE, saved


def at_step(net, table, step):
    net = copy.deepcopy(net)
    for name, value in table.iloc[step].items():
        kind, index, column = name.split(".")
        net[kind].loc[int(index), column] = bool(value) if column == "in_service" else value
    return net


def test_switching_taps_and_ratings_agree_with_runpp():
    net, rng = switches_and_transformers(), np.random.default_rng(1)
    net.line.loc[0, "in_service"] = False
    pp.create_gen(net, 40, 5, 1.0, in_service=False, index=0)
    pp.create_shunt(net, 7, -4, in_service=False)
    switched = ("line.0", "line.12", "gen.0", "gen.4", "shunt.0", "load.6", "trafo.1")
    table = pd.DataFrame({f"{name}.in_service": rng.random(8) < 0.65 for name in switched})
    table = table.assign(**{"trafo.0.tap_pos": rng.uniform(-4, 4, 8), "trafo3w.0.tap_pos": rng.integers(-3, 3, 8)})
    table = table.assign(**{"gen.0.p_mw": rng.uniform(2, 9, 8), "line.9.max_i_ka": rng.uniform(0.1, 0.6, 8)})
    net.trafo["tap_pos"] = net.trafo.tap_pos.astype(float)
    outages = [[], [("line", 0)], [("trafo", 0)], [("bus", 61)]]
    result = gridgnn.solve(net, outages, table, **EXACT)
    for row in range(len(result.summary)):
        assert_agrees(result, row, runpp(at_step(net, table, row // 4), outages[row % 4]))
    overloads = result.violations.query("element == 'line 9 (23-7)'").scenario
    assert list(overloads) == list(np.flatnonzero(result.loading_percent["line", 9] > 100)) != []
    assert_agrees(result, 13, runpp(result.to_pandapower(13)))
    assert "line 0 (100-5)" in set(gridgnn.solve(net, "n-1", table).summary.contingency)


def test_what_is_switched_off_is_no_outage_and_no_lost_load():
    net = ring()
    net.line["max_loading_percent"], net.line["max_loading_percent_nminus1"] = 30.0, 500.0
    profile = saved("p.csv", "time;scale;line.31.in_service;load.1.In_Service\na;1;FALSE;off\nb;1;true;1\n")
    summary = gridgnn.solve(net, [[("line", 31)]], profile, slack="single", min_vm_pu=0.5).summary
    assert list(summary.status) == ["violation", "secure"] and not summary.lost_load_mw.any()


def test_a_generator_takes_over_from_a_slack_that_is_switched_off():
    grid, off = gridgnn.load_grid(saved("four.m", CASE)), {"scale": [0.5, 0.5], "gen.1.in_service": [1, 0]}
    result = gridgnn.solve(grid, [[], [("branch", 2)]], pd.DataFrame(off))
    failing = gridgnn.solve(grid, [[("gen", 1)], [("gen", 1), ("branch", 2)]], pd.Series([0.5]))
    np.testing.assert_allclose(result.vm_pu[2:], failing.vm_pu, atol=2e-5)
    assert set(result.summary.status) == {"secure"} and not result.summary.lost_generation_mw.any()


def test_matpower_profiles_equal_the_edited_file():
    stored = CASE.replace("20 10 .02 .2 .02 90 0 0 0 0 1", "20 10 .02 .2 .02 90 0 0 0 0 0")
    table = {"branch.3.in_service": [1], "branch.5.tap": [1.03], "branch.3.rate_a": [20], "area.2.total_mw": [45]}
    edited = (
        CASE.replace(".98", "1.03")
        .replace(".2 .02 90", ".2 .02 20")
        .replace("60 20", "30 10")
        .replace("40 1 30 10", "40 1 15 5")
    )
    result = gridgnn.solve(saved("a.m", stored), "n-1", pd.DataFrame(table), tolerance_mva=1e-6)
    expected = gridgnn.solve(saved("b.m", edited), "n-1", tolerance_mva=1e-6)
    for name in ("vm_pu", "loading_percent", "p_from_mw", "gen_q_mvar"):
        pd.testing.assert_frame_equal(getattr(result, name), getattr(expected, name), atol=1e-4)
    assert list(result.summary.status) == list(expected.summary.status)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"line.9.in_service": [1, 0.5]}, "is 0.5 at time 1"),
        ({"trafo.0.tap_pos": [0, 30]}, "has no tap_pos .*. It has -9 to 9"),
        ({"line.9.max_i_ka": [1, 0]}, "must be above zero"),
        ({"line.9.max_i_ka": [1, 1], "line.9.rating_scale": [1, 1]}, "has a rating twice"),
        ({"area.south.scale": [1, 1]}, "has no area 'south'"),
        ({"area.North.scale": [1, 1], "load.2.p_mw": [1, 1]}, "another column sets load 2 too"),
        ({"scale": [1, 1], "area.North.scale": [1, 1]}, "scales the whole grid"),
        ({"trafo.1.tap_pos": [0, 1]}, "has no tap changer that acts"),
    ],
)
def test_an_impossible_profile_is_named(columns, cause):
    net = switches_and_transformers()
    net.bus["zone"], net.trafo.loc[1, ["tap_changer_type", "tap_pos"]] = "North", (None, 0)
    with pytest.raises(GridGNNError, match=cause):
        gridgnn.solve(net, None, pd.DataFrame(columns))


def test_simbench_profiles_in_each_of_their_forms():
    net, time = every_element(), ["01.02.2016 00:00", "01.02.2016 00:15"]
    net.load["profile"], net.sgen["profile"], net.gen["profile"] = "H0", "PV1", None
    net["profiles"] = {
        "load": pd.DataFrame({"time": time, "H0_pload": [0.5, 0.8], "H0_qload": [0.4, 0.2]}),
        "renewables": pd.DataFrame({"time": time, "PV1": [0.0, 0.9]}),
        "powerplants": pd.DataFrame({"time": time}),
        "storage": pd.DataFrame({"time": []}),
    }
    pp.to_json(net, "net.json")
    expected = copy.deepcopy(net)
    expected.load[["p_mw", "q_mvar"]] *= 0.8, 0.2
    expected.sgen["p_mw"] *= 0.9
    for grid, profiles in (("net.json", "simbench"), (net, net.profiles)):
        result = gridgnn.solve(grid, None, profiles, **EXACT)
        assert result.summary.time[1] == pd.Timestamp(2016, 2, 1, 0, 15)
        assert_agrees(result, 1, runpp(expected))


def controlled():
    net = switches_and_transformers()
    net.trafo.loc[1, "tap_side"] = "lv"
    DiscreteTapControl(net, 0, 1.0, 1.02, side="mv", element="trafo3w")
    DiscreteTapControl(net, 1, 0.98, 1.0)
    for _ in range(2):
        bus = pp.create_bus(net, 20)
        trafo = pp.create_transformer(net, 40, bus, "25 MVA 110/20 kV")
        pp.create_load(net, bus, trafo * 3, 2)
    ContinuousTapControl(net, [2, 3], 1.01, level=1)
    return net


def test_tap_controllers_agree_with_run_control_and_stay_in_outages():
    net, scales = controlled(), pd.Series([0.3, 1.1])
    pp.to_json(net, "net.json")
    result = gridgnn.solve("net.json", [[], [("line", 0)]], scales, **EXACT)
    for step, scale in scales.items():
        scaled = copy.deepcopy(net)
        scaled.load[["p_mw", "q_mvar"]] *= scale
        scaled.gen["p_mw"] *= scale
        regulated = runpp(scaled, run_control=True)
        assert (regulated.trafo.tap_pos != net.trafo.tap_pos).sum() >= 2
        assert_agrees(result, 2 * step, regulated)
        assert_agrees(result, 2 * step + 1, runpp(regulated, [("line", 0)]))
        np.testing.assert_allclose(result.to_pandapower(2 * step).trafo.tap_pos, regulated.trafo.tap_pos, atol=1e-4)
    assert_agrees(gridgnn.solve(net, regulate_taps=False, **EXACT), 0, runpp(net))


def test_a_controller_that_hunts_is_reported():
    net = switches_and_transformers()
    net.trafo[["tap_min", "tap_max"]] = -4, 4
    DiscreteTapControl(net, 0, 0.9900, 0.9901)
    with pytest.warns(UserWarning, match="did not settle at 1 time steps"):
        assert "did not settle" in gridgnn.solve(net).notes[-1]


SIDES = {"line": ("from", "to"), "impedance": ("from", "to"), "trafo": ("hv", "lv"), "trafo3w": ("hv", "lv")}


def assert_powers_agree(result, row, solved):
    for kind in set(result.p_from_mw.columns.get_level_values(0)):
        for ours, theirs in zip(("from", "to"), SIDES[kind], strict=True):
            for name in ("p_{}_mw", "q_{}_mvar"):
                expected = solved[f"res_{kind}"][name.format(theirs)].fillna(0)
                own = getattr(result, name.format(ours))[kind].iloc[row]
                np.testing.assert_allclose(own[expected.index], expected, atol=1e-4)
    for name in ("p_mw", "q_mvar"):
        for (kind, index), value in getattr(result, f"gen_{name}").iloc[row].items():
            assert value == pytest.approx(np.nan_to_num(solved[f"res_{kind}"][name][index]), abs=1e-4)


@pytest.mark.parametrize("make", [*AWKWARD, double_busbar])
def test_powers_agree_with_runpp(make):
    net = make()
    outages = [[], [("line", 3)], [("line", 8), ("gen", net.gen.index[0])], [("bus", net.bus.index[4])]]
    result = gridgnn.solve(net, outages, **EXACT)
    for row, outage in enumerate(outages):
        assert_powers_agree(result, row, runpp(net, outage))


@pytest.mark.parametrize("slack", ["limited", "distributed"])
@pytest.mark.parametrize("make", [every_element, *AWKWARD[3:5]])
def test_runpp_finds_our_answer_on_an_exported_scenario(make, slack):
    net = make()
    net.gen[["min_p_mw", "max_p_mw"]], net.ext_grid["max_p_mw"] = (0, 120), 45
    net.gen.loc[4, ["min_q_mvar", "max_q_mvar"]] = 29, 30
    result = gridgnn.solve(
        net, [[], [("line", 3)], [("ext_grid", 0)]], pd.Series([0.9]), slack=slack, tolerance_mva=1e-6
    )
    assert result.summary.generators_at_q_limit.any() and result.summary.redispatch_mw.any()
    for row in range(3):
        solved = runpp(result.to_pandapower(row))
        assert_agrees(result, row, solved)
        np.testing.assert_allclose(solved.res_ext_grid.p_mw[len(net.ext_grid) :], 0, atol=1e-4)
    with pytest.raises(GridGNNError, match="run from 0 to 2"):
        result.to_pandapower(3)


def test_a_matpower_scenario_is_exported_too():
    profile = pd.DataFrame({"scale": [0.7], "branch.5.tap": [1.02]})
    result = gridgnn.solve(
        saved("a.m", CASE), ["intact", "gen 1", "shunt 20 + branch 1", "bus 30"], profile, tolerance_mva=1e-6
    )
    for row in range(4):
        theirs = runpp(result.to_pandapower(row)).res_bus.loc[result.vm_pu.columns]
        np.testing.assert_allclose(
            complex_voltages(result, row), theirs.vm_pu * np.exp(1j * np.radians(theirs.va_degree)), atol=1e-6
        )


def test_powers_are_those_of_the_tables_as_they_were_given():
    net, table = ring(), pd.DataFrame({2: [10.0, 20.0]})
    result = gridgnn.solve(net, None, {("load", "p_mw"): table}, **EXACT)
    table.iloc[:], net.load["p_mw"] = 0.0, 0.0
    np.testing.assert_allclose(result.gen_p_mw["ext_grid", 0], result.summary.slack_p_mw)
    assert result.to_pandapower(-1).load.p_mw.sum() == 73


def test_an_outage_of_what_switching_has_cut_off_keeps_the_normal_limits():
    net = ring()
    net.line["max_loading_percent"], net.line["max_loading_percent_nminus1"] = 20.0, 200.0
    result = gridgnn.solve(net, ["intact", "load 1", "bus 61", "line 31"], pd.DataFrame({"line.8.in_service": [0]}))
    assert list(result.summary.status) == ["violation"] * 3 + ["islanded"]


def test_what_another_step_switches_in_changes_nothing():
    net = ring()
    net.gen["max_p_mw"] = 200.0
    spare = pp.create_ext_grid(net, 40, in_service=False)
    result = gridgnn.solve(net, "ext_grid 0", pd.DataFrame({f"ext_grid.{spare}.in_service": [0, 1]}))
    np.testing.assert_allclose(result.vm_pu[:1], gridgnn.solve(net, "ext_grid 0").vm_pu, atol=2e-5)
    assert result.summary.status[0] != "slack_lost"
    pp.create_gen(net, 100, 5, 1.01, index=9, in_service=False)
    with pytest.raises(GridGNNError, match=r"at time 1, gen 4 .* and gen 9 hold one bus at different voltages"):
        gridgnn.solve(net, None, pd.DataFrame({"gen.4.vm_pu": [1.03, 1.03], "gen.9.in_service": [0, 1]}))


@pytest.mark.parametrize("column", ["total_mw", "area.a.total_mw"])
def test_a_total_counts_motors_and_what_is_switched_in(column):
    net = ring()
    net.bus["zone"], net.line.loc[8, "in_service"] = "a", False
    pp.create_motor(net, 5, 10, 0.9)
    solved = runpp(gridgnn.solve(net, None, pd.DataFrame({column: [75], "line.8.in_service": [1]})).to_pandapower(0))
    assert solved.res_load.p_mw.sum() + solved.res_motor.p_mw.sum() == pytest.approx(75)


def test_an_unlimited_unit_gives_the_reactive_power_that_its_neighbour_cannot():
    net = ring()
    pp.create_gen(net, 23, 5, 1.02, min_q_mvar=-1, max_q_mvar=1, index=9)
    q_mvar, solved = gridgnn.solve(net, **EXACT).gen_q_mvar.iloc[0], runpp(net)
    assert q_mvar["gen", 9] == pytest.approx(1)
    assert q_mvar["ext_grid", 0] + 1 == pytest.approx(solved.res_ext_grid.q_mvar[0] + solved.res_gen.q_mvar[9])


def test_a_column_of_dates_joins_the_times():
    profile = saved("p.csv", "Date,time,scale\n2031-01-01,00:00,.9\n2031-01-02,00:00,.8\n")
    assert list(gridgnn.solve(ring(), None, profile).summary.time) == ["2031-01-01 00:00", "2031-01-02 00:00"]
    with pytest.raises(GridGNNError, match="that is for a branch, and the grid has none"):
        gridgnn.solve(ring(), None, pd.DataFrame({"line.3.rate_a": [1]}))
