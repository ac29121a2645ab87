"""Selects how a model runs, and falls back to eager execution where that fails."""

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gridgnn.errors import summarize_error
from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.models.bound_feedback import bind_feedback
from gridgnn.models.compilation import Compiler
from gridgnn.models.custom import CustomModel
from gridgnn.models.execution.cuda_graphs import GraphPool, GraphRunner
from gridgnn.models.execution.verification import Runner, compare_probes, compute_probe
from gridgnn.models.execution.weights import ModelWatcher, list_hook_tables, perturb_zero_weights
from gridgnn.models.feedback import FeedbackModel
from gridgnn.models.grid_tensors import GridTensors
from gridgnn.models.interface import PowerFlowModel
from gridgnn.models.recurrences import GuardedPasses, Recurrence, run_recurrence
from gridgnn.nn.layer import GraphLayer
from gridgnn.nn.linalg.backend import can_launch_triton, needs_grad

# By default a GPU compiles only for work that amortizes it: this many training steps on a grid, or this many predicted
# nodes times scenarios.
MIN_STEPS_TO_COMPILE = 1000
MIN_PREDICTIONS_TO_COMPILE = 50_000_000
MAX_PREDICTION_ROWS = 500_000  # nodes times scenarios in one replay
_GRAPH_DEVICE = "cuda"


