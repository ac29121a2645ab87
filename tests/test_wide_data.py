"""The options that make data as hard as the field's, against pandapower."""

import copy
from dataclasses import replace

import numpy as np
import pandapower as pp
import pandapower.networks as pn
import pandas as pd
import pytest
import yaml

import gridgnn
from gridgnn.datasets.labels import AUDIT_SIZE, scenarios_of
from gridgnn.datasets.recipe import WIDE, Recipe
from gridgnn.datasets.runpp import solve_runpp
from gridgnn.datasets.sampling import Sampling, draw
from gridgnn.datasets.solving import solve_draw, towards_collapse
from gridgnn.datasets.store import Dataset, cached
from gridgnn.powerflow import judge
from gridgnn.powerflow.plain import solve_newton
from tests.conftest import ROOT, cli, error_of
from tests.grids import AWKWARD, runpp


def drawn(grid, count, **sampling):
    return draw(grid, Sampling(**sampling), count, np.random.default_rng(0))


def test_the_config_and_the_flag_are_the_same_recipe():
    in_config = yaml.safe_load((ROOT / "configs/wide.yaml").read_text())["data"]
    assert Recipe(**in_config).plain() == Recipe(**WIDE).plain()
    cli("generate", "--grid", "case9", "--wide", "true", "--samples", 40, "--near_collapse", 0, "--out", "data")
    assert Dataset("data").recipe.plain() == Recipe(samples=40, **WIDE | {"near_collapse": 0}).plain()


@pytest.mark.parametrize("make", AWKWARD)
def test_wide_labels_are_runpps(make):
    grid = gridgnn.load_grid(make())
    own = drawn(grid, 8, **WIDE | {"near_collapse": 0.0, "setpoint_range_pu": (1.0, 1.02), "outages": (0, 1)})
    solved = solve_draw(grid, own, enforce_q_lims=False)
    usable = np.flatnonzero(np.isfinite(solved.vm[0]) & ~solved.lost.is_slack_lost)
    difference = solve_runpp(grid, own.take(usable)) - judge.complex_voltage(solved.vm, solved.va)[:, usable]
    assert own.impedance_factor.std() > 0.03 and len(usable) > 3
    assert np.nanmax(np.abs(difference)) < 1e-6


def test_a_scenarios_impedances_are_those_of_an_edited_network():
    net = pn.case9()
    grid = gridgnn.load_grid(net)
    own = drawn(grid, 1, outages=(0, 0), load_range=(1, 1), spread=0, setpoint_spread_pu=0, impedance_spread=0.2)
    net.line[["r_ohm_per_km", "x_ohm_per_km"]] *= own.impedance_factor[..., 0].T
    np.testing.assert_allclose(solve_draw(grid, own, False).vm[:, 0], runpp(net).res_bus.vm_pu, atol=1e-8)


def test_draws_follow_the_wide_options():
    grid = gridgnn.load_grid("case39")
    own, units = drawn(grid, 5000, **WIDE | {"merit_order": 1.0, "generator_outages": 1.0}), grid.units
    np.testing.assert_allclose([own.impedance_factor.min(), own.impedance_factor.max()], [0.8, 1.2], atol=1e-3)
    assert abs(np.corrcoef(own.impedance_factor[:, 0])[0, 1]) < 0.05
    set_points = own.dispatch.vm_pu[grid.holders]
    np.testing.assert_allclose([set_points.min(), set_points.max()], [0.98, 1.06], atol=1e-3)
    load = np.flatnonzero(units.kind == "load")[0]
    assert abs(np.corrcoef([values[load] / own.tags["load_level"] for values in own.dispatch[:2]])[0, 1]) < 0.05
    assert set((~own.contingencies.in_service(grid)[1]).sum(axis=0)) == {1, 2, 3}
    output, most = own.dispatch.p_mw[units.kind == "gen"], units.max_p_mw[units.kind == "gen", None]
    assert (output >= 0).all() and (output <= most + 1e-9).all()
    assert ((output > 1e-9) & (output < most - 1e-9)).sum(axis=0).max() == 1  # the marginal unit
    assert (output == 0).any(axis=1).all()
    left_to_slack = 1.02 * own.dispatch.p_mw[units.kind == "load"].sum(axis=0) - output.sum(axis=0)
    assert left_to_slack.min() > -1e-6 and np.median(left_to_slack) <= units.max_p_mw[units.slack][0] + 1e-6


