"""Fast-decoupled sweeps, classical and gated. A *sweep* corrects the angles, and then the magnitudes.

Each half is mismatch → gates → grounded solves → gates → correction. That is linear in the mismatch and in earlier
corrections, so the true solution is a fixed point whatever the gates are.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.models.decoupled import ANGLE, MAGNITUDE, Affine, DecoupledSystems
from gridgnn.models.gates import EARLIER_CORRECTIONS, Gates, HalfSweepGates
from gridgnn.models.power import mismatch
from gridgnn.nn.linalg.gated_sum import gated_step, gated_sum
from gridgnn.nn.linalg.resolvent import Resolvent

SHIFT_RATIO = 0.1  # each further shift is this share of the one before, starting from a node's own stiffness
_LONGEST_TERM = 3.0  # radians, or p.u.
_MAGNITUDES_PU = 0.2, 2.0


class _Sweeper:
    """Holds the voltages of a batch, and corrects one *part* of them at a time: ANGLE or MAGNITUDE."""

    def __init__(self, batch: GridBatch, start: Voltages, is_bounded: bool = False) -> None:
        self.batch = batch
        self.systems = DecoupledSystems(batch)
        self.voltages = start
        self.is_bounded = is_bounded
        self.corrections: tuple[Tensor, ...] = ()  # the last few, the older first

    def classical_half(self, part: int, resolvent: Resolvent) -> None:
        error, _ = self._errors(part)
        open_gate = error.new_ones(1, len(error), 1)
        self._correct(part, open_gate, (_solved(resolvent, error),))

    def gated_half(self, part: int, resolvents: list[Resolvent], gates: HalfSweepGates) -> None:
        error = gated_sum(gates.on_mismatch, self._errors(part))
        solutions = [_solved(resolvent, error) for resolvent in resolvents]
        if self.is_bounded:
            solutions = [solution.clamp(-_LONGEST_TERM, _LONGEST_TERM) for solution in solutions]
        terms = (*solutions, *self.corrections)
        correction = self._correct(part, gates.on_terms[: len(terms)], terms)
        self.corrections = (*self.corrections, correction)[-EARLIER_CORRECTIONS:]

    def resolvents(self, part: int, shifts: int, scale: Affine, ground: Affine | None = None) -> list[Resolvent]:
        """That part's system without a shift, and then with ever smaller ones."""
        stiffness = self.systems.constants.stiffness
        constant, slope = ground or (0, torch.zeros_like(stiffness))
        shifted = [Affine(constant + SHIFT_RATIO**power * stiffness, slope) for power in range(1, shifts)]
        return [self.systems.resolvent(part, scale, diagonal) for diagonal in (ground, *shifted)]

    def _errors(self, part: int) -> tuple[Tensor, Tensor]:
        """The mismatch that this part answers for, and the other."""
        p, q = mismatch(self.batch, self.voltages, per_volt=True)
        return (p, q) if part == ANGLE else (q, p)

    def _correct(self, part: int, gates: Tensor, terms: tuple[Tensor, ...]) -> Tensor:
        """Moves the unknowns by the gated sum of the terms, and returns that correction."""
        values, correction = gated_step(self.voltages[part], self.systems.free[part], gates, terms)
        if part == ANGLE:
            self.voltages = self.voltages._replace(va=values)
        else:
            self.voltages = self.voltages._replace(vm=values.clamp(*_MAGNITUDES_PU) if self.is_bounded else values)
        return correction


def _solved(resolvent: Resolvent, error: Tensor) -> Tensor:
    return resolvent(error.unsqueeze(1)).squeeze(1)


def fast_decoupled(batch: GridBatch, sweeps: int, start: Voltages | None = None) -> Voltages:
    """The classical method, by default from the base case."""
    sweeper = _Sweeper(batch, start or batch.base_start())
    for_angles = sweeper.systems.resolvent(ANGLE)
    for_magnitudes = sweeper.systems.resolvent(MAGNITUDE)
    for _ in range(sweeps):
        sweeper.classical_half(ANGLE, for_angles)
        sweeper.classical_half(MAGNITUDE, for_magnitudes)
    return sweeper.voltages


def with_magnitudes_corrected(batch: GridBatch, start: Voltages) -> Voltages:
    """Half a classical sweep. Set-points unlike the start's would otherwise spoil the first correction of angles."""
    sweeper = _Sweeper(batch, start)
    sweeper.classical_half(MAGNITUDE, sweeper.systems.resolvent(MAGNITUDE))
    return sweeper.voltages


def gated_sweeps(batch: GridBatch, gates: Gates, start: Voltages, is_bounded: bool = False) -> Iterator[Voltages]:
    """Yields the voltages after each sweep, without end. Past the sweeps that the gates cover, they start over.

    Training is bounded, as one scenario that runs away would turn the gradient of its whole batch to NaN.
    """
    sweeper = _Sweeper(batch, start, is_bounded)
    while True:
        yield from _once_through(sweeper, gates)


def _once_through(sweeper: _Sweeper, gates: Gates) -> Iterator[Voltages]:
    sweeper.corrections = ()
    sweeper.gated_half(ANGLE, sweeper.resolvents(ANGLE, gates.shifts, gates.first_scale), gates.halves[0])

    # That correction has shown which corridors carry the load.
    sweeper.systems.see_angles(sweeper.voltages.va)
    for_angles = sweeper.resolvents(ANGLE, gates.shifts, gates.angle_scale)
    for_magnitudes = sweeper.resolvents(MAGNITUDE, gates.shifts, gates.magnitude_scale, gates.magnitude_ground)
    sweeper.gated_half(MAGNITUDE, for_magnitudes, gates.halves[1])
    yield sweeper.voltages

    for on_angles, on_magnitudes in zip(gates.halves[2::2], gates.halves[3::2], strict=True):
        sweeper.gated_half(ANGLE, for_angles, on_angles)
        sweeper.gated_half(MAGNITUDE, for_magnitudes, on_magnitudes)
        yield sweeper.voltages
