"""An env as the command line and configs give it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..common.files import read_yaml
from ..specs import EnvRecipe, EnvSpecs, SpecRegistry

ENV_HELP = "a gymnasium id, a registered name, an import path, or a recipe in a .yaml or .json file"


def recipe_from_config(config: Any) -> EnvRecipe:
    """With a `_target_`, that builds the env, and keys which a recipe lacks are its keyword arguments."""
    if not isinstance(config, Mapping) or not (config.get("id") or config.get("_target_")):
        raise ValueError("a recipe needs an `id`, such as `id: CartPole-v1`")
    data = {key: value for key, value in config.items() if key not in ("_target_", "_partial_")}
    if not str(target := config.get("_target_") or "EnvRecipe").endswith("EnvRecipe"):
        known = {field.name for field in dataclasses.fields(EnvRecipe)} | {"tuples"}
        extra = {key: data.pop(key) for key in list(data) if key not in known}
        data |= {"id": target, "kwargs": {**(data.get("kwargs") or {}), **extra}}
    return EnvRecipe.from_dict(data)


def specs_from_config(env: Any) -> EnvSpecs:
    """Of an id, a recipe's config, or the first of a list. The env is built only if they are not cached."""
    from omegaconf import OmegaConf

    env = OmegaConf.to_container(env, resolve=True) if OmegaConf.is_config(env) else env
    env = env[0] if isinstance(env, list) and env else env
    return SpecRegistry().get(env_from(env) if isinstance(env, str) else recipe_from_config(env))


def env_from(argument: str) -> str | EnvRecipe:
    path = Path(argument)
    if path.suffix.lower() not in (".yaml", ".yml", ".json"):
        return argument
    data = read_yaml(path)
    try:
        return recipe_from_config(data)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
