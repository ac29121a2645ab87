"""The choice between numba's CPU kernels, Triton's GPU kernels, and plain torch operations for any device."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor

from gridgnn.errors import summarize_error

_kernels_on = True
_TRITON_DEVICE = "cuda"


def has_kernels(tensor: Tensor) -> bool:
    return _kernels_on and tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64)


def has_triton(tensor: Tensor) -> bool:
    is_supported = tensor.device.type == _TRITON_DEVICE and tensor.dtype in (torch.float32, torch.float64)
    return _kernels_on and is_supported and can_launch_triton(tensor.device)


@cache
def can_launch_triton(device: torch.device) -> bool:
    """Launch one kernel, and warn if that fails: Triton builds its launcher with a C compiler and `Python.h`."""
    try:
        from gridgnn.nn.linalg.factor_triton import launch_elimination

        no_updates = torch.full((1, 4, 16), -1, dtype=torch.int32, device=device)
        launch_elimination(torch.ones(1, 16, device=device), no_updates)
    except Exception as error:  # a missing package, compiler, header or driver each raise another type
        warnings.warn(
            f"Triton cannot run on {device}, so the slower reference implementation runs, without torch.compile. "
            f"Triton needs a C compiler and Python.h. Cause: {summarize_error(error)}",
            stacklevel=2,
        )
        return False
    return True


@contextmanager
def plain_torch() -> Iterator[None]:
    """Do without the kernels."""
    global _kernels_on
    before, _kernels_on = _kernels_on, False
    try:
        yield
    finally:
        _kernels_on = before


def array(tensor: Tensor) -> np.ndarray:
    """What a kernel takes. It shares the memory of a contiguous tensor."""
    values = (tensor.detach() if tensor.requires_grad else tensor).numpy()
    return values if values.flags.c_contiguous else values.copy()


def check_nodes(edge_index: Tensor, nodes: int) -> None:
    """The kernels check no index."""
    if edge_index.numel() and not 0 <= edge_index.min() <= edge_index.max() < nodes:
        raise IndexError(f"edge_index names a node outside 0 to {nodes - 1}.")


def needs_grad(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def can_fuse(*gates: Tensor) -> bool:
    """Whether a forward-only kernel can take these gates: one value per row, and no gradient to pass back."""
    return all(gate.shape[-1] == 1 and has_kernels(gate) for gate in gates) and not needs_grad(*gates)


def at_least_single(tensor: Tensor) -> Tensor:
    """Mixed precision must not reach a solve."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()
