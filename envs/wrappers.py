"""Wrappers that a config can apply, since they take only plain data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np


class KeepEntries(gym.ObservationWrapper[Any, Any, Any]):
    """Observe only these entries of a vector."""

    def __init__(self, env: gym.Env[Any, Any], indices: Sequence[int]) -> None:
        super().__init__(env)
        space: Any = env.observation_space
        self._indices = list(indices)
        self.observation_space = gym.spaces.Box(space.low[self._indices], space.high[self._indices], dtype=space.dtype)

    def observation(self, observation: Any) -> Any:
        return observation[self._indices]


class Silhouettes(gym.ObservationWrapper[Any, Any, Any]):
    """An RGB picture's lack of blue: whatever stands against a blue sky is bright, and the sky is dark."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(0, 255, (env.observation_space.shape or ())[:2], np.uint8)

    def observation(self, observation: Any) -> Any:
        return 255 - observation[..., 2]


def without_state(env: Any) -> Any:
    """A PettingZoo parallel env whose global `state()` stays out of the batch, as when it is large or slow."""
    env.state = lambda: None
    return env
