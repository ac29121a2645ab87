"""Awkward networks, and pandapower's own answers for them."""

import copy

import numpy as np
import pandapower as pp
import pandapower.networks as pn
import torch

import gridgnn
from gridgnn.datasets.labels import Labeller
from gridgnn.datasets.sampling import Sampling
from gridgnn.models.batch import GridBatch
from gridgnn.models.grid_tensors import tensors_of

OVERHEAD = "149-AL1/24-ST1A 110.0"
PLAIN = {"enforce_q_lims": False, "slack": "single"}
EXACT = PLAIN | {"tolerance_mva": 1e-6}


def ring():
    """Six buses with shuffled, gapped indices: a ring with a parallel pair, a generator, and a spur."""
    net = pp.create_empty_network(sn_mva=10)
    for index in (40, 7, 23, 100, 5, 61):
        pp.create_bus(net, 110, index=index, name=f"B{index}", min_vm_pu=0.95, max_vm_pu=1.05)
    pp.create_ext_grid(net, 23, vm_pu=1.02, va_degree=12, max_p_mw=60)
    pp.create_gen(net, 100, 25, vm_pu=1.01, index=4, name="Hill", min_q_mvar=-4, max_q_mvar=6)
    routes = {9: (23, 7), 3: (7, 40), 12: (40, 100), 0: (100, 5), 30: (5, 23), 31: (5, 23), 8: (40, 61)}
    for index, (a, b) in routes.items():
        pp.create_line(net, a, b, 15 + index, OVERHEAD, index=index, name=f"{a}-{b}")
    for index, bus, p_mw in ((2, 7, 30), (11, 40, 25), (6, 5, 20), (1, 61, 8)):
        pp.create_load(net, bus, p_mw, p_mw / 4, index=index)
    return net


def every_element():
    net = ring()
    net.load.loc[2, "scaling"], net.gen.loc[4, "scaling"] = 0.7, 0.9
    net.line.loc[3, ["parallel", "df"]] = 2, 0.8
    pp.create_line(net, 7, 100, 40, OVERHEAD, in_service=False)
    pp.create_load(net, 7, 99, in_service=False)
    pp.create_load(net, pp.create_bus(net, 110, in_service=False), 5)
    pp.create_storage(net, 40, 3, 10, q_mvar=1)
    pp.create_sgen(net, 61, 4, q_mvar=-1, scaling=0.5)
    pp.create_motor(net, 5, 2, 0.85, efficiency_percent=90)
    pp.create_shunt(net, 7, -3, p_mw=0.1)
    pp.create_ward(net, 40, 1, 0.5, 0.4, 0.2)
    pp.create_xward(net, 61, 1, 0.5, 0.4, 0.2, 2, 40, 1.0)
    pp.create_dcline(net, 7, 5, 6, 1.5, 0.1, 1.0, 1.015)
    pp.create_impedance(net, 7, 100, 0.02, 0.2, 100, rtf_pu=0.03, xtf_pu=0.25)
    return net


def switches_and_transformers():
    net = ring()
    twin, medium, low, far = (pp.create_bus(net, kv) for kv in (110, 20, 10, 20))
    pp.create_switch(net, 7, twin, "b")
    pp.create_switch(net, 23, 31, "l", closed=False)
    pp.create_transformer3w(net, twin, medium, low, "63/25/38 MVA 110/20/10 kV", tap_pos=2)
    for tap in (-2, 1):  # these shift the phase by 150°
        pp.create_transformer(net, 5, far, "25 MVA 110/20 kV", tap_pos=tap, df=0.9)
    behind = pp.create_bus(net, 20)
    pp.create_switch(net, far, behind, "b", z_ohm=0.1)
    for bus in (medium, low, behind):
        pp.create_load(net, bus, 4, 1)
    return net


def several_slacks():
    net = ring()
    pp.create_ext_grid(net, 61, vm_pu=1.0, va_degree=9)
    a, b = pp.create_bus(net, 110), pp.create_bus(net, 110)  # a feeder of its own, fed by a generator
    pp.create_gen(net, a, 0, slack=True)
    pp.create_line(net, a, b, 10, OVERHEAD)
    pp.create_load(net, b, 5, 1)
    return net


def odd_branches():
    net = ring()
    middle = pp.create_bus(net, 110)
    pp.create_line(net, 7, middle, 60, OVERHEAD)
    pp.create_line_from_parameters(net, middle, 100, 1, 0.01, -8, 0, 0.5)  # a series capacitor
    pp.create_gen(net, 100, 5, vm_pu=1.01, min_q_mvar=-1, max_q_mvar=1)
    pp.create_gen(net, 40, 5, vm_pu=1.05, in_service=False)
    return net


def double_busbar():
    """The ring, with two of its buses as several that switches join. A generator stands on each side of a coupler."""
    net = ring()
    for index in (200, 201, 202, 203):
        pp.create_bus(net, 110, index=index)
    for a, b in ((100, 200), (200, 201), (7, 202), (202, 203), (203, 7)):
        pp.create_switch(net, a, b, "b")
    net.line.loc[0, "from_bus"], net.line.loc[3, "from_bus"], net.load.loc[2, "bus"] = 201, 203, 202
    pp.create_gen(net, 201, 8, vm_pu=1.01, min_q_mvar=-3, max_q_mvar=20)
    return net


def power_options():
    net = switches_and_transformers()
    pp.set_user_pf_options(net, trafo_model="pi", trafo_loading="power")
    return net


AWKWARD = [ring, every_element, switches_and_transformers, several_slacks, odd_branches, power_options, pn.case14]


def runpp(net, outage=(), **options):
    """A solved copy, by pandapower's own Newton."""
    net = copy.deepcopy(net)
    for kind, index in outage:
        net[kind].loc[index, "in_service"] = False
        if kind == "bus":  # runpp would let a DC line's other end go on
            net.dcline["in_service"] &= (net.dcline.from_bus != index) & (net.dcline.to_bus != index)
    pp.runpp(net, lightsim2grid=False, numba=False, max_iteration=30, **options)
    return net


def complex_voltages(result, row):
    return result.vm_pu.iloc[row] * np.exp(1j * np.radians(result.va_degree.iloc[row]))


def assert_agrees(result, row, solved):
    assert list(result.vm_pu.columns) == list(solved.bus.index)
    ours = complex_voltages(result, row)
    theirs = (solved.res_bus.vm_pu * np.exp(1j * np.radians(solved.res_bus.va_degree))).loc[solved.bus.index]
    np.testing.assert_allclose(ours.to_numpy(), theirs.to_numpy(), atol=1e-6, rtol=0)
    for kind in set(result.loading_percent.columns.get_level_values(0)) - {"impedance"}:
        rated = result.loading_percent.iloc[row][kind].dropna()
        np.testing.assert_allclose(rated, solved[f"res_{kind}"].loading_percent[rated.index].fillna(0), atol=2e-3)


def labelled_batch(grid, count, seed=0, **sampling):
    grid = gridgnn.load_grid(grid)
    labeller = Labeller(grid, "fresh", Sampling(**sampling | {"with_held_out": True}), seed, threads=1, audits=False)
    return GridBatch.of(tensors_of(grid), labeller.attempt(count))


def shaken(model, size=0.1):
    """A model whose heads, which start at zero, do something."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += size * torch.randn_like(parameter)
    return model
