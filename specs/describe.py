"""Reading specs, and the packages that they depend on, off a live env."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from .agents import agent_specs, is_pettingzoo
from .env_specs import EnvSpecs
from .errors import BadDataError
from .leaves import MASK, flatten_mask, space_leaves
from .source import EnvSource, registering_modules

# Upgrading these changes no env.
_NEUTRAL = {"__main__", "numpy", "rollspec", "torch", *sys.stdlib_module_names}


def is_torchrl(env: Any) -> bool:
    envs = sys.modules.get("torchrl.envs")
    return envs is not None and isinstance(env, envs.EnvBase)


def check_kind(env: Any, batched: bool) -> None:
    if isinstance(env, VectorEnv) != batched and not is_torchrl(env):
        raise BadDataError(
            f"got a {type(env).__name__}, but a recipe with batched=True must build a gymnasium VectorEnv"
            if batched
            else "this is a vector env. Give it as EnvRecipe(id_or_import_path, batched=True)."
        )
    if is_pettingzoo(env, "AECEnv"):
        raise BadDataError(
            "this PettingZoo env is turn-based. Use its parallel_env, or rollspec.envs.TwoPlayer for two players."
        )
    needed = ("reset", "step") if batched or is_torchrl(env) else ("reset", "step", "observation_space")
    if not all(hasattr(env, name) for name in needed):
        raise BadDataError(f"got a {type(env).__name__}, which is neither a gymnasium nor a TorchRL env")


def check_reset(result: Any) -> tuple[Any, Mapping[str, Any]]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise BadDataError(f"it returned a {type(result).__name__}, but gymnasium's is (observation, info)")
    return result


def layers(env: Any) -> Iterator[Any]:
    """Yield each wrapper from the outside in, and then the env itself."""
    while True:
        yield env
        if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
            env = env.env
        elif is_torchrl(env) and "base_env" in dict(env.named_children()):
            env = env.base_env
        elif is_torchrl(env) and "_env" in vars(env):
            env = env._env
        elif (is_pettingzoo(env) or is_pettingzoo(env, "AECEnv")) and (inner := _wrapped(env)) is not None:
            env = inner
        else:
            return


def _wrapped(env: Any) -> Any:
    inner = vars(env).get("aec_env", vars(env).get("env"))
    return inner if hasattr(type(inner), "step") else None


def describe(env: Any, info: Mapping[str, Any] | None) -> EnvSpecs:
    """Return the specs of an env in the form that the cache would give. `info` is its first reset's, if any."""
    if is_pettingzoo(env):
        return agent_specs(env, info)
    info = info or {}
    if is_torchrl(env):
        return EnvSpecs.from_torchrl(env)
    batched = isinstance(env, VectorEnv)
    observation_space = env.single_observation_space if batched else env.observation_space
    action_space = env.single_action_space if batched else env.action_space
    owners = list(layers(env))
    for inner in getattr(owners[-1], "envs", [])[:1] if batched else []:
        owners += layers(inner)
    mask: Any = None
    if isinstance(observation_space, spaces.Dict) and "action_mask" in observation_space.spaces:
        mask = (
            "observation",
            sum(leaf.size for leaf in space_leaves(observation_space["action_mask"], MASK)),
        )
    elif info.get("action_mask") is not None:
        given = unbatch(info["action_mask"], 0) if batched else info["action_mask"]
        mask = ("info", flatten_mask(given, action_space).size)
    elif batched and any(callable(getattr(owner, "action_masks", None)) for owner in owners):
        raise BadDataError('its envs have action_masks(). Return that as info["action_mask"], or use batched=False.')
    return EnvSpecs.from_dict(EnvSpecs(observation_space, action_space, _reward_space(owners), mask).to_dict())


def _reward_space(owners: list[Any]) -> Any:
    """A wrapper that declares none may still change the reward's shape, as by summing it."""
    space = None
    for owner in reversed(owners):
        if hasattr(owner, "reward_space"):
            space = owner.reward_space
        elif isinstance(space, spaces.Box) and isinstance(owner, gym.RewardWrapper):
            ones: Any = np.ones(space.shape, space.dtype)
            if (reward := np.asarray(copy.copy(owner).reward(ones))).size != ones.size:
                space = spaces.Box(-np.inf, np.inf, reward.shape) if reward.size > 1 else None
    return space


def unbatch(value: Any, index: int) -> Any:
    """Take one env's part of a vector env's observation or info. `_key` says which envs have `key`."""
    if isinstance(value, tuple):
        return tuple(unbatch(item, index) for item in value) if not isinstance(value[0], str) else value[index]
    if not isinstance(value, Mapping):
        return value[index] if getattr(value, "ndim", 0) or isinstance(value, list) else value
    return {
        key: unbatch(item, index)
        for key, item in value.items()
        if not (str(key).startswith("_") and key[1:] in value) and (f"_{key}" not in value or value[f"_{key}"][index])
    }


def modules_of(env: Any, source: EnvSource) -> set[str]:
    """Name the top-level modules that define an env, and those that they import, such as its simulator."""
    classes = [cls for layer in layers(env) for cls in type(layer).__mro__]
    names = {cls.__module__ for cls in classes} - {"__main__"}
    for module in [sys.modules[name] for name in names if name in sys.modules]:
        names |= {value.__name__ for value in vars(module).values() if isinstance(value, ModuleType)}
    names |= {*registering_modules(source), *(wrapper["id"] for wrapper in source.recipe.wrappers)}
    names |= {source.recipe.id.replace(":", "."), str(getattr(getattr(env, "spec", None), "entry_point", ""))}
    tops = {name.replace(":", ".").partition(".")[0] for name in names}
    return {top for top in tops if top in sys.modules} - _NEUTRAL


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@functools.cache
def _packages_by_module() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()


def versions_of(modules: Iterable[str]) -> dict[str, str]:
    # Most packages are named as their module, and the full map takes a large part of a second to read.
    packages = set(modules)
    if others := {module for module in packages if installed_version(module) is None}:
        providers = _packages_by_module()
        packages |= {package for module in others for package in providers.get(module, ())}
    return {package: version for package in sorted(packages) if (version := installed_version(package))}
