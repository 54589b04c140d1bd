"""A stored run's env and policy, for the commands that use them."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from typing import Any

from ..specs import EnvRecipe
from .env_argument import ENV_HELP, env_from


def add_run_arguments(parser: argparse.ArgumentParser, checkpoint: str) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or one of its checkpoint files")
    parser.add_argument(
        "--checkpoint", default=checkpoint, help="best, latest or a frame count (default: %(default)s)"
    )
    parser.add_argument("--env", help=f"in place of the run's: {ENV_HELP}")
    parser.add_argument(
        "--sample", action="store_true", help="sample actions, in place of taking the likeliest"
    )
    parser.add_argument("--seed", type=int, default=0, help="fixes the episodes (default: %(default)s)")


@dataclass(frozen=True)
class Stored:
    envs: list[str | EnvRecipe]
    policy: Any
    frames: int
    env_attrs: dict[str, Any]  # as in the run's own evaluations
    max_steps: int | None


def open_run(args: argparse.Namespace) -> Stored:
    from ..collectors.plain import from_plain
    from ..training.run import locate, policy_from, read_checkpoint
    from .train import target

    folder, path = locate(args.run, args.checkpoint)
    description, state = folder.description(), read_checkpoint(path)
    config, evaluation, factory = description["config"], description["evaluation"], None
    if description["policy"] is None and isinstance(config, dict) and "policy" in config:
        factory = target(config["policy"], "policy")
    policy = policy_from(description, state, factory)
    if args.env:
        return Stored([env_from(args.env)], policy, state["frames"], {}, evaluation["max_steps"])
    if description["envs"] is None:
        raise ValueError("this run's env was built by a function, which is not stored. Name it with --env.")
    attrs = from_plain(state["env_attrs"]) | (evaluation["env_attrs"] or {})
    return Stored(
        list(map(EnvRecipe.from_dict, description["envs"])),
        policy,
        state["frames"],
        attrs,
        evaluation["max_steps"],
    )
