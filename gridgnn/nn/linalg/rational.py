"""Positive rational approximations λ^-exponent ≈ Σ w_j / (λ + μ_j)."""

from functools import lru_cache

import numpy as np
from numpy import ndarray as Array
from scipy.optimize import nnls

RUNGS_PER_DECADE = 2  # fits are tabulated for condition numbers 10^(1/2), 10^1, …
RUNGS = 24
EXPONENT_KNOTS = 128
_FREQUENCIES = 64


def fit_weights(shifts: Array, frequencies: Array, exponent: float) -> Array:
    """The non-negative weights with the least squared relative error."""
    basis = frequencies[:, None] ** exponent / (frequencies[:, None] + shifts)
    scale = np.linalg.norm(basis, axis=0)  # unscaled columns stall NNLS at 16 shifts
    return nnls(basis / scale, np.ones(len(frequencies)), maxiter=200 * len(shifts))[0] / scale


def relative_error(shifts: Array, weights: Array, frequencies: Array, exponent: float) -> Array:
    return np.abs((weights / (frequencies[:, None] + shifts)).sum(axis=1) * frequencies**exponent - 1)


def spanning_shifts(count: int, condition: float) -> Array:
    """Shifts for a spectrum centred on 1, evenly spaced in the logarithm, as far out as fits λ^-0.5 best."""
    frequencies = _spectrum(condition)
    half_width = np.log(condition) / 2
    if count == 1:
        return np.ones(1)
    candidates = [np.exp(np.linspace(-reach, reach, count)) for reach in np.linspace(0.3, half_width + 4, 40)]
    return min(candidates, key=lambda s: relative_error(s, fit_weights(s, frequencies, 0.5), frequencies, 0.5).max())


def _spectrum(condition: float) -> Array:
    return np.geomspace(condition**-0.5, condition**0.5, _FREQUENCIES)


@lru_cache(maxsize=16)
def fit_table(count: int, shift_range: tuple[float, float] | None) -> tuple[Array, Array]:
    """Shifts [rungs, count] and weights [rungs, knots, count] for spectra centred on 1.

    A fit depends only on the spectrum's width, so each graph looks its own up instead of running NNLS in a batch.
    Knot i is the exponent (i - 1/2) / EXPONENT_KNOTS. `shift_range` is relative to the spectrum's upper end.
    """
    exponents = (np.arange(EXPONENT_KNOTS + 2) - 0.5) / EXPONENT_KNOTS
    shifts, weights = [], []
    for condition in 10 ** (np.arange(1, RUNGS + 1) / RUNGS_PER_DECADE):
        given = None if shift_range is None else np.geomspace(*shift_range, count) * condition**0.5
        shifts.append(spanning_shifts(count, condition) if given is None else given)
        frequencies = _spectrum(condition)
        weights.append([fit_weights(shifts[-1], frequencies, exponent) for exponent in exponents])
    return np.array(shifts), np.array(weights)
