"""A whole pass on the CPU as one autograd function. `run_block` is the definition.

The scenarios are split into tiles, and threads take whole tiles through every block. Between two kernels a thread
runs only a few NumPy calls, so the threads rarely wait for the GIL.
"""

from collections.abc import Callable
from functools import cached_property, partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from gridgnn.models import kernels
from gridgnn.models.batch import Voltages
from gridgnn.models.coupling import Coupling
from gridgnn.models.coupling_kernels import OBSERVE, PROPOSE, CouplingConstants
from gridgnn.models.guard import PassState
from gridgnn.models.power import KernelEquations
from gridgnn.models.surroundings import Surroundings
from gridgnn.nn.active_graph import BoundLayer
from gridgnn.nn.fused.rows import FusedStep, as_rows
from gridgnn.nn.layer import RecordedStep
from gridgnn.nn.linalg.backend import array, needs_grad
from gridgnn.nn.linalg.operators import first_order
from gridgnn.nn.linalg.threads import shares_of, side_by_side

_TILE_ROWS = 4_000  # nodes times scenarios, whose states stay in the cache
_MIN_TILE_SCENARIOS = 16  # the kernels vectorize over scenarios


class BlockWeights(NamedTuple):
    """One block's, as arrays. Their gradients have the same form."""

    embedding: Array
    layer: Array
    factors: Array  # [scenarios, any]
    head: Array


class _Activations(NamedTuple):
    """What the backward pass needs of one block."""

    vm: Array
    va: Array
    observed: tuple[Array, ...]  # the inputs of OBSERVE
    layer_input: Array
    proposed: tuple[Array, ...]  # the inputs of PROPOSE
    step: Array


class _Tile:
    """The blocks on a range of scenarios. A state is (h, vm, va, last step)."""

    def __init__(self, features: Surroundings, layers: list[FusedStep], scenarios: slice) -> None:
        assert isinstance(features.equations, KernelEquations)
        self.scenarios, self.equations = scenarios, features.equations
        self.mismatch_inputs = features.equations.take_arrays(scenarios)
        constants = features.stiffness, features.along, features.across, features.node_count
        self.constants = CouplingConstants(*map(self.take, constants))
        self.residual_scale, self.free = self.take(features.per_stiffness), self.take(features.free)
        self.layers = [(layer.kernels, layer.tables.take(scenarios)) for layer in layers]

    @cached_property
    def adjoint(self) -> kernels.Admittances:
        return self.equations.take_adjoint(self.scenarios)

    def take(self, tensor: Tensor) -> Array:
        """Return this tile of a tensor whose last axis is the scenarios."""
        return np.ascontiguousarray(array(tensor)[..., self.scenarios])

    @np.errstate(all="ignore")
    def run_forward(
        self, blocks: list[BlockWeights], state: list[Array], step_scale: Array, tape: list[_Activations] | None
    ) -> tuple[Array, ...]:
        """Return vm, va and the last step after all blocks, and append their activations to `tape`."""
        h, vm, va, last_step = state
        for weights, (layer, tables) in zip(blocks, self.layers, strict=True):
            mismatch = np.empty((2, *vm.shape), np.float32)
            kernels.mismatch(*self.mismatch_inputs, vm, va, True, mismatch)
            residual = np.multiply(mismatch.transpose(1, 0, 2), self.residual_scale, order="C")
            observed = h, residual, vm.astype(np.float32), last_step
            layer_input, jacobi_step, norm = OBSERVE.forward(self.constants, weights.embedding, *observed)
            h = np.empty_like(layer_input)
            layer_arguments = as_rows(layer_input), as_rows(weights.layer), weights.factors[self.scenarios]
            layer.forward((0, h.shape[1]), tables, *layer_arguments, as_rows(h))
            proposed = h, jacobi_step, last_step, norm
            last_step = PROPOSE.forward(self.constants, weights.head, *proposed)[1] * step_scale
            if tape is not None:
                tape.append(_Activations(vm, va, observed, layer_input, proposed, last_step))
            vm, va = vm + vm * last_step[:, 1], va + last_step[:, 0]
        return vm, va, last_step

    @np.errstate(all="ignore")
    def run_backward(
        self, blocks: list[BlockWeights], gradients: list[Array], step_scale: Array, tape: list[_Activations]
    ) -> tuple[list[Array], list[BlockWeights]]:
        """Return the gradients with respect to the first state and the weights, given those of the last state."""
        grad_vm, grad_va, grad_step = gradients
        grad_h = np.zeros_like(tape[0].layer_input)
        grad_blocks = []
        for weights, (layer, tables), saved in reversed(list(zip(blocks, self.layers, tape, strict=True))):
            grad_step = (grad_step + np.stack([grad_va, grad_vm * saved.vm], 1, dtype=np.float32)) * step_scale
            grad_vm = grad_vm + grad_vm * saved.step[:, 1]
            grad_head, grad_h, grad_jacobi_step, grad_step, grad_norm = PROPOSE.backward(
                self.constants, weights.head, *saved.proposed, grad_h, grad_step
            )
            factors = weights.factors[self.scenarios]
            grad_input, grad_layer = np.empty_like(grad_h), np.zeros_like(weights.layer)
            grad_factors = np.zeros_like(weights.factors)
            layer.backward(
                (0, len(factors)), tables, as_rows(saved.layer_input), as_rows(weights.layer), factors,
                as_rows(grad_h), as_rows(grad_input), as_rows(grad_layer), grad_factors[self.scenarios],
            )  # fmt: skip
            grad_embedding, grad_h, grad_residual, grad_vm_feature, grad_momentum = OBSERVE.backward(
                self.constants, weights.embedding, *saved.observed, grad_input, grad_jacobi_step, grad_norm
            )
            grad_mismatch = (grad_residual * self.residual_scale).transpose(1, 0, 2).astype(np.float64, order="C")
            grad_vm_mismatch, grad_va_mismatch = kernels.mismatch_gradients(
                *self.mismatch_inputs, saved.vm, saved.va, True, self.adjoint, *grad_mismatch
            )
            grad_vm = grad_vm + grad_vm_mismatch + grad_vm_feature
            grad_va = grad_va + grad_va_mismatch
            grad_step = grad_step + grad_momentum
            grad_blocks.append(BlockWeights(grad_embedding, grad_layer, grad_factors, grad_head))
        return [grad_h, grad_vm, grad_va, grad_step], grad_blocks[::-1]


