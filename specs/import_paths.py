"""Finding the code that a recipe names: its id, its wrappers, and the modules that register the id with gymnasium."""

from __future__ import annotations

import importlib
import pkgutil
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym

from .errors import BadDataError
from .recipe import EnvRecipe


class _EnvFamily(NamedTuple):
    """Gymnasium ids that work without a recipe's `imports`."""

    id_pattern: str
    module: str  # Importing it registers the ids.
    extra: str  # The extra of rollspec's that installs the module.


_FAMILIES = (
    _EnvFamily(r"ALE/.*|\w+NoFrameskip-v\d", module="ale_py", extra="atari"),
    _EnvFamily(r"(MiniGrid|BabyAI)-.*", module="minigrid", extra="minigrid"),
)


def is_import_path(text: str) -> bool:
    """Whether the text has the form of `package.module.Name` or `package.module:Name`."""
    return re.fullmatch(r"\w+([.:]\w+)+", text) is not None


def split_import_path(path: str) -> list[str]:
    return re.split("[.:]", path)


def wrapper_paths(recipe: EnvRecipe) -> list[str]:
    return [wrapper["id"] for wrapper in recipe.wrappers]


def paths_in_main(recipe: EnvRecipe) -> list[str]:
    """Return the recipe's paths that lead into the user's script, which no other process can import."""
    paths = [recipe.id, *wrapper_paths(recipe)]
    return [path for path in paths if path.startswith(("__main__.", "__main__:"))]


def registering_paths(recipe: EnvRecipe) -> list[str]:
    """Return the modules to import, and the functions to call, so that gymnasium knows the recipe's id."""
    family_modules = [family.module for family in _FAMILIES if re.fullmatch(family.id_pattern, recipe.id)]
    return [*recipe.imports, *family_modules]


def find_constructor(env_id: str) -> Callable[..., Any] | None:
    """Return the class or function that the id names, or None for a gymnasium id.

    Raises:
        BadDataError: It is neither.
    """
    if env_id not in gym.registry and is_import_path(env_id):
        constructor: Callable[..., Any] = import_object(env_id)
        return constructor
    # Gymnasium also accepts "module:Name-v0", and then imports the module first.
    module, _, gymnasium_id = env_id.rpartition(":")
    if module:
        import_object(module)
    check_gymnasium_id(gymnasium_id)
    return None


def check_gymnasium_id(env_id: str) -> None:
    """Raise `BadDataError` unless gymnasium can make this id, which may leave out its version."""
    if env_id in gym.registry:
        return
    unversioned_ids = {spec.id.split("-v")[0] for spec in gym.registry.values()}
    if env_id in unversioned_ids:
        return
    try:
        gym.spec(env_id)  # Its error suggests a similar id.
    except gym.error.Error as error:
        raise BadDataError(f"unknown env id. {error} (Name whatever registers it in the recipe's imports.)") from None


def import_object(path: str) -> Any:
    """Import a module, or an object in one.

    Raises:
        BadDataError: The path is wrong, or its package is not installed.
    """
    package = split_import_path(path)[0]
    not_a_file = f"cannot import {path}: name a module, such as my_envs:Maze, and not a file"
    if not package.isidentifier():
        raise BadDataError(not_a_file)
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise BadDataError(f"cannot import {path}: {error}. {_install_advice(package)}") from None
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ModuleNotFoundError) as error:
        if path.startswith(f"{package}.py:"):
            raise BadDataError(not_a_file) from None
        raise BadDataError(f"cannot import {path}: {error}") from None


def _install_advice(package: str) -> str:
    for family in _FAMILIES:
        if family.module == package:
            return f'Run: pip install "rollspec[{family.extra}]"'
    return "Install it, or put it on PYTHONPATH."
