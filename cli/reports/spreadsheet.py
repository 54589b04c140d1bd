"""A `Report` as CSV: a row for each figure, with all its digits, and the ends of its interval in their own columns."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator
from typing import NamedTuple

from ...common.text import spreadsheet_text
from .results import Report

_HEADINGS = ("env", "settings", "runs", "statistic", "score", "value", "low", "high")


class _Row(NamedTuple):
    env: str  # Empty for a figure across envs.
    label: str
    num_runs: int
    statistic: str
    score: str
    value: float
    interval: list[float] | None


def format_csv(report: Report) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_HEADINGS)
    for row in [*_experiment_rows(report), *_method_rows(report)]:
        names = [spreadsheet_text(row.env), spreadsheet_text(row.label)]
        ends = ["", ""] if row.interval is None else row.interval
        writer.writerow([*names, row.num_runs, row.statistic, row.score, row.value, *ends])
    return text.getvalue()


def _experiment_rows(report: Report) -> Iterator[_Row]:
    for results in report["groups"]:
        env = results["env"]
        label = results["label"]
        for score in ("final", "best", "best_on_new_seeds"):
            estimate = results[score]
            if estimate is None:
                continue
            num_runs = len(estimate["values"])
            yield _Row(env, label, num_runs, "mean", score, estimate["mean"], estimate["interval"])
            difference = results["difference"]
            if difference is not None and score == report["score"]:
                yield _Row(env, label, num_runs, "difference", score, difference["value"], difference["interval"])
        for name in ("frames", "seconds"):
            count = results[name]
            if count is not None:
                yield _Row(env, label, results["seeds"], "mean", name, count, None)


def _method_rows(report: Report) -> Iterator[_Row]:
    for results in report["methods"]:
        figures = {
            "interquartile_mean": results["interquartile_mean"],
            "interquartile_mean_difference": results["difference"],
        }
        for name, figure in figures.items():
            if figure is not None:
                yield _Row(
                    "", results["label"], results["runs"], name, report["score"], figure["value"], figure["interval"]
                )
