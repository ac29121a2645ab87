"""Training and prediction in one form: a start, passes without a gradient, and an end that gives one tensor.

Each of the three is one CUDA graph, whatever the number of passes.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from gridgnn.models.accuracy import compute_supervised_error
from gridgnn.models.batch import INPUT_FIELDS, LABEL_FIELDS
from gridgnn.models.bound_feedback import BoundFeedback
from gridgnn.models.guard import Guard, PassState


@dataclass(frozen=True)
class UnguardedPasses:
    """Training: `pass_count` passes with a gradient follow the others.

    The result is their voltages [passes, 2, nodes, scenarios], or with a `mismatch_weight` their supervised errors
    [passes, scenarios].
    """

    pass_count: int
    mismatch_weight: float | None = None

    @property
    def fields(self) -> tuple[str, ...]:
        return INPUT_FIELDS if self.mismatch_weight is None else INPUT_FIELDS + LABEL_FIELDS

    def initialize(self, bound: BoundFeedback) -> PassState:
        return bound.start()

    def iterate(self, bound: BoundFeedback, state: PassState) -> PassState:
        return bound.one_pass(state)

    def finalize(self, bound: BoundFeedback, state: PassState) -> Tensor:
        outputs = []
        for _ in range(self.pass_count):
            state = bound.one_pass(state)
            if self.mismatch_weight is None:
                outputs.append(torch.stack(state.voltages))
            else:
                compute_error = bound.compile(compute_supervised_error)
                outputs.append(
                    compute_error(bound.batch, state.voltages, self.mismatch_weight, bound.features.equations)
                )
        return torch.stack(outputs)


@dataclass(frozen=True)
class GuardedPasses:
    """Prediction: the result is each scenario's best voltages, [2, nodes, scenarios]."""

    fields: ClassVar = INPUT_FIELDS

    def initialize(self, bound: BoundFeedback) -> Guard:
        return bound.start_guard()

    def iterate(self, bound: BoundFeedback, state: Guard) -> Guard:
        return bound.run_guarded_pass(state)

    def finalize(self, bound: BoundFeedback, state: Guard) -> Tensor:
        return torch.stack(state.best)


type Recurrence = UnguardedPasses | GuardedPasses


def run_recurrence(recurrence: Recurrence, bound: BoundFeedback, iteration_count: int) -> Tensor:
    """Run `recurrence` with `iteration_count` passes that take no gradient."""
    state = recurrence.initialize(bound)
    with torch.no_grad():
        for _ in range(iteration_count):
            state = recurrence.iterate(bound, state)  # type: ignore[arg-type]
    return recurrence.finalize(bound, state)  # type: ignore[arg-type]
