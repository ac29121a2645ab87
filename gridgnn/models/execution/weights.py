"""A model's weights, as the runners that call autograd themselves need them."""

import copy
import re
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_PERTURBATION = 0.02
_HOOK_TABLE = re.compile(r"_(forward|backward)(_pre)?_hooks$")


def list_trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def copy_with_shared_weights[Model: nn.Module](model: Model) -> Model:
    """Return a copy whose parameters are new autograd leaves on the same memory.

    Gradients with respect to them run none of the hooks that DDP keeps on the originals.
    """
    aliases = {id(weight): nn.Parameter(weight.data, weight.requires_grad) for weight in model.parameters()}
    return copy.deepcopy(model, aliases)


def compute_flat_gradient(output: Tensor, parameters: Sequence[Tensor], output_gradient: Tensor) -> Tensor:
    """Return the vector-Jacobian product with respect to all `parameters`, as one vector."""
    with torch.autocast(output.device.type, enabled=False):
        gradients = torch.autograd.grad(output, parameters, output_gradient, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


def split_flat_gradient(gradient: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Return a view of `gradient` for each of `shapes`."""
    parts = gradient.split([shape.numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


@contextmanager
def perturb_zero_weights(model: nn.Module) -> Iterator[None]:
    """Fill the parameters that are all zero with noise, and restore them afterwards.

    An untrained model's heads are zero, so its result and most of its gradients do not depend on its layers.
    """
    weights = [parameter.data for parameter in model.parameters() if not parameter.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for weight in weights:
            weight.copy_(_PERTURBATION * torch.randn(weight.shape, generator=generator))
        yield
    finally:
        for weight in weights:
            weight.zero_()


class ModelWatcher:
    """Detects a moved, replaced or frozen parameter, a replaced module and a new hook, without traversing the model."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._parameter_tables = [module._parameters for module in modules if module._parameters]
        self._child_tables = [module._modules for module in modules if module._modules]
        self._hook_tables = [table for module in modules for table in list_hook_tables(module)]
        self._state = self._read_state()

    def has_changed(self) -> bool:
        return self._read_state() != self._state

    def _read_state(self) -> tuple[object, ...]:
        weights = (weight for table in self._parameter_tables for weight in table.values() if weight is not None)
        return (
            [(weight.data_ptr(), weight.requires_grad) for weight in weights],
            [child for table in self._child_tables for child in table.values()],
            sum(map(len, self._hook_tables)),
        )


def list_hook_tables(module: nn.Module) -> list[Sized]:
    """Return the tables of the forward and backward hooks of `module`, with those of PyG's message passing."""
    return [table for name, table in vars(module).items() if _HOOK_TABLE.search(name)]
