"""`rollspec check`"""

from __future__ import annotations

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

from ...specs import EnvRecipe
from ..env_argument import ENV_HELP, env_from


def main(argv: Sequence[str]) -> None:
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
    args = parser.parse_args(argv)
    from ...collectors import check

    recipe = EnvRecipe(env) if isinstance(env := env_from(args.env), str) else env
    flags: dict[str, Any] = {name: True for name in ("isolated", "seed_each_episode") if getattr(args, name)}
    report = check(dataclasses.replace(recipe, **flags), steps=args.steps, num_envs=args.num_envs, seed=args.seed)
    print(report)
    sys.exit(0 if report.ok else 1)
