"""Advantages and value targets for PPO, by GAE: of one agent, or of each agent in a group."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from ...common.keys import Key, Values
from ...specs import EnvSpecs
from ..ranks.averaging import pooled_std_mean
from ..ranks.ranks import learning_ranks
from .reward_scaler import RewardScaler

_MAX_CRITIC_BYTES = 16 * 2**20  # Of observations that the critic is given at once.
# From this size of a batch's observations on, finding which next values are known is quicker than computing them all.
_MIN_REUSE_BYTES = 4 * 2**20


class Steps(NamedTuple):
    """What advantages follow from. Each tensor has the shape `[rows, steps, components]`."""

    value: Tensor
    next_value: Tensor
    reward: Tensor
    done: Tensor
    terminated: Tensor


def generalized_advantages(steps: Steps, gamma: float, lmbda: float) -> Tensor:
    """Return what TorchRL's `GAE` does, to the bit. That indexes three tensors at each step, which is much slower."""
    discount = torch.tensor(gamma, device=steps.value.device)
    errors = steps.reward + discount * ~steps.terminated * steps.next_value - steps.value
    decays = torch.tensor(lmbda, device=discount.device) * discount * ~steps.done

    advantages = []
    advantage = torch.zeros_like(errors[:, 0])
    for error, decay in zip(reversed(errors.unbind(1)), reversed(decays.unbind(1)), strict=True):
        advantage = error + advantage * decay
        advantages.append(advantage)
    return torch.stack(advantages[::-1], dim=1).to(steps.next_value.dtype)


