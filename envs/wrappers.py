"""Wrappers that a config can apply, since they take only plain data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import gymnasium as gym
import numpy as np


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


def without_state(env: Any) -> Any:
    """Keep a PettingZoo parallel env's global `state()` out of the batch, as when that is large or slow."""
    env.state = lambda: None  # This hides the method on this one env. A state of None counts as no state.
    return env
