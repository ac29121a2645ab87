"""The two Laplacians of the fast-decoupled (XB) power flow."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gridgnn.caching import derived
from gridgnn.grid.tables import LEAST_REACTANCE
from gridgnn.models import kernels
from gridgnn.models.accuracy import wrapped
from gridgnn.models.batch import GridBatch
from gridgnn.models.grid_tensors import GridTensors
from gridgnn.nn.linalg.backend import array, can_fuse, has_kernels, needs_grad
from gridgnn.nn.linalg.laplacian import across, degree, scatter_sum
from gridgnn.nn.linalg.resolvent import Resolvent

MAGNITUDE, ANGLE = 0, 1  # in the order of `Voltages`
LEAST_SCALE = 0.2


class Affine(NamedTuple):
    """constant + slope·x, each [rows, scenarios or 1]."""

    constant: Tensor
    slope: Tensor


@dataclass(frozen=True, eq=False)
class Decoupled:
    """Magnitudes: the susceptance matrix, grounded at every held node. Angles: weights 1/x, grounded at slacks."""

    weight: tuple[Tensor, Tensor]  # each [branches, scenarios or 1]
    stiffness: Tensor  # [nodes, …] the sum of |1/x| at each node
    edge_ground: Tensor  # [edges, …] what charging and taps add to the susceptance matrix at each branch end
    node_ground: Tensor  # [nodes, …] their sum in the intact grid, with the shunts

    @classmethod
    def of(cls, tensors: GridTensors, impedance: Tensor) -> Decoupled:
        """From the series impedances [edges, scenarios or 1, 2]."""
        nodes = len(tensors.flat_va)
        tap = tensors.tap
        z = torch.view_as_complex(impedance[: len(tap)])
        least = LEAST_REACTANCE * z.abs()
        x = torch.where(z.imag.abs() < least, least, z.imag)
        susceptance = x / (z.real**2 + x**2)
        from_charging, to_charging = tensors.charging.chunk(2)
        own = torch.cat([(susceptance - from_charging) / tap**2, susceptance - to_charging])
        angle_weight, edge_ground = (1 / x).float(), (own - (susceptance / tap).repeat(2, 1)).float()
        return cls(
            weight=((susceptance / tap).float(), angle_weight),
            stiffness=degree(tensors.ends, angle_weight.abs(), nodes),
            edge_ground=edge_ground,
            node_ground=scatter_sum(edge_ground, tensors.edge_index[1], nodes) - tensors.shunt[..., 1].float(),
        )


@derived
@torch.inference_mode(False)
def decoupled(tensors: GridTensors) -> Decoupled:
    """At the grid's stored impedances."""
    return Decoupled.of(tensors, tensors.impedance)


def _at_own_impedances(batch: GridBatch) -> Decoupled:
    return Decoupled.of(batch.tensors, batch.impedance()) if "impedance_factor" in batch else decoupled(batch.tensors)


class DecoupledSystems:
    """Both systems for the scenarios of one batch."""

    def __init__(self, batch: GridBatch) -> None:
        self.batch, self.tensors = batch, batch.tensors
        self.constants = batch.cached(_at_own_impedances)
        self.free = batch.unknowns()
        self._squared_angles: Tensor | None = None

    def see_angles(self, va: Tensor) -> None:
        """From now on, the slope of a scale applies to the squared angle across its branch."""
        tensors, on = self.tensors, self.batch.branch_on
        va = va if self.batch.takes_gradient() else va.detach()  # training does without this gradient
        if has_kernels(va) and not needs_grad(va):
            squares = kernels.squared_angles(array(tensors.ends), array(tensors.shift), array(on), array(va))
            self._squared_angles = torch.from_numpy(squares)
        else:
            self._squared_angles = wrapped(across(tensors.ends, va) - tensors.shift).square().float()

    def resolvent(self, part: int, scale: Affine | None = None, ground: Affine | None = None) -> Resolvent:
        """One system, factored. `scale` multiplies its branch weights. `ground`, affine in Q, adds to its diagonal."""
        stored = self.constants.weight[part]
        weight = self._weights(stored, scale or Affine(torch.ones_like(stored), torch.zeros_like(stored)))
        zero = torch.zeros_like(self.constants.node_ground)
        ground = ground or Affine(zero, zero)
        diagonal = self._grounds(ground) if part == MAGNITUDE else ground.constant
        return Resolvent.factored(self.tensors.schedule, self.tensors.ends, weight, diagonal, self.free[part])

    def _weights(self, weight: Tensor, scale: Affine) -> Tensor:
        on, squares = self.batch.branch_on, self._squared_angles
        if squares is None:
            return weight * scale.constant * on.view(torch.uint8).float()
        if can_fuse(weight, *scale) and not needs_grad(squares):
            return torch.from_numpy(
                kernels.branch_weights(*map(array, (weight, *scale, squares)), LEAST_SCALE, array(on))
            )
        return torch.where(on, weight * torch.addcmul(*scale, squares).clamp_min(LEAST_SCALE), 0)

    def _grounds(self, ground: Affine) -> Tensor:
        batch = self.batch
        edge_ground = self.constants.edge_ground
        at = self.tensors.edge_index[1]
        intact = self.constants.node_ground + ground.constant
        if can_fuse(edge_ground, *ground) and not needs_grad(batch.q):
            return torch.from_numpy(
                kernels.node_grounds(*map(array, (intact, ground.slope, batch.q, edge_ground, at)), batch.off_edges())
            )
        return torch.addcmul(intact, ground.slope, batch.q.float()) - scatter_sum(
            edge_ground * ~batch.edge_mask, at, len(intact)
        )
