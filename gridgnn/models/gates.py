"""What the refiner's GNN decides. Every gate is bounded, and neutral where the GNN says zero."""

from typing import NamedTuple

import torch
from torch import Tensor

from gridgnn.models.decoupled import Affine

BRANCH_GATES = 5
EARLIER_CORRECTIONS = 2  # that a correction may mix in
_GROUND_GATES = 2
_MISMATCH_GATES = 2
_SLOPE = 0.3  # of a gate at zero


class HalfSweepGates(NamedTuple):
    """Each [terms, nodes, scenarios or 1]."""

    on_mismatch: Tensor  # on this half's own, and on the other's
    on_terms: Tensor  # on each shift's solution, and then on the earlier corrections, the older first


class Gates(NamedTuple):
    """Every tensor ends in [nodes or branches, scenarios or 1]."""

    halves: list[HalfSweepGates]  # angles and magnitudes in turns
    first_scale: Affine  # on the angles' branch weights, before anything is known of a scenario's flows
    angle_scale: Affine  # on the same after that, by the squared angle across a branch
    magnitude_scale: Affine
    magnitude_ground: Affine  # on the diagonal, by a node's reactive injection

    @classmethod
    def of(cls, at_nodes: Tensor, at_branches: Tensor, sweeps: int, stiffness: Tensor) -> Gates:
        """From the GNN's outputs, each [gates, rows, scenarios or 1]."""
        node_gates = _bounded(at_nodes)
        ground, ground_slope = node_gates[:_GROUND_GATES]
        first, angle, magnitude, angle_slope, magnitude_slope = _bounded(at_branches)
        return cls(
            halves=[_half_sweep(own) for own in node_gates[_GROUND_GATES:].chunk(2 * sweeps)],
            first_scale=Affine(_around_one(first), torch.zeros_like(first)),
            angle_scale=Affine(_around_one(angle), -2 * angle_slope),
            magnitude_scale=Affine(_around_one(magnitude), -2 * magnitude_slope),
            magnitude_ground=Affine(0.05 * ground * stiffness, 3 * ground_slope),
        )

    @property
    def shifts(self) -> int:
        return len(self.halves[0].on_terms) - EARLIER_CORRECTIONS


def gates_per_node(sweeps: int, shifts: int) -> int:
    per_half_sweep = _MISMATCH_GATES + shifts + EARLIER_CORRECTIONS
    return _GROUND_GATES + 2 * sweeps * per_half_sweep


def _half_sweep(gates: Tensor) -> HalfSweepGates:
    """The classical method passes its own mismatch and its unshifted solution, and nothing else."""
    own_mismatch, other_mismatch, unshifted = gates[:3]
    further_terms = gates[3:]
    return HalfSweepGates(
        on_mismatch=torch.stack([_around_one(own_mismatch), other_mismatch]),
        on_terms=torch.cat([_around_one(unshifted).unsqueeze(0), further_terms / 2]),
    )


def _bounded(outputs: Tensor) -> Tensor:
    return torch.tanh(_SLOPE * outputs).contiguous()


def _around_one(gate: Tensor) -> Tensor:
    return 1 + gate / 2
