"""AC mismatch and branch flows, always computed in float64."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gridgnn.models import kernels
from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.nn.linalg.backend import array, has_kernels, needs_grad
from gridgnn.nn.linalg.laplacian import scatter_sum
from gridgnn.nn.linalg.operators import first_order, require_plain_autograd


class Mismatch(NamedTuple):
    """Given less computed power, [nodes, scenarios] in p.u.: P at all but slacks, Q at load nodes, else zero."""

    p: Tensor
    q: Tensor

    def size(self) -> Tensor:
        """|ΔP + jΔQ|, with a gradient at zero."""
        return (self.p.square() + self.q.square() + torch.finfo(self.p.dtype).tiny).sqrt()


class PowerEquations(NamedTuple):
    """The AC equations of a batch in real tensors: the reference implementation, which `torch.compile` compiles.

    Each last axis holds the real and the imaginary part.
    """

    edge_index: Tensor
    self_admittance: Tensor  # [nodes, scenarios, 2] the diagonal of the admittance matrix
    mutual_admittance: Tensor  # [edges, scenarios, 2]; zero at inactive edges
    injection: Tensor  # [nodes, scenarios, 2]
    is_specified: Tensor  # [nodes, scenarios, 2] where the equations fix P, and Q

    @classmethod
    def from_batch(cls, batch: GridBatch) -> PowerEquations:
        return PowerEquations(
            batch.edge_index,
            *batch.cached(_compute_active_admittances),
            torch.stack([batch.p, batch.q], dim=-1),
            torch.stack([batch.va_unknown, batch.vm_unknown], dim=-1),
        )

    def compute_mismatch(self, voltages: Voltages, per_volt: bool = False) -> Mismatch:
        other, at = self.edge_index
        vm = voltages.vm.unsqueeze(-1)
        voltage = vm * torch.stack([voltages.va.cos(), voltages.va.sin()], dim=-1)
        edge_current = _multiply(self.mutual_admittance, voltage.index_select(0, other))
        current = _multiply(self.self_admittance, voltage).index_add(0, at, edge_current)
        errors = torch.where(self.is_specified, self.injection - _multiply_conjugate(voltage, current), 0)
        return Mismatch(*((errors / vm).float() if per_volt else errors).unbind(-1))


class KernelEquations(NamedTuple):
    """The same equations as CPU kernels, which pass gradients on to the voltages alone."""

    batch: GridBatch

    def compute_mismatch(self, voltages: Voltages, per_volt: bool = False) -> Mismatch:
        if needs_grad(*voltages):
            return Mismatch(*_KernelMismatch.apply(*voltages, self.batch, per_volt))
        return _run_kernel(self.batch, voltages, per_volt)

    def take_arrays(self, scenarios: slice) -> tuple[Any, ...]:
        """Return the arguments of `kernels.mismatch` in front of the voltages, for these scenarios."""
        batch = self.batch
        columns = batch.branch_on, batch.role, batch.p, batch.q
        branch_on, *others = (np.ascontiguousarray(array(column)[:, scenarios]) for column in columns)
        return batch.cached(_kernel_admittances).take(scenarios), kernels.off_edges(branch_on), *others

    def take_adjoint(self, scenarios: slice) -> kernels.Admittances:
        return self.batch.cached(_adjoint_admittances).take(scenarios)


type Equations = PowerEquations | KernelEquations


def build_equations(batch: GridBatch) -> Equations:
    """Select the implementation of the mismatch."""
    if not torch.compiler.is_compiling() and has_kernels(batch.p) and not batch.takes_gradient():
        return KernelEquations(batch)
    return PowerEquations.from_batch(batch)


@torch.compiler.disable
def mismatch(batch: GridBatch, voltages: Voltages, per_volt: bool = False) -> Mismatch:
    """`per_volt` divides by the magnitude and rounds to float32, which is what a correction needs."""
    require_plain_autograd()
    return build_equations(batch).compute_mismatch(voltages, per_volt)


def mean_mismatch_mva(batch: GridBatch, voltages: Voltages, equations: Equations | None = None) -> Tensor:
    """[scenarios] |ΔP + jΔQ| averaged over the supplied nodes. Compiled code passes the batch's `equations`."""
    errors = mismatch(batch, voltages) if equations is None else equations.compute_mismatch(voltages)
    return errors.size().sum(0) / batch.node_mask.sum(0) * batch.tensors.base_mva


