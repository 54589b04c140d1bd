"""Wrappers that a config can apply, since they take only plain data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gymnasium as gym


class KeepEntries(gym.ObservationWrapper[Any, Any, Any]):
    """Observe only these entries of a vector."""

    def __init__(self, env: gym.Env[Any, Any], indices: Sequence[int]) -> None:
        super().__init__(env)
        space: Any = env.observation_space
        self._indices = list(indices)
        self.observation_space = gym.spaces.Box(space.low[self._indices], space.high[self._indices], dtype=space.dtype)

    def observation(self, observation: Any) -> Any:
        return observation[self._indices]


def without_state(env: Any) -> Any:
    """A PettingZoo parallel env whose global `state()` stays out of the batch, as when it is large or slow."""
    env.state = lambda: None
    return env
