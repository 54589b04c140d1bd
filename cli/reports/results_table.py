"""The table of `rollspec report`: what each group of seeds reached, and what that took."""

from __future__ import annotations

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...common.files import read_json
from ...common.text import format_table

_SCORE = "eval_return_mean"
_RESAMPLES = 10_000
_HEADINGS = {"final": "final", "best": "best", "best_on_new_seeds": "best, on new seeds"}


def read_curve(run: Path, metric: str, required: bool = True) -> NDArray[Any]:
    with (run / "metrics.csv").open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file)
        if required and not {metric, "frames"} <= set(reader.fieldnames or ()):
            raise ValueError(f"{file.name} has no column {metric!r}; it has {', '.join(reader.fieldnames or ())}")
        try:
            # A row without its last column is still being written.
            rows = [row for row in reader if row.get(metric) and None not in row.values()]
            return np.array([(float(row["frames"]), float(row[metric])) for row in rows]).reshape(-1, 2).T
        except ValueError as error:
            raise ValueError(f"{file.name}: {error}") from None


def _figures(run: Path) -> dict[str, float]:
    figures, scores, times = dict[str, float](), read_curve(run, _SCORE, False)[1], read_curve(run, "seconds", False)
    if scores.size:
        figures |= {"final": scores[-1], "best": scores.max()}
    if times.size:
        figures |= {"frames": times[0, -1], "seconds": times[1, -1]}
    if (path := run / "summary.json").exists() and _SCORE in (summary := read_json(path, "rollspec-summary", 1)):
        figures["best_on_new_seeds"] = summary[_SCORE]
    return figures


def estimate(values: Sequence[float]) -> dict[str, Any] | None:
    """The mean, and a 95% percentile bootstrap interval for it. One value has none."""
    if not values:
        return None
    means = np.random.default_rng(0).choice(sorted(values), (_RESAMPLES, len(values))).mean(1)
    interval = np.percentile(means, [2.5, 97.5]).tolist() if len(values) > 1 else None
    return {"mean": float(np.mean(values)), "interval": interval, "values": list(map(float, values))}


def summarize(env: str, label: str, runs: Sequence[Path]) -> dict[str, Any]:
    """A figure that some runs lack, as those under way do, is of the others."""
    figures = list(map(_figures, runs))
    found = {
        name: estimate([own[name] for own in figures if name in own]) for name in (*_HEADINGS, "frames", "seconds")
    }
    costs = {name: cost and cost["mean"] for name in ("frames", "seconds") for cost in [found[name]]}
    return {"env": env, "label": label, "seeds": len(runs), "runs": list(map(str, runs))} | found | costs


def as_text(groups: Sequence[Mapping[str, Any]]) -> str:
    rows = [("env", "settings", "seeds", *_HEADINGS.values(), "frames", "seconds")]
    for group in groups:
        costs = ("-" if group[name] is None else f"{group[name]:,.0f}" for name in ("frames", "seconds"))
        cells = (_cell(group[name], group["seeds"]) for name in _HEADINGS)
        rows.append((group["env"], group["label"], group["seeds"], *cells, *costs))
    return format_table(rows)


def _cell(found: Mapping[str, Any] | None, seeds: int) -> str:
    if found is None:
        return "-"
    interval = " ({:,.4g} to {:,.4g})".format(*found["interval"]) if found["interval"] else ""
    return f"{found['mean']:,.4g}{interval}" + (f" of {len(found['values'])}" if len(found["values"]) < seeds else "")
