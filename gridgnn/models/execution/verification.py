"""The comparison of a compiled or replayed recurrence with the eager one."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from gridgnn.models.batch import GridBatch
from gridgnn.models.execution.weights import compute_flat_gradient, list_trainable

type Runner = Callable[[GridBatch, int], Tensor]  # a recurrence, given a batch and its number of iterations

# Relative to the norm. Another order of rounding moves a ReLU's kink, which changes a gradient more than a value.
_TOLERANCES = {"result": 2e-3, "update": 5e-2, "gradient": 5e-2}
# bfloat16's rounding alone can change a trained model's gradient by its whole norm.
_MIXED_PRECISION_TOLERANCES = {"result": 0.5, "update": 0.5, "gradient": 3.0}
# Relative to the result's norm. The safeguard rejects most updates of an untrained model, and rounding decides which.
_UPDATE_NORM_FLOOR = 0.02


class VerificationError(Exception):
    """A runner does not reproduce the eager results."""


def compute_probe(runner: Runner, model: nn.Module, batch: GridBatch) -> dict[str, Tensor]:
    """Return the result after one iteration, that iteration's update and, in grad mode, a weighted mean's gradient.

    Voltages lie near 1 p.u., so their norm alone would hide a wrong update.
    """
    initial_output = runner(batch, 0).detach()
    output = runner(batch, 1)
    probe = {"result": output.detach(), "update": output.detach() - initial_output}
    if output.requires_grad:
        weights = torch.linspace(0, 2, output.numel(), dtype=output.dtype, device=output.device) / output.numel()
        probe["gradient"] = compute_flat_gradient(output, list_trainable(model), weights.view(output.shape))
    return probe


def compare_probes(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    """Raise `VerificationError` unless they agree wherever `expected` is finite."""
    is_mixed = torch.is_autocast_enabled(expected["result"].device.type)
    tolerances = _MIXED_PRECISION_TOLERANCES if is_mixed else _TOLERANCES
    norms = {name: float(values[values.isfinite()].norm()) for name, values in expected.items()}
    norms["update"] = max(norms["update"], _UPDATE_NORM_FLOOR * norms["result"])
    for name, reference in expected.items():
        difference = float((actual[name] - reference)[reference.isfinite()].norm())
        if not difference <= tolerances[name] * norms[name]:
            raise VerificationError(
                f"its {name}, of norm {norms[name]:.1e}, differs from the eager one by {difference:.1e}"
            )
