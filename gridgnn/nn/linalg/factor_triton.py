"""The rounds of `RoundFactor` as Triton kernels.

A program takes a few columns through every round. Its threads share the updates of a round, and a barrier ends it.
Each round's indices are loaded during the round before, as they do not depend on its results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ELIMINATION_COLUMNS = 8
_SUBSTITUTION_COLUMNS = 32
_VALUES_PER_WARP = 128


def launch_elimination(values: Tensor, rounds: Tensor) -> None:
    """Run the factorization's `rounds` in place on `values` [rows, systems]."""
    system_count, round_size = values.shape[1], rounds.shape[2]
    with torch.cuda.device_of(values):
        eliminate_kernel[(triton.cdiv(system_count, _ELIMINATION_COLUMNS),)](
            values,
            rounds,
            len(rounds),
            system_count,
            _ELIMINATION_COLUMNS,
            round_size,
            num_warps=round_size // 4,
            enable_fp_fusion=True,
        )


def launch_substitution(
    x: Tensor, multipliers: Tensor, inverse_pivots: Tensor, forward: Tensor, backward: Tensor
) -> None:
    """Turn the right-hand side x [nodes, systems, channels] into the solution."""
    node_count, system_count, channel_count = x.shape
    round_size = forward.shape[2]
    tables = forward, len(forward), backward, len(backward)
    sizes = node_count, system_count, system_count * channel_count, channel_count, _SUBSTITUTION_COLUMNS, round_size
    with torch.cuda.device_of(x):
        substitute_kernel[(triton.cdiv(system_count * channel_count, _SUBSTITUTION_COLUMNS),)](
            x, multipliers, inverse_pivots, *tables, *sizes,
            num_warps=round_size * _SUBSTITUTION_COLUMNS // _VALUES_PER_WARP, enable_fp_fusion=True,
        )  # fmt: skip


@triton.jit
def _load_operand(rounds, index, operand, operand_count: tl.constexpr, round_size: tl.constexpr):
    return tl.load(rounds + (index * operand_count + operand) * round_size + tl.arange(0, round_size)[:, None])


@triton.jit(do_not_specialize=["round_count"])
def eliminate_kernel(values, rounds, round_count, system_count, columns: tl.constexpr, round_size: tl.constexpr):
    system = tl.program_id(0) * columns + tl.arange(0, columns)[None, :]
    stride = tl.cast(system_count, tl.int64)
    values += system
    target = _load_operand(rounds, 0, 0, 4, round_size)
    left = _load_operand(rounds, 0, 1, 4, round_size)
    right = _load_operand(rounds, 0, 2, 4, round_size)
    pivot = _load_operand(rounds, 0, 3, 4, round_size)
    index = 0
    while index < round_count:
        mask = (target >= 0) & (system < system_count)
        output = values + target * stride
        ratio = tl.load(values + right * stride, mask, 0.0) / tl.load(values + pivot * stride, mask, 1.0)
        value = tl.load(output, mask) + tl.load(values + left * stride, mask) * ratio
        index += 1
        next_index = tl.minimum(index, round_count - 1)
        target = _load_operand(rounds, next_index, 0, 4, round_size)
        left = _load_operand(rounds, next_index, 1, 4, round_size)
        right = _load_operand(rounds, next_index, 2, 4, round_size)
        pivot = _load_operand(rounds, next_index, 3, 4, round_size)
        tl.store(output, value, mask)
        tl.debug_barrier()


@triton.jit
def _run_rounds(x, multipliers, rounds, round_count, x_stride, factor_stride, column_mask, round_size: tl.constexpr):
    target = _load_operand(rounds, 0, 0, 3, round_size)
    source = _load_operand(rounds, 0, 1, 3, round_size)
    entry = _load_operand(rounds, 0, 2, 3, round_size)
    index = 0
    while index < round_count:
        mask = (target >= 0) & column_mask
        output = x + target * x_stride
        multiplier = tl.load(multipliers + entry * factor_stride, mask)
        value = tl.load(output, mask) + multiplier * tl.load(x + source * x_stride, mask)
        index += 1
        next_index = tl.minimum(index, round_count - 1)
        target = _load_operand(rounds, next_index, 0, 3, round_size)
        source = _load_operand(rounds, next_index, 1, 3, round_size)
        entry = _load_operand(rounds, next_index, 2, 3, round_size)
        tl.store(output, value, mask)
        tl.debug_barrier()


@triton.jit(do_not_specialize=["forward_count", "backward_count", "node_count"])
def substitute_kernel(
    x, multipliers, inverse_pivots, forward, forward_count, backward, backward_count, node_count, system_count,
    column_count, channel_count: tl.constexpr, columns: tl.constexpr, round_size: tl.constexpr,
):  # fmt: skip
    column = tl.program_id(0) * columns + tl.arange(0, columns)[None, :]
    column_mask = column < column_count
    x_stride, factor_stride = tl.cast(column_count, tl.int64), tl.cast(system_count, tl.int64)
    x += column
    multipliers += column // channel_count
    inverse_pivots += column // channel_count
    _run_rounds(x, multipliers, forward, forward_count, x_stride, factor_stride, column_mask, round_size)
    start = 0
    while start < node_count:
        node = start + tl.arange(0, round_size)[:, None]
        mask = (node < node_count) & column_mask
        value = tl.load(x + node * x_stride, mask) * tl.load(inverse_pivots + node * factor_stride, mask)
        tl.store(x + node * x_stride, value, mask)
        start += round_size
    tl.debug_barrier()
    _run_rounds(x, multipliers, backward, backward_count, x_stride, factor_stride, column_mask, round_size)
