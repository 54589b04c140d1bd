"""`rollspec check`: test whether an env can be trusted in a collector."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from collections.abc import Sequence

from ...specs import EnvRecipe
from ..env_argument import ENV_HELP, env_from_argument


def main(argv: Sequence[str]) -> None:
    args = _make_parser().parse_args(argv)
    from ...collectors import check  # This is slow, so it comes after --help and any error in the arguments.

    env = env_from_argument(args.env)
    recipe = EnvRecipe(env) if isinstance(env, str) else env
    if args.isolated:
        recipe = dataclasses.replace(recipe, isolated=True)
    if args.seed_each_episode:
        recipe = dataclasses.replace(recipe, seed_each_episode=True)
    report = check(recipe, steps=args.steps, num_envs=args.num_envs, seed=args.seed)
    print(report)
    sys.exit(0 if report.ok else 1)


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "rollspec check",
        description="Test that an env stays inside its spaces, repeats from a seed, shares no state between "
        "instances, and can be resumed. Exits with 1 if it fails any.",
    )
    parser.add_argument("env", metavar="ENV", help=ENV_HELP)
    parser.add_argument("--steps", type=int, default=500, help="for each env (default: %(default)s)")
    parser.add_argument("--num-envs", type=int, default=4, help="(default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="(default: %(default)s)")
    parser.add_argument("--isolated", action="store_true", help="as if the recipe had isolated=True")
    parser.add_argument("--seed-each-episode", action="store_true", help="as if it had seed_each_episode=True")
    return parser
