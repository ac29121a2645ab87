"""The settings under which the models call `torch.compile`."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import torch

from gridgnn.nn.linear import MAX_UNROLLED_INPUTS

_MAX_VARIANTS = 256  # of one function in a process: all models, shapes and grad modes share its cache


@dataclass(frozen=True)
class Compiler:
    """Compiles a function for static shapes as one graph or, if `is_dynamic`, for any shapes with graph breaks."""

    is_dynamic: bool = False
    combines_kernels: bool = False  # independent Triton kernels share a launch, which saves about a quarter of them

    def __call__[Function: Callable[..., Any]](self, function: Function) -> Function:
        return cast(Function, _compile_function(function, self))


@cache
def _compile_function(function: Callable[..., Any], compiler: Compiler) -> Callable[..., Any]:
    is_dynamic = compiler.is_dynamic
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # advice to trade accuracy, for no gain here
    options: dict[str, Any] = {"unroll_reductions_threshold": MAX_UNROLLED_INPUTS + 1}
    options["combo_kernels"] = compiler.combines_kernels
    compiled = torch.compile(function, fullgraph=not is_dynamic, dynamic=is_dynamic, options=options)

    def run_compiled(*arguments: Any) -> Any:
        with (
            torch._dynamo.config.patch(recompile_limit=_MAX_VARIANTS, optimize_ddp=False),
            # An error in compiling the backward pass must arise here, where the caller can fall back.
            torch._functorch.config.patch(force_non_lazy_backward_lowering=is_dynamic),
        ):
            return compiled(*arguments)

    return run_compiled
