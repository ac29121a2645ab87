import copy
import gc
import pickle
import weakref

import numpy as np
import pandapower as pp
import pandapower.networks as pn
import pandas as pd
import pytest
import torch

import gridgnn
from gridgnn.grid.scenarios import intact_scenario
from gridgnn.models import PowerFlowModel, Refiner
from gridgnn.models.batch import Voltages
from gridgnn.nn.linalg.backend import plain_torch
from gridgnn.powerflow.judge import is_on_upper_branch
from tests.grids import EXACT, OVERHEAD, PLAIN, assert_agrees, every_element, odd_branches, ring, runpp, shaken


def test_rows_are_every_outage_at_each_time_step():
    net, outages = ring(), [[], [("line", 3)], [("line", 3), ("line", 30)], [("gen", 4)]]
    loads, setpoints = (
        pd.DataFrame({11: [20, 28.0], 2: [35, 10]}, ["noon", "night"]),
        pd.DataFrame({4: [1.0, 1.02]}, ["noon", "night"]),
    )
    result = gridgnn.solve(net, outages, {("load", "p_mw"): loads, ("gen", "vm_pu"): setpoints}, **EXACT)
    assert list(result.summary.time) == ["noon"] * 4 + ["night"] * 4
    assert list(result.summary.contingency[:4]) == [
        "intact",
        "line 3 (7-40)",
        "line 3 (7-40) + line 30 (5-23)",
        "gen 4 (Hill)",
    ]
    for row, (time, outage) in enumerate((time, outage) for time in loads.index for outage in outages):
        net.load.loc[loads.columns, "p_mw"], net.gen.loc[4, "vm_pu"] = loads.loc[time], setpoints[4][time]
        assert_agrees(result, row, solved := runpp(net, outage))
        assert result.summary.slack_p_mw[row] == pytest.approx(solved.res_ext_grid.p_mw[0], abs=1e-4)
        assert result.summary.max_loading_at[row].startswith(f"line {solved.res_line.loading_percent.idxmax()} ")
    assert (result.summary.slack_max_p_mw == 60).all()


def test_a_total_scales_load_and_generation():
    net = every_element()
    result = gridgnn.solve(net, profiles=pd.Series([1.3]), **EXACT)
    net.load[["p_mw", "q_mvar"]] *= 1.3
    net.gen["p_mw"] *= 1.3
    net.sgen["p_mw"] *= 1.3
    assert_agrees(result, 0, runpp(net))


def test_statuses():
    outages = {
        "secure": [],
        "islanded": [("line", 8)],
        "violation": [("line", 9)],
        "slack_lost": [("ext_grid", 0)],
    }
    summary = gridgnn.solve(ring(), outages, max_loading_percent=70, **PLAIN).summary
    assert list(summary.status) == list(summary.contingency) == list(outages)
    assert list(summary.lost_load_mw) == [0, 8, 0, 83]
    assert gridgnn.solve(ring(), [[("line", 9), ("line", 0)]]).summary.status[0] == "slack_lost"  # 63 of 83 MW
    assert set(gridgnn.solve(ring(), "n-1", verify=False).summary.status) == {"unverified"}
    collapsed = gridgnn.solve(ring(), profiles=pd.Series([40.0]))
    assert collapsed.summary.status[0] == "diverged" and collapsed.vm_pu.isna().all().all()


def test_a_load_that_the_intact_grid_does_not_supply_is_never_secure():
    net = ring()
    net.line.loc[8, "in_service"] = False
    net.load = net.load.drop(columns="name")
    summary = gridgnn.solve(net, profiles=pd.Series([1, 0.5])).summary
    assert list(summary.status) == ["islanded"] * 2 and list(summary.lost_load_mw) == [8, 4]
    net.bus.loc[61, "in_service"] = False
    assert gridgnn.solve(net).summary.status[0] == "secure"


def test_a_backup_slack_takes_over_only_where_the_slack_is_lost():
    net = ring()
    result = gridgnn.solve(net, [[], [("ext_grid", 0)]], backup_slack="hill", **EXACT)
    assert_agrees(result, 0, runpp(net))
    net.gen["slack"] = True
    solved = runpp(net, [("ext_grid", 0)])
    np.testing.assert_allclose(result.vm_pu.iloc[1], solved.res_bus.vm_pu, atol=1e-6)
    assert result.summary.slack_p_mw[1] == pytest.approx(solved.res_gen.p_mw[4], abs=1e-4)


def test_one_transformer_cuts_off_the_slack_of_activsg200(reference):
    summary = gridgnn.solve(reference / "grids/case_ACTIVSg200.m", "n-1-branches", **PLAIN).summary
    assert (summary.status == "slack_lost").sum() == 1


