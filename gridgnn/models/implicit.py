"""The gradients of the power flow itself, by the implicit function theorem: one solve with its Jacobian."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import splu
from torch import Tensor

from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.models.graphs import as_graphs
from gridgnn.models.power import mismatch
from gridgnn.nn.linalg.operators import first_order
from gridgnn.powerflow.judge import jacobian


def with_implicit_gradients(batch: GridBatch, answer: Voltages, is_solved: Tensor) -> Voltages:
    """The same values. In the scenarios that `is_solved` marks, they move with the batch as a solution does."""
    start = batch.flat_start()
    found = Voltages(*map(torch.detach, answer))
    fixed = Voltages(found.vm.where(batch.vm_unknown, start.vm), found.va.where(batch.va_unknown, start.va))
    fixed = fixed.where(is_solved, Voltages(*map(torch.detach, start)))
    va_step, vm_step = _NewtonStep.apply(torch.stack(mismatch(batch, fixed)), batch, fixed, is_solved)
    vm_change, va_change = (values - values.detach() for values in fixed)
    return Voltages(answer.vm + (vm_change + fixed.vm.detach() * vm_step), answer.va + (va_change + va_step))


class _NewtonStep(torch.autograd.Function):
    """Zeros, with the gradient of J⁻¹·mismatch. Both are [angle or relative magnitude, nodes, scenarios]."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, batch: GridBatch, voltages: Voltages, is_solved: Tensor) -> Tensor:
        graphs = as_graphs(batch)
        ctx.places = node, scenario = graphs.n_id, graphs.batch
        ctx.unknown = (graphs.unknown.flip(1).T & is_solved[scenario]).flatten().cpu().numpy()
        ctx.voltage = torch.polar(*voltages)[node, scenario].cpu().numpy()
        entries = torch.view_as_complex(graphs.ybus).cpu().numpy() / batch.tensors.grid.base_mva
        ctx.ybus = sparse.csc_array((entries, tuple(graphs.ybus_index.cpu().numpy())), (len(node), len(node)))
        return torch.zeros_like(left)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        node, scenario = ctx.places
        unknown = ctx.unknown
        if not hasattr(ctx, "factor"):  # a whole Jacobian of the answer comes back here once per row
            ctx.factor = splu(jacobian(ctx.ybus, ctx.voltage)[unknown][:, unknown].tocsc())
        adjoint = np.zeros(len(unknown))
        adjoint[unknown] = ctx.factor.solve(gradient[:, node, scenario].flatten().cpu().numpy()[unknown], trans="T")
        by_mismatch = torch.zeros_like(gradient)
        by_mismatch[:, node, scenario] = torch.from_numpy(adjoint).view(2, -1).to(gradient.device)
        return by_mismatch, None, None, None
