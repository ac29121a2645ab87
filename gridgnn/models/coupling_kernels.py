"""`coupling.py`'s two formulas as CPU kernels, with their gradients. In torch they cost more than the blocks do."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from gridgnn.compiled import inlined, kernel_keyed_on
from gridgnn.lanes import WIDTH, as_lanes
from gridgnn.nn.fused.rows import Kernels, add_product, clear, copy_rows, exp_minus_one, flat, transposed, within
from gridgnn.nn.linalg.backend import array
from gridgnn.nn.linalg.operators import first_order

# Where each pair starts among the features, and among the head's outputs.
ERROR, OWN_STEP, MOMENTUM, VOLTAGE, LEVEL, FEEDBACK_FEATURES = 0, 2, 4, 6, 7, 8
DIRECT, OWN_GATE, LAST_GATE, HEAD_OUTPUTS = 0, 2, 4, 6
# They bring typical values near one.
MOMENTUM_GAIN, VOLTAGE_GAIN, LEVEL_GAIN, DIRECT_GAIN = 0.3, 10.0, 3.0, 3.0
LONGEST_STEP = 1.0, 0.1  # radians, and a share of the magnitude
SMALLEST_SIZE = 1e-14  # float64's rounding of a voltage is not far below

_kernel = kernel_keyed_on("models/coupling_kernels.py", "nn/fused/rows.py", "lanes.py")
single = np.float32


class CouplingConstants(NamedTuple):
    """As in `Surroundings`."""

    stiffness: Array
    along: Array
    across: Array
    supplied: Array  # [scenarios] the number of nodes


class Fused(torch.autograd.Function):
    """The first kernel returns the outputs. The second also takes their gradients, and returns the inputs'."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, constants: CouplingConstants, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        outputs = kernels.forward(constants, *map(array, inputs))
        ctx.kernels = kernels
        ctx.constants = constants
        ctx.shapes = [output.shape for output in outputs]
        return tuple(map(torch.from_numpy, outputs))

    @staticmethod
    @first_order
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        pairs = zip(gradients, ctx.shapes, strict=True)
        by_outputs = (np.zeros(shape, single) if own is None else array(own) for own, shape in pairs)
        given = *map(array, ctx.saved_tensors), *by_outputs
        return None, None, *map(torch.from_numpy, ctx.kernels.backward(ctx.constants, *given))


