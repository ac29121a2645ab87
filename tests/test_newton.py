"""The solver on its own: hard cases, changed admittances, and answers that depend on nothing else."""

from dataclasses import replace

import numpy as np
import pandapower as pp
import pandapower.networks as pn
import pandas as pd
import pytest

import gridgnn
from gridgnn.datasets.lightsim import solve_lightsim
from gridgnn.datasets.sampling import Sampling, draw
from gridgnn.grid.scenarios import Scenarios, intact_scenario
from gridgnn.powerflow import judge, plain
from gridgnn.powerflow.plain import solve_newton
from gridgnn.powerflow.tables import Changes
from gridgnn.study import in_memory
from tests.grids import EXACT, OVERHEAD, PLAIN, assert_agrees, complex_voltages, every_element, ring, runpp

TABLES = ("summary", "vm_pu", "va_degree", "loading_percent")


@pytest.mark.parametrize("physics", [PLAIN, {}, {"slack": "distributed"}], ids=["plain", "default", "distributed"])
@pytest.mark.parametrize("name", ["case24_ieee_rts", "case300"])
def test_an_answer_depends_neither_on_its_neighbours_nor_on_the_threads(name, physics, monkeypatch):
    grid, rng = gridgnn.load_grid(name), np.random.default_rng(0)
    units = grid.units.rows(grid.generators | grid.slacks)
    members = [*zip(grid.elements.kind, grid.elements.index, strict=True), *zip(units.kind, units.index, strict=True)]
    outages = [[], *([members[m] for m in rng.choice(len(members), rng.integers(1, 4))] for _ in range(399))]
    scales = pd.Series([0.9, 1.0, 1.03, 1.5])
    whole = gridgnn.solve(grid, outages, scales, threads=1, **physics)
    assert whole.summary.status.eq("diverged").any() and whole.summary.status.ne("diverged").any()
    monkeypatch.setattr(in_memory, "_VALUES_AT_WORK", 1)
    for chosen, steps in ((rng.permutation(400), [3, 1, 2, 0]), ([0], [2]), ([17], [1]), ([5, 0, 399], [0, 2])):
        part = gridgnn.solve(grid, [outages[c] for c in chosen], scales[steps], threads=2, **physics)
        rows = [400 * step + c for step in steps for c in chosen]
        for table in TABLES:
            expected = getattr(whole, table).iloc[rows].reset_index(drop=True)
            pd.testing.assert_frame_equal(getattr(part, table), expected, check_exact=True)


@pytest.mark.parametrize("tolerance_mva", [None, 0.1, 1e6])
def test_a_small_mismatch_is_not_taken_for_a_small_error(tolerance_mva):
    """The grid's load sets the tolerance, and a feeder of a few kW hangs on it."""
    net = ring()
    pp.create_load(net, 23, 4000)
    pp.create_transformer(net, 7, medium := pp.create_bus(net, 20), "25 MVA 110/20 kV")
    buses = pp.create_buses(net, 8, 0.4)
    pp.create_transformer(net, medium, buses[0], "0.25 MVA 20/0.4 kV")
    lines = pp.create_lines(net, buses, np.roll(buses, 1), 0.2, "NAYY 4x50 SE")
    pp.create_loads(net, buses, 0.008, 0.002)
    outages = [[("line", line)] for line in lines]
    result = gridgnn.solve(net, outages, tolerance_mva=tolerance_mva, **PLAIN)
    for row, outage in enumerate(outages):
        solved = runpp(net, outage, tolerance_mva=1e-10)
        np.testing.assert_allclose(result.vm_pu.iloc[row], solved.res_bus.vm_pu, atol=1e-5, rtol=0)
        np.testing.assert_allclose(
            result.loading_percent.line.iloc[row], solved.res_line.loading_percent.fillna(0), atol=0.05
        )
        assert (result.summary.min_vm_pu[row] < 0.9) == (solved.res_bus.vm_pu.min() < 0.9)
    assert result.summary.min_vm_pu.min() < 0.9


def test_the_weak_end_of_example_multivoltage():
    result = gridgnn.solve(pn.example_multivoltage(), [[("line", 17)]], **PLAIN)
    assert result.vm_pu[54][0] == pytest.approx(0.852518, abs=1e-5)


def test_two_buses_are_solved_up_to_their_collapse_and_not_beyond():
    net = pp.create_empty_network(sn_mva=100)
    pp.create_buses(net, 2, 100)
    pp.create_ext_grid(net, 0)
    pp.create_line_from_parameters(net, 0, 1, 1, 0, 50, 0, 9)
    pp.create_load(net, 1, 50)
    distance = np.r_[np.logspace(-9, -1, 17), -np.logspace(-4, -1, 4)]  # collapse is at twice the load
    result = gridgnn.solve(net, profiles=pd.Series(2 * (1 - distance)))
    np.testing.assert_allclose(
        result.vm_pu[1][:17], np.sqrt(0.5 + 0.5 * np.sqrt(1 - (1 - distance[:17]) ** 2)), atol=1e-5, rtol=0
    )
    assert set(result.summary.status[17:]) == {"diverged"}


