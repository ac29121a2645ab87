"""Untrained methods behind the same interface as the trained models."""

import re

import torch
from numpy import ndarray as Array

from gridgnn.errors import require
from gridgnn.grid.topology import SLACK
from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.models.decoupled import ANGLE, Affine, DecoupledSystems
from gridgnn.models.implicit import with_implicit_gradients
from gridgnn.models.interface import PowerFlowModel
from gridgnn.models.refiner import DEFAULT_SWEEPS
from gridgnn.models.sweeps import fast_decoupled
from gridgnn.nn.linalg.laplacian import across, scatter_sum
from gridgnn.powerflow.plain import solve_newton
from gridgnn.powerflow.stepping import newton_steps

MAX_NEWTON_STEPS = 100


class DCPowerFlow(PowerFlowModel):
    """Linear and lossless, with every magnitude at 1 p.u. or at its set-point."""

    @torch.compiler.disable
    def forward(self, batch: GridBatch) -> Voltages:
        tensors = batch.tensors
        per_tap = (1 / tensors.tap).float()
        resolvent = DecoupledSystems(batch).resolvent(ANGLE, Affine(per_tap, torch.zeros_like(per_tap)))
        va = torch.where(batch.role == SLACK, batch.flat_start().va, 0)
        for _ in range(2):  # the second pass removes the float32 solve's rounding
            flow = resolvent.weight * (across(tensors.ends, va) - tensors.shift)
            leaving = scatter_sum(torch.cat([flow, -flow]), batch.edge_index[1], len(va))
            va = va + resolvent((batch.p - tensors.shunt[..., 0] - leaving).float().unsqueeze(1)).squeeze(1)
        return batch.start(torch.ones_like(tensors.flat_va), va)


class NoOutage(PowerFlowModel):
    """Newton's solution of the intact grid at each scenario's injections: what ignoring the outage costs."""

    @torch.compiler.disable
    def forward(self, batch: GridBatch) -> Voltages:
        tensors = batch.tensors
        intact = batch.without_outages()
        solution = solve_newton(tensors.grid, intact.scenarios())
        return batch.start(*_as_answer(intact, *solution))


class Newton(PowerFlowModel):
    """So many full steps of Newton's method from the flat start, in the solver's lanes on the CPU."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        require(1 <= steps <= MAX_NEWTON_STEPS, f"newton-N takes 1 to {MAX_NEWTON_STEPS} steps, not {steps}.")
        self.steps = steps

    @torch.compiler.disable
    def forward(self, batch: GridBatch) -> Voltages:
        vm, va = (values.detach().cpu().numpy() for values in batch.flat_start())
        return _as_answer(batch, *newton_steps(batch.tensors.grid, batch.scenarios(), vm, va, self.steps))


def _as_answer(batch: GridBatch, vm: Array, va: Array) -> Voltages:
    """Of the solver, which autograd cannot follow."""
    answer = Voltages(*(torch.as_tensor(values, device=batch.tensors.device) for values in (vm, va)))
    if not batch.takes_gradient():
        return answer
    return with_implicit_gradients(batch, answer, ((answer.vm + answer.va).isfinite() | ~batch.node_mask).all(0))


class FastDecoupled(PowerFlowModel):
    """The XB method from the solved base case: the refiner without its gates."""

    def __init__(self, sweeps: int = DEFAULT_SWEEPS) -> None:
        super().__init__()
        self.sweeps = sweeps

    @torch.compiler.disable
    def forward(self, batch: GridBatch, sweeps: int | None = None, start: Voltages | None = None) -> Voltages:
        return fast_decoupled(batch, sweeps or self.sweeps, start)


BASELINES: dict[str, type[PowerFlowModel]] = {"dc": DCPowerFlow, "no-outage": NoOutage, "fast-decoupled": FastDecoupled}


def baseline(name: object) -> PowerFlowModel | None:
    """One of `BASELINES`, or `newton-N`. None for any other name."""
    if not isinstance(name, str):
        return None
    if steps := re.fullmatch(r"newton-(\d+)", name):
        return Newton(int(steps[1])).eval()
    return BASELINES[name]().eval() if name in BASELINES else None
