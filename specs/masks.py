"""An action mask that an env gives through `action_masks()`, as Stable-Baselines3's maskable envs do."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

from .leaves import MASK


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
