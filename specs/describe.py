"""Reading specs, and the packages that they depend on, off a live env."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from .agents import agent_specs
from .env_specs import EnvSpecs
from .errors import BadDataError
from .leaves import MASK, space_leaves
from .live_envs import is_pettingzoo, is_torchrl, layers, unbatch
from .masks import flatten_mask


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
