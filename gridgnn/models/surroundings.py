"""What a model may know of a scenario without any solution: its own branches, injections and roles.

A *pair* is [nodes, 2, scenarios]: the angle and the relative magnitude, or P and Q.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gridgnn.grid.topology import PV, SLACK
from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.models.coupling_kernels import LONGEST_STEP
from gridgnn.models.power import Equations, KernelEquations, build_equations
from gridgnn.nn.linalg.laplacian import scatter_sum
from gridgnn.nn.linalg.resolvent import Resolvent
from gridgnn.nn.linalg.rounds import RoundSchedule
from gridgnn.nn.linalg.schedule import Schedule

NODE_FEATURES, EDGE_FEATURES = 9, 4
HIGHEST_WEIGHT = 12.0  # times the typical admittance: on a grid with short lines, a branch's *excess* is the rest


class Surroundings(NamedTuple):
    """Admittances are relative to the scenario's typical one, their geometric mean, so that all is free of units.

    The networks see the grid without the excess. That is solved exactly, as the least difference between the
    steps at a short line's two ends would drive a flow larger than the grid's load.
    """

    equations: Equations
    node_count: Tensor  # [scenarios] the supplied nodes
    max_step: Tensor  # [2, 1] `LONGEST_STEP`
    nodes: Tensor  # [nodes, scenarios, NODE_FEATURES]
    edges: Tensor  # [edges, scenarios, EDGE_FEATURES]
    edge_weight: Tensor  # [edges, scenarios]
    typical: Tensor  # [scenarios]
    stiffness: Tensor  # [nodes, 1, scenarios] the sum of the weights at each node
    per_stiffness: Tensor  # one over that, in p.u.
    free: Tensor  # a pair: 1 at the unknowns
    along: Tensor  # this pair and the next turn powers into voltages, by the angle of a node's admittances
    across: Tensor
    excess: Resolvent | None

    @classmethod
    def of(cls, batch: GridBatch, schedule: Schedule | RoundSchedule | None = None) -> Surroundings:
        """`schedule` is the grid's `edge_schedule`, which compiled code passes as rounds."""
        tensors = batch.tensors
        other, at = batch.edge_index
        on = batch.edge_mask

        def at_nodes(values: Tensor) -> Tensor:
            return scatter_sum(values, at, len(batch.p))

        r, x = batch.impedance().float().unbind(-1)
        inverse = torch.rsqrt(r * r + x * x)
        typical = ((inverse.log() * on).sum(0) / on.sum(0).clamp_min(1)).exp()
        admittance = inverse * on / typical
        weight = admittance.clamp_max(HIGHEST_WEIGHT) if tensors.has_short_lines else admittance
        stiffness = torch.where((total := at_nodes(weight)) > 0, total, 1)
        whole = at_nodes(admittance).clamp_min(1e-20)
        resistive, inductive = at_nodes(admittance * r * inverse) / whole, at_nodes(admittance * x * inverse) / whole
        per_stiffness = 1 / (stiffness * typical)
        nodes = [
            (batch.role == PV).float(),
            (batch.role == SLACK).float(),
            10 * (batch.vm_set.float() - 1) * batch.vm_held,
            10 * batch.p.float() * per_stiffness * batch.va_unknown,
            10 * batch.q.float() * per_stiffness * batch.vm_unknown,
            3 * resistive,
            30 * (at_nodes(tensors.charging.float() * on) + tensors.shunt[..., 1].float()) * per_stiffness,
            at_nodes(on.float()).clamp_min(1).log(),
            0.5 * stiffness.log(),
        ]
        edges = 3 * r * inverse * on, (x < 0) * on.float(), 2 * weight / stiffness[at], 2 * weight / stiffness[other]
        is_free = torch.stack([batch.va_unknown, batch.vm_unknown], dim=1)
        excess = None
        if tensors.has_short_lines:
            half_excess = (admittance - weight)[: len(batch.branch_on)].repeat(2, 2) / 2  # on both directions
            system = half_excess, stiffness.repeat(1, 2), is_free.flatten(1)
            excess = Resolvent.factored(schedule or tensors.edge_schedule, batch.edge_index, *system)
        equations = build_equations(batch)
        if isinstance(equations, KernelEquations):  # the CPU kernels read one scenario after another
            edge_features = torch.stack([feature.T for feature in edges], dim=-1).transpose(0, 1)
        else:
            edge_features = torch.stack(edges, dim=-1)
        return Surroundings(
            equations=equations,
            node_count=batch.node_mask.sum(0).clamp_min(1).float(),
            max_step=torch.stack([typical.new_full((1,), length) for length in LONGEST_STEP]),
            nodes=torch.stack(nodes, dim=1).asinh().transpose(1, 2),
            edges=edge_features,
            edge_weight=weight,
            typical=typical,
            stiffness=stiffness.unsqueeze(1),
            per_stiffness=per_stiffness.unsqueeze(1),
            free=is_free.float(),
            along=torch.stack([torch.where(batch.vm_unknown, inductive, 1), inductive], dim=1) * is_free,
            across=torch.stack([-resistive, resistive], dim=1) * batch.vm_unknown.unsqueeze(1),
            excess=excess,
        )

    def strain(self, voltages: Voltages) -> tuple[Tensor, Tensor | None]:
        """Two pairs: the mismatch per stiffness that a short line's ends share, and the step that relieves it."""
        error = torch.stack(self.equations.compute_mismatch(voltages, per_volt=True), dim=1)
        if self.excess is None:
            return error * self.per_stiffness, None
        own = self._through_excess(error / self.typical)
        shared = self.shared(own)
        return shared, self.as_step(own - shared)

    def as_step(self, strain: Tensor) -> Tensor:
        """The step that would end a node's strain if its neighbours kept their voltages."""
        return torch.addcmul(strain * self.along, strain.flip(1), self.across)

    def shared(self, pair: Tensor) -> Tensor:
        """Nearly equal at the ends of each short line, and zero where a value is given."""
        return pair * self.free if self.excess is None else self._through_excess(self.stiffness * pair)

    def _through_excess(self, pair: Tensor) -> Tensor:
        assert self.excess is not None
        return self.excess(pair.flatten(1).unsqueeze(1)).reshape(pair.shape)
