"""`rollspec report`: a table of results, and learning curves with a band across seeds."""

from __future__ import annotations

import argparse
import json
import math
import sys
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...common.runs import read_run
from ..reports.results_table import as_text, read_curve, summarize

Array = NDArray[Any]

# These differ between the seeds of one experiment, or do not change what is learned.
_IGNORED = (
    "seed",
    "resume",
    "progress",
    "threads",
    "logger",
    "objective",
    "checkpoint",
    "replays",
    "python_path",
    "algo.compile",
    "collector.num_workers",
)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "rollspec report",
        description="Print each experiment's evaluations, with 95% bootstrap intervals over its seeds, and draw "
        "learning curves: a panel for each env and metric. Runs that differ only in their seed share a line, their "
        "mean, inside a band from the lowest to the highest.",
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder, or a folder that holds some")
    parser.add_argument("--metric", action="append", help="a column of metrics.csv; repeatable (default: return_mean)")
    parser.add_argument("-o", "--output", type=Path, default=Path("report.png"), help="(default: %(default)s)")
    parser.add_argument(
        "--json", action="store_true", help="print JSON, with each run's figures, in place of the table"
    )
    args = parser.parse_intermixed_args(argv)
    runs: dict[Path, None] = {}
    for given in args.runs:
        if not (found := sorted(path.parent.resolve() for path in given.rglob("run.json"))):
            raise ValueError(f"{given} is not a run folder, and holds none")
        runs |= dict.fromkeys(found)
    experiments: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        description = read_run(run)
        ids = [part["id"] for recipe in description["envs"] or [] for part in (recipe, *recipe["wrappers"])]
        env = " + ".join(dict.fromkeys(id.rpartition(".")[2] for id in ids)) or "env"
        own = {key: description.get(key) for key in ("algorithm", "policy", "batch", "envs", "total_frames")}
        settings = _flat(description["config"] or own)
        # Seeds that each start from the same seed of another experiment belong together.
        source = Path(description.get("init_from") or "").parts
        settings["init_from"] = (
            "/".join("SEED" if part == str(description["seed"]) else part for part in source) or None
        )
        experiments[env][json.dumps(settings, sort_keys=True)].append(run)
    _draw(experiments, args.metric or ["return_mean"], args.output)
    groups = [
        summarize(env, _label(json.loads(key), list(map(json.loads, own))), seeds)
        for env, own in experiments.items()
        for key, seeds in own.items()
    ]
    print(json.dumps({"groups": groups}) if args.json else as_text(groups))
    print(f"wrote {args.output}", file=sys.stderr if args.json else sys.stdout)


def _flat(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if (name := f"{prefix}{key}") not in _IGNORED:
            flat |= _flat(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def _label(settings: Mapping[str, Any], others: Sequence[Mapping[str, Any]]) -> str:
    """The algorithm, and just enough settings to tell it from the other lines of that algorithm."""
    algorithm = settings.get(name := "algo._target_" if "algo._target_" in settings else "algorithm.id")
    alike = [other for other in others if other.get(name) == algorithm]
    words = [str(algorithm or "run").rpartition(".")[2]]
    for key, value in settings.items():
        if any(other.get(key) != value for other in alike):
            words.append(f"{key}={value}")
            alike = [other for other in alike if other.get(key) == value]
    return " ".join(words)


def band(curves: Sequence[Array]) -> tuple[Array, Array]:
    """Every curve on one grid of frames, and NaN where it has not begun or has ended."""
    grid = np.unique(np.concatenate([frames for frames, _ in curves]))
    return grid, np.array([np.interp(grid, x, y, left=np.nan, right=np.nan) for x, y in curves])


def _draw(experiments: Mapping[str, Mapping[str, list[Path]]], metrics: Sequence[str], output: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    panels = [(env, metric) for env in experiments for metric in metrics]
    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    with matplotlib.rc_context({"text.parse_math": False}):  # names are text, not formulas
        figure = Figure(figsize=(5.5 * columns, 3.6 * rows), layout="constrained")
        if output.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
            raise ValueError(f"{output} does not end as a picture's name does. Use .png, .svg or .pdf.")
        for number, (env, metric) in enumerate(panels, 1):
            axes = figure.add_subplot(
                rows, columns, number, title=textwrap.fill(env, 50), xlabel="frames", ylabel=metric
            )
            settings = [json.loads(key) for key in experiments[env]]
            for own, runs in zip(settings, experiments[env].values(), strict=True):
                if curves := [curve for run in runs if (curve := read_curve(run, metric)).size]:
                    frames, values = band(curves)
                    label = f"{_label(own, settings)} ({len(curves)} {'seed' if len(curves) == 1 else 'seeds'})"
                    (line,) = axes.plot(frames, np.nanmean(values, 0), label=label)
                    line.set_marker("o" if len(frames) == 1 else "")
                    low, high = np.nanmin(values, 0), np.nanmax(values, 0)
                    axes.fill_between(frames, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(alpha=0.3)
            axes.legend(fontsize="small")
        figure.savefig(output, dpi=100)
