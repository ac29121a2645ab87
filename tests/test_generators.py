"""Generators' limits, by their own conditions. SciPy says what each node gives at our voltages."""

import numpy as np
import pandapower as pp
import pandapower.networks as pn
import pandas as pd
import pytest
from pandapower.control.util.auxiliary import create_q_capability_characteristics_object

import gridgnn
from gridgnn.grid.contingencies import Contingencies
from gridgnn.grid.scenarios import Dispatch, Scenarios
from gridgnn.grid.topology import PV
from gridgnn.powerflow.judge import surplus
from tests.grids import EXACT, OVERHEAD, PLAIN, assert_agrees, ring, runpp

TIGHT = {"tolerance_mva": 1e-7}


def node_outputs(grid, result, scenarios):
    """[nodes, scenarios] complex MVA beyond the schedule, and the magnitudes."""
    voltage = np.zeros(scenarios.p.shape, complex)
    voltage[grid.buses.node] = np.nan_to_num((result.vm_pu * np.exp(1j * np.radians(result.va_degree))).to_numpy().T)
    return surplus(grid, scenarios, voltage) * grid.base_mva * (scenarios.role > 0), np.abs(voltage)


def single_outages(grid, **options):
    """The result, and for the scenarios that keep their slack: what is given, and which units run."""
    result = gridgnn.solve(grid, "n-1", **TIGHT, **options)
    members = np.flatnonzero(np.r_[grid.elements.in_service, grid.generators])
    contingencies = Contingencies.of_rows(members[:, None])
    scenarios = Scenarios.of(grid, Dispatch.stored(grid).take(np.zeros(len(members), int)), contingencies)
    runs = contingencies.in_service(grid)[1] & (scenarios.role[grid.units.node] > 0) & (grid.units.node >= 0)[:, None]
    is_usual = ((scenarios.role > 0).mean(axis=0) > 0.5) & (result.summary.status != "diverged").to_numpy()
    return result, scenarios, runs, is_usual


def by_node(grid, values):
    sums = np.zeros((len(grid.nodes), values.shape[1]))
    np.add.at(sums, grid.units.node, values)
    return sums


@pytest.fixture(params=["case24_ieee_rts", "case118", "pglib_opf_case118_ieee.m", "case_ACTIVSg200.m"])
def grid(request):
    is_file = request.param.endswith(".m")
    return gridgnn.load_grid(
        request.getfixturevalue("reference") / "grids" / request.param if is_file else request.param
    )


@pytest.mark.parametrize("slack", ["single", "limited", "distributed"])
def test_a_generator_holds_its_voltage_or_is_at_the_limit_that_keeps_it_from_that(grid, slack):
    result, scenarios, runs, is_usual = single_outages(grid, slack=slack)
    outputs, vm = node_outputs(grid, result, scenarios)
    holds, units = runs & grid.holders[:, None], grid.units
    least, most = (by_node(grid, np.where(holds, limit[:, None], 0)) for limit in (units.min_q_mvar, units.max_q_mvar))
    is_generator = (scenarios.role == PV) & is_usual
    is_beyond = is_generator & ((outputs.imag > most + 1e-4) | (outputs.imag < least - 1e-4))
    at_most, at_least = np.abs(outputs.imag - most) < 1e-4, np.abs(outputs.imag - least) < 1e-4
    assert (at_most | (vm > scenarios.vm_set - 1e-9))[is_generator].all()
    assert (at_least | (vm < scenarios.vm_set + 1e-9))[is_generator].all()
    has_let_go = is_generator & (np.abs(vm - scenarios.vm_set) > 1e-9)
    counted = (has_let_go[units.node] & holds).sum(axis=0)
    assert counted.sum() > 0 and (result.summary.generators_at_q_limit == counted)[is_usual].all()
    reported = result.violations[is_usual[result.violations.scenario]].query("violation == 'reactive_power'")
    expected = {(units.labels[unit], row) for unit, row in zip(*(is_beyond[units.node] & holds).nonzero(), strict=True)}
    assert set(zip(reported.element, reported.scenario, strict=True)) == expected
    assert not (is_beyond.any(axis=0) & has_let_go.any(axis=0)).any()


