"""The guard around a model's passes: it keeps each scenario's best answer, and takes back a pass that goes astray."""

from typing import NamedTuple

import torch
from torch import Tensor

from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.models.power import Equations, mean_mismatch_mva

_SETBACK = 3.0  # times a scenario's lowest mismatch so far: a pass that ends above this is taken back
_STALLED = 0.5  # a pass that leaves more than this share of the mismatch


class PassState(NamedTuple):
    """All that one pass hands to the next. Node states start anew, so any number of passes can follow."""

    voltages: Voltages
    last_step: Tensor  # a pair, as in `Surroundings`


class Guard(NamedTuple):
    """Scenarios are the last axis of every tensor."""

    state: PassState
    best: Voltages
    lowest_mva: Tensor  # the mismatch of `best`
    trust: Tensor  # the share of each step that is taken
    is_finished: Tensor  # it has stalled at float64's rounding

    @classmethod
    def at_start(cls, batch: GridBatch, equations: Equations, state: PassState, first_guess: Voltages) -> Guard:
        error = mean_mismatch_mva(batch, first_guess, equations).detach()
        trust = torch.ones_like(error, dtype=torch.float32)
        return cls(state, first_guess, error, trust, torch.zeros_like(error, dtype=torch.bool))

    def after(self, batch: GridBatch, equations: Equations, passed: PassState) -> Guard:
        """After a pass that was taken back, a scenario's steps are half as long, and they recover as it improves."""
        error = mean_mismatch_mva(batch, passed.voltages, equations).detach()
        is_better = (error < self.lowest_mva) & ~self.is_finished
        is_kept = error < _SETBACK * self.lowest_mva
        best = passed.voltages.where(is_better, self.best)
        lowest_mva = error.where(is_better, self.lowest_mva)
        has_stalled = lowest_mva >= _STALLED * self.lowest_mva
        return Guard(
            state=PassState(passed.voltages.where(is_kept, best), passed.last_step.where(is_kept, 0)),
            best=best,
            lowest_mva=lowest_mva,
            trust=torch.where(is_better, (2 * self.trust).clamp_max(1), self.trust.where(is_kept, self.trust / 2)),
            is_finished=has_stalled & (lowest_mva < batch.tensors.round_off_mva),
        )

    def take(self, scenarios: Tensor) -> Guard:
        state = PassState(self.state.voltages.take(scenarios), self.state.last_step[..., scenarios])
        per_scenario = self.lowest_mva, self.trust, self.is_finished
        return Guard(state, self.best.take(scenarios), *(values[scenarios] for values in per_scenario))
