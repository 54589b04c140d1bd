"""`rollspec eval`: play a run's policy on distinct seeds, and print statistics of the episodes."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ...common.text import format_table
from ..run_arguments import add_checkpoint_arguments, add_episode_arguments, add_play_arguments

if TYPE_CHECKING:
    from ...collectors import Evaluation

_MAX_EPISODE_REPLAYS = 5

Statistics = Mapping[str, float]  # By name, such as "mean" or "p95".


def main(argv: Sequence[str]) -> None:
    args = _parse_arguments(argv)
    # These are slow, so they come after --help and any error in the arguments.
    from ...collectors import evaluate, record_replays
    from ...training.callbacks.episode_replays import replay_prefix
    from ..stored_run import StoredRun

    setup = StoredRun(args.run, args.checkpoint).play_setup(args)
    policy = None if args.random else setup.policy
    episode_options = setup.episode_options(args)
    with setup.open_envs(args.num_envs, args.num_workers) as envs:
        evaluation = evaluate(
            policy=policy, episodes=args.episodes, random_groups=args.random_group, **envs, **episode_options
        )
        if args.replays:
            record_replays(
                envs["env"],
                policy,
                args.replays,
                episodes=min(_MAX_EPISODE_REPLAYS, args.episodes),
                prefix=replay_prefix(setup.frames),
                **episode_options,
            )

    keys = args.key
    if not keys:
        keys = ["return", *(f"return_{group}" for group in evaluation.group_returns)]
    statistics_by_key = {key: _statistics(evaluation, key, args.percentiles, args.thresholds) for key in keys}
    if args.json:
        print(_as_json(statistics_by_key, evaluation, setup.frames))
    else:
        print(_as_table(statistics_by_key, setup.frames))


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("rollspec eval", description="Evaluate a run's policy on distinct seeds.")
    add_checkpoint_arguments(parser, default="best")
    add_play_arguments(parser)
    add_episode_arguments(parser)
    parser.add_argument(
        "--key",
        action="append",
        default=[],
        help="report the length or a final-info key in place of the return; repeatable",
    )
    parser.add_argument("--percentiles", type=float, nargs="+", default=[5, 25, 50, 75, 95], metavar="P")
    parser.add_argument(
        "--thresholds", type=float, nargs="+", default=[], metavar="X", help="report the share above each"
    )
    parser.add_argument(
        "--random-group", action="append", default=[], metavar="GROUP", help="these agents act at random; repeatable"
    )
    parser.add_argument(
        "--replays",
        type=Path,
        metavar="FOLDER",
        help=f"also play the first {_MAX_EPISODE_REPLAYS} seeds again, and record that",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every episode, in place of a table")
    args = parser.parse_args(argv)
    if not all(0 <= percent <= 100 for percent in args.percentiles):
        parser.error("--percentiles go from 0 to 100")
    if args.random_group and args.replays:
        parser.error("replays are of the policy alone, so they cannot be recorded with --random-group")
    return args


def _statistics(
    evaluation: Evaluation, key: str, percentiles: Sequence[float], thresholds: Sequence[float]
) -> Statistics:
    """`key` is `return`, `length`, a group's return, or a key of the final info."""
    if key == "length":
        # An evaluation has no summary of its lengths, so they take the place of its returns.
        evaluation = dataclasses.replace(evaluation, returns=evaluation.lengths)
    summary_key = None if key in ("return", "length") else key
    return evaluation.summary(summary_key, percentiles=percentiles, thresholds=thresholds)


def _as_json(statistics_by_key: Mapping[str, Statistics], evaluation: Evaluation, frames: int) -> str:
    report = {
        "frames": frames,
        "statistics": {key: _null_unless_finite(statistics) for key, statistics in statistics_by_key.items()},
        "seeds": evaluation.seeds,
        "returns": evaluation.returns.tolist(),
        "lengths": evaluation.lengths.tolist(),
    }
    return json.dumps(report)


def _null_unless_finite(statistics: Statistics) -> dict[str, float | None]:
    """JSON has no NaN, which is the standard error of a single episode."""
    return {name: value if math.isfinite(value) else None for name, value in statistics.items()}


def _as_table(statistics_by_key: Mapping[str, Statistics], frames: int) -> str:
    """Return a column for each key, and a row for each statistic."""
    columns = list(statistics_by_key.values())
    rows = [[f"at {frames:,} frames", *statistics_by_key]]
    for name in columns[0]:
        cells = [f"{column[name]:,.6g}" for column in columns]
        rows.append([name, *cells])
    return format_table(rows)