class Executor:
    """Runs a feedback model or a user's network as fast as its device allows. Other models run as they are.

    Args:
        model: The model. Its weights may change between calls, but its options may not.
        compile_step: True compiles, and on a GPU replays CUDA graphs. False does neither. None does neither on a CPU,
            and on a GPU replays, and compiles once the work amortizes that.
    """

    def __init__(self, model: PowerFlowModel, compile_step: bool | None = None) -> None:
        self.model, self.compile_step = model, compile_step
        self.planned_steps_per_grid = 0.0
        self._may_combine_kernels = True
        self.failure: type[Exception] | None = None  # why the model runs eagerly
        self.predicted_rows: Counter[GridTensors] = Counter()  # nodes times scenarios, done or announced
        self._training_capacities: dict[GridTensors, int] = {}  # prediction reuses the block that was compiled for it
        self._clear_graphs()

    def _clear_graphs(self) -> None:
        self._runners: dict[tuple[Any, ...], dict[int, Runner]] = {}  # by what they are specialized to, and capacity
        self._watcher: ModelWatcher | None = None
        self._pool: GraphPool | None = None
        self._is_static = False

    def release_graphs(self) -> None:
        """Free the graphs' memory. If capturing ran out of memory, a later batch may try again."""
        if self.failure is torch.OutOfMemoryError:
            self.failure = None
        self._clear_graphs()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without CUDA graphs."""
        return Executor, (self.model, self.compile_step)

    @torch.compiler.disable
    def predict(self, batch: GridBatch, passes: int | None = None) -> Voltages:
        """Return what `model(batch)` does. `passes` is for a feedback model."""
        model, options = self.model, {} if passes is None else {"passes": passes}
        if not self.is_accelerated(batch):
            return model(batch, **options)
        if not torch.is_grad_enabled():
            self.predicted_rows[batch.tensors] += batch.p.numel()
        if isinstance(model, CustomModel):
            return self._try_compiled(batch, partial(model, batch))
        if not isinstance(model, FeedbackModel) or needs_grad(*model.parameters()):
            return model(batch, **options)
        pass_count = model.resolve_passes(passes)
        chunk_size = self._training_capacities.get(batch.tensors) or _get_max_capacity(batch)
        chunks = [batch] if batch.num_scenarios <= chunk_size else batch.split(chunk_size)
        return Voltages(*torch.cat([self.run(GuardedPasses(), chunk, pass_count) for chunk in chunks], dim=-1))

    @torch.compiler.disable
    def run(self, recurrence: Recurrence, batch: GridBatch, iteration_count: int) -> Tensor:
        """Return the result of `recurrence` for a feedback model."""
        run_directly = partial(self._run_directly, recurrence, batch, iteration_count)
        if not self.is_accelerated(batch):
            return run_directly()
        with _use_capturable_modes(batch.p.device.type):
            self._refresh_runners()
            if not self._is_static:
                return self._try_compiled(batch, run_directly)
            runner = self._get_runner(recurrence, batch)
            return run_directly() if runner is None else runner(batch, iteration_count)

    def is_accelerated(self, batch: GridBatch) -> bool:
        """Return whether `batch` may be compiled or replayed."""
        is_enabled = batch.p.device.type == _GRAPH_DEVICE if self.compile_step is None else self.compile_step
        return is_enabled and self.failure is None and not batch.takes_gradient()

    def _run_directly(
        self, recurrence: Recurrence, batch: GridBatch, iteration_count: int, compiler: Compiler | None = None
    ) -> Tensor:
        assert isinstance(self.model, FeedbackModel)
        with bind_feedback(self.model, batch, compiler) as bound:
            return run_recurrence(recurrence, bound, iteration_count)

    def _should_compile(self, batch: GridBatch) -> bool:
        is_amortized = (
            self.planned_steps_per_grid >= MIN_STEPS_TO_COMPILE
            or self.predicted_rows[batch.tensors] >= MIN_PREDICTIONS_TO_COMPILE
        )
        is_supported = self.model.settings.get("gradient") != "unrolled"  # a loop whose length depends on the data
        if not (is_supported and (self.compile_step or is_amortized)):
            return False
        return not batch.p.is_cuda or can_launch_triton(batch.p.device)

    def _refresh_runners(self) -> None:
        """Discard the runners if the model has changed in more than its values."""
        if self._watcher is None or self._watcher.has_changed():
            self._clear_graphs()
            self._watcher = ModelWatcher(self.model)
            self._is_static = _is_static(self.model)

    def _try_compiled[Result](self, batch: GridBatch, function: Callable[..., Result]) -> Result:
        """Call `function` for a model with code of the user's, whose shapes and side effects no graph can replay."""
        if not self._should_compile(batch):
            return function()
        try:
            return function(compiler=Compiler(is_dynamic=True))
        except Exception as error:
            result = function()  # an error of the model itself is raised here, without a warning
            self._fall_back(error)
            return result

    def _get_runner(self, recurrence: Recurrence, batch: GridBatch) -> Runner | None:
        """Return the smallest runner that holds `batch`, creating one if necessary. None stands for eager execution."""
        is_compiled = self._should_compile(batch)
        if not is_compiled and not self._can_capture(batch):
            return None
        device_type = batch.p.device.type
        mixed_dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        modes = is_compiled, torch.is_grad_enabled(), self.model.training, mixed_dtype
        fields = tuple(batch.get_columns(recurrence.fields))
        runners = self._runners.setdefault((recurrence, batch.tensors, fields, modes), {})
        capacity = min((size for size in runners if size >= batch.num_scenarios), default=None)
        if capacity is not None:
            return runners[capacity]
        capacity = max(_round_capacity(batch.num_scenarios), self._training_capacities.get(batch.tensors, 0))
        with perturb_zero_weights(self.model):
            runner = self._create_verified_runner(recurrence, batch, capacity, is_compiled)
        if runner is not None:
            runners[capacity] = runner
            if is_compiled and torch.is_grad_enabled():
                self._training_capacities[batch.tensors] = capacity
        return runner

    def _can_capture(self, batch: GridBatch) -> bool:
        settings = self.model.settings
        synchronizes = settings.get("solver") == "cg" or settings.get("gradient") == "unrolled"
        return batch.p.device.type == _GRAPH_DEVICE and not synchronizes

    def _create_verified_runner(
        self, recurrence: Recurrence, batch: GridBatch, capacity: int, is_compiled: bool
    ) -> Runner | None:
        if is_compiled and batch.tensors not in self._training_capacities:
            print("Compiling the model. That takes about a minute, and less once it is cached.", file=sys.stderr)
        expected = compute_probe(partial(self._run_directly, recurrence), self.model, batch)
        while True:
            combines_kernels = is_compiled and self._may_combine_kernels and batch.p.device.type == _GRAPH_DEVICE
            compiler = Compiler(combines_kernels=combines_kernels) if is_compiled else None
            try:
                runner = self._create_runner(recurrence, batch, capacity, compiler)
                compare_probes(compute_probe(runner, self.model, batch), expected)
                return runner
            except Exception as error:  # the compiler, the driver and the allocator each raise their own types
                if not combines_kernels:
                    self._fall_back(error)
                    return None
            self._may_combine_kernels = False  # torch marks that option as experimental
            self._pool = None

    def _create_runner(
        self, recurrence: Recurrence, example: GridBatch, capacity: int, compiler: Compiler | None
    ) -> Runner:
        assert isinstance(self.model, FeedbackModel)
        if self._can_capture(example):
            self._pool = self._pool or GraphPool(example.p.device)
            return GraphRunner(self.model, recurrence, example, capacity, compiler, self._pool)

        def run_padded(batch: GridBatch, iteration_count: int) -> Tensor:
            scenarios = torch.arange(capacity, device=batch.p.device) % batch.num_scenarios
            padded = batch.take(scenarios, recurrence.fields)
            return self._run_directly(recurrence, padded, iteration_count, compiler)[..., : batch.num_scenarios]

        return run_padded

    def _fall_back(self, error: Exception) -> None:
        self.failure = type(error)
        self._clear_graphs()
        warnings.warn(
            f"The compiled step failed, so the model continues eagerly, which is slower. compile_step=false skips the "
            f"attempt. Cause: {summarize_error(error)}",
            stacklevel=2,
        )


