"""Grids that come through pypowsybl, against PowSyBl's own load flow."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gridgnn
from gridgnn.errors import GridError
from tests.conftest import cli, error_of
from tests.grids import runpp
from tests.test_outages import listed, saved

pn = pytest.importorskip("pypowsybl.network")
from tests.powsybl_reference import flows, load_flow, voltage_error, with_breakers_open  # noqa: E402

EXAMPLES = [
    "eurostag_tutorial_example1_with_tie_lines_and_areas",
    "four_substations_node_breaker_network",
    "metrix_tutorial_six_buses_network",
    "micro_grid_be_network",
    "micro_grid_nl_network",
    "ieee118",
    "ieee300",
]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def solved(grid, outages=None, profiles=None, enforce_q_lims=False):
    return gridgnn.solve(grid, outages, profiles, enforce_q_lims=enforce_q_lims, slack="single", tolerance_mva=1e-6)


@pytest.mark.parametrize("name", [*EXAMPLES, "RTS-GMLC.RAW", "ieee14.raw", "ieee14.xiidm", "ieee14.zip"])
def test_voltages_and_flows_agree(name, request):
    source = request.getfixturevalue("reference") / "grids" / name if "." in name else getattr(pn, f"create_{name}")()
    network, grid = pn.load(source) if "." in name else source, gridgnn.load_grid(source)
    for enforce_q_lims in (False, True):
        result, theirs = solved(grid, enforce_q_lims=enforce_q_lims), load_flow(network, grid, enforce_q_lims)
        assert voltage_error(result, 0, theirs) < 1e-6
    ours = pd.concat([result.p_from_mw, result.q_from_mvar, result.p_to_mw, result.q_to_mvar]).T.droplevel(0)
    np.testing.assert_allclose(ours.loc[flows(theirs).index], flows(theirs), atol=1e-3)
    exported = runpp(result.to_pandapower(0))
    np.testing.assert_allclose(exported.res_bus.vm_pu[: len(grid.buses)], result.vm_pu.iloc[0], atol=1e-6)


def remotely_held():
    """Two generators share one bus, a third shares one with its own generator, and the slack holds a neighbour."""
    network = pn.create_ieee118()
    kv, loads = network.get_voltage_levels().nominal_v, network.get_loads()
    for generator, load, vm_pu in ((4, 11, 0.99), (12, 11, 0.99), (49, 51, 0.975), (69, 75, 0.975), (87, 85, 0.985)):
        target = vm_pu * kv[loads.voltage_level_id[f"B{load}-L"]]
        network.update_generators(id=f"B{generator}-G", regulated_element_id=f"B{load}-L", target_v=target)
    return network


@pytest.mark.parametrize("enforce_q_lims", [False, True])
def test_remote_voltage_control_agrees_under_outages(enforce_q_lims):
    network = remotely_held()
    grid = gridgnn.load_grid(network)
    outages = [[], [("line", "L4-11-1")], [("gen", "B12-G")], [("line", "L85-86-1")]]
    result = solved(grid, outages, enforce_q_lims=enforce_q_lims)
    assert result.vm_pu["B11"][0] == pytest.approx(0.99) and result.vm_pu["B75"][0] == pytest.approx(0.975)
    for row, outage in enumerate(outages):
        theirs = load_flow(network, grid, enforce_q_lims, [index for _, index in outage])
        assert voltage_error(result, row, theirs) < 1e-6


def test_a_generator_that_loses_its_hold_on_a_remote_bus_stops_at_its_limit():
    network = remotely_held()
    grid = gridgnn.load_grid(network)
    result = solved(grid, "line L49-51-1", enforce_q_lims=True)
    network.update_generators(id="B49-G", voltage_regulator_on=False, target_q=210)
    assert (
        result.vm_pu["B51"][0] < 0.975 and voltage_error(result, 0, load_flow(network, grid, True, ["L49-51-1"])) < 1e-6
    )
    exact, usual = solved(grid, "n-1", None, True), gridgnn.solve(grid, "n-1", slack="single")
    assert "diverged" not in set(usual.summary.status)
    assert np.nanmax(np.abs(exact.vm_pu - usual.vm_pu)) < 1e-5


def test_a_static_var_compensator_at_its_limit_is_a_susceptance():
    network = pn.create_four_substations_node_breaker_network()
    network.update_static_var_compensators(id="SVC", b_max=5e-4, target_v=410)
    grid = gridgnn.load_grid(network)
    result = solved(grid, enforce_q_lims=True)
    assert result.summary.generators_at_q_limit[0] == 1
    assert voltage_error(result, 0, load_flow(network, grid, True)) < 1e-6
    network.update_static_var_compensators(id="SVC", local_target_q=20)
    network.update_static_var_compensators(id="SVC", regulation_mode="REACTIVE_POWER")
    assert voltage_error(solved(network), 0, load_flow(network, grid)) < 1e-6


@pytest.mark.parametrize("name", ["metrix_tutorial_six_buses_network", "four_substations_node_breaker_network"])
def test_a_busbar_section_takes_out_its_bays_alone_and_stops_their_dc_lines(name):
    network = getattr(pn, f"create_{name}")()
    grid, sections = gridgnn.load_grid(network), network.get_busbar_sections().index
    result = solved(grid, "n-1-buses")
    assert sorted(label.split()[1] for label in result.summary.contingency) == sorted(sections)
    for row, label in enumerate(result.summary.contingency):
        if (section := label.split()[1]) in ("NOD1_1", "SEI1_1", "SEI1_mnv", "S1VL2_BBS2", "S2VL1_BBS"):
            assert voltage_error(result, row, load_flow(with_breakers_open(network, section), grid)) < 1e-5


def test_taps_and_switching_in_a_profile():
    network = pn.create_micro_grid_be_network()
    line, trafo = network.get_lines().index[0], network.get_ratio_tap_changers().index[-1]
    network.disconnect(line)
    grid = gridgnn.load_grid(network)
    result = solved(grid, None, pd.DataFrame({f"line.{line}.in_service": [0, 1], f"trafo3w.{trafo}.tap_pos": [17, 20]}))
    assert voltage_error(result, 0, load_flow(network, grid)) < 1e-6
    network.connect(line)
    network.update_3_windings_transformers(id=trafo, ratio_tap_position2=20)
    assert voltage_error(result, 1, load_flow(network, grid)) < 1e-6


@pytest.mark.parametrize("name", ["example1_network", "example1_with_power_limits_network"])
def test_every_kind_of_limit_is_kept(name):
    network = getattr(pn, f"create_eurostag_tutorial_{name}")()
    grid = gridgnn.load_grid(network)
    line, limits = load_flow(network, grid).get_lines().loc["NHV1_NHV2_1"], network.get_operational_limits()
    shares = []
    for (side, kind, duration, _), limit in limits.loc["NHV1_NHV2_1"].value.items():
        p, q, i = (line[f"{own}{1 if side == 'ONE' else 2}"] for own in "pqi")
        shares += [{"CURRENT": i, "ACTIVE_POWER": abs(p), "APPARENT_POWER": np.hypot(p, q)}[kind] / limit] * (
            duration < 0
        )
    assert solved(grid).loading_percent["line", "NHV1_NHV2_1"][0] == pytest.approx(100 * max(shares), rel=1e-6)


def test_a_psse_case_keeps_its_limits_areas_and_circuits(reference):
    text = (reference / "grids/RTS-GMLC.RAW").read_text().replace("175.00, 175.00, 175.00", "175.00, 210.00, 245.00", 1)
    text = text.replace("400.00, 400.00, 400.00", "400.00, 500.00, 0", 1).replace(
        "1.10000, 0.90000, 1.10000", "1.04, 0.95, 1.08", 1
    )
    grid = gridgnn.load_grid(saved("rts.raw", text))
    rows = np.isin(grid.elements.index, ["L-101-102-1 ", "T-103-124-1 "])
    assert list(grid.elements.emergency_limit_percent[rows]) == pytest.approx([120, 125])
    assert list(grid.elements.rate_c_limit_percent[rows]) == pytest.approx([140, 125])
    violations = gridgnn.solve(grid, ["intact", "line L-301-302-1"], monitor_areas=1).violations
    assert violations.query("element == 'bus B101 (ABEL)'")[["scenario", "limit"]].to_numpy().tolist() == [[0, 1.04]]
    con = "CONTINGENCY A\nOPEN LINE FROM BUS 121 TO BUS 115 CKT 2\nREMOVE UNIT 2 FROM BUS 101\nOPEN BUS 106\nEND"
    assert listed(grid, saved("a.con", con)) == [
        "line L-115-121-2  (ARTHUR_ATTLEE_2) + gen B101-G2  + bus B106 (ALBER)"
    ]
    for old, new, cause in (
        ("108.000,    22.000,     0.000", "108.0, 22.0, 5.0", "B101-L1 +is a voltage-dependent load"),
        ("0 / END OF FACTS", "'F',103,104,1,10,0,1,100,100,.9,1.1,1,0,.05,100,1,0,0,0,0,''\n0 /", "a FACTS device"),
    ):
        with pytest.raises(GridError, match=cause):
            gridgnn.load_grid(saved("other.raw", text.replace(old, new, 1)))


def test_rawx_keeps_the_same_limits_as_raw(reference):
    pn.load(reference / "grids/ieee14.raw").save(Path("case").absolute(), "PSS/E", {"psse.export.raw-format": "false"})
    path = next(iter(Path().glob("case.raw*")))
    assert set(gridgnn.load_grid(path).buses.max_vm_pu) == {1.06}


UCTE = """##C 2007.05.01
##N
##ZFR
FNORTH11 North        0 3 400.00 0.00000 0.00000 -100.00 0.00000 0.00000 -900.00 900.000 -900.00
FSOUTH11 South        0 0        300.000 50.0000 0.00000 0.00000
FEAST_11 East         0 0        100.000 20.0000 0.00000 0.00000
##L
FNORTH11 FSOUTH11 1 0 1.0000 10.000 100.0000   1000
FNORTH11 FEAST_11 1 0 1.0000 12.000 100.0000    500
FSOUTH11 FEAST_11 1 0 1.0000 15.000 100.0000    500
"""


def test_ucte_works_in_every_command(no_page, capsys):
    grid = gridgnn.load_grid(saved("grid.uct", UCTE))
    assert voltage_error(solved(grid), 0, load_flow(pn.load(Path("grid.uct").absolute()), grid)) < 1e-6
    cli("screen", "grid.uct", "--outage_areas", "FR")
    assert "Overloaded branches: 1. line FNORTH11 FEAST_11 1 at" in capsys.readouterr().out


def test_training_and_prediction_keep_the_ids_and_the_remote_control(no_page):
    pn.create_micro_grid_be_network().save(Path("be.xiidm").absolute())
    data = "--data.grid", "be.xiidm", "--data.samples", 40, "--data.setpoint_spread_pu", 0, "--data.outages", 0
    cli(
        "fit",
        "--model",
        "ResidualGNN",
        *data,
        "--data.test_outages",
        0,
        "--trainer.max_epochs",
        1,
        "--trainer.default_root_dir",
        "run",
    )
    cli("predict", "--ckpt_path", "run", "--out", "voltages.csv")
    labels = pd.read_csv("voltages.csv").groupby("bus").true_vm_pu
    np.testing.assert_allclose(labels.get_group("5c74cb26-ce2f-40c6-951d-89091eb781b6"), 115.5 / 110, atol=1e-6)


def test_what_is_not_modelled_is_refused_by_name():
    network = pn.create_metrix_tutorial_six_buses_network()
    network.update_extensions("hvdcAngleDroopActivePowerControl", id="HVDC2", enabled=True)
    for source, cause in ((network, "HVDC2 is an HVDC line that"), (pn.create_ac_dc_bipolar_network(), "detailed DC")):
        with pytest.raises(GridError, match=cause):
            gridgnn.load_grid(source)
    for name in ("a.raw", "a.xiidm", "a.zip", "a.uct"):
        assert name in error_of("screen", saved(name, "no grid"))


def test_without_pypowsybl_one_line_says_what_to_do(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypowsybl.network", None)
    assert 'pip install ".[powsybl]"' in error_of("screen", saved("a.raw", ""))


def test_busbar_outages_in_the_list_change_no_other_verdict():
    grid = gridgnn.load_grid(pn.create_four_substations_node_breaker_network())
    alone = gridgnn.solve(grid, "n-1").summary
    beside = gridgnn.solve(grid, [*alone.contingency, *listed(grid, "n-1-buses")]).summary[: len(alone)]
    assert list(beside.lost_load_mw) == list(alone.lost_load_mw)
    np.testing.assert_allclose(beside.slack_p_mw, alone.slack_p_mw, atol=0.05)


def test_a_profile_closes_a_half_open_line_and_starts_a_generator():
    network, whole = pn.create_ieee14(), pn.create_ieee14()
    network.update_lines(id="L1-5-1", connected2=False)
    network.update_generators(id="B3-G", min_p=10)
    whole.update_generators(id="B3-G", target_p=40)
    assert voltage_error(solved(network), 0, load_flow(network, gridgnn.load_grid(network))) < 1e-6
    columns = {"line.L1-5-1.in_service": [1], "gen.B3-G.in_service": [1], "gen.B3-G.p_mw": [40]}
    assert (
        voltage_error(solved(network, None, pd.DataFrame(columns)), 0, load_flow(whole, gridgnn.load_grid(whole)))
        < 1e-6
    )