@pytest.mark.parametrize("grid", ["case24_ieee_rts", "case118", "pglib_opf_case118_ieee.m"], indirect=True)
def test_the_others_share_by_headroom_what_the_slack_cannot_take(grid):
    result, scenarios, runs, is_usual = single_outages(grid)
    outputs, units, summary = node_outputs(grid, result, scenarios)[0].real, grid.units, result.summary
    shares = runs & (units.dispatchable & ~units.slack)[:, None]
    redispatch = summary.redispatch_mw.to_numpy()
    room = np.where(redispatch > 0, (units.max_p_mw - units.p_mw)[:, None], (units.p_mw - units.min_p_mw)[:, None])
    room = np.where(shares, room.clip(min=0), 0)
    expected = by_node(grid, room * redispatch / np.maximum(room.sum(axis=0), 1e-9))
    slack_node = units.node[grid.slacks][0]
    expected[slack_node] += summary.slack_p_mw
    np.testing.assert_allclose(outputs[:, is_usual], expected[:, is_usual], atol=1e-4)
    least, most = units.min_p_mw[grid.slacks].sum(), units.max_p_mw[grid.slacks].sum()
    slack_p, moved = summary.slack_p_mw[is_usual], redispatch[is_usual]
    assert slack_p.between(least - 1e-9, most + 1e-9).all()
    np.testing.assert_allclose(slack_p[moved != 0], np.where(moved > 0, most, least)[moved != 0], atol=1e-5)
    assert moved.any()


def with_two_generators():
    """83 MW of load. The slack gives up to 60, and the generators have 5 and 15 MW of headroom."""
    net = ring()
    net.gen[["min_p_mw", "max_p_mw", "min_q_mvar", "max_q_mvar"]] = 20.0, 30.0, np.nan, np.nan
    pp.create_gen(net, 40, 10, min_p_mw=0, max_p_mw=25, index=9)
    return net


def loads(*p_mw):
    return {("load", "p_mw"): pd.DataFrame({2: p_mw})}


def test_what_no_generator_can_cover_is_a_violation():
    net = with_two_generators()
    net.ext_grid["min_p_mw"] = 10.0
    result = gridgnn.solve(net, profiles=loads(30, 50, 70, -15, -40), min_vm_pu=0.8, **TIGHT)
    assert list(result.summary.status) == ["secure", "secure", "violation", "secure", "violation"]
    assert result.violations[["violation", "element", "limit"]].values.tolist() == [
        ["active_power", "ext_grid 0", pytest.approx(limit)] for limit in (60, 10)
    ]
    np.testing.assert_allclose(result.summary.redispatch_mw[[0, 2, 4]], [0, 20, -15])
    net.load.loc[2, "p_mw"], net.gen["p_mw"] = 70, [30, 25]
    assert result.violations.value[0] == pytest.approx(runpp(net).res_ext_grid.p_mw[0], abs=1e-5)


@pytest.mark.parametrize("side", [-1, 1])
def test_a_shortfall_below_the_tolerance_still_counts(side):
    net = with_two_generators()
    net.gen["p_mw"] = [30, 25]
    needed = runpp(net, [("line", 9)], tolerance_mva=1e-10).res_ext_grid.p_mw[0]
    net.gen["p_mw"], net.ext_grid["max_p_mw"] = [25, 10], needed + side * 1e-5
    summary = gridgnn.solve(net, [[("line", 9)]], tolerance_mva=10, min_vm_pu=0.5).summary
    assert summary.status[0] == ("secure" if side > 0 else "violation")


def test_a_distributed_slack_shares_by_maximum_power_within_the_limits():
    net = with_two_generators()
    result = gridgnn.solve(net, profiles=loads(-5, 30), slack="distributed", **TIGHT)
    for row, (load_mw, at_maximum) in enumerate(((-5, False), (30, True))):
        level = result.summary.slack_p_mw[row] / 60
        net.load.loc[2, "p_mw"], net.gen["p_mw"] = load_mw, [min(25 + 30 * level, 30), min(10 + 25 * level, 25)]
        assert (net.gen.p_mw[4] == 30) == at_maximum
        assert_agrees(result, row, runpp(net))


@pytest.mark.parametrize("enforce_q_lims", [False, True])
def test_a_distributed_slack_agrees_with_pandapower(enforce_q_lims):
    net = pn.case39()
    net.gen["slack_weight"], net.gen["max_p_mw"], net.ext_grid["max_p_mw"] = np.arange(9) / 4, np.nan, np.nan
    outages = [[], [("line", 3)], [("gen", 2)]]
    result = gridgnn.solve(net, outages, slack="distributed", enforce_q_lims=enforce_q_lims, **TIGHT)
    for row, outage in enumerate(outages):
        assert_agrees(result, row, solved := runpp(net, outage, distributed_slack=True, enforce_q_lims=enforce_q_lims))
        assert result.summary.slack_p_mw[row] == pytest.approx(solved.res_ext_grid.p_mw[0], abs=1e-4)


