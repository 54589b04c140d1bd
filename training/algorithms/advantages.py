"""Advantages and value targets for PPO: of one agent, or of each agent in a group."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.objectives.value import GAE

from ...common.keys import Key, Values
from ...policies.networks.normalizer import CLIP, Normalizer
from ...specs import EnvSpecs

VALUE_BYTES = 16 * 2**20  # of observations that the critic is given at once
_FEW_BYTES = 4 * 2**20


class Advantages:
    """Each component of the reward has its own value and advantage; the weights then join the advantages.

    `prefix` is that of its keys: nothing, or a group's name. To GAE, each agent of each env is an env.
    """

    def __init__(
        self, critic: Any, specs: EnvSpecs, prefix: Key, weights: Sequence[float] | None, scaler: RewardScaler | None
    ) -> None:
        self.critic, self.prefix, device = critic, prefix, next(critic.parameters()).device
        rewards = specs.full_reward_spec
        own = bool(prefix) and (*prefix, "reward") in rewards.keys(True)
        shared = bool(prefix) and rewards.get("reward", None) is not None
        self._reward_key = (*prefix, "reward") if own else ("reward",) if shared else specs.reward_key
        components = rewards[self._reward_key].shape[own:].numel()
        given = np.ones(components) if weights is None else np.asarray(weights, float)
        if given.shape != (components,):
            raise ValueError(f"reward_weights is {weights}, but the reward has {components} components")
        self._weights = torch.tensor(given, dtype=torch.float32, device=device)
        self._gae = GAE(gamma=1.0, lmbda=1.0, value_network=None, vectorized=False, device=device)
        self.scaler = scaler

    @torch.no_grad()
    def add(self, batch: TensorDictBase, gamma: float, lmbda: float) -> float:
        """Write `advantage`, `value_target` and `state_value`. Return the share of variance that the values explain."""
        value, prefix = self._values(batch), self.prefix
        present = batch.get((*prefix, "mask"), None) if prefix else None

        def rows(tensor: Tensor) -> Tensor:
            """`[envs * agents, steps, components]`, also of what all agents share."""
            if not prefix:
                return tensor.expand_as(value)
            return (
                (tensor if tensor.ndim == value.ndim else tensor[:, :, None])
                .expand_as(value)
                .movedim(2, 1)
                .flatten(0, 1)
            )

        reward, after = batch["next", *self._reward_key].float(), batch["next"]
        ends = {name: rows(after.get((*prefix, name), after[name])) for name in ("done", "terminated")}
        ends["done"] = ends["done"] | rows(after["done"])
        reward = rows(reward) if present is None else rows(reward) * rows(present[..., None])
        if self.scaler is not None:
            reward = self.scaler.scale(reward, self._weights, rows(batch["is_init"]), gamma)
        following = {"state_value": rows(self._next_values(batch, value)), "reward": reward, **ends}
        self._gae.gamma.fill_(gamma)
        self._gae.lmbda.fill_(lmbda)
        found = self._gae(
            TensorDict({"state_value": rows(value), "next": following}, reward.shape[:2], names=[None, "time"])
        )
        advantage, target = (found["advantage"] * self._weights).sum(-1, keepdim=True), found["value_target"]
        if prefix:
            advantage, target = (each.unflatten(0, (len(value), -1)).movedim(1, 2) for each in (advantage, target))
        for name, tensor in {"advantage": advantage, "value_target": target, "state_value": value}.items():
            batch.set((*prefix, name), tensor)
        target, value = (target, value) if present is None else (target[present], value[present])
        return 1 - float((target - value).var() / (target.var() + 1e-12)) if target.numel() > 1 else math.nan

    def _values(self, data: TensorDictBase) -> Tensor:
        """A recurrent critic takes one step here, from each row's stored state."""
        rows = data.select(*self.critic.in_keys, strict=False).reshape(-1)
        chunks = rows.chunk(1 + sum(tensor.nbytes for tensor in rows.values(True, True)) // VALUE_BYTES)
        values = torch.cat([self.critic(chunk)[*self.prefix, "state_value"] for chunk in chunks])
        return values.view(*data.shape, *values.shape[1 : 1 + len(self.prefix)], -1)

    def _next_values(self, batch: TensorDictBase, value: Tensor) -> Tensor:
        """Most are those of the following rows. For large observations, finding which is quicker than the critic."""
        after = batch["next"].select(*self.critic.in_keys, strict=False)
        if sum(tensor.nbytes for tensor in after.values(True, True)) < _FEW_BYTES:
            return self._values(after)
        new = torch.ones(batch.shape, dtype=torch.bool, device=value.device)
        pairs = ((tensor[:, :-1], batch[key][:, 1:]) for key, tensor in after.items(True, True))
        new[:, :-1] = torch.stack([(a != b)[..., None].flatten(2).any(2) for a, b in pairs]).any(0)
        return value.roll(-1, 1).index_put_((new,), self._values(after[new]))

    def normalized(self, minibatch: Values) -> Values:
        """The advantage with a mean of 0 and a spread of 1, among the agents that are present."""
        advantage, present = minibatch[key := (*self.prefix, "advantage")], minibatch.get((*self.prefix, "mask"))
        if (known := advantage[present] if self.prefix and present is not None else advantage).numel() < 2:
            return {}
        spread, mean = torch.std_mean(known)
        return {key: (advantage - mean) / (spread + 1e-8)}


class RewardScaler:
    """One scale for all components, so that the weights keep their meaning."""

    def __init__(self) -> None:
        self._statistics = Normalizer(1)
        self._returns = torch.zeros(())

    def scale(self, reward: Tensor, weights: Tensor, is_init: Tensor, gamma: float) -> Tensor:
        returns = (reward @ weights).T.double().numpy(force=True).copy()
        kept = gamma * ~is_init[..., 0].T.numpy(force=True)
        running = self._returns.numpy()
        for step in range(len(returns)):
            running = returns[step] = returns[step] + kept[step] * running
        self._returns = torch.tensor(running)
        self._statistics.update(torch.from_numpy(returns), robust=False)  # a rare reward is no outlier
        return (reward / math.sqrt(float(self._statistics.variance) + 1e-8)).clamp(-CLIP, CLIP)

    def state_dict(self) -> dict[str, Any]:
        return {"statistics": self._statistics.state_dict(), "returns": self._returns}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._statistics.load_state_dict({"floor": self._statistics.floor, **state["statistics"]})
        self._returns = state["returns"]
