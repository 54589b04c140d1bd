"""The arguments that several commands share: which run, on which env, and for how many episodes."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from typing import Any

from .env_argument import ENV_HELP


def add_checkpoint_arguments(parser: argparse.ArgumentParser, default: str, run_is_optional: bool = False) -> None:
    """Add `RUN` and `--checkpoint`, which choose a policy."""
    parser.add_argument(
        "run",
        metavar="RUN",
        nargs="?" if run_is_optional else None,
        help="a run folder, or one of its checkpoint files",
    )
    parser.add_argument("--checkpoint", default=default, help="best, latest or a frame count (default: %(default)s)")


def add_play_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say on what, and how, the policy plays."""
    parser.add_argument("--env", help=f"in place of the run's: {ENV_HELP}")
    parser.add_argument(
        "--opponent",
        help="in a two-player game: random, self, a checkpoint of this run (best, latest or a frame count), "
        "another run or checkpoint file, or a function's import path",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an attribute of the env, as JSON; repeatable",
    )
    parser.add_argument("--sample", action="store_true", help="sample actions, in place of taking the likeliest")
    parser.add_argument("--seed", type=int, default=0, help="fixes the episodes (default: %(default)s)")


def add_episode_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of the commands that play many episodes at once."""
    parser.add_argument("--episodes", type=int, default=100, help="(default: %(default)s)")
    parser.add_argument("--random", action="store_true", help="play random legal actions in place of the policy's")
    parser.add_argument("--num-envs", type=int, help="episodes played at once (default: 16)")
    parser.add_argument("--num-workers", type=int, help="processes for the envs (default: none)")
    parser.add_argument("--max-steps", type=int, help="cut episodes off here (default: as in the run)")


def check_fps(parser: argparse.ArgumentParser, fps: float | None) -> None:
    """Exit with the usage if `--fps` was given and is not positive."""
    if fps is not None and not fps > 0:
        parser.error("--fps must be positive")


def parse_env_attrs(assignments: Sequence[str]) -> dict[str, Any]:
    """Read the values of `--set`."""
    env_attrs = {}
    for assignment in assignments:
        name, _, value = assignment.partition("=")
        try:
            env_attrs[name] = json.loads(value)
        except ValueError:
            raise ValueError(
                f"--set takes NAME=VALUE with a JSON value, such as side=1 or 'mode=\"hard\"', not {assignment!r}"
            ) from None
    return env_attrs
