"""`rollspec report`: compare runs, in tables of results and in learning curves with a band across seeds."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from ...common.files import write_text
from ..reports.baselines import find_baselines
from ..reports.experiments import group_into_experiments
from ..reports.runs import ScoreName, find_runs, read_runs
from ..reports.scales import read_scales

_DEFAULT_METRICS = ["return_mean"]


def main(argv: Sequence[str]) -> None:
    args = _make_parser().parse_intermixed_args(argv)
    # These import SciPy and Matplotlib, which are slow, and which `--help` does not need.
    from ..reports.plot import draw_learning_curves
    from ..reports.results import choose_score, make_report
    from ..reports.spreadsheet import format_csv
    from ..reports.tables import format_latex, format_text

    experiments = group_into_experiments(read_runs(find_runs(args.runs), args.ignore))
    score = args.score if args.score else choose_score(experiments)
    baselines = {} if args.baseline is None else find_baselines(experiments, args.baseline, score)
    scales = None if args.scales is None else read_scales(args.scales, [experiment.env for experiment in experiments])
    report = make_report(experiments, score, baselines, scales)

    draw_learning_curves(experiments, args.metric if args.metric else _DEFAULT_METRICS, args.band, args.output)
    written = [args.output]
    for path, format_report in [(args.csv, format_csv), (args.latex, format_latex)]:
        if path is not None:
            write_text(path, format_report(report))
            written.append(path)

    print(json.dumps(report) if args.json else format_text(report))
    for path in written:
        print(f"wrote {path}", file=sys.stderr if args.json else sys.stdout)


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "rollspec report",
        description="Print each experiment's evaluations, with 95% confidence intervals over its seeds, and draw "
        "learning curves: a panel for each env and metric. Runs are pooled only if they differ in nothing but their "
        "seed. With several envs, also print each method's interquartile mean.",
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder, or a folder that holds some")
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="SETTING", help="pool runs that differ in this; repeatable"
    )

    comparing = parser.add_argument_group("comparing")
    comparing.add_argument("--baseline", help="show differences from this: a label, some of its words, or a folder")
    comparing.add_argument(
        "--score",
        choices=get_args(ScoreName),
        help="for differences and across envs (default: best_on_new_seeds, or final if a run lacks that)",
    )
    comparing.add_argument(
        "--scales",
        type=Path,
        metavar="FILE",
        help="a CSV file with the columns env,low,high: the scores that count as 0 and 1 across envs "
        "(default: each env's lowest and highest run)",
    )

    picture = parser.add_argument_group("the picture")
    picture.add_argument("--metric", action="append", help="a column of metrics.csv; repeatable (default: return_mean)")
    picture.add_argument(
        "--band",
        choices=("range", "interval"),
        default="range",
        help="from the lowest seed to the highest, or the mean's 95%% interval (default: %(default)s)",
    )
    picture.add_argument("-o", "--output", type=Path, default=Path("report.png"), help="(default: %(default)s)")

    tables = parser.add_argument_group("the tables")
    tables.add_argument("--csv", type=Path, metavar="FILE", help="also write every figure to this file")
    tables.add_argument("--latex", type=Path, metavar="FILE", help="also write the tables to this file, for booktabs")
    tables.add_argument("--json", action="store_true", help="print JSON, with each run's figures, in their place")
    return parser
