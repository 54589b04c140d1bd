"""`rollspec collect`"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ..env_argument import env_from
from ..stored_run import Stored, add_episode_arguments, add_run_arguments, assignments, exiting_on_sigterm, open_run

_MAX_STEPS = 30_000  # as in a run's evaluations


@exiting_on_sigterm()
def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "rollspec collect",
        description="Write the episodes that `rollspec eval` plays as a Minari dataset. With --random, RUN may be "
        "left out for --env, or may name an env.",
    )
    add_run_arguments(parser, "best", optional=True)
    add_episode_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FOLDER", help="a new one, such as data/cartpole-v0"
    )
    args = parser.parse_args(argv)
    if args.run is None and not (args.random and args.env):
        parser.error("give a RUN, or --random with --env")
    from ...collectors import collect_dataset

    if args.run is None or (args.random and not args.env and not _is_run(Path(args.run))):
        attrs = assignments(args.set) | ({"opponents": [args.opponent]} if args.opponent else {})
        stored = Stored([env_from(args.env or args.run)], None, 0, attrs, _MAX_STEPS, None)
    else:
        stored = open_run(args)
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as bar:
        task = bar.add_task("episodes", total=args.episodes)
        collect_dataset(
            stored.env,
            None if args.random else stored.policy,
            args.output,
            episodes=args.episodes,
            num_envs=args.num_envs,
            num_workers=args.num_workers,
            progress=lambda: bar.advance(task),
            **stored.options(args),
        )
    print(f"wrote {args.episodes:,} episodes to {args.output}")


def _is_run(path: Path) -> bool:
    return path.is_dir() or path.suffix == ".pt"
