"""Values and verdicts on random networks, against `runpp` under the same options.

GRIDGNN_NETWORKS=2000 draws that many.
"""

import os

import numpy as np
import pandapower as pp
import pytest

import gridgnn
from tests.grids import PLAIN, complex_voltages, runpp
from tests.random_grids import awkward_network

PHYSICS = [
    (PLAIN, {}),
    (PLAIN, {}),
    (PLAIN | {"enforce_q_lims": True}, {"enforce_q_lims": True}),
    (PLAIN | {"slack": "distributed"}, {"distributed_slack": True}),
]
ROUNDING = 1e-9  # p.u. that a voltage may be beyond its limit
RATED = ("line", "trafo", "trafo3w", "switch")


def reference(net, outage, options):
    """None where pandapower has no answer to compare with."""
    try:
        solved = runpp(net, outage, tolerance_mva=1e-8 / net.sn_mva, **options)
    except pp.LoadflowNotConverged, NotImplementedError, ValueError:  # a distributed slack needs one real island
        return None
    if (solved.res_bus.va_degree.dropna() == 0).all():  # only slacks are left, and pandapower drops their angles
        return None
    if options.get("enforce_q_lims"):  # pandapower never lets a generator hold its voltage again
        gen = solved.gen[solved.gen.in_service]
        result = solved.res_gen.loc[gen.index]
        is_stuck = (result.vm_pu > gen.vm_pu + 1e-9) & (result.q_mvar > 0)
        if (is_stuck | (result.vm_pu < gen.vm_pu - 1e-9) & (result.q_mvar < 0)).any():
            return None
    across = ((solved.res_line.va_from_degree - solved.res_line.va_to_degree + 180) % 360 - 180).abs().max()
    is_operable = solved.res_bus.vm_pu.min() > 0.45 and not across > 90  # runpp also lands on other branches
    return solved if is_operable else None


def place_limits_near(net, solved, rng):
    """On either side of the true values, and closer to them than the error that an answer may have."""

    def offsets(count, finest, coarsest):
        return rng.choice([-1, 1], count) * 10 ** rng.uniform(finest, coarsest, count)

    vm = solved.res_bus.vm_pu.fillna(1.0)
    is_near = rng.random(len(vm)) < 0.15
    net.bus["min_vm_pu"] = np.where(is_near, vm + offsets(len(vm), -7, -4), 0.2)
    net.bus["max_vm_pu"] = np.where(is_near[::-1], vm + offsets(len(vm), -7, -4), 1.9)
    for kind in ("line", "trafo", "trafo3w"):
        loading = solved[f"res_{kind}"].loading_percent.fillna(0)
        is_near = (rng.random(len(loading)) < 0.15) & (loading > 1)
        net[kind]["max_loading_percent"] = np.where(is_near, loading + offsets(len(loading), -4, -1), 1e4)


def true_violations(net, solved):
    vm = solved.res_bus.vm_pu
    found = {("undervoltage", f"bus {bus}") for bus in vm.index[vm < net.bus.min_vm_pu - ROUNDING]}
    found |= {("overvoltage", f"bus {bus}") for bus in vm.index[vm > net.bus.max_vm_pu + ROUNDING]}
    for kind in RATED:
        loading = solved[f"res_{kind}"].loading_percent
        found |= {
            ("overload", f"{kind} {i}") for i in loading.index[loading > net[kind].get("max_loading_percent", 100)]
        }
    return found


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRIDGNN_NETWORKS", 40))))
def test_values_and_verdicts(seed):
    rng = np.random.default_rng(seed)
    ours, theirs = PHYSICS[seed % len(PHYSICS)]
    net = awkward_network(rng)
    while reference(net, [], {}) is None or (intact := reference(net, [], theirs)) is None:
        net = awkward_network(rng)
    failable = [(kind, index) for kind in ("line", "trafo", "impedance", "gen", "sgen") for index in net[kind].index]
    outages = [[], *([failable[place] for place in rng.choice(len(failable), size, False)] for size in (1, 1, 1, 2, 3))]
    references = [intact, *(reference(net, outage, theirs) for outage in outages[1:])]
    place_limits_near(net, references[rng.integers(3)] or intact, rng)
    result = gridgnn.solve(net, outages, tolerance_mva=rng.choice([None, None, 1e3, 1e-4]), **ours)
    for row, solved in enumerate(references):
        if solved is None:
            continue
        exact = solved.res_bus.vm_pu * np.exp(1j * np.radians(solved.res_bus.va_degree))
        np.testing.assert_allclose(complex_voltages(result, row), exact, atol=1e-5, rtol=0)
        loadings = result.loading_percent.iloc[row].dropna()
        expected = [np.nan_to_num(solved[f"res_{kind}"].loading_percent[index]) for kind, index in loadings.index]
        np.testing.assert_allclose(loadings, expected, atol=0.05, rtol=0)
        found, true = result.violations[result.violations.scenario == row], true_violations(net, solved)
        assert set(zip(found.violation, found.element, strict=True)) == true
        assert result.summary.status[row] == "slack_lost" or (result.summary.status[row] == "violation") == bool(true)
