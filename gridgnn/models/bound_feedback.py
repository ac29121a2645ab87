"""A feedback model on one batch: the block, and the pass that chains the blocks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.models.compilation import Compiler
from gridgnn.models.coupling import Coupling, couplings
from gridgnn.models.direct import first_guess
from gridgnn.models.fused_pass import build_fused_pass
from gridgnn.models.guard import Guard, PassState
from gridgnn.models.stack import active_graph
from gridgnn.models.surroundings import Surroundings
from gridgnn.nn.active_graph import BoundLayer
from gridgnn.nn.linalg.backend import at_least_single, has_kernels
from gridgnn.nn.linalg.rounds import RoundSchedule, build_rounds
from gridgnn.nn.linalg.threads import reserve_threads_for_kernels

if TYPE_CHECKING:
    from gridgnn.models.feedback import FeedbackModel


class BoundFeedback:
    """A model on one batch, with all work done that its passes share.

    With a `compiler`, the features, the layers' operands and the block are each one compiled function. The block is
    compiled once per grad mode, and serves every layer and pass.
    """

    def __init__(self, model: FeedbackModel, batch: GridBatch, compiler: Compiler | None = None) -> None:
        self.batch, self.compiler = batch, compiler
        self.has_feedback = model.settings["feedback"]
        if compiler is None:
            self.features = features = Surroundings.of(batch)
            self.steps = model.blocks.steps(batch, active_graph(batch), features.edges, features.edge_weight)
            self.embedding = model.embed_nodes(features.nodes)
        else:
            self._bind_compiled(model, compiler)
        self.couplings = couplings(self.features, model.embeddings, model.heads, is_compiled=compiler is not None)
        self.fused_pass = build_fused_pass(self.features, self.couplings, self.steps) if self.has_feedback else None
        self.first_guess = first_guess(batch, model.settings["start"])

    @torch.enable_grad()  # so that training and prediction give the block the same kinds of tensor
    def _bind_compiled(self, model: FeedbackModel, compiler: Compiler) -> None:
        batch = self.batch
        rounds = build_rounds(batch.tensors.edge_schedule, batch.tensors.device)
        self.features = compiler(Surroundings.of)(batch, rounds)
        # The active graphs that a user's block takes have a size that depends on the data.
        prepare = compiler(_prepare_layers) if model.own_module is None else _prepare_layers
        self.embedding, operands = prepare(
            model, batch, self.features, rounds, model.blocks.get_cached_lambda_max(batch)
        )
        self._unit_step_scale = torch.ones_like(self.features.typical)
        layers: list[Any] = list(model.blocks)
        self.steps = [partial(layer.transform, values) for layer, values in zip(layers, operands, strict=True)]

    def compile[Function: Callable[..., Any]](self, function: Function) -> Function:
        """Return `function`, compiled if this model is."""
        return function if self.compiler is None else self.compiler(function)

    def start(self) -> PassState:
        features, voltages = self.features, self.first_guess
        if features.excess is not None:
            voltages = _apply_step(features, voltages, torch.zeros_like(features.free), features.strain(voltages)[1])
        return PassState(voltages, torch.zeros_like(features.free))

    def start_guard(self) -> Guard:
        return Guard.at_start(self.batch, self.features.equations, self.start(), self.first_guess)

    def run_guarded_pass(self, guard: Guard) -> Guard:
        state = self.one_pass(guard.state, guard.trust)
        return self.compile(Guard.after)(guard, self.batch, self.features.equations, state)

    def one_pass(self, state: PassState, step_scale: Tensor | None = None) -> PassState:
        """`step_scale` [scenarios] shortens the steps."""
        h = self.embedding
        if self.fused_pass is not None:
            return self.fused_pass.run(h, state, step_scale)
        if self.compiler is not None:  # a first block whose inputs differ in kind would be compiled again
            h, vm, va, last_step = map(_match_grad_mode, (h, *state.voltages, state.last_step))
            state = PassState(Voltages(vm, va), last_step)
            step_scale = self._unit_step_scale if step_scale is None else step_scale
        groups = [[step] for step in self.steps] if self.has_feedback else [self.steps]
        for coupling, steps in zip(self.couplings, groups, strict=True):
            h, state = self.compile(run_block)(self.features, coupling, steps, h, state, step_scale, self.has_feedback)
        return state


@contextmanager
def bind_feedback(model: FeedbackModel, batch: GridBatch, compiler: Compiler | None = None) -> Iterator[BoundFeedback]:
    """Yield `model` on `batch`. While it runs fused passes, their kernels have the CPU's threads to themselves."""
    with ExitStack() as reservation:
        if compiler is None and has_kernels(batch.p):
            reservation.enter_context(reserve_threads_for_kernels())
        bound = BoundFeedback(model, batch, compiler)
        if bound.fused_pass is None:
            reservation.close()
        yield bound


def run_block(
    features: Surroundings,
    coupling: Coupling,
    layers: list[BoundLayer],
    h: Tensor,
    state: PassState,
    step_scale: Tensor | None,
    has_feedback: bool,
) -> tuple[Tensor, PassState]:
    """Encode the mismatch into the node states h, apply the layers, and decode a voltage update."""
    voltages, last_step = state
    residual, correction = features.strain(voltages)
    h, jacobi_step, norm = coupling.observe(h, residual, voltages.vm.float(), last_step)
    for layer in layers:
        h = layer(h)
    h, step = coupling.propose(h, jacobi_step if has_feedback else torch.zeros_like(jacobi_step), last_step, norm)
    step = features.shared(step if step_scale is None else step * step_scale)
    return at_least_single(h), PassState(_apply_step(features, voltages, step, correction), step)


def _apply_step(features: Surroundings, voltages: Voltages, step: Tensor, correction: Tensor | None) -> Voltages:
    """`correction` is that of the low-impedance branches."""
    if correction is not None:
        step = step + correction.clamp(-features.max_step, features.max_step)
    angle, magnitude = step.double().unbind(1)
    return Voltages(torch.addcmul(voltages.vm, voltages.vm, magnitude), voltages.va + angle)


def _prepare_layers(
    model: FeedbackModel, batch: GridBatch, features: Surroundings, rounds: RoundSchedule, lambda_max: Tensor | None
) -> tuple[Tensor, list[Any]]:
    """Return the node embedding and each layer's operands."""
    layers: list[Any] = list(model.blocks)
    graph = active_graph(batch)
    inputs = model.blocks.prepare_inputs(batch, graph, features.edges, features.edge_weight, rounds, lambda_max)
    operands = [layer.compute_operands(*arguments) for layer, arguments in zip(layers, inputs, strict=True)]
    return at_least_single(model.embed_nodes(features.nodes)), operands


def _match_grad_mode(tensor: Tensor) -> Tensor:
    is_enabled = torch.is_grad_enabled()
    return tensor if tensor.requires_grad == is_enabled else tensor.detach().requires_grad_(is_enabled)