@_kernel
def _rows(matrix: Array) -> Array:
    return matrix.reshape(len(matrix), matrix.shape[1] // WIDTH, WIDTH)


@_kernel
def _size(constants: CouplingConstants, strain: Array) -> Array:
    total = np.zeros_like(constants.supplied)
    for i in range(len(strain)):
        for s in range(len(total)):
            total[s] += constants.stiffness[i, 0, s] * (strain[i, 0, s] ** 2 + strain[i, 1, s] ** 2)
    return np.sqrt(total / constants.supplied + single(SMALLEST_SIZE**2))


@_kernel
def _new_features(size: Array) -> Array:
    """[FEEDBACK_FEATURES, scenarios] for one node after another."""
    features = np.empty((FEEDBACK_FEATURES, len(size)), single)
    features[LEVEL] = np.tanh(single(LEVEL_GAIN) * size)
    return features


@_kernel
def _fill_features(
    constants: CouplingConstants, strain: Array, vm: Array, last: Array, scale: Array, i: int, out: Array
) -> None:
    for part in range(2):
        own, other = strain[i, part], strain[i, 1 - part]
        along, across, stiffness = constants.along[i, part], constants.across[i, part], constants.stiffness[i, 0]
        for s in range(len(scale)):
            out[ERROR + part, s] = own[s] * stiffness[s] * scale[s]
        for s in range(len(scale)):
            out[OWN_STEP + part, s] = (own[s] * along[s] + other[s] * across[s]) * scale[s]
        for s in range(len(scale)):
            momentum = single(MOMENTUM_GAIN) * last[i, part, s] * scale[s]
            out[MOMENTUM + part, s] = momentum / np.sqrt(single(1) + abs(momentum))
    for s in range(len(scale)):
        out[VOLTAGE, s] = single(VOLTAGE_GAIN) * (vm[i, s] - single(1))


@_kernel
def _observe(
    constants: CouplingConstants, weights: Array, h: Array, strain: Array, vm: Array, last: Array
) -> tuple[Array, ...]:
    size = _size(constants, strain)
    scale = single(1) / size
    features = _new_features(size)
    new = h.copy()
    own_step = np.empty_like(strain)
    for i in range(len(h)):
        _fill_features(constants, strain, vm, last, scale, i, features)
        add_product(features.T, _rows(weights[:FEEDBACK_FEATURES]), _rows(new[i]))
        for part in range(2):
            for s in range(len(size)):
                own_step[i, part, s] = features[OWN_STEP + part, s] * size[s]
    return new, own_step, size


@_kernel
def _observe_gradients(
    constants: CouplingConstants,
    weights: Array,
    h: Array,
    strain: Array,
    vm: Array,
    last: Array,
    by_h: Array,
    by_own_step: Array,
    by_given_size: Array,
) -> tuple[Array, ...]:
    size = _size(constants, strain)
    back = transposed(_rows(weights))
    scale = single(1) / size
    features = _new_features(size)
    by_size = by_given_size.copy()
    by_weights = np.zeros_like(weights)
    by_strain = np.empty_like(strain)
    by_vm, by_last = np.empty_like(vm), np.empty_like(last)
    work = np.empty((len(size), WIDTH), single)
    by_feature = np.empty_like(features)
    by_own = np.empty_like(strain[0])
    by_level = np.zeros_like(size)
    for i in range(len(h)):
        _fill_features(constants, strain, vm, last, scale, i, features)
        add_product(features, _rows(by_h[i]), _rows(by_weights[:FEEDBACK_FEATURES]))
        clear(_rows(work))
        add_product(by_h[i], back, _rows(work))
        _fill_transposed(work, by_feature)
        for s in range(len(size)):
            by_vm[i, s] = single(VOLTAGE_GAIN) * by_feature[VOLTAGE, s]
            by_level[s] += by_feature[LEVEL, s]
        for part in range(2):
            by_error, by_step = by_feature[ERROR + part], by_feature[OWN_STEP + part]
            by_momentum = by_feature[MOMENTUM + part]
            for s in range(len(size)):
                length = single(MOMENTUM_GAIN) * abs(last[i, part, s]) * scale[s]
                slope = (single(1) + single(0.5) * length) / (single(1) + length) / np.sqrt(single(1) + length)
                by_last[i, part, s] = single(MOMENTUM_GAIN) * slope * by_momentum[s] * scale[s]
            for s in range(len(size)):
                scaled = by_error[s] * features[ERROR + part, s] + by_step[s] * features[OWN_STEP + part, s]
                by_size[s] -= (scaled + by_last[i, part, s] * last[i, part, s]) * scale[s]
            for s in range(len(size)):
                by_own[part, s] = by_own_step[i, part, s] + by_step[s] * scale[s]
        for part in range(2):
            along = constants.along[i, part]
            across = constants.across[i, 1 - part]
            stiffness = constants.stiffness[i, 0]
            for s in range(len(size)):
                through_own = by_own[part, s] * along[s] + by_own[1 - part, s] * across[s]
                by_strain[i, part, s] = through_own + by_feature[ERROR + part, s] * stiffness[s] * scale[s]
    by_size += single(LEVEL_GAIN) * by_level * (single(1) - features[LEVEL] ** 2)
    by_size /= constants.supplied
    for i in range(len(h)):
        for part in range(2):
            for s in range(len(size)):
                by_strain[i, part, s] += constants.stiffness[i, 0, s] * strain[i, part, s] * scale[s] * by_size[s]
    return by_weights, by_h.copy(), by_strain, by_vm, by_last


@_kernel
def _fill_transposed(source: Array, target: Array) -> None:
    """From [scenarios, any] to as many rows as the target has, so that loops over scenarios vectorise."""
    for row in range(len(target)):
        for s in range(len(source)):
            target[row, s] = source[s, row]


@_kernel
def _fill_outputs(weights: Array, h: Array, work: Array, out: Array) -> None:
    """[HEAD_OUTPUTS, scenarios] from one node's h. The last row of the weights is the head's bias."""
    copy_rows(as_lanes(_rows(weights[-1:])), as_lanes(_rows(work)))
    add_product(h, _rows(weights[:-1]), _rows(work))
    _fill_transposed(work, out)


@inlined
def _tanh(x: float) -> float:
    grown = exp_minus_one(2.0 * within(x, 10.0))
    return grown / (2 + grown)


@_kernel
def _fill_step(out: Array, own_step: Array, last: Array, size: Array, step: Array) -> None:
    for part in range(2):
        direct, own_gate, last_gate = out[DIRECT + part], out[OWN_GATE + part], out[LAST_GATE + part]
        longest = LONGEST_STEP[part]
        for s in range(len(size)):
            gated = own_gate[s] * own_step[part, s] + last_gate[s] * last[part, s]
            step[part, s] = longest * _tanh((single(DIRECT_GAIN) * direct[s] * size[s] + gated) * (1 / longest))


@_kernel
def _propose(
    constants: CouplingConstants, weights: Array, h: Array, own_step: Array, last: Array, size: Array
) -> tuple[Array, ...]:
    work, out = np.empty((len(size), WIDTH), single), np.empty((HEAD_OUTPUTS, len(size)), single)
    step = np.empty_like(last)
    for i in range(len(h)):
        _fill_outputs(weights, h[i], work, out)
        _fill_step(out, own_step[i], last[i], size, step[i])
    return h, step


@_kernel
def _propose_gradients(
    constants: CouplingConstants,
    weights: Array,
    h: Array,
    own_step: Array,
    last: Array,
    size: Array,
    by_passed_h: Array,
    by_step: Array,
) -> tuple[Array, ...]:
    work, out = np.empty((len(size), WIDTH), single), np.empty((HEAD_OUTPUTS, len(size)), single)
    back = transposed(_rows(weights[:-1]))[:HEAD_OUTPUTS]
    step = np.empty_like(last[0])
    by_out = np.empty_like(out)
    by_back, by_weights = np.zeros_like(back), np.zeros_like(weights)
    by_h = by_passed_h.copy()
    by_own_step = np.empty_like(last)
    by_last = np.empty_like(last)
    by_size, by_bias = np.zeros_like(size), np.zeros_like(out)
    for i in range(len(h)):
        _fill_outputs(weights, h[i], work, out)
        _fill_step(out, own_step[i], last[i], size, step)
        for part in range(2):
            gradient = step[part]
            inverse = single(1 / LONGEST_STEP[part])
            for s in range(len(size)):
                gradient[s] = by_step[i, part, s] * (single(1) - (gradient[s] * inverse) ** 2)
            _fill_product(gradient, size, DIRECT_GAIN, by_out[DIRECT + part])
            _fill_product(gradient, own_step[i, part], 1.0, by_out[OWN_GATE + part])
            _fill_product(gradient, last[i, part], 1.0, by_out[LAST_GATE + part])
            _fill_product(gradient, out[OWN_GATE + part], 1.0, by_own_step[i, part])
            _fill_product(gradient, out[LAST_GATE + part], 1.0, by_last[i, part])
            for s in range(len(size)):
                by_size[s] += single(DIRECT_GAIN) * gradient[s] * out[DIRECT + part, s]
        add_product(by_out.T, back, _rows(by_h[i]))
        add_product(by_out, _rows(h[i]), by_back)
        for row in range(HEAD_OUTPUTS):
            for s in range(len(size)):
                by_bias[row, s] += by_out[row, s]
    by_weights[:-1, :HEAD_OUTPUTS] = flat(by_back).T
    by_weights[-1, :HEAD_OUTPUTS] = by_bias.sum(1)
    return by_weights, by_h, by_own_step, by_last, by_size


@inlined
def _fill_product(first: Array, second: Array, gain: float, out: Array) -> None:
    for s in range(len(out)):
        out[s] = single(gain) * first[s] * second[s]


OBSERVE, PROPOSE = Kernels(_observe, _observe_gradients), Kernels(_propose, _propose_gradients)
