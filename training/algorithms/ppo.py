"""Proximal policy optimisation, on TorchRL's `ClipPPOLoss`."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import ClipPPOLoss, LossModule, PPOLoss

from ...common.arguments import whole_number
from ...common.keys import Key, Values, as_key
from ...common.torchrl_conventions import primers_of
from ...policies.networks.normalizer import Normalizer
from ...policies.networks.user_encoder import mode_dependent_layers
from ...specs import EnvSpecs
from ..ranks.ranks import Ranks
from .advantages import AdvantageEstimator
from .base import Algorithm
from .losses import LossFactory, build_loss, fixed_keywords, policy_part, warn_of_replaced_value
from .minibatches import any_tensor, shuffle_and_split, to_samples
from .multi_agent import GroupLosses, policies_by_group
from .ppo_step import run_in_parts, with_rounded_log_probs
from .reward_scaler import RewardScaler
from .schedules import ScheduleConfig

if TYPE_CHECKING:
    from ...collectors import MultiSyncCollector

# TorchRL's default critic loss is not the literature's. A functional loss is only needed to swap in target networks.
_LOSS_DEFAULTS = {"loss_critic_type": "l2", "functional": False, "log_explained_variance": False}
_KL = "kl_approx"


class _ActorCritic(NamedTuple):
    """A pair of an actor and a critic, with what goes with it. There is one, or one for each group of agents."""

    prefix: Key  # What its keys in a batch begin with: nothing, or the group's name.
    actor: TensorDictModuleBase
    critic: TensorDictModuleBase
    advantages: AdvantageEstimator
    reward_scaler: RewardScaler | None

    def label(self, name: str) -> str:
        """The name of its metric or its saved state, which ends with any group's name."""
        return "_".join([name, *self.prefix])