class AdvantageEstimator:
    """Each component of the reward has its own value and advantage. The reward's weights then join the advantages.

    Args:
        critic: Writes `state_value`, with an entry for each component.
        specs: The env's.
        prefix: What the keys that it reads and writes begin with: nothing, or the name of a group of agents.
        reward_weights: None is 1 for each component.
        reward_scaler: None leaves the rewards as they are.
    """

    def __init__(
        self,
        critic: TensorDictModuleBase,
        specs: EnvSpecs,
        prefix: Key,
        reward_weights: Sequence[float] | None,
        reward_scaler: RewardScaler | None,
    ) -> None:
        self._ranks = learning_ranks()
        self._critic = critic
        self._prefix = prefix
        self._reward_scaler = reward_scaler
        self._reward_key = _find_reward_key(specs, prefix)

        reward_shape = specs.full_reward_spec[self._reward_key].shape
        if prefix and self._reward_key == (*prefix, "reward"):
            reward_shape = reward_shape[1:]  # The first dimension is the agents'.
        device = next(critic.parameters()).device
        self._reward_weights = _checked_weights(reward_weights, reward_shape.numel()).to(device)

    @torch.no_grad()
    def add_to(self, batch: TensorDictBase, gamma: float, lmbda: float) -> None:
        """Write `advantage`, `value_target` and `state_value` into a `[num_envs, steps]` batch."""
        value = self._values(batch)
        steps = self._steps_of(batch, value, gamma)
        advantages = generalized_advantages(steps, gamma, lmbda)

        advantage = (advantages * self._reward_weights).sum(-1, keepdim=True)
        batch.set((*self._prefix, "advantage"), self._rows_to_agents(advantage, len(batch)))
        batch.set((*self._prefix, "value_target"), self._rows_to_agents(advantages + steps.value, len(batch)))
        batch.set((*self._prefix, "state_value"), value)

    def explained_variance(self, batch: TensorDictBase) -> float:
        """The share of the value targets' variance that the values explain, in a batch that `add_to` has filled."""
        target = batch.get((*self._prefix, "value_target"))
        value = batch.get((*self._prefix, "state_value"))
        is_present = self._presence(batch)
        if is_present is not None:
            target = target[is_present]
            value = value[is_present]
        if target.numel() < 2:
            return math.nan
        return 1 - float((target - value).var() / (target.var() + 1e-12))

    def normalize(self, minibatch: Values) -> Values:
        """Return the minibatch with advantages of mean 0 and spread 1, among the agents present on all ranks."""
        key = (*self._prefix, "advantage")
        advantage = minibatch[key]
        is_present = self._presence(minibatch)
        counted = advantage if is_present is None else advantage[is_present]
        statistics = pooled_std_mean(self._ranks, counted)
        if statistics is None:
            return minibatch
        spread, mean = statistics
        return minibatch | {key: (advantage - mean) / (spread + 1e-8)}

    def _presence(self, data: TensorDictBase | Values) -> Tensor | None:
        """Which agents of the group take part in each step. None stands for all."""
        if not self._prefix:
            return None
        return data.get((*self._prefix, "mask"), None)

    def _steps_of(self, batch: TensorDictBase, value: Tensor, gamma: float) -> Steps:
        def as_rows(tensor: Tensor) -> Tensor:
            return self._agents_to_rows(tensor, value.shape)

        after = batch["next"]
        terminated = as_rows(after.get((*self._prefix, "terminated"), after["terminated"]))
        agent_done = as_rows(after.get((*self._prefix, "done"), after["done"]))
        done = agent_done | as_rows(after["done"])

        reward = as_rows(after[self._reward_key].float())
        is_present = self._presence(batch)
        if is_present is not None:
            reward = reward * as_rows(is_present[..., None])
        if self._reward_scaler is not None:
            reward = self._reward_scaler.scale(reward, self._reward_weights, as_rows(batch["is_init"]), gamma)

        next_value = as_rows(self._next_values(batch, value))
        return Steps(as_rows(value), next_value, reward, done, terminated)

    def _agents_to_rows(self, tensor: Tensor, value_shape: torch.Size) -> Tensor:
        """To `[num_envs * num_agents, steps, components]`, since to GAE each agent of each env is an env."""
        if not self._prefix:
            return tensor.expand(value_shape)
        is_shared_by_agents = tensor.ndim != len(value_shape)
        if is_shared_by_agents:
            tensor = tensor.unsqueeze(2)
        return tensor.expand(value_shape).movedim(2, 1).flatten(0, 1)

    def _rows_to_agents(self, tensor: Tensor, num_envs: int) -> Tensor:
        """Back to `[num_envs, steps, num_agents, components]`, if there is a group."""
        if not self._prefix:
            return tensor
        return torch.unflatten(tensor, 0, (num_envs, -1)).movedim(1, 2)

    def _values(self, data: TensorDictBase) -> Tensor:
        """The critic's, for each frame. A recurrent critic takes one step here, from the frame's stored state."""
        frames = data.select(*self._critic.in_keys, strict=False).reshape(-1)
        chunks = frames.chunk(1 + _num_bytes(frames) // _MAX_CRITIC_BYTES)
        values = torch.cat([self._critic(chunk)[*self._prefix, "state_value"] for chunk in chunks])
        agents_shape = values.shape[1:2] if self._prefix else ()
        return values.view(*data.shape, *agents_shape, -1)

    def _next_values(self, batch: TensorDictBase, value: Tensor) -> Tensor:
        """The critic's, for what follows each frame. Most are the `value` of the following frame."""
        next_inputs = batch["next"].select(*self._critic.in_keys, strict=False)
        if _num_bytes(next_inputs) < _MIN_REUSE_BYTES:
            return self._values(next_inputs)

        is_new = torch.zeros(batch.shape, dtype=torch.bool, device=value.device)
        is_new[:, -1] = True
        for key, next_input in next_inputs.items(include_nested=True, leaves_only=True):
            differs = next_input[:, :-1] != batch[key][:, 1:]
            is_new[:, :-1] |= differs.unsqueeze(-1).flatten(2).any(2)
        next_value = value.roll(-1, dims=1)
        next_value[is_new] = self._values(next_inputs[is_new])
        return next_value


def _find_reward_key(specs: EnvSpecs, prefix: Key) -> Key:
    """A group's own reward goes before one that all agents share."""
    if prefix:
        rewards = specs.full_reward_spec
        if (*prefix, "reward") in rewards.keys(include_nested=True):
            return (*prefix, "reward")
        if rewards.get("reward", None) is not None:
            return ("reward",)
    return specs.reward_key


def _checked_weights(weights: Sequence[float] | None, num_components: int) -> Tensor:
    if weights is None:
        return torch.ones(num_components, dtype=torch.float32)
    array = np.asarray(weights, float)
    if array.shape != (num_components,):
        raise ValueError(f"reward_weights is {weights}, but the reward has {num_components} components")
    return torch.tensor(array, dtype=torch.float32)


def _num_bytes(data: TensorDictBase) -> int:
    return sum(tensor.nbytes for tensor in data.values(include_nested=True, leaves_only=True))
