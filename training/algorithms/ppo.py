"""Proximal policy optimisation, on TorchRL's `GAE` and `ClipPPOLoss`."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.modules import set_recurrent_mode
from torchrl.modules.utils import get_primers_from_module
from torchrl.objectives import ClipPPOLoss

from ...common.arguments import whole_number
from ...common.keys import Key, Values, as_key, nest
from ...policies.networks.body import sharing_features
from ...policies.networks.heads import LOG_PROB
from ...policies.networks.normalizer import Normalizer
from ...specs import EnvSpecs
from ..compiled.loss_step import LossStep
from .advantages import VALUE_BYTES, Advantages, RewardScaler
from .base import Algorithm, build_loss, part_of
from .multi_agent import GroupLosses, networks_of


class PPO(Algorithm):
    """PPO for a policy with an `.actor` and a `.critic`; also recurrent, masked, or with vector rewards.

    With several agents, the policy's `.groups` has such a pair for each group, and each gets a loss of its own.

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
        compile: As for `LossStep`. "auto" records on the CPU, for under a million parameters.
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
        owners: dict[Key, Any] = (
            {(group,): own for group, own in networks_of(policy, specs).items()} if specs.groups else {(): policy}
        )
        pairs = [[part_of(own, name, "PPO", "actor_critic") for name in ("actor", "critic")] for own in owners.values()]
        self._actors = [actor for actor, _ in pairs]
        self._advantages = [
            Advantages(critic, specs, prefix, reward_weights, RewardScaler() if normalize_rewards else None)
            for prefix, (_, critic) in zip(owners, pairs, strict=True)
        ]
        self._device = next(pairs[0][1].parameters()).device
        coefficients = {
            "clip_epsilon": clip_epsilon,
            "entropy_coeff": entropy_coeff,
            "critic_coeff": critic_coeff,
        }
        # TorchRL's default critic loss is not the literature's. Not functional, since nothing is swapped.
        options = {"loss_critic_type": "l2", "functional": False, "log_explained_variance": False}
        losses = [build_loss(loss, *pair, **options) for pair in pairs]
        built = GroupLosses(dict(zip(specs.groups, losses, strict=True)), specs) if specs.groups else losses[0]
        # One that the user's loss lacks, or was given a value for, is no setting of ours to log or change.
        given = getattr(loss, "keywords", {})
        theirs = {
            name for name in coefficients if name in given or not isinstance(getattr(losses[0], name, None), Tensor)
        }
        self._coefficients = {name: value for name, value in coefficients.items() if name not in theirs}
        settings = {"lr": lr, "weight_decay": weight_decay, "gamma": gamma, "lmbda": lmbda, **self._coefficients}
        schedules = {name: shape for name, shape in (schedules or {}).items() if name not in theirs}
        step = functools.partial(_StepInParts, whole_number("accumulation", accumulation, 1), mixed_precision)
        super().__init__(built, settings, schedules, max_grad_norm, compile, 1e-5, step)
        self._own_loss = loss is not ClipPPOLoss  # a loss of the user's may read anything
        self._keys = {
            as_key(key) for actor, critic in pairs for key in (*actor.in_keys, *critic.in_keys, *actor.out_keys)
        }
        self._keys |= {
            (*prefix, name) for prefix in owners for name in ("advantage", "value_target", *["mask"] * len(prefix))
        }
        self._epochs = whole_number("epochs", epochs, 1)
        self._minibatch_size = whole_number("minibatch_size", minibatch_size, 2)
        self._sequence_length = sequence_length and whole_number("sequence_length", sequence_length, 1)
        self._recurrent = ("is_init",) in self._keys and _has_state(policy)
        self._normalize_advantage, self._mixed_precision = normalize_advantage, mixed_precision
        for part in built.modules() if specs.groups else self._actors[0].modules():
            if isinstance(part, Normalizer):
                part.blind()

    @property
    def _losses(self) -> list[Any]:
        return list(self.loss.losses) if isinstance(self.loss, GroupLosses) else [self.loss]

    def _learn(self, batch: TensorDictBase, settings: Mapping[str, float], done: float) -> dict[str, float]:
        for loss, name in itertools.product(losses := self._losses, self._coefficients):
            getattr(loss, name).fill_(settings[name])
        batch = (batch.to(self._device) if self._device.type != "cpu" else batch).copy()
        explained = self._add_advantages(batch, settings)
        with set_recurrent_mode(self._recurrent):
            for minibatch, shape, last_epoch in self._minibatches(batch):
                for loss in () if self._own_loss else losses:  # an entropy with no weight is only a metric
                    vars(loss)["entropy_bonus"] = last_epoch or settings["entropy_coeff"] > 0
                self._step(minibatch, *shape, diagnostics=last_epoch or self._own_loss)
        if hasattr(self._policy, "update_normalization"):
            self._policy.update_normalization(batch)
        return explained

    def _add_advantages(self, batch: TensorDictBase, settings: Mapping[str, float]) -> dict[str, float]:
        gamma, lmbda = settings["gamma"], settings["lmbda"]
        return {"_".join(["explained_variance", *own.prefix]): own.add(batch, gamma, lmbda) for own in self._advantages}

    def _minibatches(self, batch: TensorDictBase) -> Iterator[tuple[Values, list[int], bool]]:
        """Of frames; for a recurrent policy, of sequences."""
        steps, shape = batch.shape[1], []
        if self._recurrent:
            shape = [self._sequence_length or steps]
            if steps % shape[0]:
                raise ValueError(f"sequence_length={shape[0]} does not divide the {steps} steps of a batch")
        if not self._own_loss:
            keys = [key for key in self._keys if key[0] != "next"]
            batch = batch.select(*keys, strict=False)
        # Indexing plain tensors is several times quicker than indexing a TensorDict.
        columns = {as_key(key): value.reshape(-1, *shape, *value.shape[2:]) for key, value in batch.items(True, True)}
        count = len(_any(columns))
        size = max(1, self._minibatch_size * count // batch.numel())
        if self._mixed_precision:
            for actor, loss in zip(self._actors, self._losses, strict=True):
                self._round_log_probs(actor, loss.tensor_keys, columns, size, shape)
        whole = [self._normalized(columns)] if size >= count and not self._own_loss else None  # in any order
        for epoch in range(self._epochs, 0, -1):
            for values in whole or map(self._normalized, _shuffled(columns, count, -(-count // size))):
                yield values, [len(_any(values)), *shape], epoch == 1

    def _normalized(self, values: Values) -> Values:
        for own in self._advantages if self._normalize_advantage else ():
            values = values | own.normalized(values)
        return values

    @torch.no_grad()
    def _round_log_probs(self, actor: Any, keys: Any, columns: Values, size: int, shape: list[int]) -> None:
        """Give the batch's log-probabilities the rounding of the loss's, or that alone would move the ratios."""
        shifts = []
        for parts in zip(*(column.split(size) for column in columns.values()), strict=True):
            data, both = TensorDict(nest(dict(zip(columns, parts, strict=True))), [len(parts[0]), *shape]), []
            for rounded in (True, False):
                with torch.autocast(self._device.type, torch.bfloat16, enabled=rounded):
                    both.append(actor.get_dist(data.copy()).log_prob(data[keys.action]).float())
            shifts.append(both[0] - both[1])
        key = as_key(getattr(keys, "sample_log_prob", LOG_PROB))
        if key in columns:
            columns[key] = columns[key] + torch.cat(shifts).view_as(columns[key])

    @property
    def _scalers(self) -> dict[str, Any]:
        return {"_".join(["reward_scaler", *own.prefix]): own.scaler for own in self._advantages}

    def inherit(self, state: Mapping[str, Any]) -> None:
        for name, scaler in self._scalers.items():
            if scaler is not None and state.get(name):  # the critic's values are in these units
                scaler.load_state_dict(state[name] | {"returns": torch.zeros(())})

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {name: own and own.state_dict() for name, own in self._scalers.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        for name, scaler in self._scalers.items():
            if scaler is not None and state[name] is not None:
                scaler.load_state_dict(state[name])


def _any(values: Values) -> Tensor:
    return next(iter(values.values()))  # type: ignore[no-any-return]


def _shuffled(columns: Values, count: int, parts: int) -> Iterator[Values]:
    order = torch.randperm(count).to(_any(columns).device)
    if sum(column.nbytes for column in columns.values()) < VALUE_BYTES:  # all at once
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
        sharing: Any = sharing_features if type(self.loss) is ClipPPOLoss else contextlib.nullcontext
        device = self._parameters[0].device.type
        for part in data.chunk(self._parts) if self._parts > 1 else [data]:
            with sharing(), torch.autocast(device, torch.bfloat16, enabled=self._mixed_precision):
                results = self.loss(part)
            yield results, len(part) / len(data)


def _has_state(policy: Any) -> bool:
    found = get_primers_from_module(policy, warn=False) if isinstance(policy, torch.nn.Module) else None
    return found is not None and any(len(primer.primers.keys()) for primer in getattr(found, "transforms", [found]))
