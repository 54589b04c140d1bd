"""Proximal policy optimisation, on TorchRL's `GAE` and `ClipPPOLoss`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.modules import set_recurrent_mode
from torchrl.modules.utils import get_primers_from_module
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from ..common.arguments import whole_number
from ..common.keys import Values, as_key, nest
from ..policies.encoders import CLIP, Normalizer
from ..policies.heads import LOG_PROB
from ..specs import EnvSpecs
from .algorithm import Algorithm, build_loss, part_of
from .loss_step import LossStep

_VALUE_BYTES = 16 * 2**20  # of observations that the critic is given at once


class PPO(Algorithm):
    """PPO for a policy with an `.actor` and a `.critic`; also recurrent, masked, or with vector rewards.

    Args:
        policy: Such as `actor_critic` builds.
        specs: The env's.
        lr, weight_decay: AdamW's.
        epochs: Passes over each batch.
        minibatch_size: Frames for each step of the optimiser.
        gamma, lmbda: GAE's.
        clip_epsilon, entropy_coeff, critic_coeff: The loss's. The critic's loss is the squared error.
        max_grad_norm: None does not clip.
        schedules: Settings that decay to 0 over the run, such as `{"lr": "linear"}` or `"cosine"`.
        normalize_advantage: Within each minibatch.
        normalize_rewards: Divide by the running spread of discounted returns, and clip at 10.
        reward_weights: How much each component's advantage drives the policy. By default 1 each.
        sequence_length: For a recurrent policy: steps that gradients flow through. By default a batch's.
        accumulation: Compute each minibatch's gradient in this many parts, to save memory.
        mixed_precision: Run the loss under bfloat16 autocast.
        loss: Called with the actor, the critic, and those of `ClipPPOLoss`'s keywords that it takes.
        compile: Whether `LossStep` records the loss. "auto" does on the CPU, for under a million parameters.
    """

    def __init__(
        self,
        policy: Any,
        specs: EnvSpecs,
        *,
        lr: float = 3e-4,
        weight_decay: float = 0.0,
        epochs: int = 10,
        minibatch_size: int = 64,
        gamma: float = 0.99,
        lmbda: float = 0.95,
        clip_epsilon: float = 0.2,
        entropy_coeff: float = 0.0,
        critic_coeff: float = 0.5,
        max_grad_norm: float | None = 0.5,
        schedules: Mapping[str, str] | None = None,
        normalize_advantage: bool = True,
        normalize_rewards: bool = False,
        reward_weights: Sequence[float] | None = None,
        sequence_length: int | None = None,
        accumulation: int = 1,
        mixed_precision: bool = False,
        loss: Callable[..., Any] = ClipPPOLoss,
        compile: bool | str = "auto",
    ) -> None:
        self._policy = policy
        actor, self._critic = (part_of(policy, name, "PPO", "actor_critic") for name in ("actor", "critic"))
        self._device = next(self._critic.parameters()).device
        coefficients = {
            "clip_epsilon": clip_epsilon,
            "entropy_coeff": entropy_coeff,
            "critic_coeff": critic_coeff,
        }
        # TorchRL's default critic loss is not the literature's. Not functional, since nothing is swapped.
        options = {"loss_critic_type": "l2", "functional": False, "log_explained_variance": False}
        built = build_loss(loss, actor, self._critic, **options)
        # One that the user's loss lacks, or was given a value for, is no setting of ours to log or change.
        given = getattr(loss, "keywords", {})
        theirs = {name for name in coefficients if name in given or not isinstance(getattr(built, name, None), Tensor)}
        self._coefficients = {name: value for name, value in coefficients.items() if name not in theirs}
        settings = {"lr": lr, "weight_decay": weight_decay, "gamma": gamma, "lmbda": lmbda, **self._coefficients}
        schedules = {name: shape for name, shape in (schedules or {}).items() if name not in theirs}
        step = functools.partial(_StepInParts, whole_number("accumulation", accumulation, 1), mixed_precision)
        super().__init__(built, settings, schedules, max_grad_norm, compile, 1e-5, step)
        self._own_loss = loss is not ClipPPOLoss  # a loss of the user's may read anything
        self._keys = {as_key(key) for module in (actor, self._critic) for key in (*module.in_keys, *actor.out_keys)}
        self._gae = GAE(gamma=1.0, lmbda=1.0, value_network=None, vectorized=False, device=self._device)
        self._epochs = whole_number("epochs", epochs, 1)
        self._minibatch_size = whole_number("minibatch_size", minibatch_size, 2)
        self._sequence_length = sequence_length and whole_number("sequence_length", sequence_length, 1)
        self._recurrent = ("is_init",) in self._keys and _has_state(policy)
        self._normalize_advantage, self._mixed_precision = normalize_advantage, mixed_precision
        self._reward_key, components = (
            ("next", *specs.reward_key),
            specs.full_reward_spec[specs.reward_key].shape.numel(),
        )
        weights = np.ones(components) if reward_weights is None else np.asarray(reward_weights, float)
        if weights.shape != (components,):
            raise ValueError(f"reward_weights is {reward_weights}, but the reward has {components} components")
        self._weights = torch.tensor(weights, dtype=torch.float32, device=self._device)
        self._scaler = RewardScaler() if normalize_rewards else None
        for part in actor.modules():
            if isinstance(part, Normalizer):
                part.blind()
        self._actor = actor

    def _learn(self, batch: TensorDictBase, settings: Mapping[str, float], done: float) -> dict[str, float]:
        for name in self._coefficients:
            getattr(self.loss, name).fill_(settings[name])
        batch = (batch.to(self._device) if self._device.type != "cpu" else batch).copy()
        value = self._add_advantages(batch, settings)
        with set_recurrent_mode(self._recurrent):
            for minibatch, shape, last_epoch in self._minibatches(batch):
                if not self._own_loss:  # an entropy with no weight is only a metric
                    vars(self.loss)["entropy_bonus"] = last_epoch or settings["entropy_coeff"] > 0
                self._step(minibatch, *shape, diagnostics=last_epoch or self._own_loss)
        if hasattr(self._policy, "update_normalization"):
            self._policy.update_normalization(batch)
        target = batch["value_target"]
        return {"explained_variance": 1 - float((target - value).var() / (target.var() + 1e-12))}

    @torch.no_grad()
    def _add_advantages(self, batch: TensorDictBase, settings: Mapping[str, float]) -> Tensor:
        """Each component of the reward has its own value and advantage; the weights then join the advantages."""
        reward = batch[self._reward_key].float()
        ends = {name: batch["next", name].expand_as(reward) for name in ("done", "terminated")}
        if self._scaler is not None:
            reward = self._scaler.scale(reward, self._weights, batch["is_init"], settings["gamma"])
        value = self._values(batch)
        following = {"state_value": self._values(batch["next"]), "reward": reward, **ends}
        self._gae.gamma.fill_(settings["gamma"])
        self._gae.lmbda.fill_(settings["lmbda"])
        estimates = self._gae(TensorDict({"state_value": value, "next": following}, batch.shape, names=batch.names))
        advantage = (estimates["advantage"] * self._weights).sum(-1, keepdim=True)
        batch.update({"advantage": advantage, "value_target": estimates["value_target"], "state_value": value})
        return value

    def _values(self, data: TensorDictBase) -> Tensor:
        """A recurrent critic takes one step here, from each row's stored state."""
        rows = data.select(*self._critic.in_keys, strict=False).reshape(-1)
        chunks = rows.chunk(1 + rows.bytes() // _VALUE_BYTES)
        return torch.cat([self._critic(chunk)["state_value"] for chunk in chunks]).view(*data.shape, -1)

    def _minibatches(self, batch: TensorDictBase) -> Iterator[tuple[Values, list[int], bool]]:
        """Of frames; for a recurrent policy, of sequences."""
        steps, shape = batch.shape[1], []
        if self._recurrent:
            shape = [self._sequence_length or steps]
            if steps % shape[0]:
                raise ValueError(f"sequence_length={shape[0]} does not divide the {steps} steps of a batch")
        if not self._own_loss:
            keys = [key for key in self._keys if key[0] != "next"]
            batch = batch.select(*keys, "advantage", "value_target", strict=False)
        # Indexing plain tensors is several times quicker than indexing a TensorDict.
        columns = {as_key(key): value.reshape(-1, *shape, *value.shape[2:]) for key, value in batch.items(True, True)}
        count = len(columns["advantage",])
        size = max(1, self._minibatch_size * count // batch.numel())
        if self._mixed_precision:
            self._round_log_probs(columns, size, shape)
        whole = [self._normalized(columns)] if size >= count and not self._own_loss else None  # in any order
        for epoch in range(self._epochs, 0, -1):
            for values in whole or map(self._normalized, _shuffled(columns, count, -(-count // size))):
                yield values, [len(values["advantage",]), *shape], epoch == 1

    def _normalized(self, values: Values) -> Values:
        if not self._normalize_advantage or (advantage := values["advantage",]).numel() < 2:
            return values
        spread, mean = torch.std_mean(advantage)
        return values | {("advantage",): (advantage - mean) / (spread + 1e-8)}

    @torch.no_grad()
    def _round_log_probs(self, columns: Values, size: int, shape: list[int]) -> None:
        """Give the batch's log-probabilities the rounding of the loss's, or that alone would move the ratios."""
        keys, shifts = self.loss.tensor_keys, []
        for parts in zip(*(column.split(size) for column in columns.values()), strict=True):
            data, both = TensorDict(nest(dict(zip(columns, parts, strict=True))), [len(parts[0]), *shape]), []
            for rounded in (True, False):
                with torch.autocast(self._device.type, torch.bfloat16, enabled=rounded):
                    both.append(self._actor.get_dist(data.copy()).log_prob(data[keys.action]).float())
            shifts.append(both[0] - both[1])
        key = as_key(getattr(keys, "sample_log_prob", LOG_PROB))
        if key in columns:
            columns[key] = columns[key] + torch.cat(shifts).view_as(columns[key])

    def inherit(self, state: Mapping[str, Any]) -> None:
        if self._scaler is not None and state.get("reward_scaler"):  # the critic's values are in these units
            self._scaler.load_state_dict(state["reward_scaler"] | {"returns": torch.zeros(())})

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"reward_scaler": self._scaler and self._scaler.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if self._scaler is not None and state["reward_scaler"] is not None:
            self._scaler.load_state_dict(state["reward_scaler"])


def _shuffled(columns: Values, count: int, parts: int) -> Iterator[Values]:
    order = torch.randperm(count).to(columns["advantage",].device)
    if sum(column.nbytes for column in columns.values()) < _VALUE_BYTES:  # all at once
        for own in zip(
            *(column.index_select(0, order).tensor_split(parts) for column in columns.values()), strict=True
        ):
            yield dict(zip(columns, own, strict=True))
    else:
        for rows in order.tensor_split(parts):
            yield {key: column.index_select(0, rows) for key, column in columns.items()}


class _StepInParts(LossStep):
    def __init__(self, parts: int, mixed_precision: bool, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._parts, self._mixed_precision = parts, mixed_precision

    def _losses(self, data: TensorDictBase) -> Iterator[tuple[TensorDictBase, float]]:
        for part in data.chunk(self._parts) if self._parts > 1 else [data]:
            with torch.autocast(data["advantage"].device.type, torch.bfloat16, enabled=self._mixed_precision):
                results = self.loss(part)
            yield results, len(part) / len(data)


def _has_state(policy: Any) -> bool:
    found = get_primers_from_module(policy, warn=False) if isinstance(policy, torch.nn.Module) else None
    return found is not None and any(len(primer.primers.keys()) for primer in getattr(found, "transforms", [found]))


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
