"""PPO's `normalize_rewards`: dividing rewards by the running spread of their discounted returns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...common.migrations.reward_scaler import upgrade_reward_statistics
from ...policies.networks.normalizer import CLIP, Normalizer
from ..ranks.averaging import pooling_statistics
from ..ranks.ranks import learning_ranks


class RewardScaler:
    """One scale serves all components of a reward, so that their weights keep their meaning."""

    def __init__(self) -> None:
        self._ranks = learning_ranks()
        self._statistics = Normalizer(1)
        self._running_returns = torch.zeros(())  # After the first batch, one for each env.

    def scale(self, reward: Tensor, weights: Tensor, is_init: Tensor, gamma: float) -> Tensor:
        """Add a `[num_envs, steps, components]` reward to the statistics, and return it scaled and clipped."""
        returns = self._discounted_returns(reward @ weights, is_init[..., 0], gamma)
        with pooling_statistics(self._ranks, [self._statistics]):
            self._statistics.update(torch.from_numpy(returns), robust=False)  # A rare reward is no outlier.
        spread = math.sqrt(float(self._statistics.variance) + 1e-8)
        return (reward / spread).clamp(-CLIP, CLIP)

    def _discounted_returns(self, reward: Tensor, is_init: Tensor, gamma: float) -> NDArray[np.float64]:
        """Each episode's discounted sum up to each step, as `[steps, num_envs]`. It goes on from the last batch's."""
        rewards = reward.T.double().numpy(force=True)
        discounts = np.where(is_init.T.numpy(force=True), 0.0, gamma)
        returns = np.empty(rewards.shape)
        running = self._running_returns.numpy()
        if running.size != len(reward):  # There are none yet, or the envs were divided among other ranks.
            running = np.zeros(len(reward))
        for step in range(len(returns)):
            running = rewards[step] + discounts[step] * running
            returns[step] = running
        self._running_returns = torch.tensor(running)
        return returns

    def inherit(self, state: Mapping[str, Any]) -> None:
        """Take the scale of another run's scaler, but not the episodes that it was following."""
        self.load_state_dict({**state, "returns": torch.zeros(())})

    def state_dict(self) -> dict[str, Any]:
        return {"statistics": self._statistics.state_dict(), "returns": self._running_returns}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        statistics = upgrade_reward_statistics(state["statistics"], self._statistics.state_dict())
        self._statistics.load_state_dict(statistics)
        self._running_returns = state["returns"]
