"""The `env_spec` of a Minari dataset, from which `recover_environment` builds the env that its episodes were played on.

Where gymnasium's own spec says all, that is stored, and the dataset needs nothing of rollspec. It cannot hold a tuple,
an array, a secret, an attribute that was set, or a wrapper that does not record its arguments. The spec's entry point
is then `recover_env`.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from ...common.secrets import conceal
from ...common.serializable import from_serializable, to_typed_json
from ...specs import EnvRecipe, EnvSource, EnvSpecs
from ...specs.import_paths import paths_in_main, split_import_path, wrapper_paths
from ...specs.source import environ_of
from ..env_groups.attributes import set_attrs
from ..parallel.env_scope import EnvScope
from .episode_plan import EpisodePlan
from .single_member import build_single_env

# Users' datasets hold this path and the names of that function's arguments, so neither may change.
_ENTRY_POINT = "rollspec.collectors.evaluation.dataset_env:recover_env"
_ID = "rollspec/Recovered-v0"


def env_spec_of(
    plan: EpisodePlan,
    specs: EnvSpecs,
    gymnasium_spec: Mapping[str, Any] | None,
    default_options: Mapping[str, Any] | None,
) -> EnvSpec | None:
    """Return the spec to store, or None after a warning that says why there can be none.

    Args:
        gymnasium_spec: The live env's own, from `gymnasium_spec_of`.
        default_options: Reset options that the episodes cannot hold, and that the env must therefore supply.
    """
    source, *others = plan.all_envs.sources
    try:
        if any(other != source for other in others):
            raise TypeError("its episodes are of several envs")
        if specs.observation_space is None or specs.groups:
            raise TypeError("it is not a gymnasium env")
        recipe = _importable_recipe(source)
        settings = {"env_attrs": plan.attrs, "reset_options": default_options}
        settings = {name: to_typed_json(value, name) for name, value in settings.items() if value}
        if gymnasium_spec is not None and not settings and _says_all(gymnasium_spec, recipe):
            return _spec_from(gymnasium_spec)
        arguments = _env_argument(recipe, gymnasium_spec) | settings
    except TypeError as error:
        warnings.warn(f"this dataset has no env_spec, so Minari cannot recover its env: {error}", stacklevel=1)
        return None
    return EnvSpec(_ID, _ENTRY_POINT, order_enforce=False, disable_env_checker=True, kwargs=conceal(arguments))


def _says_all(gymnasium_spec: Mapping[str, Any], recipe: EnvRecipe | None) -> bool:
    """A function may change an env in ways that its spec does not show. Without a recipe, there is nothing better."""
    has_secret_or_marked_value = '{"rollspec.' in json.dumps(conceal(dict(gymnasium_spec)))
    if has_secret_or_marked_value:
        return False
    if recipe is None:
        return True
    wrapper_names = {wrapper["name"] for wrapper in gymnasium_spec["additional_wrappers"]}
    has_all_wrappers = all(split_import_path(path)[-1] in wrapper_names for path in wrapper_paths(recipe))
    return recipe.id.endswith(gymnasium_spec["id"]) and has_all_wrappers and not recipe.environ


def _env_argument(recipe: EnvRecipe | None, gymnasium_spec: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the argument that tells `recover_env` what to build. Raises `TypeError` if none can."""
    if recipe is not None:
        return {"recipe": recipe.to_dict()}
    if gymnasium_spec is not None:
        return {"gymnasium_spec": dict(gymnasium_spec)}
    raise TypeError("no other process could import what builds it. Give an EnvRecipe, or a function of a module.")


def _importable_recipe(source: EnvSource) -> EnvRecipe | None:
    recipe = source.recipe if source.factory is None else _recipe_of_factory(source)
    return None if recipe is None or paths_in_main(recipe) else recipe


def _recipe_of_factory(source: EnvSource) -> EnvRecipe | None:
    function: Any = source.factory
    kwargs = {}
    if isinstance(function, functools.partial) and not function.args:
        kwargs = function.keywords
        function = function.func
    try:
        return EnvRecipe(function, kwargs=kwargs, environ=source.recipe.environ)
    except TypeError:
        return None


def _spec_from(fields: Mapping[str, Any]) -> EnvSpec:
    wrappers = tuple(WrapperSpec(**wrapper) for wrapper in fields["additional_wrappers"])
    return EnvSpec(**{**fields, "additional_wrappers": wrappers})


def recover_env(
    recipe: Mapping[str, Any] | None = None,
    gymnasium_spec: Mapping[str, Any] | None = None,
    env_attrs: Mapping[str, Any] | None = None,
    reset_options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Build a dataset's env, with its secrets from the environment. `kwargs`, such as `render_mode`, go to the env."""
    if recipe is None:
        env = gym.make(_spec_from(from_serializable(gymnasium_spec)), **kwargs)
    else:
        stored = EnvRecipe.from_dict(recipe)
        source = EnvSource(dataclasses.replace(stored, kwargs={**stored.kwargs, **kwargs}))
        with EnvScope(environ_of(source)):
            env = build_single_env(source, seed=0)
    if env_attrs:
        set_attrs(env, from_serializable(env_attrs))
    return _WithDefaultOptions(env, from_serializable(reset_options)) if reset_options else env


class _WithDefaultOptions(gym.Wrapper[Any, Any, Any, Any]):
    """Gives these options to each reset that has none of its own."""

    def __init__(self, env: gym.Env[Any, Any], options: dict[str, Any]) -> None:
        super().__init__(env)
        self._options = options

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if options is None:
            options = copy.deepcopy(self._options)  # Some envs change their options.
        return self.env.reset(seed=seed, options=options)
