"""Scenarios as ordinary PyG graphs, and the AC mismatch on those. docs/own_models.md describes their fields."""

from copy import copy
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor
from torch_geometric.data import Batch, Data

from gridgnn.caching import derived
from gridgnn.errors import ModelError, require
from gridgnn.grid.topology import PQ, PV, SLACK
from gridgnn.models import graph_kernels
from gridgnn.models.accuracy import wrapped
from gridgnn.models.batch import GridBatch
from gridgnn.models.graph_kernels import GAIN, Fields
from gridgnn.models.grid_tensors import GridTensors
from gridgnn.models.power import edge_admittances
from gridgnn.nn.linalg.backend import array, has_kernels
from gridgnn.nn.linalg.laplacian import scatter_sum

NODE_FEATURES = ("is_load", "is_generator", "is_slack", "p", "q", "vm_start", "va_start", "g_shunt", "b_shunt")
EDGE_FEATURES = ("g_mutual", "b_mutual", "g_own", "b_own")
_EMPTY_BATCH = Batch()  # a copy takes a tenth of the time of a new one


class Layout(NamedTuple):
    """The active graphs of a batch as one graph, scenario after scenario."""

    nodes: tuple[Tensor, Tensor]  # each active node's own number, and its scenario
    edges: tuple[Tensor, Tensor]
    edge_index: Tensor

    @classmethod
    def of(cls, batch: GridBatch) -> Layout:
        node_scenario, node = batch.node_mask.T.nonzero().T
        edge_scenario, edge = batch.edge_mask.T.nonzero().T
        place = batch.node_mask.T.flatten().cumsum(0) - 1
        edge_index = place[batch.edge_index[:, edge] + edge_scenario * batch.num_nodes]
        return cls((node, node_scenario), (edge, edge_scenario), edge_index)


@torch.compiler.disable
def as_graphs(batch: GridBatch) -> Batch:
    """What PyG's loader makes of the same scenarios of a `PowerFlowDataset`, without `y`."""
    fields = _fields(batch)
    graphs = copy(_EMPTY_BATCH)
    own = fields.of_each_graph()
    nodes = fields.node_starts
    edges = fields.edge_starts
    slices = dict.fromkeys(own, nodes) | dict.fromkeys(("edge_index", "edge_attr"), edges)
    slices |= dict.fromkeys(("ybus_index", "ybus"), nodes + edges)
    offsets = dict.fromkeys(own) | dict.fromkeys(("edge_index", "ybus_index"), nodes)
    # As `Batch.from_data_list` leaves it. Setting the attributes one by one would take as long as the kernel.
    vars(graphs.stores[0]).update(
        _mapping=own | {"batch": fields.batch, "ptr": nodes},
        _num_graphs=len(nodes) - 1,
        _slice_dict=slices,
        _inc_dict=offsets,
    )
    return graphs


def as_labelled_graphs(batch: GridBatch) -> list[Data]:
    graphs = as_graphs(batch)
    start = batch.flat_start().va
    va = start + wrapped(batch.va - start)  # behind phase shifts, a label can lie a whole turn from the start
    labels = torch.stack([batch.vm, va], dim=-1)[graphs.n_id, graphs.batch].float()
    pairs = zip(graphs.to_data_list(), labels.split(graphs.ptr.diff().tolist()), strict=True)
    return [graph.update({"y": y}) for graph, y in pairs]


def _fields(batch: GridBatch) -> Fields:
    given = batch.to_dict()
    if not has_kernels(given["p"]) or batch.takes_gradient():
        return _plain_fields(batch)
    factor = array(given["impedance_factor"]) if "impedance_factor" in given else None
    va = batch.flat_start().va if "va_set" in given else given["tensors"].flat_va
    columns = map(array, (given["role"], given["p"], given["q"], given["vm_set"], va, given["branch_on"]))
    return Fields(*map(torch.from_numpy, graph_kernels.fields(tuple(_constants(given["tensors"])), *columns, factor)))


@derived
def _constants(tensors: GridTensors) -> graph_kernels.Constants:
    grid, stored = tensors.grid, tensors.admittances
    impedance, own_series = grid.branches.impedance.T.ravel(), grid.branches.own_series_admittance.T.ravel()

    def parts(*rows: Array) -> Array:
        return np.stack([part for row in rows for part in (row.real, row.imag)])

    return graph_kernels.Constants(
        edge_index=stored.edge_index.astype(np.uint32),
        admittance=parts(stored.mutual, stored.own),
        impedance=parts(impedance),
        turn=parts(stored.mutual * impedance),
        charging=parts(stored.own - own_series),
        share=(own_series * impedance).real.copy(),
        shunt=parts(grid.nodes.shunt).T.copy(),
        typical=float(np.exp(-np.log(np.abs(impedance)).mean())),
        base_mva=float(grid.base_mva),
    )


