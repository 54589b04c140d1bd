"""The figures of `rollspec report`: what each experiment reached, and by how much it differs from the baseline.

`--json` prints a `Report` as it is, so the keys of these classes are promised to users.
"""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

from .experiments import Experiment, differing_names
from .runs import ScoreName
from .scales import Scale, scale_of_runs
from .settings import SPECS, Settings, is_under
from .statistics import Statistic, interquartile_mean_of, mean_of


class Estimate(TypedDict):
    """A mean over runs."""

    mean: float
    interval: list[float] | None  # The ends of a 95% confidence interval. A single value has none.
    values: list[float]


class Figure(TypedDict):
    """Any other statistic of runs."""

    value: float
    interval: list[float] | None


class ExperimentResults(TypedDict):
    """One row of the table. Each figure is over the runs that have it, and is None if none does."""

    env: str
    label: str
    differences: Settings
    finished: bool
    seeds: int
    runs: list[str]
    final: Estimate | None
    best: Estimate | None
    best_on_new_seeds: Estimate | None
    baseline: bool
    difference: Figure | None  # Its mean score less that of the baseline on its env.
    frames: float | None
    seconds: float | None


class MethodResults(TypedDict):
    """One row of the table across envs. A method is the experiments that have one label, on every env."""

    label: str
    runs: int
    interquartile_mean: Figure
    baseline: bool
    difference: Figure | None


class Report(TypedDict):
    groups: list[ExperimentResults]
    score: ScoreName  # Which one the differences and the interquartile means are of.
    methods: list[MethodResults]
    scales: dict[str, Scale]  # By env, the scores that count as 0 and 1 in `methods`.
    scales_are_given: bool  # If not, they are the lowest and the highest run.


def choose_score(experiments: Sequence[Experiment]) -> ScoreName:
    """The figure to publish, unless some finished run has only the evaluations from its training."""
    runs = [run for experiment in experiments if experiment.is_finished for run in experiment.runs]
    is_lacking = any("final" in run.scores and "best_on_new_seeds" not in run.scores for run in runs)
    return "final" if is_lacking else "best_on_new_seeds"


def make_report(
    experiments: Sequence[Experiment],
    score: ScoreName,
    baselines: Mapping[str, Experiment],
    given_scales: Mapping[str, Scale] | None,
) -> Report:
    """Both `baselines` and `given_scales` are by env."""
    groups = [_results_of(experiment, score, baselines.get(experiment.env)) for experiment in experiments]
    methods = _methods_on_every_env(experiments, score)
    scales = _scales_of_runs(methods, score) if given_scales is None else dict(given_scales)
    return Report(
        groups=groups,
        score=score,
        methods=_results_across_envs(methods, score, baselines, scales) if scales else [],
        scales=scales,
        scales_are_given=given_scales is not None,
    )


def _results_of(experiment: Experiment, score: ScoreName, baseline: Experiment | None) -> ExperimentResults:
    difference = None
    if baseline is not None and baseline is not experiment and experiment.is_finished and experiment.scores(score):
        difference = _figure(mean_of(experiment.scores(score)).minus(mean_of(baseline.scores(score))))
    return ExperimentResults(
        env=experiment.env,
        label=experiment.label,
        differences=experiment.differences,
        finished=experiment.is_finished,
        seeds=len(experiment.runs),
        runs=[str(run.path) for run in experiment.runs],
        final=_estimate(experiment.scores("final")),
        best=_estimate(experiment.scores("best")),
        best_on_new_seeds=_estimate(experiment.scores("best_on_new_seeds")),
        baseline=baseline is experiment,
        difference=difference,
        frames=_mean(run.frames for run in experiment.runs),
        seconds=_mean(run.seconds for run in experiment.runs),
    )


def _estimate(scores: list[float]) -> Estimate | None:
    if not scores:
        return None
    mean = mean_of(scores)
    return Estimate(mean=mean.value, interval=mean.interval(), values=scores)


def _figure(statistic: Statistic) -> Figure:
    return Figure(value=statistic.value, interval=statistic.interval())


def _mean(figures: Iterable[float | None]) -> float | None:
    values = [figure for figure in figures if figure is not None]
    return statistics.fmean(values) if values else None


# Across envs

_Method = list[Experiment]  # It has one for each env.


def _methods_on_every_env(experiments: Sequence[Experiment], score: ScoreName) -> list[_Method]:
    """A method that skipped a hard env would look better than it is, and so is left out."""
    envs = dict.fromkeys(experiment.env for experiment in experiments)
    if len(envs) == 1:
        return []
    methods = []
    for label in dict.fromkeys(experiment.label for experiment in experiments if experiment.is_finished):
        method = [other for other in experiments if other.label == label and other.has_finite(score)]
        missing = [env for env in envs if all(experiment.env != env for experiment in method)]
        if missing:
            warnings.warn(f"{label} is not compared across envs: it has no score on {', '.join(missing)}", stacklevel=1)
        else:
            methods.append(method)
    return methods


def _scales_of_runs(methods: Sequence[_Method], score: ScoreName) -> dict[str, Scale]:
    """Empty for a single method, which on its own scale would score about a half however good it is."""
    if len(methods) == 1:
        warnings.warn(f"{methods[0][0].label} has no rival on every env. To score it, give --scales.", stacklevel=1)
        return {}
    scales = {}
    for experiments_on_env in zip(*methods, strict=True):
        scores = [value for experiment in experiments_on_env for value in experiment.scores(score)]
        scales[experiments_on_env[0].env] = scale_of_runs(scores)
    return scales


def _results_across_envs(
    methods: Sequence[_Method], score: ScoreName, baselines: Mapping[str, Experiment], scales: Mapping[str, Scale]
) -> list[MethodResults]:
    baseline = None
    for method in methods:
        if all(baselines.get(experiment.env) is experiment for experiment in method):
            baseline = method

    results = []
    for method in methods:
        _warn_if_tuned_for_each_env(method)
        statistic = _interquartile_mean(method, score, scales)
        difference = None
        if baseline is not None and baseline is not method:
            difference = _figure(statistic.minus(_interquartile_mean(baseline, score, scales)))
        row = MethodResults(
            label=method[0].label,
            runs=sum(len(experiment.scores(score)) for experiment in method),
            interquartile_mean=_figure(statistic),
            baseline=method is baseline,
            difference=difference,
        )
        results.append(row)
    return results


def _interquartile_mean(method: _Method, score: ScoreName, scales: Mapping[str, Scale]) -> Statistic:
    return interquartile_mean_of([scales[experiment.env].apply(experiment.scores(score)) for experiment in method])


def _warn_if_tuned_for_each_env(method: _Method) -> None:
    names = differing_names([experiment.runs[0] for experiment in method])
    tuned = [name for name in names if name != SPECS and not is_under(name, "env")]
    if tuned:
        warnings.warn(f"{method[0].label} has other settings on each env: {', '.join(tuned)}", stacklevel=1)
