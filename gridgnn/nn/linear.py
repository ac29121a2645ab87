"""Linear maps of node and edge states, in the form that suits the backend."""

import torch
from torch import Tensor, nn

MAX_UNROLLED_INPUTS = 8
_MIN_BATCHED_SCENARIOS = 16


def apply_weight(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return x·weightᵀ + bias for x [nodes or edges, scenarios, inputs].

    Under `torch.compile`, a map with few inputs or one output is a product and a sum. Those fuse with the operations
    around them, where a matrix product is a kernel of its own. Any other map of many scenarios is a product per node,
    so that the weight's gradient is many short reductions and not one long one.
    """
    output_count, input_count = weight.shape
    if not torch.compiler.is_compiling():
        return nn.functional.linear(x, weight, bias)
    if input_count <= MAX_UNROLLED_INPUTS or output_count == 1:
        product = (x.unsqueeze(-2) * weight).sum(-1)
    elif x.shape[1] >= _MIN_BATCHED_SCENARIOS:
        product = torch.bmm(x, weight.T.expand(len(x), -1, -1))
    else:
        product = nn.functional.linear(x, weight)
    return product if bias is None else product + bias.to(product.dtype)


def apply_linear(linear: nn.Linear, x: Tensor) -> Tensor:
    """Return `linear(x)`, through `apply_weight` unless the module is hooked or replaced."""
    return apply_weight(x, linear.weight, linear.bias) if is_unmodified_linear(linear) else linear(x)


def is_unmodified_linear(linear: nn.Module) -> bool:
    """Return whether the module's weight and bias determine its output."""
    return type(linear) is nn.Linear and not (linear._forward_hooks or linear._forward_pre_hooks)


def concatenate_weights(linears: list[nn.Linear], dim: int) -> Tensor | None:
    """Return the weights as one matrix, or None if a module must be called for its hooks."""
    return torch.cat([linear.weight for linear in linears], dim) if all(map(is_unmodified_linear, linears)) else None
