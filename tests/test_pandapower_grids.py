"""Whatever pandapower can hold is solved as `runpp` solves it, or refused by name."""

import copy

import numpy as np
import pandapower as pp
import pandapower.networks as pn
import pytest
from pandapower.toolbox import nets_equal

import gridgnn
from gridgnn.datasets.labels import Labeller
from gridgnn.datasets.sampling import Sampling
from gridgnn.errors import GridError
from gridgnn.formats.loading import named_net, net_makers
from tests.grids import AWKWARD, EXACT, OVERHEAD, PLAIN, assert_agrees, every_element, ring, runpp


@pytest.mark.parametrize("make", AWKWARD)
def test_every_single_outage_agrees_with_runpp(make):
    net = make()
    outages = [
        [],
        *(
            [(kind, index)]
            for kind in ("line", "trafo", "trafo3w", "impedance", "gen", "sgen")
            for index in net[kind].index
        ),
    ]
    result = gridgnn.solve(net, outages, **EXACT)
    for row, outage in enumerate(outages):
        assert_agrees(result, row, runpp(net, outage))
    assert (result.summary.max_mismatch_mva <= 1e-6).all()


@pytest.mark.parametrize("make", AWKWARD)
@pytest.mark.parametrize("solver", ["newton", "lightsim2grid"])
def test_labels_agree_with_runpp(make, solver):
    grid, sampling = gridgnn.load_grid(make()), Sampling(generator_outages=0.3)
    ours, theirs = (Labeller(grid, "x", sampling, solver=one).attempt(12) for one in (solver, "runpp"))
    np.testing.assert_allclose(
        ours["vm"] * np.exp(1j * ours["va"]), theirs["vm"] * np.exp(1j * theirs["va"]), atol=1e-7
    )
    assert ours["vm"].shape[1] >= 6


@pytest.mark.parametrize("name", sorted(net_makers()))
def test_every_named_network_agrees_or_is_refused_for_a_cause(name):
    try:
        result = gridgnn.solve(net := named_net(name), **EXACT)
    except GridError as error:
        causes = ("does not return a network", "not supported", "has no", "No reference bus")
        assert any(cause in str(error) for cause in causes), error
        return
    if result.summary.status[0] == "diverged":
        with pytest.raises(pp.LoadflowNotConverged):
            runpp(net)
    else:
        assert_agrees(result, 0, runpp(net))


def test_random_networks_are_seeded():
    first, second = (named_net("create_kerber_dorfnetz").line for _ in range(2))
    assert first.equals(second)


def test_the_users_network_is_left_as_it_was():
    net = every_element()
    before = copy.deepcopy(net)
    gridgnn.solve(net, "n-1")
    assert nets_equal(net, before)


def test_case118_has_its_parallel_circuits_bridges_and_reference_angle():
    result = gridgnn.solve("case118", "n-1-branches", **PLAIN)
    assert len(result.summary) == 173 + 13
    assert result.vm_pu.isna().any(axis=1).sum() == 9
    np.testing.assert_allclose(result.va_degree[68], 30)
    assert result.loading_percent.isna().all().all()  # its 9,900 MVA are placeholders
    assert set(result.summary.status) == {"unrated", "islanded", "violation"}


def test_a_three_winding_transformer_is_one_outage():
    net = pn.example_multivoltage()
    summary = gridgnn.solve(net, "n-1-branches").summary
    assert summary.contingency.str.startswith("trafo3w").sum() == 1
    assert len(summary) == sum(net[kind].in_service.sum() for kind in ("line", "trafo", "trafo3w", "impedance"))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda net: pp.create_load(net, 7, 1, const_z_p_percent=50), "voltage-dependent"),
        (lambda net: pp.create_svc(net, 7, 1, -10, 1.0, 90), "svc"),
        (lambda net: pp.create_tcsc(net, 7, 5, 1, -10, 1, 140), "tcsc"),
        (lambda net: pp.set_user_pf_options(net, enforce_q_lims=True), "enforce_q_lims"),
        (lambda net: pp.set_user_pf_options(net, distributed_slack=True), "distributed_slack"),
        (
            lambda net: pp.set_user_pf_options(net, pf_options_nminus1={"trafo_model": "pi"}),
            "trafo_model under pf_options_nminus1",
        ),
        (
            lambda net: pp.create_line_from_parameters(net, 7, 5, 1, 1, 1, 0, -1, index=77),
            "line 77 has a negative max_i_ka",
        ),
        (lambda net: pp.create_gen(net, 7, 1, min_q_mvar=2, max_q_mvar=1, index=8), "gen 8 has a min_q_mvar above"),
        (lambda net: pp.create_gen(net, 7, 1, reactive_capability_curve=True, index=8), "no whole curve for gen 8"),
        (lambda net: net.ext_grid.drop(0, inplace=True), "reference bus"),
        (
            lambda net: pp.create_line_from_parameters(net, 7, 5, 1, 0, 0, 0, 1, index=77),
            "line 77 has an impedance of zero",
        ),
        (lambda net: pp.create_load(net, 7, np.nan, index=50), "load 50"),
        (lambda net: net.line.rename(index={31: 30}, inplace=True), "line 30 twice"),
        (lambda net: pp.create_line(net, 7, 5, 1, OVERHEAD, df=0, index=77), "line 77 has a derating factor"),
        (lambda net: net.ext_grid.__setitem__("vm_pu", np.inf), "has no voltage set-point"),
        (lambda net: net.line.__setitem__("parallel", -1), "has parallel -1, which is impossible"),
        (lambda net: pp.create_shunt(net, 7, np.nan, index=4), "shunt 4 has q_mvar nan"),
        (lambda net: net.load.__setitem__("bus", 999), "has bus 999, and the grid has no such bus"),
        (lambda net: net.bus.__setitem__("min_vm_pu", "0,95"), "has min_vm_pu '0,95', which is not a number"),
        (lambda net: net.load.rename(index=str, inplace=True), "the index of load"),
    ],
)
def test_what_cannot_be_solved_is_refused_by_name(spoil, cause):
    spoil(net := ring())
    with pytest.raises(GridError, match=cause):
        gridgnn.solve(net)