class FusedPass:
    """The blocks of a model on one batch."""

    def __init__(self, features: Surroundings, layers: list[FusedStep], weights: list[Tensor]) -> None:
        """`weights` are those of `BlockWeights`, block after block."""
        self.weights = weights
        arrays = [array(weight) for weight in weights]
        field_count = len(BlockWeights._fields)
        self.blocks = [
            BlockWeights(*arrays[start : start + field_count]) for start in range(0, len(arrays), field_count)
        ]
        node_count, _, scenario_count = features.free.shape
        tile_size = max(_TILE_ROWS // node_count, _MIN_TILE_SCENARIOS)
        value_count = node_count * scenario_count * layers[0].weights.shape[1] * len(layers)
        self._thread_tiles = []
        for start, stop in shares_of(scenario_count, value_count):
            bounds = np.linspace(start, stop, -(-(stop - start) // tile_size) + 1).astype(int)
            self._thread_tiles.append([_Tile(features, layers, slice(*pair)) for pair in pairwise(bounds)])

    def run(self, embedding: Tensor, state: PassState, step_scale: Tensor | None) -> PassState:
        inputs = embedding, *state.voltages, state.last_step, *self.weights
        vm, va, last_step = _PassFunction.apply(self, step_scale, needs_grad(*inputs), *inputs)
        return PassState(Voltages(vm, va), last_step)

    def map_tiles[Result](self, function: Callable[[_Tile], Result]) -> list[Result]:
        """Return the results of `function` for every tile, in the order of the scenarios."""
        results: list[list[Result]] = [[] for _ in self._thread_tiles]
        pairs = zip(results, self._thread_tiles, strict=True)
        side_by_side([partial(outputs.extend, map(function, tiles)) for outputs, tiles in pairs])
        return [result for outputs in results for result in outputs]


def build_fused_pass(features: Surroundings, couplings: list[Coupling], steps: list[BoundLayer]) -> FusedPass | None:
    """Return None unless every part of every block is a kernel."""
    if features.excess is not None or not isinstance(features.equations, KernelEquations):
        return None
    layers, weights = [], []
    for coupling, step in zip(couplings, steps, strict=True):
        if coupling.kernel_weights is None or not (isinstance(step, RecordedStep) and isinstance(step.step, FusedStep)):
            return None
        embedding, head = coupling.kernel_weights
        layers.append(step.step)
        weights += [embedding, step.step.weights, step.step.factors, head]
    return FusedPass(features, layers, weights)


class _PassFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, fused: FusedPass, step_scale: Tensor | None, keeps_tape: bool, embedding: Tensor, *others: Tensor
    ) -> tuple[Tensor, ...]:
        records: dict[_Tile, Any] = {}
        saved = torch.empty(0)  # a saved tensor, so that autograd frees the tapes after the backward pass
        vars(saved).update(fused=fused, records=records)
        ctx.save_for_backward(saved)
        embedding_array = array(embedding)

        def run_tile(tile: _Tile) -> tuple[Array, ...]:
            state = [np.ascontiguousarray(embedding_array[:, tile.scenarios]), *map(tile.take, others[:3])]
            scale = tile.free if step_scale is None else tile.free * tile.take(step_scale)
            tape: list[_Activations] | None = [] if keeps_tape else None
            records[tile] = scale, tape
            return tile.run_forward(fused.blocks, state, scale, tape)

        return tuple(
            torch.from_numpy(np.concatenate(parts, -1)) for parts in zip(*fused.map_tiles(run_tile), strict=True)
        )

    @staticmethod
    @first_order
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (saved,) = ctx.saved_tensors

        def run_tile(tile: _Tile) -> tuple[list[Array], list[BlockWeights]]:
            return tile.run_backward(
                saved.fused.blocks, [tile.take(values) for values in gradients], *saved.records[tile]
            )

        states, blocks = zip(*saved.fused.map_tiles(run_tile), strict=True)
        grad_h, *grad_others = zip(*states, strict=True)
        results = [np.concatenate(grad_h, 1), *(np.concatenate(parts, -1) for parts in grad_others)]
        for tiles_of_block in zip(*blocks, strict=True):
            results += [reduce(np.add, parts) for parts in zip(*tiles_of_block, strict=True)]
        return None, None, None, *map(torch.from_numpy, results)
