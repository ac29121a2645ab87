"""How far voltages are from their labels. Only unknowns on supplied nodes count, and NaN stays NaN."""

import torch
from torch import Tensor

from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.models.power import Equations, edge_flows, mean_mismatch_mva

QUANTITIES = ("vm_error_pu", "va_error_degree", "flow_error_mva", "mismatch_mva")
DEGREES_PER_PU = 500  # the loss weighs 1e-3 p.u. as half a degree


def wrapped(angle: Tensor) -> Tensor:
    """The same angle between -π and π."""
    turns = torch.div(angle.detach() + torch.pi, 2 * torch.pi, rounding_mode="floor")  # `round` would wake threads
    return angle - 2 * torch.pi * turns


def node_errors(batch: GridBatch, voltages: Voltages) -> tuple[Tensor, Tensor]:
    """[nodes, scenarios] in p.u. and in degrees; zero where the value is given."""
    errors = voltages.vm - batch.vm, wrapped(voltages.va - batch.va).rad2deg()
    vm, va = (torch.where(unknown, error, 0).abs() for unknown, error in zip(batch.unknowns(), errors, strict=True))
    return vm, va


def voltage_errors(batch: GridBatch, voltages: Voltages) -> tuple[Tensor, Tensor]:
    """[scenarios] the means of `node_errors`."""
    pairs = zip(batch.unknowns(), node_errors(batch, voltages), strict=True)
    vm, va = (error.sum(0) / unknown.sum(0).clamp_min(1) for unknown, error in pairs)
    return vm, va


def compute_supervised_error(
    batch: GridBatch, voltages: Voltages, mismatch_weight: float, equations: Equations | None = None
) -> Tensor:
    """Return [scenarios] the angle error in degrees, plus the weighted magnitude error and mismatch."""
    vm_pu, va_degree = voltage_errors(batch, voltages)
    error = va_degree + DEGREES_PER_PU * vm_pu
    return error + mismatch_weight * mean_mismatch_mva(batch, voltages, equations) if mismatch_weight else error


def scenario_errors(batch: GridBatch, voltages: Voltages) -> Tensor:
    """[quantities, scenarios] in the order of `QUANTITIES`."""
    flow = (edge_flows(batch, voltages) - edge_flows(batch, batch.labels())).abs()
    flow_mva = flow.sum(0) / batch.edge_mask.sum(0).clamp_min(1) * batch.tensors.base_mva
    return torch.stack([*voltage_errors(batch, voltages), flow_mva, mean_mismatch_mva(batch, voltages)])
