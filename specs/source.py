"""Building an env from a recipe or a callable, in this process or another."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from ..common.captured_tensors import Captured, find_captured
from ..common.serializable import from_serializable
from ..common.transform_statistics import note_initial_statistics
from .errors import BadDataError
from .frozen_data import thaw
from .masks import with_mask_in_info
from .recipe import EnvRecipe

# Ids that work without `imports`: the pattern, the module that registers them, and our extra.
_FAMILIES = [
    (r"ALE/.*|\w+NoFrameskip-v\d", "ale_py", "atari"),
    (r"(MiniGrid|BabyAI)-.*", "minigrid", "minigrid"),
]
IMPORT_PATH = r"\w+([.:]\w+)+"


@dataclass(frozen=True)
class EnvSource:
    """An env whose name has been looked up, so that no registry changes it further. It will do wherever an env does.

    Attributes:
        recipe: All of it; or, with a `factory`, only a name for that.
        factory: The function that builds the env, if it has no recipe.
        name: The registered name that it was given by.
    """

    recipe: EnvRecipe
    factory: Callable[[], Any] | None = None
    name: str | None = None

    @property
    def label(self) -> str:
        return self.name or self.recipe.id

    @functools.cached_property
    def _captured(self) -> Captured:
        return find_captured(self.factory)

    def build(self, num_envs: int = 1, seed: int | list[int] = 0) -> Any:
        """Build one env, or a vector env of `num_envs` for a batched recipe."""
        try:
            env = _from_recipe(self, num_envs, seed) if self.factory is None else self.factory()
        except gym.error.DependencyNotInstalled as error:
            raise BadDataError(str(error)) from None
        note_initial_statistics(env)
        return with_mask_in_info(env)


def environ_of(source: EnvSource) -> dict[str, str]:
    return dict(from_serializable(thaw(source.recipe.environ)))


def paths_in_main(source: EnvSource) -> list[str]:
    paths = [source.recipe.id, *(wrapper["id"] for wrapper in source.recipe.wrappers)]
    return [path for path in paths if re.match(r"__main__[.:]", path)]


def registering_modules(source: EnvSource) -> list[str]:
    """The modules that are imported to register the id."""
    family = [module for pattern, module, _ in _FAMILIES if re.fullmatch(pattern, source.recipe.id)]
    return [*source.recipe.imports, *family]


def check_id(source: EnvSource) -> None:
    """Raise `BadDataError` for an unknown id, where that shows without importing anything."""
    if source.factory is None and not registering_modules(source) and not re.search("[.:]", source.recipe.id):
        _find(source)


def _find(source: EnvSource) -> Callable[..., Any] | None:
    """Return the callable that the id names, or None for a gymnasium id."""
    id = source.recipe.id
    if id not in gym.registry and re.fullmatch(IMPORT_PATH, id):
        maker: Callable[..., Any] = _resolve(id)
        return maker
    module, _, name = id.rpartition(":")
    if module:
        _resolve(module)
    if name not in gym.registry and name not in {spec.id.rsplit("-v")[0] for spec in gym.registry.values()}:
        try:
            gym.spec(name)
        except gym.error.Error as error:
            raise BadDataError(
                f"unknown env id. {error} (Name whatever registers it in the recipe's imports.)"
            ) from None
    return None


def import_code(source: EnvSource) -> None:
    """Import what `build` will, leaving any error for that to report."""
    with contextlib.suppress(Exception):
        for path in [*registering_modules(source), *(wrapper["id"] for wrapper in source.recipe.wrappers)]:
            _resolve(path)
        if source.factory is None and _find(source) is None:
            _resolve(str(gym.spec(source.recipe.id).entry_point))


def _from_recipe(source: EnvSource, num_envs: int, seed: int | list[int]) -> Any:
    recipe = source.recipe
    for path in registering_modules(source):
        _register(path)
    if (maker := _find(source)) is not None:
        given = {"num_envs": num_envs, **({"seed": seed} if _takes_seed(maker) else {})} if recipe.batched else {}
        env = _call(lambda **kwargs: maker(**kwargs | given), recipe.kwargs, maker)
    elif recipe.batched:
        env = _call(functools.partial(gym.make_vec, recipe.id, num_envs), recipe.kwargs, recipe.id)
    else:
        # The collector checks every step itself, and always resets first.
        env = _call(functools.partial(gym.make, recipe.id, disable_env_checker=True), recipe.kwargs, recipe.id)
    for wrapper in recipe.wrappers:
        kind = _resolve(wrapper["id"])
        env = _call(functools.partial(kind, env), wrapper["kwargs"], kind)
    return env


def captured_by(source: EnvSource) -> Captured:
    """What the source's function has captured. Its tensors stay the function's own when the source is pickled."""
    return source._captured


@functools.cache
def _register(path: str) -> None:
    if callable(found := _resolve(path)):
        found()


def _call(function: Callable[..., Any], frozen: Mapping[str, Any], target: Any) -> Any:
    """A config can write only lists. They become tuples where the target's signature asks, or if it refuses them."""
    kwargs, tuples = thaw(frozen), thaw(frozen, tuple)
    if kwargs == tuples:
        return function(**from_serializable(kwargs))
    with contextlib.suppress(gym.error.Error, TypeError, ValueError):  # it has no signature to read
        target = gym.spec(target.rpartition(":")[2]).entry_point if isinstance(target, str) else target
        for name, parameter in inspect.signature(
            _resolve(target) if type(target) is str else target
        ).parameters.items():
            hint = f"{parameter.annotation} {type(parameter.default)}".lower()
            if name in kwargs and "tuple" in hint and "list" not in hint:
                kwargs[name] = tuples[name]
    try:
        return function(**from_serializable(kwargs))
    except Exception:
        with contextlib.suppress(Exception):
            return function(**from_serializable(tuples))
        raise


def _takes_seed(maker: Callable[..., Any]) -> bool:
    return any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in inspect.signature(maker).parameters.values())


def _resolve(path: str) -> Any:
    """Import a module or an object in one; a name that is wrong gets a short error."""
    if not (top := re.split("[.:]", path)[0]).isidentifier():
        raise BadDataError(f"cannot import {path}: name a module, such as my_envs:Maze, and not a file")
    try:
        importlib.import_module(top)
    except ModuleNotFoundError as error:
        extras = [f'pip install "rollspec[{extra}]"' for _, module, extra in _FAMILIES if module == top]
        mend = f"Run: {extras[0]}" if extras else "Install it, or put it on PYTHONPATH."
        raise BadDataError(f"cannot import {path}: {error}. {mend}") from None
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ModuleNotFoundError) as error:
        raise BadDataError(f"cannot import {path}: {error}") from None
