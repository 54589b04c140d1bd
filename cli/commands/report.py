"""`rollspec report`: compare runs, in a table of results and in learning curves with a band across seeds."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from ..reports.experiments import find_runs, group_into_experiments
from ..reports.plot import draw_learning_curves
from ..reports.results_table import format_results, results_of

_DEFAULT_METRICS = ["return_mean"]


def main(argv: Sequence[str]) -> None:
    args = _make_parser().parse_intermixed_args(argv)
    experiments = group_into_experiments(find_runs(args.runs))
    metrics = args.metric if args.metric else _DEFAULT_METRICS
    draw_learning_curves(experiments, metrics, args.output)
    results = [results_of(experiment) for experiment in experiments]
    if args.json:
        print(json.dumps({"groups": results}))
        print(f"wrote {args.output}", file=sys.stderr)
    else:
        print(format_results(results))
        print(f"wrote {args.output}")


def _make_parser() -> argparse.ArgumentParser:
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
    return parser
