"""A stored run's env and policy, for the commands that use them."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.transform_statistics import STATISTICS
from ..specs import EnvRecipe, EnvSource
from .env_argument import ENV_HELP, env_from


def add_checkpoint_arguments(parser: argparse.ArgumentParser, checkpoint: str, optional: bool = False) -> None:
    about = "a run folder, or one of its checkpoint files"
    parser.add_argument("run", metavar="RUN", nargs="?" if optional else None, help=about)
    parser.add_argument("--checkpoint", default=checkpoint, help="best, latest or a frame count (default: %(default)s)")


def add_run_arguments(parser: argparse.ArgumentParser, checkpoint: str, optional: bool = False) -> None:
    add_checkpoint_arguments(parser, checkpoint, optional)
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


@contextlib.contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """So that a half-written output is removed."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def add_episode_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--episodes", type=int, default=100, help="(default: %(default)s)")
    parser.add_argument("--random", action="store_true", help="play random legal actions in place of the policy's")
    parser.add_argument("--num-envs", type=int, help="episodes played at once (default: 16)")
    parser.add_argument("--num-workers", type=int, help="processes for the envs (default: none)")
    parser.add_argument("--max-steps", type=int, help="cut episodes off here (default: as in the run)")


@dataclass(frozen=True)
class Stored:
    envs: list[Any]
    policy: Any
    frames: int
    env_attrs: dict[str, Any]  # as in the run's own evaluations
    max_steps: int | None
    reset_options: dict[str, Any] | None

    @property
    def env(self) -> Any:
        return self.envs if len(self.envs) > 1 else self.envs[0]

    def options(self, args: argparse.Namespace) -> dict[str, Any]:
        """What fixes the episodes that are played."""
        max_steps = self.max_steps if args.max_steps is None else args.max_steps
        options = {"seed": args.seed, "greedy": not args.sample, "max_steps": max_steps}
        return options | {"env_attrs": self.env_attrs, "reset_options": self.reset_options}


def stored_policy(description: Mapping[str, Any], state: Mapping[str, Any]) -> Any:
    from ..training.runs.stored_policy import policy_from
    from .jobs.targets import target

    config = description["config"] if isinstance(description["config"], dict) else {}
    sys.path += config.get("python_path", [])
    by_config = description["policy"] is None and "policy" in config
    return policy_from(description, state, target(config["policy"], "policy") if by_config else None)


def open_run(args: argparse.Namespace) -> Stored:
    from ..common.serializable import from_serializable
    from ..training.callbacks.episode_replays import SELF
    from ..training.runs.checkpoints import read_checkpoint
    from ..training.runs.folder import locate

    folder, path = locate(args.run, args.checkpoint)
    description, state = folder.description(), read_checkpoint(path)
    evaluation, policy = description["evaluation"], stored_policy(description, state)
    envs: list[Any]
    if args.env:
        envs, attrs = [env_from(args.env)], {}
    elif description["envs"] is None:
        raise ValueError("this run's env was built by a function, which is not stored. Name it with --env.")
    else:
        # Complete as they are: a name that shadows the id must not add its wrappers again.
        envs = [EnvSource(EnvRecipe.from_dict(recipe)) for recipe in description["envs"]]
        attrs = from_serializable(state.get("env_attrs", {})) | from_serializable(evaluation["env_attrs"] or {})
    options = None if args.env else from_serializable(description.get("reset_options"))
    if statistics := getattr(policy, "env_statistics", None):
        attrs[STATISTICS] = statistics | {"frozen": True}
    attrs |= assignments(args.set)
    if (opponent := args.opponent) == SELF:
        opponent = path.resolve()
    elif opponent and (opponent in ("best", "latest") or opponent.isdecimal()):
        opponent = folder.checkpoints.find(opponent).resolve()
    elif (
        opponent
        and opponent != "random"
        and (Path(opponent).exists() or not re.fullmatch(r"\w+([.:]\w+)+(?<!\.pt)", opponent))
    ):
        opponent = locate(opponent, "best")[1].resolve()
    attrs |= {"opponents": [str(opponent)]} if opponent else {}
    return Stored(envs, policy, state["frames"], attrs, evaluation["max_steps"], options)


def assignments(texts: Sequence[str]) -> dict[str, Any]:
    return dict(map(_assignment, texts))


def _assignment(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise ValueError(
            f"--set takes NAME=VALUE with a JSON value, such as side=1 or 'mode=\"hard\"', not {text!r}"
        ) from None
