"""`rollspec collect`: write a policy's episodes, or a random player's, as a Minari dataset."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ...common.opponents import OPPONENTS, is_checkpoint
from ..env_argument import env_from_argument
from ..play_setup import PlaySetup
from ..run_arguments import add_checkpoint_arguments, add_episode_arguments, add_play_arguments, parse_env_attrs
from ..sigterm import exiting_on_sigterm

_MAX_STEPS_WITHOUT_RUN = 30_000  # This is also the default of a run's evaluations.


@exiting_on_sigterm()
def main(argv: Sequence[str]) -> None:
    parser = _make_parser()
    args = parser.parse_args(argv)
    if args.run is None and not (args.random and args.env):
        parser.error("give a RUN, or --random with --env")
    from ...collectors import collect_dataset  # This is slow, so it comes after --help and any error in the arguments.

    setup = _play_setup(args)
    columns = [*Progress.get_default_columns(), MofNCompleteColumn()]
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("episodes", total=args.episodes)
        collect_dataset(
            setup.env_or_envs,
            None if args.random else setup.policy,
            args.output,
            episodes=args.episodes,
            num_envs=args.num_envs,
            num_workers=args.num_workers,
            progress=lambda: bar.advance(task),
            **setup.episode_options(args),
        )
    print(f"wrote {args.episodes:,} episodes to {args.output}")


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "rollspec collect",
        description="Write the episodes that `rollspec eval` plays as a Minari dataset. With --random, RUN may be "
        "left out for --env, or may name an env.",
    )
    add_checkpoint_arguments(parser, default="best", run_is_optional=True)
    add_play_arguments(parser)
    add_episode_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FOLDER", help="a new one, such as data/cartpole-v0"
    )
    return parser


def _play_setup(args: argparse.Namespace) -> PlaySetup:
    """A random player needs no run. Its env is then `--env`, or stands in the place of `RUN`."""
    if args.run is None:
        return _setup_without_run(args.env, args)
    could_be_run = Path(args.run).is_dir() or is_checkpoint(args.run)
    if args.random and not args.env and not could_be_run:
        return _setup_without_run(args.run, args)
    from ..stored_run import StoredRun

    return StoredRun(args.run, args.checkpoint).play_setup(args)


def _setup_without_run(env_argument: str, args: argparse.Namespace) -> PlaySetup:
    env_attrs = parse_env_attrs(args.set)
    if args.opponent:
        env_attrs[OPPONENTS] = [args.opponent]
    return PlaySetup(
        envs=[env_from_argument(env_argument)],
        policy=None,
        frames=0,
        env_attrs=env_attrs,
        max_steps=_MAX_STEPS_WITHOUT_RUN,
        reset_options=None,
    )
