"""The bit-flipping task of the paper on hindsight replay (Andrychowicz et al., 2017)."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from ..common.arguments import whole_number

Bits = NDArray[np.int8]


class BitFlip(gym.Env[Any, Any]):
    """Flip one bit a step until all equal a random goal, within as many steps as there are bits.

    Each step that misses the goal pays -1, so only reaching it teaches anything. The observation and the `compute_*`
    methods are in Gymnasium-Robotics' convention, and the info has `is_success`.
    """

    def __init__(self, num_bits: int = 15) -> None:
        self._num_bits = whole_number("num_bits", num_bits, 1)
        names = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({name: spaces.MultiBinary(self._num_bits) for name in names})
        self.action_space = spaces.Discrete(self._num_bits)
        self._bits = np.zeros(self._num_bits, np.int8)
        self._goal = np.zeros(self._num_bits, np.int8)
        self._num_steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Bits], dict[str, Any]]:
        super().reset(seed=seed)
        self._bits = self._random_bits()
        self._goal = self._random_bits()
        while np.array_equal(self._bits, self._goal):
            self._goal = self._random_bits()
        self._num_steps = 0
        return self._observe(), {"is_success": False}

    def step(self, action: int) -> tuple[dict[str, Bits], float, bool, bool, dict[str, Any]]:
        self._bits[action] ^= 1
        self._num_steps += 1
        is_success = bool(self.compute_terminated(self._bits, self._goal, {}))
        reward = float(self.compute_reward(self._bits, self._goal, {}))
        truncated = not is_success and self._num_steps >= self._num_bits
        return self._observe(), reward, is_success, truncated, {"is_success": is_success}

    def compute_reward(self, achieved_goal: Bits, desired_goal: Bits, info: object) -> NDArray[np.float64]:
        """It takes one pair of goals, or a batch of them."""
        return np.where(self.compute_terminated(achieved_goal, desired_goal, info), 0.0, -1.0)

    def compute_terminated(self, achieved_goal: Bits, desired_goal: Bits, info: object) -> NDArray[np.bool_]:
        is_reached: NDArray[np.bool_] = (achieved_goal == desired_goal).all(axis=-1)
        return is_reached

    def _random_bits(self) -> Bits:
        return self.np_random.integers(0, 2, self._num_bits, dtype=np.int8)

    def _observe(self) -> dict[str, Bits]:
        return {"observation": self._bits.copy(), "achieved_goal": self._bits.copy(), "desired_goal": self._goal.copy()}
