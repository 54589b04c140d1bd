"""The forms in which an env can say which actions are legal. A batch has each of them as one flat array of booleans.

A mask can be an entry of a `Dict` observation, an entry of the info, or the result of an `action_masks()` method.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import Space, spaces

from .leaves import MASK_NAME, Array


class ActionMask(NamedTuple):
    """Where a gymnasium env gives its action mask, and how many entries that has once it is flat."""

    source: Literal["observation", "info"]
    size: int


def observed_mask_space(observation_space: Space[Any] | None) -> Space[Any] | None:
    """Return the part of an observation space that is the action mask, if it has one."""
    if isinstance(observation_space, spaces.Dict):
        return observation_space.spaces.get(MASK_NAME)
    return None


def flatten_mask(mask: Any, action_space: Space[Any]) -> Array:
    """Join a mask that may come in parts, as gymnasium's `sample` takes it, in the action space's order."""
    is_sequence = isinstance(mask, tuple | list)
    if isinstance(mask, Mapping) and isinstance(action_space, spaces.Dict):
        parts = [flatten_mask(mask[key], space) for key, space in action_space.items() if key in mask]
    elif is_sequence and isinstance(action_space, spaces.Tuple):
        pairs = zip(mask, action_space, strict=True)
        parts = [flatten_mask(part, space) for part, space in pairs if part is not None]
    elif is_sequence and len(mask) > 0 and not np.isscalar(mask[0]):
        # The mask of a `MultiDiscrete` space has an array for each choice.
        parts = [flatten_mask(part, action_space) for part in mask]
    else:
        return np.asarray(mask, dtype=bool).ravel()
    return np.concatenate(parts)


def with_mask_in_info(env: Any) -> Any:
    """Wrap an env whose mask comes from `action_masks()`. Any other env is returned as it is."""
    if not isinstance(env, gym.Env) or not env.has_wrapper_attr("action_masks"):
        return env
    if observed_mask_space(getattr(env, "observation_space", None)) is not None:
        return env
    if not callable(env.get_wrapper_attr("action_masks")):
        return env
    return MaskInInfo(env)


class MaskInInfo(gym.Wrapper[Any, Any, Any, Any]):
    """Adds to the info the result of `action_masks()`, the method that Stable-Baselines3's maskable envs have."""

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        return observation, self._with_mask(info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not (terminated or truncated):
            info = self._with_mask(info)
        return observation, reward, terminated, truncated, info

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        if MASK_NAME in info:
            return info
        action_masks = self.env.get_wrapper_attr("action_masks")
        return {**info, MASK_NAME: np.array(action_masks())}