def test_what_the_intact_grid_violates_is_not_new():
    result = gridgnn.solve("case14", [[], [("line", 0)], [("gen", 3)]], max_vm_pu=1.06, **PLAIN)
    solved = [runpp(pn.case14(), outage).res_bus.vm_pu for outage in ([], [("line", 0)], [("gen", 3)])]
    assert list(result.summary.status) == ["violation"] * 3
    assert list(result.summary.violations) == [(vm > 1.06 + 1e-9).sum() for vm in solved]
    assert list(result.summary.new_violations) == [0, 0, 0]
    overloads = gridgnn.solve(ring(), [[], [("line", 30)], [("line", 0)]], max_loading_percent=20, **PLAIN)
    intact, *others = (runpp(ring(), o).res_line.loading_percent for o in ([], [("line", 30)], [("line", 0)]))
    expected = [((after > 20) & ((intact <= 20) | (after > intact + 0.1))).sum() for after in others]
    assert list(overloads.summary.new_violations) == [0, *expected] and min(expected) > 0


@pytest.mark.parametrize("side", [-1, 1])
@pytest.mark.parametrize("quantity", ["loading", "voltage"])
def test_a_value_close_to_its_limit_is_tightened_first(side, quantity):
    solved = runpp(ring(), outage := [("line", 9)], tolerance_mva=1e-11)
    limits = PLAIN | {"max_loading_percent": 999, "min_vm_pu": 0.5}
    if quantity == "loading":
        limits["max_loading_percent"] = solved.res_line.loading_percent.max() + side * 1e-5
    else:
        limits["min_vm_pu"] = solved.res_bus.vm_pu.min() - side * 1e-7
    for start in ({}, {"model": "fast-decoupled", "sweeps": 1}):
        summary = gridgnn.solve(ring(), [outage], tolerance_mva=50, **start, **limits).summary
        assert summary.status[0] == ("secure" if side > 0 else "violation")


def test_a_models_answer_is_kept_if_it_passes():
    raw = gridgnn.solve("case118", "n-1-branches", verify=False)
    checked = gridgnn.solve("case118", "n-1-branches", model="case118", **PLAIN)
    is_kept = checked.summary.solved_by == "model"
    assert is_kept.mean() > 0.8 and not is_kept.all()
    pd.testing.assert_frame_equal(checked.va_degree[is_kept], raw.va_degree[is_kept], check_exact=True)
    exact = gridgnn.solve("case118", "n-1-branches", **EXACT)
    np.testing.assert_allclose(np.radians(checked.va_degree), np.radians(exact.va_degree), atol=1e-5, rtol=0)
    assert set(exact.summary.solved_by) == {"newton"}


@pytest.mark.parametrize("damage", [3.0, np.nan])
def test_a_damaged_model_is_only_slower(damage):
    result = gridgnn.solve(ring(), "n-1-branches", model=shaken(Refiner(), damage), **EXACT)
    for row, index in enumerate(ring().line.index):
        assert_agrees(result, row, runpp(ring(), [("line", index)]))


def test_a_direct_models_answer_is_refined(runs):
    result = gridgnn.solve("case14", [[("line", 2)]], model=runs, **EXACT)
    assert_agrees(result, 0, runpp(pn.case14(), [("line", 2)]))


@pytest.mark.parametrize("q_mvar", [0, -60])
def test_the_low_voltage_branch_is_no_answer(q_mvar):
    net = pp.create_empty_network(sn_mva=100)
    pp.create_buses(net, 2, 100)
    pp.create_ext_grid(net, 0)
    pp.create_line_from_parameters(net, 0, 1, 1, 0, 50, 0, 9)
    pp.create_load(net, 1, 90, q_mvar)
    x, p, q = 0.5, 0.9, q_mvar / 100
    low, high = (np.sqrt(0.5 - q * x + sign * np.sqrt((0.5 - q * x) ** 2 - x**2 * (p**2 + q**2))) for sign in (-1, 1))
    angle = -np.arctan2(p * x, low**2 + q * x)

    class LowBranch(PowerFlowModel):
        def forward(self, batch):
            return Voltages(*torch.tensor([[[1], [low]], [[0], [angle]]], dtype=torch.float64))

    assert gridgnn.solve(net, model=LowBranch(), verify=False).summary.max_mismatch_mva[0] < 1e-9
    result = gridgnn.solve(net, model=LowBranch())
    assert result.vm_pu[1][0] == pytest.approx(high) and result.summary.solved_by[0] == "newton"
    grid = gridgnn.load_grid(net)
    assert not is_on_upper_branch(grid, intact_scenario(grid), np.array([[1], [low * np.exp(1j * angle)]]))[0]


@pytest.mark.parametrize("make", [ring, odd_branches, every_element, pn.case118])
def test_reactive_limits_agree_with_pandapower(make):
    net = make()
    outages = [[], *([("line", index)] for index in net.line.index[:6]), [("gen", net.gen.index[0])]]
    result = gridgnn.solve(net, outages, **EXACT | {"enforce_q_lims": True})
    for row, outage in enumerate(outages):
        assert_agrees(result, row, runpp(net, outage, enforce_q_lims=True))
    assert not np.allclose(result.vm_pu, gridgnn.solve(net, outages, **PLAIN).vm_pu, atol=1e-4, equal_nan=True)


