"""Summaries, intervals and paired differences. A failure is an infinite error: it is never left out."""

import numpy as np
from numpy import ndarray as Array
from scipy.special import stdtrit

CLEAR, ONE_SEED, NOISE, FAILURES = "clear", "clear on these scenarios; seeds not tested", "could be noise", "failures"
_CAP = 0.99  # the quantile of a model's leads over another


def summarise(errors: Array) -> dict[str, float]:
    """Of errors [seeds, scenarios]. The interval is the mean's, at 95 %, from the spread between seeds."""
    by_seed = errors.mean(axis=1)
    pooled = errors.ravel()
    spread = _standard_error(by_seed) * stdtrit(len(by_seed) - 1, 0.975) if len(by_seed) > 1 else np.nan
    p95, p99 = np.quantile(pooled, [0.95, 0.99], method="inverted_cdf")
    return {
        "scenarios": errors.shape[1],
        "mean": by_seed.mean(),
        "interval": spread,
        "p95": p95,
        "p99": p99,
        "max": pooled.max(),
        "failures": int(np.isinf(pooled).sum()),
    }


def compare(first: Array, second: Array, seeds_pair_up: bool, has_untested_seed: bool) -> dict[str, float | str]:
    """The mean of `first` less `second`, each [seeds, scenarios], with a 95 % interval."""
    if not (np.isfinite(first).all() and np.isfinite(second).all()):
        return {"difference": np.nan, "interval": np.nan, "verdict": FAILURES}
    by_scenario = first.mean(axis=0) - second.mean(axis=0)
    by_seed = [first.mean(axis=1) - second.mean(axis=1)] if seeds_pair_up else [first.mean(axis=1), second.mean(axis=1)]
    difference = by_scenario.mean()
    interval = _interval(by_scenario, by_seed)
    # One huge lead widens the interval until it holds zero. A lead that stands with its largest parts capped is real.
    leads = np.sign(difference) * by_scenario
    capped = np.minimum(leads, np.quantile(leads, _CAP))
    is_noise = abs(difference) <= interval and capped.mean() <= _interval(capped, by_seed)
    verdict = NOISE if is_noise else ONE_SEED if has_untested_seed else CLEAR
    return {"difference": difference, "interval": interval, "verdict": verdict}


def _interval(by_scenario: Array, by_seed: list[Array]) -> float:
    """Both the scenarios and the training seed are noise. Their variances add, with Welch's degrees of freedom."""
    if len(by_scenario) < 2:
        return np.inf
    samples = [sample for sample in (by_scenario, *by_seed) if len(sample) > 1]
    variances = np.array([_standard_error(sample) ** 2 for sample in samples])
    if not variances.any():
        return 0.0
    shares = variances / variances.sum()
    freedom = 1 / (shares**2 / [len(sample) - 1 for sample in samples]).sum()
    return np.sqrt(variances.sum()) * stdtrit(freedom, 0.975)


def _standard_error(sample: Array) -> float:
    return float(sample.std(ddof=1) / np.sqrt(len(sample))) if np.isfinite(sample).all() else np.nan
