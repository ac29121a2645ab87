"""Any `Grid` as a pandapower network with the same equations."""

from typing import Any, NamedTuple

import numpy as np
import pandapower
from numpy import ndarray as Array

from gridgnn.grid.model import PLACEHOLDER_RATING_MVA, Grid
from gridgnn.grid.tables import Branches

_UNKNOWN_KV = 1.0


class Exported(NamedTuple):
    net: Any
    bus_of_node: Array  # its index there


def net_of(grid: Grid, branches: Branches, is_on: Array) -> Exported:
    """With these branches in place of the grid's own, and without units.

    Whole-number buses keep their index. Everything carries its label as its name.
    """
    net = pandapower.create_empty_network(grid.name, sn_mva=grid.base_mva)
    buses = grid.buses
    supplied = np.flatnonzero(grid.buses.node >= 0)
    index = buses.index if buses.index.dtype.kind == "i" and buses.index.min() >= 0 else np.arange(len(buses))
    bus_kv = np.nan_to_num(buses.kv, nan=_UNKNOWN_KV)
    names = buses.index if buses.index.dtype.kind == "U" else buses.name
    pandapower.create_buses(net, len(buses), bus_kv, index, names.tolist(), in_service=buses.in_service)
    bus_of_node, kv = np.full(len(grid.nodes), -1), np.full(len(grid.nodes), _UNKNOWN_KV)
    bus_of_node[buses.node[supplied]], kv[buses.node[supplied]] = index[supplied], bus_kv[supplied]
    if len(inner := np.flatnonzero(bus_of_node < 0)):
        bus_of_node[inner] = pandapower.create_buses(net, len(inner), _UNKNOWN_KV, name="inner node")
    for bus in supplied[bus_of_node[buses.node[supplied]] != index[supplied]]:
        pandapower.create_switch(net, index[bus], bus_of_node[buses.node[bus]], "b")
    _add_branches(net, grid, branches, is_on, bus_of_node, kv)
    return Exported(net, bus_of_node)


def add_shunts(net: Any, buses: Array, admittance: Array, name: str) -> None:
    if (is_there := admittance != 0).any():
        power = admittance[is_there].conj() * net.sn_mva
        kv = net.bus.vn_kv[buses[is_there]].to_numpy()
        pandapower.create_shunts(net, buses[is_there], power.imag, power.real, kv, name=name)


def _add_branches(net: Any, grid: Grid, branches: Branches, is_on: Array, bus_of_node: Array, kv: Array) -> None:
    """Lines where they can be, and transformers with their charging as shunts. Ties become switches."""
    names = np.append(grid.elements.labels, "")[branches.element]
    ends, end_kv, z = bus_of_node[branches.ends], kv[branches.ends], branches.impedance[:, 0]
    is_even = branches.impedance[:, 0] == branches.impedance[:, 1]
    is_plain = (branches.tap == 1) & (branches.shift == 0) & (branches.charging[:, 0] == branches.charging[:, 1])
    is_line = is_even & is_plain & (end_kv[:, 0] == end_kv[:, 1]) & ~branches.is_tie
    rating_mva = np.nan_to_num(branches.rating.min(axis=1) * grid.base_mva, posinf=PLACEHOLDER_RATING_MVA)
    for row in np.flatnonzero(branches.is_tie):
        pandapower.create_switch(net, *ends[row], "b", closed=bool(is_on[row]), name=names[row])
    if len(rows := np.flatnonzero(is_line)):
        ohm = end_kv[rows, 0] ** 2 / grid.base_mva
        siemens = 2 * branches.charging[rows, 0] / ohm
        lines = {"r_ohm_per_km": z[rows].real * ohm, "x_ohm_per_km": z[rows].imag * ohm}
        lines |= {"c_nf_per_km": siemens.imag / (2e-9 * np.pi * net.f_hz), "g_us_per_km": siemens.real * 1e6}
        lines |= {"max_i_ka": rating_mva[rows] / np.sqrt(3) / end_kv[rows, 0], "in_service": is_on[rows]}
        pandapower.create_lines_from_parameters(net, *ends[rows].T, 1.0, **lines, name=names[rows])
    if len(rows := np.flatnonzero(is_even & ~is_line & ~branches.is_tie)):
        percent = 100 * z[rows] * rating_mva[rows] / grid.base_mva
        trafos = {"vn_hv_kv": end_kv[rows, 0] * branches.tap[rows], "vn_lv_kv": end_kv[rows, 1]}
        trafos |= {"vkr_percent": percent.real, "vk_percent": np.copysign(np.abs(percent), percent.imag)}
        trafos |= {"shift_degree": np.degrees(branches.shift[rows]), "in_service": is_on[rows], "name": names[rows]}
        pandapower.create_transformers_from_parameters(
            net, *ends[rows].T, rating_mva[rows], **trafos, pfe_kw=0.0, i0_percent=0.0
        )
    if len(rows := np.flatnonzero(~is_even)):
        forth, back = (-1 / branches.mutual_admittance[rows]).T
        sides = {"rft_pu": forth.real, "xft_pu": forth.imag, "rtf_pu": back.real, "xtf_pu": back.imag}
        pandapower.create_impedances(net, *ends[rows].T, **sides, sn_mva=grid.base_mva, in_service=is_on[rows])
    in_series = np.where(is_even[:, None], branches.own_series_admittance, -branches.mutual_admittance)
    needs_shunts = is_on & ~is_line & (branches.charging.any(axis=1) | ~is_even)
    charging = (branches.own_admittance - in_series) * needs_shunts[:, None]
    add_shunts(net, ends.ravel(), charging.ravel(), "charging")