def bind_model(model: PowerFlowModel, tensors: GridTensors, planned_scenarios: int = 0) -> Callable[..., Voltages]:
    """Return the fastest function from a batch on this grid to the voltages of `model`.

    If `planned_scenarios` amortize compiling, the first call compiles. Otherwise a later call may.
    """
    if tensors.device.type != _GRAPH_DEVICE or not isinstance(model, FeedbackModel | CustomModel):
        return model.for_grid(tensors)
    executor = Executor(model)
    executor.predicted_rows[tensors] = planned_scenarios * len(tensors.flat_va)
    return executor.predict


@contextmanager
def _use_capturable_modes(device_type: str) -> Iterator[None]:
    """Leave inference mode, whose tensors cannot be updated later, and autocast's cache, whose casts go stale."""
    is_grad_enabled = torch.is_grad_enabled()
    autocast = torch.autocast(device_type, enabled=torch.is_autocast_enabled(device_type), cache_enabled=False)
    with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled), autocast:
        yield


def _is_static(model: PowerFlowModel) -> bool:
    """Return whether the model runs gridgnn's code alone, so that a replay skips no side effect."""
    modules = list(model.modules())
    has_hooks = any(len(table) for module in modules for table in list_hook_tables(module))
    are_layers_unmodified = all(module.is_as_shipped() for module in modules if isinstance(module, GraphLayer))
    return model.own_module is None and not has_hooks and are_layers_unmodified


def _round_capacity(scenario_count: int) -> int:
    """Round up by at most an eighth, and to a multiple of 16, so that similar batches share one shape."""
    multiple = max(1 << scenario_count.bit_length() >> 4, 16)
    return -(-scenario_count // multiple) * multiple


def _get_max_capacity(batch: GridBatch) -> int:
    """Return the largest power of two, from 16 up, that stays within `MAX_PREDICTION_ROWS`."""
    return 1 << max(MAX_PREDICTION_ROWS // len(batch.p), 16).bit_length() - 1
