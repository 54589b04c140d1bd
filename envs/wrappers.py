"""Wrappers that a config can apply, since they take only plain data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from ..common.nested_tensors import copy_nested


class KeepEntries(gym.ObservationWrapper[Any, Any, Any]):
    """Observe only these entries of a vector."""

    def __init__(self, env: gym.Env[Any, Any], indices: Sequence[int]) -> None:
        super().__init__(env)
        self._indices = list(indices)
        box = cast(gym.spaces.Box, env.observation_space)
        dtype = box.low.dtype.type
        self.observation_space = gym.spaces.Box(box.low[self._indices], box.high[self._indices], dtype=dtype)

    def observation(self, observation: Any) -> Any:
        return observation[self._indices]


class Silhouettes(gym.ObservationWrapper[Any, Any, Any]):
    """Observe an RGB picture's lack of blue: whatever stands against a blue sky is bright, and the sky is dark."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        box = cast(gym.spaces.Box, env.observation_space)
        height_and_width = box.shape[:2]
        self.observation_space = gym.spaces.Box(0, 255, height_and_width, np.uint8)

    def observation(self, observation: Any) -> Any:
        blue = observation[..., 2]
        return 255 - blue


class ApproximateFinalObservation(gym.vector.VectorWrapper):
    """For a vector env that resets in the same step and keeps no final observation: let the one before stand for it.

    That is exact at a termination, where no value follows. At a truncation, the value that is bootstrapped is that of
    the state one step earlier.
    """

    def __init__(self, env: gym.vector.VectorEnv) -> None:
        super().__init__(env)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, **env.metadata}
        self._observations: Any = None

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        observations, infos = self.env.reset(**keywords)
        self._observations = copy_nested(observations)
        return observations, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        if "final_obs" not in infos:
            infos = {key: value for key, value in infos.items() if key != "_final_obs"}
            infos["final_obs"] = self._observations
        self._observations = copy_nested(observations)
        return observations, rewards, terminated, truncated, infos


def without_state(env: Any) -> Any:
    """Keep a PettingZoo parallel env's global `state()` out of the batch, as when that is large or slow."""
    env.state = lambda: None  # This hides the method on this one env. A state of None counts as no state.
    return env
