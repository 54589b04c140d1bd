"""`rollspec eval`"""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path

from ...common.text import format_table
from ..stored_run import add_episode_arguments, add_run_arguments, open_run


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("rollspec eval", description="Evaluate a run's policy on distinct seeds.")
    add_run_arguments(parser, "best")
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
        "--replays", type=Path, metavar="FOLDER", help="also play the first 5 seeds again, and record that"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every episode, in place of a table")
    args = parser.parse_args(argv)
    if not all(0 <= percent <= 100 for percent in args.percentiles):
        parser.error("--percentiles go from 0 to 100")
    if args.random_group and args.replays:
        parser.error("replays are of the policy alone, so they cannot be recorded with --random-group")
    from ...collectors import evaluate, record_replays

    stored = open_run(args)
    envs, policy, played = stored.env, None if args.random else stored.policy, stored.options(args)
    result = evaluate(
        envs,
        policy,
        episodes=args.episodes,
        num_envs=args.num_envs,
        num_workers=args.num_workers,
        random_groups=args.random_group,
        **played,
    )
    if args.replays:
        record_replays(
            envs, policy, args.replays, episodes=min(5, args.episodes), prefix=f"{stored.frames:012d}-", **played
        )
    own = {"return": result, "length": dataclasses.replace(result, returns=result.lengths)}
    options = {"percentiles": args.percentiles, "thresholds": args.thresholds}
    summaries = {
        key: own[key].summary(**options) if key in own else result.summary(key, **options)
        for key in args.key or ["return", *(f"return_{group}" for group in result.group_returns)]
    }
    if args.json:
        finite = {key: {k: v if math.isfinite(v) else None for k, v in s.items()} for key, s in summaries.items()}
        episodes = {
            "seeds": result.seeds,
            "returns": result.returns.tolist(),
            "lengths": result.lengths.tolist(),
        }
        return print(json.dumps({"frames": stored.frames, "statistics": finite, **episodes}))
    names = next(iter(summaries.values()))
    rows = [(name, *(f"{summary[name]:,.6g}" for summary in summaries.values())) for name in names]
    print(format_table([(f"at {stored.frames:,} frames", *summaries), *rows]))