class PPO(Algorithm):
    """PPO for a policy with an `.actor` and a `.critic`; also recurrent, masked, or with vector rewards.

    With several agents, the policy's `.groups` has such a pair for each group, and each gets a loss of its own.

    Args:
        policy: Such as `actor_critic` builds.
        specs: The env's.
        lr, weight_decay: AdamW's.
        epochs: Passes over each batch.
        target_kl: Skip a batch's remaining epochs after one whose mean `kl_approx` is above this. None never does.
        minibatch_size: Frames for each step of the optimiser. Several ranks each have a share.
        gamma, lmbda: GAE's.
        clip_epsilon, entropy_coeff, critic_coeff: The loss's. The critic's loss is the squared error.
        max_grad_norm: None does not clip.
        schedules: As for `Algorithm`, such as `{"lr": "linear"}`.
        normalize_advantage: Within each minibatch.
        normalize_rewards: Divide by the running spread of discounted returns, and clip at 10.
        reward_weights: How much each component's advantage drives the policy. By default 1 each.
        sequence_length: For a recurrent policy: steps that gradients flow through. By default a batch's.
        accumulation: Compute each minibatch's gradient in this many parts, to save memory.
        mixed_precision: Run the loss under bfloat16 autocast.
        loss: Called with the actor, the critic, and those of `ClipPPOLoss`'s keywords that it takes. A
            coefficient that it lacks, or that a partial has fixed, is left as it is, even if `schedules` names it.
        compile: As for `LossStep`. "auto" traces on the CPU, for under a million parameters.
    """

    def __init__(
        self,
        policy: Any,
        specs: EnvSpecs,
        *,
        lr: float = 3e-4,
        weight_decay: float = 0.0,
        epochs: int = 10,
        target_kl: float | None = None,
        minibatch_size: int = 64,
        gamma: float = 0.99,
        lmbda: float = 0.95,
        clip_epsilon: float = 0.2,
        entropy_coeff: float = 0.0,
        critic_coeff: float = 0.5,
        max_grad_norm: float | None = 0.5,
        schedules: Mapping[str, ScheduleConfig] | None = None,
        normalize_advantage: bool = True,
        normalize_rewards: bool = False,
        reward_weights: Sequence[float] | None = None,
        sequence_length: int | None = None,
        accumulation: int = 1,
        mixed_precision: bool = False,
        loss: LossFactory = ClipPPOLoss,
        compile: bool | str = "auto",
    ) -> None:
        self._policy = policy
        self._actor_critics = _find_actor_critics(policy, specs, reward_weights, normalize_rewards)
        losses = [build_loss(loss, pair.actor, pair.critic, **_LOSS_DEFAULTS) for pair in self._actor_critics]

        coefficients = {"clip_epsilon": clip_epsilon, "entropy_coeff": entropy_coeff, "critic_coeff": critic_coeff}
        # A coefficient that a user's loss lacks, or was given a value for, is not logged, scheduled or tuned.
        self._coefficient_names = [name for name in coefficients if _is_adjustable(name, losses[0], loss)]
        settings = {"lr": lr, "weight_decay": weight_decay, "gamma": gamma, "lmbda": lmbda}
        settings |= {name: coefficients[name] for name in self._coefficient_names}
        if target_kl is not None:
            _check_reports_kl(losses[0])
            settings["target_kl"] = target_kl
        # A preset schedules `clip_epsilon`, and must also work with such a loss. So that schedule is no error.
        schedules = _without(schedules, coefficients.keys() - self._coefficient_names)

        accumulation = whole_number("accumulation", accumulation, 1)
        super().__init__(
            _join_losses(losses, specs),
            settings,
            schedules=schedules,
            max_grad_norm=max_grad_norm,
            compile=compile,
            adam_epsilon=1e-5,
            run_loss=functools.partial(run_in_parts, accumulation=accumulation, mixed_precision=mixed_precision),
        )
        self._epochs = whole_number("epochs", epochs, 1)
        self._minibatch_size = self.ranks.share("minibatch_size", whole_number("minibatch_size", minibatch_size, 2))
        self._sequence_length = whole_number("sequence_length", sequence_length, 1) if sequence_length else None
        self._normalize_advantage = normalize_advantage
        self._mixed_precision = mixed_precision
        self._has_custom_loss = loss is not ClipPPOLoss
        self._device = next(self._actor_critics[0].critic.parameters()).device
        self._loss_keys = _keys_read_by_loss(self._actor_critics)
        self._is_recurrent = ("is_init",) in self._loss_keys and _has_recurrent_state(policy)
        self._batch_dims = 2 if self._is_recurrent else 1
        if self._sequence_length is not None and not self._is_recurrent:
            warnings.warn("sequence_length has no effect, since the policy is not recurrent", stacklevel=2)
        _zero_new_normalizers(self.loss if specs.groups else self._actor_critics[0].actor)
        _warn_of_mode_dependent_layers(policy)

    def attach_collector(self, collector: MultiSyncCollector) -> None:
        if not self._is_recurrent:
            return
        sequence_length = self._sequence_length_for(collector.frames_per_batch // collector.num_envs)
        minibatch_size = self._minibatch_size * self.ranks.world_size
        num_sequences = max(1, minibatch_size // sequence_length)
        if num_sequences % self.ranks.world_size:
            raise ValueError(
                f"minibatch_size={minibatch_size} holds {num_sequences} sequences of {sequence_length} steps, which do "
                f"not divide among {self.ranks.world_size} ranks. Change it, or sequence_length."
            )

    def prepare_loss(self) -> None:
        if "target_kl" in self.settings:
            _check_reports_kl(self.loss)
        if any(type(loss) is not ClipPPOLoss for loss in self._torchrl_losses()):
            self._has_custom_loss = True
        for name in list(self._coefficient_names):
            coefficients = _tensors_named(name, self.loss)
            for coefficient in coefficients:
                warn_of_replaced_value(name, coefficient, self.settings[name], default=None)
            if not coefficients:
                self._coefficient_names.remove(name)
                del self.settings[name]

    def learn(self, batch: TensorDictBase, settings: Mapping[str, float], fraction_done: float) -> dict[str, float]:
        for name in self._coefficient_names:
            for coefficient in _tensors_named(name, self.loss):
                coefficient.fill_(settings[name])

        if self._device.type != "cpu":
            batch = batch.to(self._device)
        batch = batch.copy()  # The caller's batch gets no new keys.
        metrics = {}
        for pair in self._actor_critics:
            pair.advantages.add_to(batch, settings["gamma"], settings["lmbda"])
            metrics[pair.label("explained_variance")] = pair.advantages.explained_variance(batch)

        with set_recurrent_mode(self._is_recurrent):
            num_epochs = self._run_epochs(batch, settings)
        if "target_kl" in settings:
            metrics["epochs"] = num_epochs
        if hasattr(self._policy, "update_normalization"):
            self._policy.update_normalization(batch)
        return metrics

    def _run_epochs(self, batch: TensorDictBase, settings: Mapping[str, float]) -> int:
        """Return how many epochs were run."""
        samples = self._to_samples(batch)
        num_samples = len(any_tensor(samples))
        frames_per_sample = batch.numel() // num_samples
        samples_per_minibatch = max(1, self._minibatch_size // frames_per_sample)
        num_minibatches = math.ceil(num_samples / samples_per_minibatch)
        if self._mixed_precision:
            for pair, loss in zip(self._actor_critics, self._torchrl_losses(), strict=True):
                samples = with_rounded_log_probs(samples, pair.actor, loss, samples_per_minibatch, self._batch_dims)

        target_kl = settings.get("target_kl")
        for epoch, minibatches in enumerate(self._minibatches_by_epoch(samples, num_minibatches), start=1):
            # To save time, our own loss computes its diagnostics only where they are needed.
            diagnostics = self._has_custom_loss or target_kl is not None or epoch == self._epochs
            loss_outputs = self._run_epoch(minibatches, settings, diagnostics)
            if target_kl is not None and _largest_mean_kl(loss_outputs, self.ranks) > target_kl:
                return epoch
        return self._epochs

    def _run_epoch(
        self, minibatches: Iterable[Values], settings: Mapping[str, float], diagnostics: bool
    ) -> list[Values]:
        """Return what the loss gave for each minibatch."""
        if not self._has_custom_loss:
            for loss in self._torchrl_losses():
                # With a coefficient of 0, the entropy is only a diagnostic.
                loss.entropy_bonus = diagnostics or settings["entropy_coeff"] > 0
        return [self.optimize(each, batch_dims=self._batch_dims, diagnostics=diagnostics) for each in minibatches]

    def _minibatches_by_epoch(self, samples: Values, num_minibatches: int) -> list[Iterable[Values]]:
        if num_minibatches == 1 and not self._has_custom_loss:
            # The order inside a single minibatch cannot matter to `ClipPPOLoss`, so that is prepared only once.
            only_minibatch = self._normalize_advantages(samples)
            return [[only_minibatch] for _ in range(self._epochs)]
        return [self._shuffled_minibatches(samples, num_minibatches) for _ in range(self._epochs)]

    def _shuffled_minibatches(self, samples: Values, num_minibatches: int) -> Iterator[Values]:
        """Yield one epoch's minibatches. Nothing is shuffled or copied until the first is asked for."""
        for minibatch in shuffle_and_split(samples, num_minibatches):
            yield self._normalize_advantages(minibatch)

    def _to_samples(self, batch: TensorDictBase) -> Values:
        """A sample is a frame; for a recurrent policy, a sequence of frames."""
        if not self._has_custom_loss:  # A user's loss may read anything.
            batch = batch.select(*self._loss_keys, strict=False)
        if not self._is_recurrent:
            return to_samples(batch, sequence_length=None)
        return to_samples(batch, self._sequence_length_for(batch.shape[1]))

    def _sequence_length_for(self, num_steps: int) -> int:
        sequence_length = num_steps if self._sequence_length is None else self._sequence_length
        if num_steps % sequence_length:
            raise ValueError(f"sequence_length={sequence_length} does not divide the {num_steps} steps of a batch")
        return sequence_length

    def _normalize_advantages(self, minibatch: Values) -> Values:
        if self._normalize_advantage:
            for pair in self._actor_critics:
                minibatch = pair.advantages.normalize(minibatch)
        return minibatch

    def _torchrl_losses(self) -> list[LossModule]:
        """Return the loss of each actor and critic. They are looked up each time, since the user may replace `loss`."""
        loss = self.loss
        return list(loss.losses) if isinstance(loss, GroupLosses) else [loss]

    def inherit(self, state: Mapping[str, Any]) -> None:
        """Take another PPO's scale of rewards, since the critic's values are in those units."""
        for name, scaler in self._reward_scalers().items():
            if scaler is not None and state.get(name):
                scaler.inherit(state[name])

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        for name, scaler in self._reward_scalers().items():
            state[name] = None if scaler is None else scaler.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        for name, scaler in self._reward_scalers().items():
            if scaler is not None and state[name] is not None:
                scaler.load_state_dict(state[name])

    def _reward_scalers(self) -> dict[str, RewardScaler | None]:
        """By their names in a saved state."""
        return {pair.label("reward_scaler"): pair.reward_scaler for pair in self._actor_critics}


def _find_actor_critics(
    policy: Any, specs: EnvSpecs, reward_weights: Sequence[float] | None, normalize_rewards: bool
) -> list[_ActorCritic]:
    policies: dict[Key, Any] = {(): policy}
    if specs.groups:
        policies = {(group,): part for group, part in policies_by_group(policy, specs).items()}

    actor_critics = []
    for prefix, part in policies.items():
        actor = policy_part(part, "actor", needed_by="PPO", factory="actor_critic")
        critic = policy_part(part, "critic", needed_by="PPO", factory="actor_critic")
        reward_scaler = RewardScaler() if normalize_rewards else None
        advantages = AdvantageEstimator(critic, specs, prefix, reward_weights, reward_scaler)
        actor_critics.append(_ActorCritic(prefix, actor, critic, advantages, reward_scaler))
    return actor_critics


def _join_losses(losses: Sequence[LossModule], specs: EnvSpecs) -> LossModule:
    if not specs.groups:
        return losses[0]
    return GroupLosses(dict(zip(specs.groups, losses, strict=True)), specs)


def _is_adjustable(coefficient: str, loss: LossModule, factory: LossFactory) -> bool:
    is_tensor = isinstance(getattr(loss, coefficient, None), Tensor)
    return is_tensor and coefficient not in fixed_keywords(factory)


def _check_reports_kl(loss: torch.nn.Module) -> None:
    if not any(isinstance(module, PPOLoss) for module in loss.modules()) and _KL not in getattr(loss, "out_keys", ()):
        raise ValueError(f"target_kl needs a loss that has {_KL} among its out_keys, and {type(loss).__name__} has not")


def _largest_mean_kl(loss_outputs: Sequence[Values], ranks: Ranks) -> float:
    """With several groups of agents, each has an entry, whose name ends with the group's."""
    kl_keys = [key for key in loss_outputs[0] if key[0].startswith(_KL)]
    if not kl_keys:
        raise ValueError(f"target_kl needs a loss that returns {_KL}")
    means = [torch.stack([outputs[key].mean() for outputs in loss_outputs]).mean() for key in kl_keys]
    return float(ranks.sum(torch.stack(means)).max()) / ranks.world_size


def _tensors_named(coefficient: str, loss: torch.nn.Module) -> list[Tensor]:
    """Find a coefficient in a TorchRL loss, or in each of those that a module wraps."""
    own = getattr(loss, coefficient, None)
    if isinstance(own, Tensor):
        return [own]
    return [tensor for child in loss.children() for tensor in _tensors_named(coefficient, child)]


def _without(schedules: Mapping[str, ScheduleConfig] | None, names: Collection[str]) -> dict[str, ScheduleConfig]:
    if not schedules:
        return {}
    return {name: schedule for name, schedule in schedules.items() if name not in names}


def _keys_read_by_loss(actor_critics: Sequence[_ActorCritic]) -> list[Key]:
    """The keys of a batch that `ClipPPOLoss` needs."""
    keys = []
    for pair in actor_critics:
        keys += [*pair.actor.in_keys, *pair.critic.in_keys, *pair.actor.out_keys]
        keys += [(*pair.prefix, "advantage"), (*pair.prefix, "value_target")]
        if pair.prefix:
            keys.append((*pair.prefix, "mask"))
    distinct_keys = dict.fromkeys(map(as_key, keys))
    return [key for key in distinct_keys if key[0] != "next"]


def _has_recurrent_state(policy: Any) -> bool:
    return any(len(primer.primers.keys()) > 0 for primer in primers_of(policy))


def _warn_of_mode_dependent_layers(policy: Any) -> None:
    kinds = mode_dependent_layers(policy)
    if kinds:
        warnings.warn(
            f"the encoder has {' and '.join(kinds)}, so PPO learns with another policy than the one that acted, and "
            "its ratios do not start at 1. Use LayerNorm and no dropout, or call eval() on those layers.",
            stacklevel=3,
        )


def _zero_new_normalizers(network: torch.nn.Module) -> None:
    """Have each normaliser that has no statistics yet output zeros, until `learn` has shown it the first batch."""
    for module in network.modules():
        if isinstance(module, Normalizer):
            module.output_zeros_until_updated()
