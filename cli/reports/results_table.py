"""The table of `rollspec report`: what each experiment reached, and what that took.

`--json` prints the same `ExperimentResults`, so their keys are promised to users.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np

from ...common.files import read_json
from ...common.text import format_table
from .curves import read_curve
from .experiments import Experiment

_SCORE = "eval_return_mean"
_NUM_RESAMPLES = 10_000
_HEADINGS = ("env", "settings", "seeds", "final", "best", "best, on new seeds", "frames", "seconds")


@dataclass
class _RunFigures:
    """What one run reached. A figure is None if the run lacks it, as one that is under way may."""

    final: float | None = None  # The score of its last evaluation.
    best: float | None = None  # The highest score of any.
    best_on_new_seeds: float | None = None  # The best checkpoint's score, on seeds that did not choose it.
    frames: float | None = None
    seconds: float | None = None


class Estimate(TypedDict):
    """A mean over runs."""

    mean: float
    interval: list[float] | None  # The ends of a 95% percentile bootstrap interval. A single value has none.
    values: list[float]


class ExperimentResults(TypedDict):
    """One row of the table. Each figure is over the runs that have it, and is None if none does."""

    env: str
    label: str
    seeds: int
    runs: list[str]
    final: Estimate | None
    best: Estimate | None
    best_on_new_seeds: Estimate | None
    frames: float | None
    seconds: float | None


def results_of(experiment: Experiment) -> ExperimentResults:
    all_figures = [_read_figures(run) for run in experiment.runs]
    return ExperimentResults(
        env=experiment.env,
        label=experiment.label,
        seeds=len(experiment.runs),
        runs=[str(run) for run in experiment.runs],
        final=estimate(figures.final for figures in all_figures),
        best=estimate(figures.best for figures in all_figures),
        best_on_new_seeds=estimate(figures.best_on_new_seeds for figures in all_figures),
        frames=_mean(figures.frames for figures in all_figures),
        seconds=_mean(figures.seconds for figures in all_figures),
    )


def _read_figures(run: Path) -> _RunFigures:
    figures = _RunFigures()
    scores = read_curve(run, _SCORE, required=False)
    if not scores.is_empty:
        figures.final = scores.values[-1]
        figures.best = scores.values.max()
    times = read_curve(run, "seconds", required=False)
    if not times.is_empty:
        figures.frames = times.frames[-1]
        figures.seconds = times.values[-1]
    summary_path = run / "summary.json"
    if summary_path.exists():
        figures.best_on_new_seeds = read_json(summary_path, "rollspec-summary", 1).get(_SCORE)
    return figures


def estimate(figures: Iterable[float | None]) -> Estimate | None:
    """Return the mean of the figures that are there, and an interval for it. Return None if none is there."""
    values = [float(figure) for figure in figures if figure is not None]
    if not values:
        return None
    interval = None
    if len(values) > 1:
        # With a fixed seed and sorted values, the same runs give the same interval in any order.
        resamples = np.random.default_rng(0).choice(sorted(values), (_NUM_RESAMPLES, len(values)))
        interval = np.percentile(resamples.mean(axis=1), [2.5, 97.5]).tolist()
    return Estimate(mean=float(np.mean(values)), interval=interval, values=values)


def _mean(figures: Iterable[float | None]) -> float | None:
    result = estimate(figures)
    return None if result is None else result["mean"]


def format_results(all_results: Sequence[ExperimentResults]) -> str:
    rows: list[Sequence[object]] = [_HEADINGS]
    for results in all_results:
        num_seeds = results["seeds"]
        row = [
            results["env"],
            results["label"],
            num_seeds,
            _format_estimate(results["final"], num_seeds),
            _format_estimate(results["best"], num_seeds),
            _format_estimate(results["best_on_new_seeds"], num_seeds),
            _format_count(results["frames"]),
            _format_count(results["seconds"]),
        ]
        rows.append(row)
    return format_table(rows)


def _format_estimate(result: Estimate | None, num_seeds: int) -> str:
    """Return such text as `4 (1 to 9)`, followed by `of 2` if only two of the seeds have the figure."""
    if result is None:
        return "-"
    text = f"{result['mean']:,.4g}"
    if result["interval"] is not None:
        low, high = result["interval"]
        text += f" ({low:,.4g} to {high:,.4g})"
    if len(result["values"]) < num_seeds:
        text += f" of {len(result['values'])}"
    return text


def _format_count(count: float | None) -> str:
    return "-" if count is None else f"{count:,.0f}"
