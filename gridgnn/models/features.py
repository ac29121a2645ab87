"""The networks' inputs. All are free of units, so that one model reads any grid."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gridgnn.caching import derived
from gridgnn.grid.scenarios import intact_scenario
from gridgnn.grid.topology import PV, SLACK
from gridgnn.models.accuracy import wrapped
from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.models.decoupled import ANGLE, DecoupledSystems, decoupled
from gridgnn.models.grid_tensors import GridTensors
from gridgnn.models.power import edge_flows, mismatch
from gridgnn.nn.linalg.laplacian import across, scatter_sum

BASE_FEATURES, SCENARIO_FEATURES, EDGE_FEATURES = 10, 8, 9


@dataclass(frozen=True, eq=False)
class BaseCase:
    batch: GridBatch  # the one intact scenario
    nodes: Tensor  # [nodes, 1, BASE_FEATURES]
    edges: Tensor  # [edges, EDGE_FEATURES]
    edge_weight: Tensor  # [edges, 1] |1/x| over its median
    typical_weight: Tensor  # that median


@derived
@torch.inference_mode(False)
@torch.no_grad()
def base_features(tensors: GridTensors) -> BaseCase:
    """What the solved base case says of each node and edge. The factors bring typical values near one."""
    branches = tensors.grid.branches
    constants = decoupled(tensors)
    other, at = tensors.edge_index
    batch = GridBatch.of(tensors, intact_scenario(tensors.grid).columns())

    def both_ends(values: Tensor, sign: int = 1) -> Tensor:
        return torch.cat([values, sign * values]).float()

    def per_stiffness(values: Tensor) -> Tensor:
        return scatter_sum(values.float(), at, len(vm)) / stiffness

    vm = tensors.base_vm.float()
    stiffness = constants.stiffness.clamp_min(1e-12)
    weight = both_ends(constants.weight[ANGLE].abs())
    z = branches.impedance[:, :1]
    resistive = both_ends(tensors.tensor(z.real / np.abs(z)))
    angle = both_ends(wrapped(across(tensors.ends, tensors.base_va) - tensors.shift), sign=-1)
    flow = edge_flows(batch, Voltages(tensors.base_vm, tensors.base_va))
    loss_gradient = per_stiffness(2 * resistive * weight * angle) * stiffness
    marginal_loss = DecoupledSystems(batch).resolvent(ANGLE)(loss_gradient.unsqueeze(1))[:, 0]
    nodes = [
        (batch.role == PV).float(),
        (batch.role == SLACK).float(),
        10 * (vm - 1),
        20 * per_stiffness(flow.real),
        20 * per_stiffness(flow.imag),
        3 * per_stiffness(resistive * weight),
        -30 * tensors.shunt[..., 1].float() / stiffness,
        scatter_sum(torch.ones_like(weight), at, len(vm)).clamp_min(1).log(),
        0.5 * (stiffness / stiffness.median()).log(),
        10 * marginal_loss,
    ]
    edges = [
        3 * resistive,
        both_ends(constants.weight[ANGLE].sign().clamp_max(0)),
        2 * weight / stiffness[at],
        2 * weight / stiffness[other],
        10 * angle,
        10 * angle.abs(),
        30 * (vm[at] - vm[other]),
        20 * both_ends(tensors.tensor(np.log(np.abs(branches.tap))[:, None]), sign=-1),
        30 * tensors.charging.float() / weight,
    ]
    node_features, edge_features = (torch.cat(columns, 1).nan_to_num(0, 0, 0).asinh() for columns in (nodes, edges))
    return BaseCase(batch, node_features.unsqueeze(1), edge_features, weight / weight.median(), weight.median())


def scenario_features(batch: GridBatch, start: Voltages) -> tuple[Tensor, Tensor]:
    """[nodes, scenarios, SCENARIO_FEATURES], and the size [scenarios] in radians that the mismatch was divided by."""
    base = base_features(batch.tensors)
    stiffness = decoupled(batch.tensors).stiffness.clamp_min(1e-12)
    error = torch.stack(mismatch(batch, start, per_volt=True), dim=-1) / base.typical_weight
    size = error.square().sum((0, 2)).sqrt().clamp_min(1e-9)
    error = 3 * error / size.unsqueeze(-1)
    lost = scatter_sum(base.edge_weight * ~batch.edge_mask, batch.edge_index[1], len(error))
    others = [
        (batch.role != base.batch.role).float(),
        2 * lost * base.typical_weight / stiffness,
        10 * (start.vm - batch.tensors.base_vm).float(),
        (10 * size).asinh().expand_as(lost),
    ]
    local_error = (2 * error * (base.typical_weight / stiffness).unsqueeze(-1)).asinh()
    return torch.cat([error, local_error, torch.stack(others, dim=-1)], dim=-1), size