def test_generators_cover_only_their_own_island():
    net = with_two_generators()
    near, far = pp.create_buses(net, 2, 110)
    pp.create_ext_grid(net, near, max_p_mw=4)
    pp.create_line(net, near, far, 5, OVERHEAD)
    pp.create_load(net, far, 5)
    result = gridgnn.solve(net)
    assert list(result.violations.element) == ["ext_grid 1"] and result.summary.redispatch_mw[0] == 0
    pp.create_gen(net, far, 0, max_p_mw=2)
    summary = gridgnn.solve(net).summary
    assert summary.status[0] == "secure" and summary.redispatch_mw[0] == pytest.approx(1, abs=0.01)


def test_the_largest_generator_takes_over_if_the_headroom_covers_the_slack():
    net, outage = with_two_generators(), [[("ext_grid", 0)]]
    net.gen["max_p_mw"] = [40.0, 50.0]
    result = gridgnn.solve(net, outage, loads(30, 37), min_vm_pu=0.8, **TIGHT)
    assert list(result.summary.status) == ["secure", "slack_lost"]
    summary = result.summary.iloc[0]
    assert summary.slack_p_mw == pytest.approx(50) and summary.slack_max_p_mw == pytest.approx(50)
    assert summary.lost_generation_mw == pytest.approx(runpp(net).res_ext_grid.p_mw[0], abs=1e-4)
    assert gridgnn.solve(net, outage, **PLAIN).summary.status[0] == "slack_lost"
    net.ext_grid["max_p_mw"] = np.nan
    assert gridgnn.solve(net, outage).summary.status[0] == "slack_lost"
    assert gridgnn.solve(net, outage, backup_slack=4, min_vm_pu=0.8).summary.status[0] == "secure"
    net.gen["slack"], net.gen.loc[4, "p_mw"] = [False, True], 25 + summary.redispatch_mw
    np.testing.assert_allclose(result.vm_pu.iloc[0], runpp(net, outage[0]).res_bus.vm_pu, atol=1e-7)


@pytest.mark.parametrize("slack_maximum", [60.0, np.nan])
def test_a_generator_that_takes_over_is_held_to_its_own_limits(slack_maximum):
    def violations():
        found = gridgnn.solve(net, [[("ext_grid", 0)]], backup_slack=9, min_vm_pu=0.8).violations
        return found[["violation", "element", "limit"]].values.tolist()

    net = with_two_generators()
    net.ext_grid["max_p_mw"] = slack_maximum
    assert violations() == [["active_power", "gen 9", pytest.approx(25)]]
    net.gen["max_p_mw"] = [70.0, 25.0]
    assert violations() == []
    net.gen[["min_q_mvar", "max_q_mvar"]] = -2.0, 2.0
    assert violations() == [["reactive_power", "gen 9", 2]]


def test_several_slacks_count_together_and_are_lost_one_by_one():
    net = with_two_generators()
    pp.create_ext_grid(net, 7, vm_pu=1.02, va_degree=12, max_p_mw=120)
    summary = gridgnn.solve(net, [[], [("ext_grid", 1)]], slack="distributed", **TIGHT).summary
    assert list(summary.slack_max_p_mw) == [180, 60]
    assert summary.lost_generation_mw[1] == pytest.approx(summary.slack_p_mw[0] * 2 / 3, abs=1e-5)
    assert summary.redispatch_mw[0] == pytest.approx(5 + summary.slack_p_mw[0] * 25 / 180, abs=1e-5)
    net.ext_grid.loc[1, "bus"] = 23
    summary = gridgnn.solve(net, [[], [("ext_grid", 1)]], **TIGHT).summary
    assert summary.lost_generation_mw[1] == pytest.approx(summary.slack_p_mw[0] * 2 / 3)


