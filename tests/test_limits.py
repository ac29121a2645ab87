"""Which limit holds when, and what is said of those that are missing."""

import numpy as np
import pandapower as pp
import pandas as pd
import pytest

import gridgnn
from gridgnn.errors import GridError
from tests.conftest import cli
from tests.grids import EXACT, OVERHEAD, ring, runpp, switches_and_transformers

OUTAGES = [[], [("line", 30)]]


def statuses(net, outages=OUTAGES, **options):
    return list(gridgnn.solve(net, outages, **options).summary.status)


def matpower(path, rate_a, rate_b, rate_c):
    """Two parallel branches carry 15 MVA each, and 30 alone."""
    branch = f"1 2 0 0.01 0 {rate_a} {rate_b} {rate_c} 0 0 1 -360 360;"
    path.write_text(
        "mpc.baseMVA = 100;\n"
        "mpc.bus = [1 3 0 0 0 0 1 1 0 110 1 1.1 0.9; 2 1 30 0 0 0 1 1 0 110 1 1.1 0.9];\n"
        "mpc.gen = [1 0 0 99 -99 1 100 1 99 0];\n"
        f"mpc.branch = [{branch} {branch}];\n"
    )
    return path


@pytest.mark.parametrize(
    ("table", "normal", "emergency", "tight", "loose"),
    [
        ("line", "max_loading_percent", "max_loading_percent_nminus1", 10.0, 500.0),
        ("line", "max_loading_percent", "max_loading_nminus1_percent", 10.0, 500.0),
        ("bus", "min_vm_pu", "min_vm_nminus1_pu", 1.01, 0.8),
        ("bus", "max_vm_pu", "max_vm_nminus1_pu", 1.01, 1.2),
    ],
)
def test_emergency_limits_apply_after_an_outage(table, normal, emergency, tight, loose):
    net = ring()
    net[table][normal], net[table][emergency] = tight, loose
    assert statuses(net) == ["violation", "secure"]
    net[table][normal], net[table][emergency] = loose, tight
    assert statuses(net) == ["secure", "violation"]


def test_an_outage_of_what_is_already_out_has_the_intact_grids_verdict():
    net = ring()
    line = pp.create_line(net, 7, 5, 10, OVERHEAD, in_service=False)
    gen = pp.create_gen(net, 7, 5, in_service=False)
    net.line["max_loading_percent"], net.line["max_loading_percent_nminus1"] = 10.0, 500.0
    assert statuses(net, [[("line", line)], [("gen", gen)], [("line", line), ("line", 30)]]) == ["violation"] * 2 + [
        "secure"
    ]


@pytest.mark.parametrize(
    ("ratings", "rating", "expected"),
    [
        ((0, 10, 0), "B", ["unrated", "violation"]),
        ((0, 40, 0), "A", ["unrated", "unrated"]),
        ((20, 0, 0), "B", ["secure", "violation"]),
        ((20, 25, 35), "B", ["secure", "violation"]),
        ((20, 25, 35), "C", ["secure", "secure"]),
        ((20, 35, 0), "C", ["secure", "secure"]),
        ((20, 35, 35), "A", ["secure", "violation"]),
        ((0, 0, 10), "C", ["unrated", "violation"]),
    ],
)
def test_matpowers_three_ratings(ratings, rating, expected, tmp_path):
    assert statuses(matpower(tmp_path / "two.m", *ratings), [[], [("branch", 1)]], emergency_rating=rating) == expected


def test_a_negative_rating_is_refused(tmp_path):
    with pytest.raises(GridError, match="branch 1 has a negative RATE_B"):
        gridgnn.load_grid(matpower(tmp_path / "two.m", 20, -1, 0))


def test_switches_are_loaded_as_in_pandapower():
    net = switches_and_transformers()
    pp.create_switch(net, 7, 9, "l")
    pp.create_switch(net, 5, 0, "t")
    pp.create_switch(net, net.trafo.lv_bus[1], 1, "t")
    pp.create_switch(net, net.trafo3w.mv_bus[0], 0, "t3")
    net.switch["in_ka"] = 0.1
    result, solved = gridgnn.solve(net, **EXACT), runpp(net)
    expected = solved.res_switch.loading_percent[net.switch.closed]
    expected.iloc[-1] = 1000 * solved.res_trafo3w.i_mv_ka[0]  # which pandapower leaves out
    np.testing.assert_allclose(result.loading_percent.switch.iloc[0], expected, atol=1e-3)
    overloaded = {f"switch {index}" for index in expected.index[expected > 100]}
    assert len(overloaded) > 1 and overloaded <= set(result.violations.element)
    assert result.summary.unchecked_branches[0] == expected.isna().sum() == 1  # the one that fuses two buses


@pytest.mark.parametrize("rating", [0, np.nan])
def test_every_summary_says_what_went_unchecked(rating, tmp_path, capsys):
    net = ring()
    net.line.loc[9, "max_i_ka"] = rating
    result = gridgnn.solve(net)
    assert result.summary.unchecked_branches[0] == 1 and "unchecked branches: 1" in repr(result)
    pp.to_json(net, "grid.json")
    for options, physics in (
        ([], "within their reactive limits"),
        (["--enforce_q_lims", "false"], "all reactive limits"),
    ):
        cli("screen", "grid.json", *options)
        for text in (capsys.readouterr().out, (tmp_path / "screening/report.html").read_text()):
            assert "Not checked: branches without a rating (1)" in text and physics in text


def test_a_schedule_outside_the_active_limits_is_named():
    net = ring()
    net.gen[["min_p_mw", "max_p_mw"]] = 15.0, 26.0
    assert "scheduled outside" not in str(gridgnn.screen(net, profiles=pd.Series([0.7, 1.2])))
    for profiles in ({("gen", "p_mw"): pd.DataFrame({4: [20, 27]})}, pd.Series([0.5])):
        assert "generators scheduled outside their active limits (1)" in str(gridgnn.screen(net, profiles=profiles))
