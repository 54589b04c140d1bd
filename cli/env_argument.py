"""Reading an env as the command line or a config gives it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from ..common.files import read_yaml
from ..specs import EnvRecipe

ENV_HELP = "a gymnasium id, a registered name, an import path, or a recipe in a .yaml or .json file"

_RECIPE_SUFFIXES = (".yaml", ".yml", ".json")
_RECIPE_KEYS = {"tuples", *(field.name for field in dataclasses.fields(EnvRecipe))}


def env_from_argument(argument: str) -> str | EnvRecipe:
    """Read the recipe if the argument names a recipe's file. Any other argument is left for the registry."""
    path = Path(argument)
    if path.suffix.lower() not in _RECIPE_SUFFIXES:
        return argument
    config = read_yaml(path)
    try:
        return recipe_from_config(config)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def recipe_from_config(config: object) -> EnvRecipe:
    """Read a recipe's fields, or Hydra's form of a call.

    In that form, `_target_` builds the env, and any key that is not a recipe's is one of its keyword arguments.
    """
    if not isinstance(config, Mapping) or not (config.get("id") or config.get("_target_")):
        raise ValueError("a recipe needs an `id`, such as `id: CartPole-v1`")
    target = config.get("_target_")
    given = {key: value for key, value in config.items() if key not in ("_target_", "_partial_")}
    if not target or str(target).endswith("EnvRecipe"):
        return EnvRecipe.from_dict(given)

    fields = {key: value for key, value in given.items() if key in _RECIPE_KEYS}
    kwargs = {key: value for key, value in given.items() if key not in _RECIPE_KEYS}
    if fields.get("kwargs"):
        kwargs = {**fields["kwargs"], **kwargs}
    return EnvRecipe.from_dict({**fields, "id": target, "kwargs": kwargs})
