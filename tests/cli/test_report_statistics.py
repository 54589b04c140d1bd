"""The report's intervals cover what they say. `pytest -s` prints the shares that the docs give."""

import numpy as np
import pytest
from scipy import stats

from rollspec.cli.reports.scales import scale_of_runs
from rollspec.cli.reports.statistics import interquartile_mean_of, interval_band, mean_of

NUM_TRIALS = 1000
SEEDS = pytest.mark.parametrize("num_seeds", [3, 5, 10])
# The mean and the deviation of a method's scaled score, on each env.
SUITES = {
    "2 envs, alike": ([0.5, 0.5], [0.1, 0.1]),
    "2 envs, far apart": ([0.2, 0.8], [0.05, 0.1]),
    "3 envs, far apart": ([0.1, 0.5, 0.9], [0.05, 0.1, 0.05]),
    "5 envs": ([0.2, 0.4, 0.5, 0.7, 0.9], [0.05, 0.1, 0.2, 0.1, 0.15]),
}


def coverage(intervals, truth):
    share = np.mean([low <= truth <= high for low, high in intervals])
    print(f" covers {share:.1%}")
    return share


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def test_the_intervals_are_scipys_t_tests():
    one, other = [1.0, 4.0, 9.0], [2.0, 2.5, 3.0, 7.0]
    assert mean_of(one).interval() == pytest.approx(stats.ttest_1samp(one, 0).confidence_interval())
    welch = stats.ttest_ind(one, other, equal_var=False).confidence_interval()
    assert mean_of(one).minus(mean_of(other)).interval() == pytest.approx(welch)


def test_one_run_gives_no_interval():
    assert mean_of([3.0]).interval() is None
    assert mean_of([1.0, 2.0]).minus(mean_of([3.0])).interval() is None
    assert interquartile_mean_of([[1.0, 2.0], [3.0]]).interval() is None


def test_the_interquartile_mean_is_scipys_and_weighs_every_env_alike():
    scores = normal(3, 5)
    assert interquartile_mean_of(scores).value == pytest.approx(stats.trim_mean(scores.ravel(), 0.25))
    assert interquartile_mean_of([[0.0] * 2, [1.0] * 10]).value == 0.5


@SEEDS
def test_a_means_interval_covers(num_seeds):
    assert 0.93 < coverage([mean_of(scores).interval() for scores in normal(NUM_TRIALS, num_seeds)], 0) < 0.97


@SEEDS
def test_the_band_covers_at_each_point(num_seeds):
    assert 0.93 < coverage(interval_band(normal(NUM_TRIALS, num_seeds).T).T, 0) < 0.97


@SEEDS
def test_a_differences_interval_covers_though_one_side_varies_more(num_seeds):
    trials = normal(NUM_TRIALS, 2, num_seeds)
    intervals = [mean_of(1 + 3 * one).minus(mean_of(other)).interval() for one, other in trials]
    assert 0.93 < coverage(intervals, 1) < 0.97


def suite_scores(suite, num_trials, num_seeds, seed):
    """Return `[trial, env, seed]` scores, and the interquartile mean of endless seeds."""
    means, deviations = np.array(SUITES[suite])[..., None]
    quantiles = stats.norm.ppf(np.linspace(0, 1, 4002)[1:-1])
    truth = stats.trim_mean((means + deviations * quantiles).ravel(), 0.25)
    return means + deviations * normal(num_trials, len(means), num_seeds, seed=seed), truth


@SEEDS
@pytest.mark.parametrize(
    "suite", ["5 envs", *[pytest.param(name, marks=pytest.mark.slow) for name in list(SUITES)[:3]]]
)
def test_an_interquartile_means_interval_and_that_of_a_difference_cover(suite, num_seeds):
    trials, truth = suite_scores(suite, NUM_TRIALS, num_seeds, seed=0)
    means = [interquartile_mean_of(scores) for scores in trials]
    assert 0.89 < coverage([mean.interval() for mean in means], truth) < 0.995
    rival_trials, _ = suite_scores(suite, NUM_TRIALS, num_seeds, seed=1)
    differences = [
        interquartile_mean_of(2 * scores).minus(mean) for scores, mean in zip(rival_trials, means, strict=True)
    ]
    assert 0.89 < coverage([difference.interval() for difference in differences], truth) < 0.995


@SEEDS
def test_equal_methods_seldom_seem_to_differ_on_the_scale_of_their_own_runs(num_seeds):
    intervals = []
    for by_env in normal(NUM_TRIALS // 2, 3, 2, num_seeds):
        scaled = np.array([[scale_of_runs(pair.ravel()).apply(scores) for scores in pair] for pair in by_env])
        intervals.append(interquartile_mean_of(scaled[:, 0]).minus(interquartile_mean_of(scaled[:, 1])).interval())
    assert 0.92 < coverage(intervals, 0) < 0.995


@pytest.mark.parametrize(("num_seeds", "documented"), [(3, 0.48), (5, 0.66), (10, 0.88)])
def test_failures_that_the_seeds_happen_to_miss_are_not_covered(num_seeds, documented):
    has_failed = np.random.default_rng(1).random((NUM_TRIALS, num_seeds)) < 0.2
    trials = np.where(has_failed, 0, 1) + 0.02 * normal(NUM_TRIALS, num_seeds)
    assert coverage([mean_of(scores).interval() for scores in trials], 0.8) == pytest.approx(documented, abs=0.03)
