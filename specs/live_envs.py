"""Questions about an env that has been built: which library it is from, what it wraps, and what it has returned.

`describe.py` and the collectors ask them. No library is imported, since an env cannot be from one that is not loaded.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from ..common.internals.tensordicts import env_inside_torchrl_wrapper
from .errors import BadDataError


def is_torchrl(env: object) -> bool:
    torchrl_envs = sys.modules.get("torchrl.envs")
    return torchrl_envs is not None and isinstance(env, torchrl_envs.EnvBase)


def is_pettingzoo(env: object) -> bool:
    """Whether it is a PettingZoo env whose agents all act at once."""
    pettingzoo = sys.modules.get("pettingzoo")
    return pettingzoo is not None and isinstance(env, pettingzoo.ParallelEnv)


def _is_turn_based_pettingzoo(env: object) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")
    return pettingzoo is not None and isinstance(env, pettingzoo.AECEnv)


def check_kind(env: object, batched: bool) -> None:
    """Raise `BadDataError` unless a collector can step this object. `batched` is its recipe's flag."""
    if is_torchrl(env):
        return  # It may have any batch size.
    class_name = type(env).__name__
    is_vector_env = isinstance(env, VectorEnv)
    if batched and not is_vector_env:
        raise BadDataError(f"got a {class_name}, but a recipe with batched=True must build a gymnasium VectorEnv")
    if is_vector_env and not batched:
        raise BadDataError("this is a vector env. Give it as EnvRecipe(id_or_import_path, batched=True).")
    if _is_turn_based_pettingzoo(env):
        raise BadDataError(
            "this PettingZoo env is turn-based. Use its parallel_env, or rollspec.envs.TwoPlayer for two players."
        )
    looks_like_env = is_vector_env or all(hasattr(env, name) for name in ("reset", "step", "observation_space"))
    if not looks_like_env:
        raise BadDataError(f"got a {class_name}, which is neither a gymnasium nor a TorchRL env")


def check_reset(result: object) -> tuple[Any, Mapping[str, Any]]:
    """Return the observation and the info from what `reset()` returned. Raises `BadDataError` for anything else."""
    if isinstance(result, tuple) and len(result) == 2:
        observation, info = result
        if isinstance(info, (dict, Mapping)):  # A dict is the quicker to recognise.
            return observation, info
    raise BadDataError(f"it returned a {type(result).__name__}, but gymnasium's is (observation, info)")


def layers(env: Any) -> Iterator[Any]:
    """Yield each wrapper from the outside in, and then the env itself."""
    while env is not None:
        yield env
        env = _inner_env(env)


def _inner_env(env: Any) -> Any:
    """Return what a wrapper wraps, or None if `env` is not a wrapper."""
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        return env.env
    if is_torchrl(env):
        if "base_env" in dict(env.named_children()):
            return env.base_env
        return env_inside_torchrl_wrapper(env)
    if is_pettingzoo(env) or _is_turn_based_pettingzoo(env):
        # PettingZoo's wrappers pass unknown attributes inward, so only an object's own are read.
        attributes = vars(env)
        inner = attributes.get("aec_env", attributes.get("env"))
        if hasattr(type(inner), "step"):
            return inner
    return None


def unbatch(value: Any, index: int) -> Any:
    """Take one env's part of a vector env's observation or info. A value that has no parts is returned whole."""
    if isinstance(value, tuple):
        is_batch_of_text = isinstance(value[0], str)
        if is_batch_of_text:
            return value[index]
        return tuple(unbatch(item, index) for item in value)
    if isinstance(value, Mapping):
        return _unbatch_mapping(value, index)
    if isinstance(value, list) or getattr(value, "ndim", 0) > 0:
        return value[index]
    return value


def _unbatch_mapping(mapping: Mapping[Any, Any], index: int) -> dict[Any, Any]:
    """In a vector env's info, the array under `_key` says which envs have an entry under `key`."""
    entries = {}
    for key, item in mapping.items():
        is_presence_array = str(key).startswith("_") and key[1:] in mapping
        if is_presence_array:
            continue
        presence_key = f"_{key}"
        if presence_key not in mapping or mapping[presence_key][index]:
            entries[key] = unbatch(item, index)
    return entries