def _plain_fields(batch: GridBatch) -> Fields:
    layout = Layout.of(batch)
    constants = _constants(batch.tensors)
    node, scenario = layout.nodes

    def at_nodes(*columns: Tensor) -> Tensor:
        return torch.stack([column[layout.nodes] for column in columns], dim=1)

    role, start = at_nodes(batch.role), at_nodes(*batch.flat_start())
    unknown = at_nodes(*batch.unknowns())
    power = at_nodes(batch.p, batch.q) * unknown.flip(1)
    shunt = batch.tensors.shunt[node, 0]
    own, mutual = (y.expand(*batch.edge_mask.shape, 2)[layout.edges] for y in edge_admittances(batch))
    roles = [role == PQ, role == PV, role == SLACK]
    scale = GAIN / constants.typical
    x = torch.cat([*roles, scale * power, GAIN * (start[:, :1] - 1), start[:, 1:], scale * shunt], dim=1)
    diagonal = shunt + scatter_sum(own, layout.edge_index[1], len(node))
    loops = torch.arange(len(node), device=node.device).expand(2, -1)
    by_scenario = torch.cat([layout.edges[1], scenario]).argsort(stable=True)
    return Fields(
        x=x.float(),
        edge_index=layout.edge_index,
        edge_attr=(torch.cat([mutual, own], dim=1) / constants.typical).float(),
        start=start.float(),
        unknown=unknown,
        n_id=node,
        power=power * constants.base_mva,
        ybus_index=torch.cat([layout.edge_index.flip(0), loops], dim=1)[:, by_scenario],
        ybus=torch.cat([mutual, diagonal])[by_scenario] * constants.base_mva,
        batch=scenario,
        node_starts=_starts(batch.node_mask),
        edge_starts=_starts(batch.edge_mask),
    )


def _starts(mask: Tensor) -> Tensor:
    return torch.nn.functional.pad(mask.sum(0).cumsum(0), (1, 0))


def check_answer(answer: object, nodes: int, author: str) -> None:
    if not (isinstance(answer, Tensor) and answer.shape == (nodes, 2) and answer.is_floating_point()):
        found = f"{list(answer.shape)} of {answer.dtype}" if isinstance(answer, Tensor) else type(answer).__name__
        raise ModelError(
            f"{author} must be a float tensor of [nodes, 2], here [{nodes}, 2], with vm_pu and va in radians as in y. "
            f"It is {found}."
        )


def power_mismatch(voltages: Tensor, data: Data) -> Tensor:
    """[nodes, 2] given less computed MW and Mvar, in float64, and zero where the power is not given.

    Args:
        voltages: [nodes, 2], as y. Known values replace what it says for them.
        data: A graph of a `PowerFlowDataset`, or a batch of those.
    """
    is_ours = isinstance(data, Data) and "ybus" in data
    require(is_ours, "The mismatch takes voltages, and then a graph or a batch of PowerFlowDataset.")
    check_answer(voltages, len(data.start), "voltages")
    vm, va = torch.where(data.unknown, voltages.double(), data.start).unbind(1)
    voltage = torch.complex(vm * va.cos(), vm * va.sin())
    row, column = data.ybus_index
    by_entry = torch.view_as_real(torch.view_as_complex(data.ybus) * voltage[column])
    current = torch.view_as_complex(scatter_sum(by_entry, row, len(voltage)))
    return (data.power - torch.view_as_real(voltage * current.conj())) * data.unknown.flip(1)


def mismatch_loss(voltages: Tensor, data: Data) -> Tensor:
    """The mean over graphs of `mismatch_mva`, as reports have it: |ΔP + jΔQ| averaged over each graph's nodes.

    Args:
        voltages: [nodes, 2], as y. Known values replace what it says for them.
        data: A graph of a `PowerFlowDataset`, or a batch of those.
    """
    size = torch.view_as_complex(power_mismatch(voltages, data).contiguous()).abs()
    if data.batch is None:
        return size.mean()
    return (size / data.ptr.diff()[data.batch]).sum() / data.num_graphs
