"""Reading the specs of a live env. `probe.py` does this to fill the cache, and each worker to check it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv

from .agents import pettingzoo_leaves
from .env_specs import EnvSpecs, specs_from_leaves, specs_from_spaces
from .errors import BadDataError
from .leaves import MASK, MASK_NAME, space_leaves
from .live_envs import is_pettingzoo, is_torchrl, layers, unbatch
from .masks import ActionMask, flatten_mask, observed_mask_space


def describe(env: Any, info: Mapping[str, Any] | None) -> EnvSpecs:
    """Return the env's specs, exactly as the cache would give them.

    `info` is that of the env's first reset, and may hold an action mask. It is None if there has been no reset.
    """
    if is_pettingzoo(env):
        specs = specs_from_leaves(pettingzoo_leaves(env, info))
    elif is_torchrl(env):
        return EnvSpecs.from_torchrl(env)
    else:
        specs = _gymnasium_specs(env, {} if info is None else info)
    # The round trip refuses a space that cannot be stored, and turns a custom string space into `Text`.
    return EnvSpecs.from_dict(specs.to_dict())


def _gymnasium_specs(env: Any, info: Mapping[str, Any]) -> EnvSpecs:
    if isinstance(env, VectorEnv):
        observation_space = env.single_observation_space
        action_space = env.single_action_space
    else:
        observation_space = env.observation_space
        action_space = env.action_space
    mask = _find_mask(env, info, observation_space, action_space)
    return specs_from_spaces(observation_space, action_space, _find_reward_space(env), mask)


def _find_mask(
    env: Any, info: Mapping[str, Any], observation_space: Space[Any], action_space: Space[Any]
) -> ActionMask | None:
    mask_space = observed_mask_space(observation_space)
    if mask_space is not None:
        size = sum(leaf.size for leaf in space_leaves(mask_space, MASK))
        return ActionMask("observation", size)

    batched = isinstance(env, VectorEnv)
    mask = info.get(MASK_NAME)
    if mask is not None:
        if batched:
            mask = unbatch(mask, 0)
        return ActionMask("info", flatten_mask(mask, action_space).size)

    # A single env that has this method was given a `MaskInInfo` wrapper when it was built.
    if batched and any(callable(getattr(layer, "action_masks", None)) for layer in _all_layers(env)):
        raise BadDataError('its envs have action_masks(). Return that as info["action_mask"], or use batched=False.')
    return None


def _find_reward_space(env: Any) -> Space[Any] | None:
    """Return the `reward_space` that holds outside all of the env's wrappers, if there is one."""
    space = None
    for layer in reversed(_all_layers(env)):
        if hasattr(layer, "reward_space"):
            space = layer.reward_space
        elif isinstance(space, spaces.Box) and isinstance(layer, gym.RewardWrapper):
            space = _reward_space_after(layer, space)
    return space


def _reward_space_after(wrapper: gym.RewardWrapper[Any, Any], inner_space: spaces.Box) -> spaces.Box | None:
    """A wrapper that declares no space may still change the reward's shape, as by summing it. So try it on one."""
    inner_reward: Any = np.ones(inner_space.shape, inner_space.dtype)
    # The trial is made on a copy, since the wrapper may keep state.
    outer_reward = np.asarray(copy.copy(wrapper).reward(inner_reward))
    if outer_reward.size == inner_reward.size:
        return inner_space
    if outer_reward.size > 1:
        return spaces.Box(-np.inf, np.inf, outer_reward.shape)
    return None


def _all_layers(env: Any) -> list[Any]:
    """Return the env's layers from the outside in. A vector env's are followed by those of its first member."""
    found = list(layers(env))
    if isinstance(env, VectorEnv):
        members = getattr(found[-1], "envs", [])
        if len(members) > 0:
            found += layers(members[0])
    return found