def test_capability_curves_give_the_limits():
    net = ring()
    points = {"p_mw": [0, 20, 40], "q_min_mvar": [-9, -6, -1], "q_max_mvar": [9, 3, 1]}
    net["q_capability_curve_table"] = pd.DataFrame({"id_q_capability_curve": 0, **points})
    curve = {
        "reactive_capability_curve": True,
        "id_q_capability_characteristic": 0,
        "curve_style": "straightLineYValues",
    }
    net.gen.loc[4, list(curve)] = list(curve.values())
    pp.create_sgen(net, 61, 10, q_mvar=8, **curve)
    net.gen["vm_pu"] = 1.04
    create_q_capability_characteristics_object(net)
    pp.to_json(net, "curves.json")
    result = gridgnn.solve("curves.json", profiles={("gen", "p_mw"): pd.DataFrame({4: [15, 30, 50]})}, **TIGHT)
    for row, (p_mw, q_mvar) in enumerate(((15, 4.5), (30, 2), (50, 1))):
        net.gen["p_mw"] = p_mw
        assert_agrees(result, row, solved := runpp(net, enforce_q_lims=True))
        assert solved.res_gen.q_mvar[4] == pytest.approx(q_mvar)
    net.gen[["p_mw", "max_p_mw"]], net.ext_grid["max_p_mw"] = (15.0, 45.0), 40.0  # the limit follows a redispatch
    result = gridgnn.solve(net, **TIGHT)
    net.gen["p_mw"] += result.summary.redispatch_mw[0]
    assert_agrees(result, 0, runpp(net, enforce_q_lims=True))


def test_matpowers_capability_curve_cuts_the_corners_off_its_limits(tmp_path):
    (tmp_path / "two.m").write_text(
        "mpc.baseMVA = 100;\n"
        "mpc.bus = [1 3 0 0 0 0 1 1 0 110 1 1.1 0.9; 2 2 90 80 0 0 1 1 0 110 1 1.1 0.9];\n"
        "mpc.gen = [1 0 0 99 -99 1 100 1 99 -99 0 0 0 0 0 0; 2 0 0 40 -40 1 100 1 100 0 0 100 -40 60 -40 10];\n"
        "mpc.branch = [1 2 0 0.1 0 0 0 0 0 0 1];\n"
    )
    result = gridgnn.solve("two.m", profiles={("gen", "p_mw"): pd.DataFrame({2: [20, 60, 100]})}, **TIGHT)
    vm, va = result.vm_pu[2], np.radians(result.va_degree[2])
    np.testing.assert_allclose(80 + 1000 * (vm**2 - vm * np.cos(va)), [40, 30, 10], atol=1e-5)


def test_a_scale_stops_a_unit_at_its_maximum():
    net = with_two_generators()
    net.ext_grid["max_p_mw"] = np.nan
    result = gridgnn.solve(net, profiles=pd.Series([1.4, 1.7]), **TIGHT)
    assert_agrees(gridgnn.solve(net, profiles=pd.Series([1.0]), **EXACT), 0, runpp(net))
    for row, (scale, p_mw) in enumerate(((1.4, [30, 19]), (1.7, [30, 25]))):
        scaled = with_two_generators()
        scaled.load[["p_mw", "q_mvar"]] *= scale
        scaled.gen["p_mw"] = p_mw
        assert_agrees(result, row, runpp(scaled))


def test_n_1_takes_out_generators_after_the_branches():
    net = pp.create_empty_network()
    pp.create_buses(net, 2, 110)
    pp.create_ext_grid(net, 0)
    pp.create_lines(net, [0, 0], [1, 1], 10, OVERHEAD)
    pp.create_gen(net, 1, 180)
    pp.create_sgen(net, 1, 2)
    pp.create_sgen(net, 1, 2, in_service=False)
    pp.create_load(net, 1, 220)
    summary = gridgnn.solve(net, "n-1").summary
    assert list(summary.contingency) == ["line 0", "line 1", "gen 0", "sgen 0"]
    assert list(summary.status) == ["secure", "secure", "violation", "secure"]
    assert list(summary.lost_generation_mw) == [0, 0, 180, 2]
    assert list(gridgnn.solve(net, "N-1-generators").summary.contingency) == ["gen 0", "sgen 0"]


def test_case24_is_not_secure_within_its_generators_limits():
    result = gridgnn.solve("case24_ieee_rts", "n-1")
    assert set(result.summary.status) == {"violation"}
    assert gridgnn.solve("case24_ieee_rts", [[("line", 11)]], slack="single").summary.min_vm_pu[0] == pytest.approx(
        0.873, abs=5e-4
    )


def test_activsg2000_shares_its_imbalance_and_survives_its_slack(reference):
    grid = gridgnn.load_grid(reference / "grids/case_ACTIVSg2000.m")
    result = gridgnn.solve(grid, "n-1")
    summary = result.summary
    assert not summary.status.isin(["slack_lost", "diverged"]).any()
    assert (summary.slack_p_mw <= summary.slack_max_p_mw).all() and "branch 2449" not in set(result.violations.element)
    replaced = gridgnn.solve(grid, [[("branch", 2449)]], backup_slack=380).summary
    assert replaced.lost_load_mw[0] == 0 and replaced.slack_max_p_mw[0] == pytest.approx(grid.units.max_p_mw[379])
