"""`EnvSource`: all that is needed to build an env. `SpecRegistry.resolve` makes one, and collectors build from it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from ..common.captured_tensors import Captured, find_captured
from ..common.serializable import from_serializable
from ..common.transform_statistics import note_initial_statistics
from .building import build_from_recipe
from .errors import BadDataError
from .frozen_data import thaw
from .import_paths import check_gymnasium_id, find_constructor, import_object, registering_paths, wrapper_paths
from .masks import with_mask_in_info
from .recipe import EnvRecipe

EnvFactory = Callable[[], Any]


@dataclass(frozen=True)
class EnvSource:
    """An env whose name has been looked up, so that no registry changes it further. It will do wherever an env does.

    Attributes:
        recipe: How to build the env. If there is a `factory`, the recipe's id is only a label for that.
        factory: The function that builds the env, if it was given as a function.
        name: The registered name that it was given by.
    """

    recipe: EnvRecipe
    factory: Callable[[], Any] | None = None
    name: str | None = None

    @property
    def label(self) -> str:
        """What messages call the env."""
        return self.name if self.name else self.recipe.id

    def build(self, num_envs: int = 1, seed: int | list[int] = 0) -> Any:
        """Build one env, or a vector env of `num_envs` for a batched recipe."""
        try:
            env = build_from_recipe(self.recipe, num_envs, seed) if self.factory is None else self.factory()
        except gym.error.DependencyNotInstalled as error:
            raise BadDataError(str(error)) from None
        note_initial_statistics(env)
        return with_mask_in_info(env)

    @functools.cached_property
    def _captured(self) -> Captured:
        return find_captured(self.factory)


def captured_by(source: EnvSource) -> Captured:
    """Return what the source's factory has captured, such as the tensors of a network in a transform.

    The answer is kept on the source and pickled with it. So in a worker it lists that worker's copies of the same
    tensors, in the same order. This is a function because a member of `EnvSource` would be promised to users.
    """
    return source._captured  # noqa: SLF001


def environ_of(source: EnvSource) -> dict[str, str]:
    """Return the environment variables to set where the env runs, with any secrets filled in."""
    return dict(from_serializable(thaw(source.recipe.environ)))


def check_id(source: EnvSource) -> None:
    """Raise `BadDataError` for an unknown id, if that can be told without importing anything."""
    recipe = source.recipe
    may_name_module = "." in recipe.id or ":" in recipe.id
    if source.factory is None and not may_name_module and not registering_paths(recipe):
        check_gymnasium_id(recipe.id)


def import_code(source: EnvSource) -> None:
    """Import what `build` will need, and build nothing. Any error is left for `build` to report."""
    recipe = source.recipe
    with contextlib.suppress(Exception):
        for path in [*registering_paths(recipe), *wrapper_paths(recipe)]:
            import_object(path)
        if source.factory is None:
            constructor = find_constructor(recipe.id)
            if constructor is None:
                import_object(str(gym.spec(recipe.id).entry_point))
