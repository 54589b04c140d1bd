"""Twin delayed DDPG, on TorchRL's `TD3Loss`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Bounded
from torchrl.objectives import LossModule, TD3Loss

from ...common.arguments import whole_number
from ...common.keys import Values
from ...policies.actor import Actor
from ...specs import EnvSpecs
from ..compiled.gradients import LossPart
from .buffers.replay_buffer import BufferFactory, ReplayBuffer
from .losses import LossFactory, build_loss, inherit_weights, policy_part
from .off_policy import OffPolicyAlgorithm
from .schedules import ScheduleConfig
from .settings import check_setting

# A minibatch with this key does not train the actor. It gets a trace of its own, which leaves the actor's loss out.
_CRITICS_ONLY = "critics_only"


class TD3(OffPolicyAlgorithm):
    """TD3 for a policy with a deterministic `.actor` and a list of `.qvalues`.

    Args:
        policy: Such as `deterministic_actor_critic` builds.
        specs: The env's.
        lr, weight_decay: AdamW's, for the actor and the critics.
        gamma: The discount.
        tau: How far the target networks move each time the actor is trained.
        policy_delay: Updates of the critics for each of the actor.
        target_noise, target_noise_clip: The scale and the limit of the noise on the target's action, as shares of half
            the action's range.
        buffer_size, minibatch_size: In frames.
        buffer, n_steps: As for `OffPolicyAlgorithm`.
        learning_starts: Frames to collect before the first update.
        updates_per_frame: Steps of the optimiser for each frame collected.
        max_grad_norm: None does not clip.
        schedules: As for `Algorithm`, such as `{"lr": "linear"}`.
        loss: Called with the actor, the critics, and those of `TD3Loss`'s keywords that it takes.
        compile: As for `LossStep`. "auto" traces on the CPU, for under a million parameters.
    """

    def __init__(
        self,
        policy: Any,
        specs: EnvSpecs,
        *,
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        gamma: float = 0.99,
        tau: float = 0.005,
        policy_delay: int = 2,
        target_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        buffer_size: int = 1_000_000,
        minibatch_size: int = 256,
        buffer: BufferFactory = ReplayBuffer,
        n_steps: int = 1,
        learning_starts: int = 100,
        updates_per_frame: float = 1.0,
        max_grad_norm: float | None = None,
        schedules: Mapping[str, ScheduleConfig] | None = None,
        loss: LossFactory = TD3Loss,
        compile: bool | str = "auto",
    ) -> None:
        super().__init__(
            _build_td3_loss(loss, policy, specs, target_noise, target_noise_clip),
            specs,
            {"lr": lr, "weight_decay": weight_decay, "gamma": gamma},
            buffer_size=buffer_size,
            minibatch_size=minibatch_size,
            buffer=buffer,
            n_steps=n_steps,
            learning_starts=learning_starts,
            updates_per_frame=updates_per_frame,
            schedules=schedules,
            max_grad_norm=max_grad_norm,
            compile=compile,
            run_loss=_run_with_delayed_actor,
        )
        self._tau = check_setting("tau", tau)
        self._policy_delay = whole_number("policy_delay", policy_delay, 1)

    def gradient_step(self, minibatch: Values, settings: Mapping[str, float]) -> None:
        if self.num_updates % self._policy_delay == 0:
            self.optimize(minibatch)
            self.update_targets(self._tau)
        else:
            self.optimize(minibatch | {(_CRITICS_ONLY,): torch.ones_like(minibatch["next", "done"])})

    def inherit(self, state: Mapping[str, Any]) -> None:
        """Take another TD3's critics. They live in the loss, and new ones would undo the actor."""
        inherit_weights(self.loss, state.get("loss", {}), lambda name: "qvalue" in name)


def _run_with_delayed_actor(loss: LossModule, minibatch: TensorDictBase) -> Iterator[LossPart]:
    """An optimiser leaves alone the parameters that get no gradient, and their moments."""
    results = loss(minibatch)
    if minibatch.get(_CRITICS_ONLY, None) is not None:
        results = results.exclude("loss_actor", "state_action_value_actor")
    yield LossPart(results, fraction=1.0)


def _build_td3_loss(factory: LossFactory, policy: Any, specs: EnvSpecs, noise: float, noise_clip: float) -> LossModule:
    actor = policy_part(policy, "actor", needed_by="TD3", factory="deterministic_actor_critic")
    qvalues = policy_part(policy, "qvalues", needed_by="TD3", factory="deterministic_actor_critic")
    if isinstance(actor, Actor):
        raise ValueError("TD3 needs a deterministic actor, such as deterministic_actor_critic builds")
    action_spec = specs.action_spec
    if not isinstance(action_spec, Bounded):
        raise ValueError("TD3 needs a bounded vector of continuous actions. Use PPO.")

    device = next(actor.parameters()).device
    # TorchRL's noise is in the env's own units.
    half_range = (action_spec.space.high - action_spec.space.low).to(device) / 2
    return build_loss(
        factory,
        actor,
        [qvalue.to(device) for qvalue in qvalues],
        num_qvalue_nets=len(qvalues),
        loss_function="l2",
        action_spec=action_spec,
        policy_noise=check_setting("target_noise", noise) * half_range,
        noise_clip=check_setting("target_noise_clip", noise_clip) * half_range,
    )
