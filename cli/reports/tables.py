"""A `Report` as tables for people to read: in a terminal, or in LaTeX."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from ...common.text import format_table
from .results import Estimate, ExperimentResults, MethodResults, Report

_SCORE_HEADINGS = {"final": "final", "best": "best", "best_on_new_seeds": "best, on new seeds"}
_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "#$%&_{}"},
    **{character: "{" + character + "}" for character in "[]*"},  # The `\\` that ends a row would read these.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",
}
_NUM_NAME_COLUMNS = 2  # Those that every table begins with. The others hold figures.


class _Table(NamedTuple):
    rows: list[list[str]]  # The first has the headings.
    caption: str


def format_text(report: Report) -> str:
    return "\n\n".join(f"{format_table(table.rows)}\n\n{table.caption}" for table in _tables(report))


def format_latex(report: Report) -> str:
    """Each table is a `tabular` that needs the booktabs package, after a comment that says what its figures are."""
    experiments, *others = _tables(report)
    # With all three scores, the table would be wider than a page.
    kept = ("env", "settings", "seeds", _SCORE_HEADINGS[report["score"]], "difference")
    return "\n".join(_tabular(table) for table in [_with_columns(experiments, kept), *others])


def _with_columns(table: _Table, headings: Sequence[str]) -> _Table:
    positions = [position for position, heading in enumerate(table.rows[0]) if heading in headings]
    return table._replace(rows=[[row[position] for position in positions] for row in table.rows])


def _tabular(table: _Table) -> str:
    lines = []
    for row in table.rows:
        names = [_escape_latex(cell) for cell in row[:_NUM_NAME_COLUMNS]]
        figures = [re.sub(r"-(?=\d)", "$-$", cell) for cell in row[_NUM_NAME_COLUMNS:]]
        lines.append(" & ".join(names + figures) + r" \\")
    headings, *body = lines
    alignment = ("l" * _NUM_NAME_COLUMNS).ljust(len(table.rows[0]), "r")
    comments = [f"% {_printable(line)}" for line in table.caption.splitlines()]
    opening = [*comments, r"\begin{tabular}{" + alignment + "}", r"\toprule", headings, r"\midrule"]
    return "\n".join([*opening, *body, r"\bottomrule", r"\end{tabular}", ""])


def _escape_latex(text: str) -> str:
    escaped = _printable(text).translate(str.maketrans(_LATEX_ESCAPES))
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens would be set as a dash.


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _tables(report: Report) -> list[_Table]:
    if not report["methods"]:
        return [_experiments_table(report)]
    return [_experiments_table(report), _methods_table(report)]


def _experiments_table(report: Report) -> _Table:
    has_baseline = any(results["baseline"] for results in report["groups"])
    rows = [["env", "settings", "seeds", *_SCORE_HEADINGS.values(), "frames", "seconds"]]
    for results in report["groups"]:
        estimates = [results["final"], results["best"], results["best_on_new_seeds"]]
        scores = [_format_estimate(estimate, results["seeds"]) for estimate in estimates]
        counts = [_format_count(results["frames"]), _format_count(results["seconds"])]
        rows.append([results["env"], results["label"], str(results["seeds"]), *scores, *counts])

    caption = "Mean return over seeds, with its 95% t interval."
    if has_baseline:
        _add_differences(rows, report["groups"])
        caption += (
            f"\nThe difference from the baseline is in '{_SCORE_HEADINGS[report['score']]}', with Welch's interval."
        )
    return _Table(rows, caption)


def _methods_table(report: Report) -> _Table:
    rows = [["envs", "settings", "runs", "interquartile mean"]]
    for results in report["methods"]:
        figure = results["interquartile_mean"]
        score = _format_interval(figure["value"], figure["interval"])
        rows.append([f"all {len(report['scales'])}", results["label"], str(results["runs"]), score])
    if any(results["baseline"] for results in report["methods"]):
        _add_differences(rows, report["methods"])

    ends = "the given low and high" if report["scales_are_given"] else "the lowest and the highest run"
    lines = [
        f"Interquartile mean of '{_SCORE_HEADINGS[report['score']]}' over envs and seeds, with its 95% t interval.",
        f"On each env, 0 and 1 are {ends}:",
        *[
            f"  {env}: {_format_number(low)} and {_format_number(high)}"
            for env, (low, high) in report["scales"].items()
        ],
    ]
    return _Table(rows, "\n".join(lines))


def _add_differences(rows: list[list[str]], all_results: Sequence[ExperimentResults | MethodResults]) -> None:
    headings, *body = rows
    headings.append("difference")
    for row, results in zip(body, all_results, strict=True):
        difference = results["difference"]
        if difference is None:
            row.append("baseline" if results["baseline"] else "-")
        else:
            sign = "+" if difference["value"] > 0 else ""
            row.append(sign + _format_interval(difference["value"], difference["interval"]))


def _format_estimate(estimate: Estimate | None, num_seeds: int) -> str:
    """The text ends in `of 2` if only two of the seeds have the figure."""
    if estimate is None:
        return "-"
    text = _format_interval(estimate["mean"], estimate["interval"])
    if len(estimate["values"]) < num_seeds:
        text += f" of {len(estimate['values'])}"
    return text


def _format_interval(value: float, interval: Sequence[float] | None) -> str:
    """Return such text as `4 (1 to 9)`."""
    if interval is None:
        return _format_number(value)
    low, high = interval
    if low == high:
        return f"{_format_number(value)} (no spread)"  # That does not show that no other seed would differ.
    return f"{_format_number(value)} ({_format_number(low)} to {_format_number(high)})"


def _format_number(value: float) -> str:
    """Four significant digits, but a large number in full."""
    return f"{value:,.0f}" if 1000 <= abs(value) < math.inf else f"{value:.4g}"


def _format_count(count: float | None) -> str:
    return "-" if count is None else f"{count:,.0f}"
