"""A stored run's env and policy, for the commands that use them."""

from __future__ import annotations

import argparse
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.statistics import STATISTICS
from ..specs import EnvRecipe, EnvSource
from .env_argument import ENV_HELP, env_from


def add_run_arguments(parser: argparse.ArgumentParser, checkpoint: str) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or one of its checkpoint files")
    parser.add_argument("--checkpoint", default=checkpoint, help="best, latest or a frame count (default: %(default)s)")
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


@dataclass(frozen=True)
class Stored:
    envs: list[Any]
    policy: Any
    frames: int
    env_attrs: dict[str, Any]  # as in the run's own evaluations
    max_steps: int | None
    reset_options: dict[str, Any] | None


def open_run(args: argparse.Namespace) -> Stored:
    from ..common.plain import from_plain
    from ..training.checkpoints import read_checkpoint
    from ..training.replays import SELF
    from ..training.run import locate, policy_from
    from .configs import target

    folder, path = locate(args.run, args.checkpoint)
    description, state = folder.description(), read_checkpoint(path)
    config, evaluation, factory = description["config"], description["evaluation"], None
    sys.path += config.get("python_path", []) if isinstance(config, dict) else []
    if description["policy"] is None and isinstance(config, dict) and "policy" in config:
        factory = target(config["policy"], "policy")
    policy = policy_from(description, state, factory)
    envs: list[Any]
    if args.env:
        envs, attrs = [env_from(args.env)], {}
    elif description["envs"] is None:
        raise ValueError("this run's env was built by a function, which is not stored. Name it with --env.")
    else:
        # Complete as they are: a name that shadows the id must not add its wrappers again.
        envs = [EnvSource(EnvRecipe.from_dict(recipe)) for recipe in description["envs"]]
        attrs = from_plain(state.get("env_attrs", {})) | from_plain(evaluation["env_attrs"] or {})
    options = None if args.env else from_plain(description.get("reset_options"))
    if statistics := getattr(policy, "env_statistics", None):
        attrs[STATISTICS] = statistics | {"frozen": True}
    attrs |= dict(map(_assignment, args.set))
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


def _assignment(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise ValueError(
            f"--set takes NAME=VALUE with a JSON value, such as side=1 or 'mode=\"hard\"', not {text!r}"
        ) from None
