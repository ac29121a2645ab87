"""A recurrence on one grid as CUDA graphs, behind one autograd function.

DDP, gradient accumulation, clipping and loss scaling stay outside the graphs, and see ordinary gradients.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from gridgnn.models.batch import GridBatch
from gridgnn.models.bound_feedback import BoundFeedback
from gridgnn.models.compilation import Compiler
from gridgnn.models.execution.weights import (
    compute_flat_gradient,
    copy_with_shared_weights,
    list_trainable,
    split_flat_gradient,
)
from gridgnn.models.feedback import FeedbackModel
from gridgnn.models.recurrences import Recurrence
from gridgnn.nn.linalg.operators import first_order

type Replay = Callable[[], None]


class GraphPool:
    """A stream and a memory pool for many graphs. Replaying one recurrence overwrites the results of the others."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.owner: object = None  # marks the forward pass whose activations the pool holds
        self._stream = torch.cuda.Stream(device)
        self._handle = torch.cuda.graph_pool_handle()

    def capture(self, stages: list[Callable[[], None]]) -> list[Replay]:
        """Run the stages once, which compiles them and initializes the libraries, and then capture each."""
        self.owner = None
        with self._use_capture_stream():
            for stage in stages:
                stage()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # the pool cannot take over cached blocks, and a capture cannot free them
            return [self._capture_stage(stage) for stage in stages]

    def _capture_stage(self, stage: Callable[[], None]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        was_collecting = gc.isenabled()
        gc.disable()  # freeing another graph would invalidate the capture
        try:
            graph.capture_begin(self._handle, capture_error_mode="thread_local")  # NCCL's watchdog polls meanwhile
            try:
                stage()
            except BaseException:
                with suppress(RuntimeError):  # which would hide the cause
                    graph.capture_end()
                raise
            graph.capture_end()
        finally:
            if was_collecting:
                gc.enable()
        return graph.replay

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        torch.cuda.synchronize(self.device)
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize(self.device)


class GraphRunner:
    """Runs `recurrence` on up to `capacity` scenarios. The unused columns keep the scenarios of earlier batches."""

    def __init__(
        self,
        model: FeedbackModel,
        recurrence: Recurrence,
        example: GridBatch,
        capacity: int,
        compiler: Compiler | None,
        pool: GraphPool,
    ) -> None:
        self.pool = pool
        self._parameters = list_trainable(model) if torch.is_grad_enabled() else []
        self._stages = _Stages(copy_with_shared_weights(model), recurrence, example, capacity, compiler)
        stages = [self._stages.initialize, self._stages.iterate, self._stages.finalize]
        if self._parameters:
            stages.append(self._stages.differentiate)
        self._replays = pool.capture(stages)
        self.shapes = [parameter.shape for parameter in self._parameters]

    def __call__(self, batch: GridBatch, iteration_count: int) -> Tensor:
        if not self._parameters:
            return self.replay_forward(batch, iteration_count)
        return _ReplayedRecurrence.apply(self, batch, iteration_count, *self._parameters)

    def replay_forward(self, batch: GridBatch, iteration_count: int) -> Tensor:
        self.pool.owner = None
        scenario_count = batch.num_scenarios
        for name, column in self._stages.columns.items():
            column[..., :scenario_count] = batch[name]
        initialize, iterate, finalize = self._replays[:3]
        initialize()
        for _ in range(iteration_count):
            iterate()
        finalize()
        return self._stages.output[..., :scenario_count].detach().clone()

    def replay_backward(self, output_gradient: Tensor) -> Tensor:
        """Return the flat gradient of the latest forward pass, whose activations this consumes."""
        self.pool.owner = None
        self._stages.output_gradient.zero_()[..., : output_gradient.shape[-1]] = output_gradient
        self._replays[3]()
        return self._stages.gradient.clone()


class _Stages:
    """The functions that are captured. Each leaves its results in attributes, whose memory the replays reuse."""

    bound: BoundFeedback
    state: Any
    output: Tensor
    output_gradient: Tensor
    gradient: Tensor

    def __init__(
        self, model: FeedbackModel, recurrence: Recurrence, example: GridBatch, capacity: int, compiler: Compiler | None
    ) -> None:
        self.model, self.recurrence, self.compiler, self.tensors = model, recurrence, compiler, example.tensors
        # Copies of the first scenario: a comparison on `example` then shows whether a replay reads its inputs.
        columns = example.get_columns(recurrence.fields)
        self.columns = {name: values[..., :1].repeat_interleave(capacity, -1) for name, values in columns.items()}

    def initialize(self) -> None:
        self.bound = BoundFeedback(self.model, GridBatch.of(self.tensors, self.columns), self.compiler)
        self.state = _clone_state(self.recurrence.initialize(self.bound))

    @torch.no_grad()
    def iterate(self) -> None:
        _copy_state(self.state, self.recurrence.iterate(self.bound, self.state))

    def finalize(self) -> None:
        self.output = self.recurrence.finalize(self.bound, self.state)

    def differentiate(self) -> None:
        if not hasattr(self, "output_gradient"):  # in the warm-up, and so outside the pool
            self.output_gradient = torch.zeros_like(self.output)
        self.gradient = compute_flat_gradient(self.output, list_trainable(self.model), self.output_gradient)


class _ReplayedRecurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runner: GraphRunner, batch: GridBatch, iteration_count: int, *_: Tensor) -> Tensor:
        output = runner.replay_forward(batch, iteration_count)
        ctx.runner, ctx.inputs = runner, (batch, iteration_count)
        ctx.token = runner.pool.owner = object()
        return output

    @staticmethod
    @first_order
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        runner = ctx.runner
        if runner.pool.owner is not ctx.token:  # another replay has overwritten the activations
            runner.replay_forward(*ctx.inputs)
        return None, None, None, *split_flat_gradient(runner.replay_backward(output_gradient), runner.shapes)


def _clone_state(state: Any) -> Any:
    """`state` is a tensor, or a named tuple of states."""
    return state.detach().clone() if isinstance(state, Tensor) else type(state)(*map(_clone_state, state))


def _copy_state(target: Any, source: Any) -> None:
    if isinstance(target, Tensor):
        target.copy_(source)
        return
    for target_field, source_field in zip(target, source, strict=True):
        _copy_state(target_field, source_field)
