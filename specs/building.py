"""Building the env that a recipe describes, in this process. `EnvSource.build` calls this."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym

from ..common.serializable import from_serializable
from .frozen_data import thaw
from .import_paths import find_constructor, import_object, registering_paths
from .recipe import EnvRecipe


def build_from_recipe(recipe: EnvRecipe, num_envs: int, seed: int | list[int]) -> Any:
    """Return the env inside its wrappers. Only a batched recipe uses `num_envs` and `seed`."""
    for path in registering_paths(recipe):
        _register_ids(path)

    constructor = find_constructor(recipe.id)
    if constructor is None:
        env = _make_with_gymnasium(recipe, num_envs)
    elif recipe.batched:
        env = _construct_vector_env(constructor, recipe.kwargs, num_envs, seed)
    else:
        env = _call_with_arguments(constructor, recipe.kwargs, target=constructor)

    for wrapper in recipe.wrappers:
        wrapper_class = import_object(wrapper["id"])
        wrap = functools.partial(wrapper_class, env)
        env = _call_with_arguments(wrap, wrapper["kwargs"], target=wrapper_class)
    return env


@functools.cache
def _register_ids(path: str) -> None:
    """Import a module or call a function, once in each process."""
    imported = import_object(path)
    if callable(imported):
        imported()


def _make_with_gymnasium(recipe: EnvRecipe, num_envs: int) -> Any:
    make: Callable[..., Any]
    if recipe.batched:
        make = functools.partial(gym.make_vec, recipe.id, num_envs)
    else:
        # The collector checks every step itself, and always resets first.
        make = functools.partial(gym.make, recipe.id, disable_env_checker=True)
    return _call_with_arguments(make, recipe.kwargs, target=recipe.id)


def _construct_vector_env(
    constructor: Callable[..., Any], frozen_kwargs: Mapping[str, Any], num_envs: int, seed: int | list[int]
) -> Any:
    """The collector's `num_envs` and `seed` take the place of any that the recipe has."""

    def construct(**kwargs: Any) -> Any:
        kwargs["num_envs"] = num_envs
        if not _may_take_seed(constructor):
            return constructor(**kwargs)
        try:
            return constructor(**(kwargs | {"seed": seed}))
        except TypeError as error:
            # Any keyword seems welcome to a class that passes its own on, and to every TorchRL env, by its metaclass.
            if "unexpected keyword argument 'seed'" not in str(error):
                raise
        return constructor(**kwargs)

    return _call_with_arguments(construct, frozen_kwargs, target=constructor)


def _may_take_seed(constructor: Callable[..., Any]) -> bool:
    parameters = inspect.signature(constructor).parameters.values()
    return any(parameter.name == "seed" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _call_with_arguments(
    function: Callable[..., Any], frozen_kwargs: Mapping[str, Any], target: Callable[..., Any] | str
) -> Any:
    """Call `function` with a recipe's arguments, which it passes on to `target`: a callable, or a gymnasium id.

    A config can write only lists, and some envs need tuples. So a list becomes a tuple where the target's signature
    asks for one. If the call fails even so, it is tried once more with every list as a tuple.
    """
    kwargs = thaw(frozen_kwargs)
    kwargs_as_tuples = thaw(frozen_kwargs, tuple)
    has_lists = kwargs != kwargs_as_tuples
    if not has_lists:
        return function(**from_serializable(kwargs))

    for name in _tuple_parameters(target):
        if name in kwargs:
            kwargs[name] = kwargs_as_tuples[name]
    try:
        return function(**from_serializable(kwargs))
    except Exception:
        with contextlib.suppress(Exception):
            return function(**from_serializable(kwargs_as_tuples))
        raise  # The first error is the one about the arguments as the user wrote them.


def _tuple_parameters(target: Callable[..., Any] | str) -> list[str]:
    """Name the parameters whose annotation or default is a tuple, and not also a list."""
    try:
        if isinstance(target, str):
            target = _gymnasium_constructor(target)
        parameters = inspect.signature(target).parameters
    except (gym.error.Error, TypeError, ValueError):
        return []  # It has no signature to read.
    names = []
    for name, parameter in parameters.items():
        hint = f"{parameter.annotation} {type(parameter.default)}".lower()
        if "tuple" in hint and "list" not in hint:
            names.append(name)
    return names


def _gymnasium_constructor(env_id: str) -> Callable[..., Any]:
    _, _, id_without_module = env_id.rpartition(":")
    entry_point: Any = gym.spec(id_without_module).entry_point
    constructor: Callable[..., Any] = import_object(entry_point) if isinstance(entry_point, str) else entry_point
    return constructor