def test_pglib_118_is_solved_within_a_millionth_of_collapse(reference):
    """lightsim2grid finds the collapse, by bisection."""
    grid = gridgnn.load_grid(reference / "grids/pglib_opf_case118_ieee.m")
    intact, (low, high) = intact_scenario(grid), (1.0, 3.0)
    for _ in range(36):
        scaled = replace(intact, p=intact.p * (middle := (low + high) / 2), q=intact.q * middle)
        low, high = (
            (middle, high) if judge.is_solution(grid, scaled, solve_lightsim(grid, scaled))[0] else (low, middle)
        )
    result = gridgnn.solve(grid, profiles=pd.Series(low * (1 - np.logspace(-9, -6, 31))), **PLAIN)
    assert set(result.summary.status) == {"violation"} and result.summary.min_vm_pu.is_monotonic_increasing


@pytest.mark.parametrize(("name", "highest"), [("case14", 4), ("case57", 2), ("case300", 1.3), ("iceland", 1.6)])
def test_what_lightsim2grid_solves_is_solved(name, highest):
    grid = gridgnn.load_grid(name)
    sampling = Sampling((0, 5), (0.1, highest), spread=0.4, setpoint_spread_pu=0.03, generator_outages=0.3)
    scenarios = Scenarios.of(grid, *draw(grid, sampling, 2000, np.random.default_rng(0))[:2])
    ours, theirs = judge.complex_voltage(*solve_newton(grid, scenarios)), solve_lightsim(grid, scenarios)
    solved = np.flatnonzero(judge.is_solution(grid, scenarios, theirs))
    solved = solved[judge.is_on_upper_branch(grid, scenarios.take(solved), theirs[:, solved])]
    assert 1000 < len(solved) < 1900
    np.testing.assert_allclose(ours[:, solved], theirs[:, solved], atol=1e-6)
    assert judge.is_solution(grid, scenarios, ours)[np.isfinite(ours[0])].all()


def test_reactances_that_cancel_and_lines_too_short_for_float32():
    """An outage leaves a pivot of zero in the first grid."""
    resonant, stiff = ring(), ring()
    first, second = pp.create_buses(resonant, 2, 110)
    for a, b, x in ((7, first, 8), (first, second, -8), (second, 5, 8), (first, second, 30)):
        extra = pp.create_line_from_parameters(resonant, a, b, 1, 0, x, 0, 1)
    assert_agrees(gridgnn.solve(resonant, [[("line", extra)]], **EXACT), 0, runpp(resonant, [("line", extra)]))
    pp.create_line(stiff, 61, near := pp.create_bus(stiff, 110), 1e-6, OVERHEAD)
    pp.create_load(stiff, near, 5, 2)
    result = gridgnn.solve(stiff, [[("line", 3)]], **PLAIN)
    solved = runpp(stiff, [("line", 3)], tolerance_mva=1e-5).res_bus
    np.testing.assert_allclose(
        complex_voltages(result, 0), solved.vm_pu * np.exp(1j * np.radians(solved.va_degree)), atol=1e-5
    )


def test_scenarios_that_are_repeated_in_float64_leave_their_neighbours_alone():
    net = ring()
    first, second = pp.create_buses(net, 2, 110)
    for a, b, x in ((7, first, 8), (first, second, -8), (second, 5, 8), (first, second, 30)):
        extra = pp.create_line_from_parameters(net, a, b, 1, 0, x, 0, 1)
    scales = pd.Series(np.where(np.isin(np.arange(20), (2, 17)), 60, 1.0))
    result = gridgnn.solve(net, [[("line", extra)]], scales, **PLAIN)
    assert list(result.summary.status == "diverged") == list(scales == 60)


def test_a_set_point_moves_beside_a_switch_of_almost_no_impedance():
    net = ring()
    pp.create_switch(net, 100, twin := pp.create_bus(net, 110), "b", z_ohm=1e-4)
    pp.create_load(net, twin, 5, 1)
    result = gridgnn.solve(net, profiles={("gen", "vm_pu"): pd.DataFrame({4: [0.96, 1.06]})}, **PLAIN)
    net.switch["z_ohm"] = 0.0
    for row, vm_pu in enumerate((0.96, 1.06)):
        net.gen["vm_pu"] = vm_pu
        np.testing.assert_allclose(result.vm_pu.iloc[row], runpp(net).res_bus.vm_pu, atol=2e-5)


@pytest.mark.parametrize("share", [0.1, 1.0])
def test_changed_admittances_equal_a_grid_that_has_them(share, monkeypatch):
    grid, rng, count = gridgnn.load_grid(every_element()), np.random.default_rng(0), 20
    plain.setup_of(grid)  # without the changes
    scenarios = Scenarios.of(grid, *draw(grid, Sampling(), count, rng)[:2])
    is_changed = rng.random((count, len(grid.branches))) < share
    grids = []
    for own in is_changed:
        branches, noise = grid.branches, own * rng.uniform(-1, 1, (3, len(own)))
        changed = {
            "impedance": branches.impedance * (1 + 0.2 * noise[0, :, None]),
            "tap": branches.tap + 0.03 * noise[1],
        }
        grids.append(replace(grid, branches=replace(branches, **changed, shift=branches.shift + 0.02 * noise[2])))
    is_changed &= scenarios.branch_on.T
    admittances = np.stack([one.branches.admittances for one in grids])[is_changed]
    monkeypatch.setattr(plain, "changes_of", lambda *_: Changes(*is_changed.nonzero(), admittances))
    voltage = judge.complex_voltage(*solve_newton(grid, scenarios))
    for column, one in enumerate(grids):
        assert judge.is_solution(one, scenarios.take([column]), voltage[:, [column]])[0]
    assert not judge.is_solution(grid, scenarios, voltage).all()
