"""An action mask that an env gives through `action_masks()`, as Stable-Baselines3's maskable envs do."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import Space, spaces

from .leaves import MASK, Array


def with_mask_in_info(env: Any) -> Any:
    if not isinstance(env, gym.Env) or not env.has_wrapper_attr("action_masks"):
        return env
    observed = MASK[0] in getattr(getattr(env, "observation_space", None), "keys", tuple)()
    return env if observed or not callable(env.get_wrapper_attr("action_masks")) else MaskInInfo(env)


class MaskInInfo(gym.Wrapper[Any, Any, Any, Any]):
    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        return info if MASK[0] in info else {**info, MASK[0]: np.array(self.env.get_wrapper_attr("action_masks")())}

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        return observation, self._with_mask(info)

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        return *result, info if result[2] or result[3] else self._with_mask(info)


def flatten_mask(mask: Any, action_space: Space[Any]) -> Array:
    """Join a mask that comes in parts, as gymnasium's `sample` takes it, in the action space's order."""
    if isinstance(mask, Mapping) and isinstance(action_space, spaces.Dict):
        parts = [flatten_mask(mask[key], item) for key, item in action_space.items() if key in mask]
    elif isinstance(mask, tuple | list) and isinstance(action_space, spaces.Tuple):
        parts = [flatten_mask(*pair) for pair in zip(mask, action_space, strict=True) if pair[0] is not None]
    elif isinstance(mask, tuple | list) and len(mask) and not np.isscalar(mask[0]):
        parts = [flatten_mask(part, action_space) for part in mask]
    else:
        return np.asarray(mask, dtype=bool).ravel()
    return np.concatenate(parts)


class ActionMask(NamedTuple):
    """Where a gymnasium env gives its action mask, and how many entries that has once it is flat."""

    source: Literal["observation", "info"]
    size: int
