"""`run.json`, as the first release wrote it."""

from __future__ import annotations

import copy
from typing import Any


def upgrade_run_description(description: dict[str, Any]) -> dict[str, Any]:
    """Under version 1, an env got every list among its arguments as a tuple. Its recipes are marked to keep that."""
    if description["version"] != 1:
        return description
    upgraded = copy.deepcopy(description)
    for recipe in _recipes_in(upgraded):
        recipe["tuples"] = True
    return upgraded


def _recipes_in(description: dict[str, Any]) -> list[dict[str, Any]]:
    """Those under `envs`, and the config's `env`, which is one recipe or a list of them."""
    candidates = list(description["envs"]) if description["envs"] else []
    config = description["config"]
    if isinstance(config, dict):
        env = config.get("env")
        candidates += env if isinstance(env, list) else [env]
    return [candidate for candidate in candidates if isinstance(candidate, dict)]
