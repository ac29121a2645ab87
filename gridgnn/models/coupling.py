"""What joins a block to the voltages: the mismatch goes in before it, and a step comes out after it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gridgnn.lanes import WIDTH
from gridgnn.models import coupling_kernels as kernels
from gridgnn.models.coupling_kernels import (
    DIRECT_GAIN,
    LEVEL_GAIN,
    MOMENTUM_GAIN,
    SMALLEST_SIZE,
    VOLTAGE_GAIN,
)
from gridgnn.models.surroundings import Surroundings
from gridgnn.nn.fused.rows import can_fuse_rows
from gridgnn.nn.linalg.backend import array, needs_grad
from gridgnn.nn.linear import apply_linear


class Coupling(NamedTuple):
    """The strain and the steps are pairs, as in `Surroundings`, and the size has one value per scenario.

    A node's *own step* is the one that would end its strain if its neighbours kept their voltages.
    h passes through `propose`, so that its kernel adds h's two gradients: in torch that would wake other threads.
    """

    observe: Callable[..., tuple[Tensor, Tensor, Tensor]]  # h, strain, vm, last step → h, own step, size
    propose: Callable[..., tuple[Tensor, Tensor]]  # h, own step, last step, size → h, a step within LONGEST_STEP
    kernel_weights: tuple[Tensor, Tensor] | None = None  # of those two, if they are kernels


def couplings(
    around: Surroundings, embeddings: nn.ModuleList, heads: nn.ModuleList, is_compiled: bool
) -> list[Coupling]:
    constants = around.stiffness, around.along, around.across, around.node_count
    pairs: list[tuple[nn.Linear, nn.Linear]] = list(zip(embeddings, heads, strict=True))  # type: ignore[arg-type]
    if not is_compiled and can_fuse_rows(pairs[0][1].weight) and not needs_grad(*constants):
        as_arrays = kernels.CouplingConstants(*map(array, constants))
        return [_fused(as_arrays, embed, head) for embed, head in pairs]
    return [Coupling(partial(_observe, around, embed), partial(_propose, around, head)) for embed, head in pairs]


def _observe(
    around: Surroundings, embed: nn.Linear, h: Tensor, strain: Tensor, vm: Tensor, last_step: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Divided by their size, small errors look as large ones do."""
    error = strain * around.stiffness
    own_step = around.as_step(strain)
    size = ((error * strain).sum(1).sum(0) / around.node_count + SMALLEST_SIZE**2).sqrt()
    size = size.expand_as(vm).unsqueeze(1)  # so that its gradient is one reduction over the nodes, for all its uses
    scale = 1 / size
    momentum = last_step * (MOMENTUM_GAIN * scale)
    softened = momentum * torch.rsqrt(1 + momentum.abs())
    voltage = VOLTAGE_GAIN * (vm.unsqueeze(1) - 1)
    features = error * scale, own_step * scale, softened, voltage, (LEVEL_GAIN * size).tanh()
    return h + apply_linear(embed, torch.cat(features, dim=1).transpose(1, 2)), own_step, size


def _propose(
    around: Surroundings, head: nn.Linear, h: Tensor, own_step: Tensor, last_step: Tensor, size: Tensor
) -> tuple[Tensor, Tensor]:
    direct, own_gate, last_gate = apply_linear(head, h).float().transpose(1, 2).contiguous().chunk(3, dim=1)
    step = torch.addcmul(torch.addcmul(direct * (DIRECT_GAIN * size), own_gate, own_step), last_gate, last_step)
    return h, around.max_step * (step / around.max_step).tanh()


def _fused(constants: kernels.CouplingConstants, embed: nn.Linear, head: nn.Linear) -> Coupling:
    embedding = nn.functional.pad(embed.weight.T, (0, 0, 0, WIDTH - embed.in_features))  # [WIDTH, channels]
    read_out = torch.cat([head.weight.T, head.bias.unsqueeze(0)])
    read_out = nn.functional.pad(read_out, (0, WIDTH - head.out_features))  # [channels + 1, WIDTH]
    return Coupling(
        partial(kernels.Fused.apply, kernels.OBSERVE, constants, embedding),
        partial(kernels.Fused.apply, kernels.PROPOSE, constants, read_out),
        (embedding, read_out),
    )
