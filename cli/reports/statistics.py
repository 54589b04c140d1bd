"""The figures of `rollspec report`, and their 95% confidence intervals. One run is one observation.

Every interval is Student's t, with Welch's degrees of freedom where there are several samples. A percentile bootstrap
would be too narrow: of three seeds it is their range, which holds the true mean three times in four.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

_UPPER_QUANTILE = 0.975
_TRIMMED_SHARE = 0.25  # At each end.


class SamplingError(NamedTuple):
    """What one sample of runs adds to the uncertainty of a statistic."""

    variance: float
    degrees_of_freedom: float


class Statistic(NamedTuple):
    """A figure that was computed from independent samples of runs."""

    value: float
    errors: list[SamplingError]

    def minus(self, other: Statistic) -> Statistic:
        return Statistic(self.value - other.value, self.errors + other.errors)

    def interval(self) -> list[float] | None:
        """Return its two ends, or None if a sample has a single run, or a score that is not finite."""
        variance = sum(error.variance for error in self.errors)
        if not math.isfinite(variance):
            return None
        if variance == 0:
            return [self.value, self.value]
        # This is the Welch-Satterthwaite equation.
        degrees_of_freedom = 1 / sum(
            (error.variance / variance) ** 2 / error.degrees_of_freedom for error in self.errors
        )
        margin = float(stats.t.ppf(_UPPER_QUANTILE, degrees_of_freedom)) * math.sqrt(variance)
        return [self.value - margin, self.value + margin]


def mean_of(scores: Sequence[float]) -> Statistic:
    return Statistic(float(np.mean(scores)), [_error_of_mean(np.array(scores))])


def _error_of_mean(scores: NDArray[np.float64]) -> SamplingError:
    num_runs = len(scores)
    if num_runs == 1 or not np.isfinite(scores).all():
        return SamplingError(math.nan, 0)
    # The shift changes nothing, except that equal scores get a variance of exactly zero.
    variance = float(np.var(scores - scores[0], ddof=1))
    return SamplingError(variance / num_runs, num_runs - 1)


def interquartile_mean_of(scores_by_env: Sequence[Sequence[float]]) -> Statistic:
    """The mean of the middle half of all scores. Each env weighs the same, however many runs it has.

    Its variance is Tukey and McLaughlin's, from the scores clipped to that half. It is taken within each env, since
    another set of runs would have other seeds and the same envs.
    """
    common_length = math.lcm(*[len(scores) for scores in scores_by_env])
    pooled = np.concatenate([np.repeat(scores, common_length // len(scores)) for scores in scores_by_env])
    middle = stats.trimboth(pooled, _TRIMMED_SHARE)
    kept_share = len(middle) / len(pooled)

    errors = []
    for scores in scores_by_env:
        clipped = np.clip(scores, middle.min(), middle.max())
        error = _error_of_mean(clipped / (kept_share * len(scores_by_env)))
        # A clipped score says little of the spread, so only the share that is kept counts.
        errors.append(SamplingError(error.variance, error.degrees_of_freedom * kept_share))
    return Statistic(float(middle.mean()), errors)


def interval_band(curves: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the lower and the upper ends of the mean's interval at each point. `curves` has a row for each run."""
    margin = stats.t.ppf(_UPPER_QUANTILE, len(curves) - 1) * stats.sem(curves, axis=0)
    mean = curves.mean(axis=0)
    return np.array([mean - margin, mean + margin])