def test_the_default_tolerance_scales_with_the_grid():
    feeder = pn.create_kerber_landnetz_kabel_1()
    result = gridgnn.solve(feeder, profiles=pd.Series([2.0]))
    assert result.tolerance_mva == pytest.approx(2.5e-5 * feeder.load.p_mw.sum())
    assert gridgnn.solve("case118").tolerance_mva == 0.1


def test_a_model_changes_no_verdict_on_either_backend():
    def solve(**options):
        return gridgnn.solve("case30", "n-2", pd.Series([0.7, 1.1]), **options)

    alone = solve()
    with plain_torch():
        plain = solve(model="general")
    for other in (plain, solve(sweeps=2, threads=2)):
        columns = ["time", "contingency", "status", "violations", "new_violations"]
        pd.testing.assert_frame_equal(other.summary[columns], alone.summary[columns])
        np.testing.assert_allclose(other.vm_pu, alone.vm_pu, atol=2e-5, rtol=0)
    assert len(alone.summary) == 2 * 41 * 40 // 2


def test_a_call_leaves_its_process_as_it_was():
    torch.set_num_threads(2)
    seen = []

    class Spy(PowerFlowModel):
        def forward(self, batch):
            seen.append(torch.get_num_threads())
            return batch.start(batch.tensors.base_vm, batch.tensors.base_va)

    gridgnn.solve(ring(), "n-1", model=Spy())
    torch.set_num_threads(1)
    assert seen == [2]


def test_results_share_nothing_with_later_ones():
    grid = gridgnn.load_grid(ring())
    first, expected = gridgnn.solve(grid), pickle.dumps(gridgnn.solve(grid))
    for table in (first.vm_pu, first.loading_percent, first.summary):
        table.iloc[:, :] = 0
        table.columns.names = ["mine"] * table.columns.nlevels
    for name in ("summary", "vm_pu", "loading_percent"):
        pd.testing.assert_frame_equal(getattr(gridgnn.solve(grid), name), getattr(pickle.loads(expected), name))


def test_a_feeder_without_limits_is_not_called_secure_when_it_sags():
    net = copy.deepcopy(ring())
    net.bus = net.bus.drop(columns=["min_vm_pu", "max_vm_pu"])
    pp.create_line(net, 61, far := pp.create_bus(net, 110), 150, OVERHEAD)
    pp.create_load(net, far, 12, 14)
    assert runpp(net).res_bus.vm_pu.min() < 0.9 and gridgnn.solve(net).summary.status[0] == "violation"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"outages": [[("line", 412)]]}, r"outages\[0\]: the grid has no line 412"),
        ({"outages": [[], [("switch", 2)]]}, r"outages\[1\]: 'switch' is not among"),
        ({"outages": [("line", 3)]}, "list of pairs"),
        ({"outages": []}, "empty"),
        ({"outages": "n-3"}, "n-2, a label such as 'line 3' or a file"),
        ({"profiles": {("load", "p_mw"): pd.DataFrame({2: [1, np.nan]})}}, "row 1: column 2 is empty"),
        ({"profiles": {("load", "p_mw"): pd.DataFrame({3: [1]})}}, "no load 3"),
        ({"profiles": {("load", "colour"): pd.DataFrame({2: [1]})}}, "p_mw"),
        ({"profiles": pd.Series([1, -1])}, "negative"),
        ({"outages": "n-2", "profiles": pd.Series(np.ones(600_000))}, "Use screen"),
        ({"model": "best"}, "no trained model"),
        ({"model": "dc", "sweeps": 3}, "take sweeps"),
        ({"sweeps": 0}, "sweeps"),
        ({"tolerance_mva": np.nan}, "tolerance_mva"),
        ({"tolerance_mva": "0.1"}, "tolerance_mva"),
        ({"enforce_q_limits": True}, "no option 'enforce_q_limits'"),
        ({"profiles": {("load", "p_mw"): pd.Series([1, 2])}}, "must be a DataFrame"),
        ({"threads": 0}, "threads"),
        ({"slack": "shared"}, "limited, distributed or single"),
        ({"enforce_q_lims": "no"}, "true or false"),
        ({"emergency_rating": "D"}, "A, B or C"),
        ({"regulate_taps": "often"}, "regulate_taps is true or false"),
        ({"backup_slack": 9}, "no gen 9"),
    ],
)
def test_mistakes_are_named(options, cause):
    with pytest.raises(gridgnn.GridGNNError, match=cause):
        gridgnn.solve(ring(), **options)


def test_a_solved_grid_is_not_kept_alive():
    grid = gridgnn.load_grid(ring())
    gridgnn.solve(grid, "n-1")
    assert len(pickle.dumps(grid)) < 500_000
    reference = weakref.ref(grid)
    del grid
    gc.collect()
    assert reference() is None
