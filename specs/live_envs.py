"""Which library a live env is from, what it wraps, and the form of what it returns."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from ..common.internals import env_inside_torchrl_wrapper
from .errors import BadDataError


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
        elif is_torchrl(env) and env_inside_torchrl_wrapper(env) is not None:
            env = env_inside_torchrl_wrapper(env)
        elif (is_pettingzoo(env) or is_pettingzoo(env, "AECEnv")) and (inner := _wrapped(env)) is not None:
            env = inner
        else:
            return


def _wrapped(env: Any) -> Any:
    inner = vars(env).get("aec_env", vars(env).get("env"))
    return inner if hasattr(type(inner), "step") else None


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


def is_pettingzoo(env: Any, kind: str = "ParallelEnv") -> bool:
    return "pettingzoo" in sys.modules and isinstance(env, getattr(sys.modules["pettingzoo"], kind))