def test_near_collapse_has_no_solution_with_a_hundredth_more():
    grid = gridgnn.load_grid("case14")
    own = towards_collapse(grid, drawn(grid, 6, outages=(0, 0), near_collapse=1.0), False, np.random.default_rng(0))
    assert own.tags["near_collapse"].all() and (own.tags["load_level"] > 2).all()
    assert np.isfinite(solve_runpp(grid, own)).all()
    assert np.isnan(solve_runpp(grid, own.scaled(grid, np.full(6, 1.0102)))).all()


def test_labels_with_reactive_limits_are_runpps_and_solve_their_own_roles():
    net = pn.case30()
    net.gen[["min_q_mvar", "max_q_mvar"]] *= 0.6
    dataset = cached(gridgnn.load_grid(net), Recipe(samples=200, enforce_q_lims=True, impedance_spread=0.1))
    train = dataset.splits["train"][:]
    assert dataset.counts["train"]["audited"] == AUDIT_SIZE
    assert (train["role"][dataset.grid.units.node[dataset.grid.units.kind == "gen"]] == 1).mean() > 0.1
    np.testing.assert_allclose(solve_newton(dataset.grid, scenarios_of(train))[0], train["vm"], atol=1e-8)
    still = drawn(dataset.grid, 1, outages=(0, 0), load_range=(1, 1), spread=0, setpoint_spread_pu=0)
    expected = runpp(net, enforce_q_lims=True).res_bus.vm_pu
    np.testing.assert_allclose(solve_draw(dataset.grid, still, True).vm[:, 0], expected, atol=1e-7)
    assert np.abs(expected - runpp(net).res_bus.vm_pu).max() > 1e-3


def test_a_load_profile_gives_the_levels_and_no_step_to_two_splits(tmp_path):
    scales = np.linspace(0.5, 1.0, 30)
    pd.DataFrame({"time": range(30), "scale": scales}).to_csv("year.csv", index=False)
    grid, recipe = gridgnn.load_grid("case9"), Recipe(samples=400, load_profile="year.csv")
    first = cached(grid, recipe)
    levels = [set(split[:]["load_level"].round(9)) for split in first.splits.values()]
    assert set.union(*levels) == set(scales.round(9)) and sum(map(len, levels)) == 30
    pd.DataFrame({"time": range(30), "scale": scales / 2}).to_csv("year.csv", index=False)
    assert cached(grid, recipe).splits["train"][:]["load_level"].max() < 0.5 + 1e-9
    (tmp_path / "year.csv").unlink()
    assert "dc" in set(gridgnn.evaluate([], data=first.folder).tables["models"].model)


def test_a_grid_whose_stored_dispatch_has_no_solution_still_gives_data():
    net = copy.deepcopy(pn.case9())
    net.gen.p_mw *= 20
    with pytest.raises(pp.LoadflowNotConverged):
        runpp(net)
    dataset = cached(gridgnn.load_grid(net), replace(Recipe(**WIDE), samples=40, test_outages=1))
    assert "has no solution" in str(dataset) and dataset.counts["train"]["audited"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--impedance_spread 1", "impedance_spread is at least 0 and below 1"),
        ("--merit_order 2", "merit_order is a share"),
        ("--near_collapse -1", "near_collapse is a share"),
        ("--setpoint_range_pu [1.1,1.0]", "setpoint_range_pu must rise"),
        ("--most_generators_out 0", "at least 1"),
        ("--load_profile nowhere.csv", "nowhere.csv"),
        ("--wide true --solver lightsim2grid", "Use the solver newton"),
    ],
)
def test_generate_refuses(arguments, cause):
    assert cause in error_of("generate", "--grid", "case9", *arguments.split())