def edge_admittances(batch: GridBatch) -> tuple[Tensor, Tensor]:
    """Own and mutual, each [edges, scenarios or 1, 2]."""
    tensors = batch.tensors
    if batch.get("impedance_factor") is None:
        return tensors.own_admittance, tensors.mutual_admittance
    impedance = batch.impedance()
    ratio = _multiply_conjugate(tensors.impedance, impedance) / (impedance[..., :1] ** 2 + impedance[..., 1:] ** 2)
    series_change = _multiply(tensors.own_series_admittance, ratio) - tensors.own_series_admittance
    return tensors.own_admittance + series_change, _multiply(tensors.mutual_admittance, ratio)


def edge_flows(batch: GridBatch, voltages: Voltages) -> Tensor:
    """[edges, scenarios] complex power in p.u. that enters each branch end."""
    own, mutual = map(torch.view_as_complex, batch.cached(edge_admittances))
    other, at = batch.edge_index
    voltage = torch.complex(voltages.vm * voltages.va.cos(), voltages.vm * voltages.va.sin())
    return voltage[at] * ((own * voltage[at] + mutual * voltage[other]) * batch.edge_mask).conj()


def _compute_active_admittances(batch: GridBatch) -> tuple[Tensor, Tensor]:
    own, mutual = (admittance * batch.edge_mask.unsqueeze(-1) for admittance in batch.cached(edge_admittances))
    return scatter_sum(own, batch.edge_index[1], len(batch.p)) + batch.tensors.shunt, mutual


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    """Return the complex product."""
    (a, b), (c, d) = left.unbind(-1), right.unbind(-1)
    return torch.stack([a * c - b * d, a * d + b * c], dim=-1)


def _multiply_conjugate(left: Tensor, right: Tensor) -> Tensor:
    """Return the complex product of `left` and the conjugate of `right`."""
    (a, b), (c, d) = left.unbind(-1), right.unbind(-1)
    return torch.stack([a * c + b * d, b * c - a * d], dim=-1)


def _kernel_admittances(batch: GridBatch) -> kernels.Admittances:
    tensors = batch.tensors
    if "impedance_factor" not in batch:
        return tensors.admittances
    own, mutual = batch.cached(edge_admittances)
    changes = torch.stack([own - tensors.own_admittance, mutual - tensors.mutual_admittance], dim=1)
    return tensors.admittances._replace(changes=array(changes.transpose(2, 3) * batch.edge_mask[:, None, None]))


def _adjoint_admittances(batch: GridBatch) -> kernels.Admittances:
    changes = batch.cached(_kernel_admittances).changes
    adjoint = np.stack([changes[:, 0], np.roll(changes[:, 1], len(changes) // 2, axis=0)], axis=1)
    adjoint[:, :, 1] *= -1
    return batch.tensors.adjoint_admittances._replace(changes=adjoint)


def _kernel_inputs(batch: GridBatch, voltages: Voltages) -> tuple[Any, ...]:
    matrix = batch.cached(_kernel_admittances)
    return matrix, batch.off_edges(), *map(array, (batch.role, batch.p, batch.q, *voltages))


def _run_kernel(batch: GridBatch, voltages: Voltages, per_volt: bool) -> Mismatch:
    out = np.empty((2, *voltages.vm.shape), np.float32 if per_volt else np.float64)
    kernels.mismatch(*_kernel_inputs(batch, voltages), per_volt, out)
    return Mismatch(torch.from_numpy(out[0]), torch.from_numpy(out[1]))


class _KernelMismatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vm: Tensor, va: Tensor, batch: GridBatch, per_volt: bool) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(vm, va)
        ctx.batch, ctx.per_volt = batch, per_volt
        p, q = _run_kernel(batch, Voltages(vm, va), per_volt)
        return p, q

    @staticmethod
    @first_order
    def backward(ctx: Any, by_p: Tensor, by_q: Tensor) -> tuple[Tensor | None, ...]:
        inputs = _kernel_inputs(ctx.batch, Voltages(*ctx.saved_tensors))
        adjoint = ctx.batch.cached(_adjoint_admittances)
        incoming = array(by_p.double()), array(by_q.double())
        by_vm, by_va = kernels.mismatch_gradients(*inputs, ctx.per_volt, adjoint, *incoming)
        return torch.from_numpy(by_vm), torch.from_numpy(by_va), None, None
