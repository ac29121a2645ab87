"""The operations that a compiled training step issues, counted on a CPU with torch's profiler."""

from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

import gridgnn
from gridgnn.datasets.recipe import WIDE
from gridgnn.models.recurrences import UnguardedPasses
from gridgnn.nn.linalg.backend import plain_torch

SKIPPED_PASSES = (0, 1, 0, 2, 0, 3, 0, 4, 0, 5, 0, 6)  # one period of the training schedule
_PREFIXES = "aten::", "gridgnn::", "graph_"  # the last are Inductor's kernels
_ALLOCATIONS = "empty", "empty_like", "empty_strided", "new_empty", "resize_", "result_type", "_unsafe_view"


def count_operations(model: str) -> float:
    """Return the mean number per step, with loading, clipping and the optimizer."""
    module = getattr(gridgnn, model)(compile_step=True)
    optimizer = module.default_optimizer()
    batches = cycle(gridgnn.GridDataModule("case118", samples=64, batch_size=16, **WIDE).train_dataloader())

    def run_steps() -> None:
        for skipped, batch in zip(SKIPPED_PASSES, islice(batches, len(SKIPPED_PASSES)), strict=True):
            optimizer.zero_grad()
            errors = module.executor.run(UnguardedPasses(2, module.hparams.mismatch_weight), batch, skipped)
            module.log_power_mean(errors, 1e-6, 0.35, 0.5).backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0, foreach=True)
            optimizer.step()

    with plain_torch(), torch._inductor.config.patch({"cpp.enable_kernel_profile": True}):
        for _ in range(2):  # compiles, and passes the steps in which SOAP always renews its bases
            run_steps()
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            run_steps()
    return sum(map(_is_issued, profiler.events())) / len(SKIPPED_PASSES)


def _is_issued(event: Any) -> bool:
    """Return whether `event` computes something, and is no part of another operation."""
    parent = event.cpu_parent
    while parent is not None and not parent.name.startswith(_PREFIXES):
        parent = parent.cpu_parent
    return parent is None and _computes(event)


def _computes(event: Any) -> bool:
    namespace, _, name = event.name.partition("::")
    if namespace != "aten":
        return event.name.startswith(_PREFIXES)
    overloads = getattr(torch.ops.aten, name)
    if any(getattr(overloads, overload).is_view for overload in overloads.overloads()):
        return any(map(_computes, event.cpu_children))  # `to` and `reshape` copy at times
    return name not in _ALLOCATIONS


def rows(quick: bool) -> Iterator[str]:
    yield "| Model | Operations per step | Target |\n|---|---|---|"
    for model in () if quick else ("ConsensusGNN", "RationalGNN"):
        yield f"| `{model}` | {count_operations(model):,.0f} | 1,000 |"
