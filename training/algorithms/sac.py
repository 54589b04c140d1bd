"""Soft actor-critic, on TorchRL's `SACLoss`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torchrl.data import Bounded
from torchrl.objectives import LossModule, SACLoss

from ...common.keys import Values
from ...policies.actor import DeterministicActor
from ...specs import EnvSpecs
from .buffers.replay_buffer import BufferFactory, ReplayBuffer
from .losses import LossFactory, build_loss, inherit_weights, policy_part
from .off_policy import OffPolicyAlgorithm
from .schedules import ScheduleConfig
from .settings import check_setting


class SAC(OffPolicyAlgorithm):
    """SAC, with a learned entropy weight, for a policy with an `.actor` and a list of `.qvalues`.

    Args:
        policy: Such as `soft_actor_critic` builds.
        specs: The env's.
        lr, weight_decay: AdamW's, for the actor, the critics and the entropy weight.
        gamma: The discount.
        tau: How far the target networks move at each update.
        buffer_size, minibatch_size: In frames.
        buffer, n_steps: As for `OffPolicyAlgorithm`.
        learning_starts: Frames to collect before the first update.
        updates_per_frame: Steps of the optimiser for each frame collected.
        max_grad_norm: None does not clip.
        schedules: As for `Algorithm`, such as `{"lr": "linear"}`.
        loss: Called with the actor, the critics, and those of `SACLoss`'s keywords that it takes.
        compile: As for `LossStep`. "auto" traces on the CPU, for under a million parameters.
    """

    def __init__(
        self,
        policy: Any,
        specs: EnvSpecs,
        *,
        lr: float = 3e-4,
        weight_decay: float = 0.0,
        gamma: float = 0.99,
        tau: float = 0.005,
        buffer_size: int = 1_000_000,
        minibatch_size: int = 256,
        buffer: BufferFactory = ReplayBuffer,
        n_steps: int = 1,
        learning_starts: int = 100,
        updates_per_frame: float = 1.0,
        max_grad_norm: float | None = None,
        schedules: Mapping[str, ScheduleConfig] | None = None,
        loss: LossFactory = SACLoss,
        compile: bool | str = "auto",
    ) -> None:
        super().__init__(
            _build_sac_loss(loss, policy, specs),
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
        )
        self._tau = check_setting("tau", tau)

    def gradient_step(self, minibatch: Values, settings: Mapping[str, float]) -> None:
        self.optimize(minibatch)
        self.update_targets(self._tau)

    def inherit(self, state: Mapping[str, Any]) -> None:
        """Take another SAC's critics and entropy weight. They live in the loss, and new ones would undo the actor."""
        stored_weights = state.get("loss", {})
        if "log_alpha" in stored_weights:
            inherit_weights(self.loss, stored_weights, lambda name: "qvalue" in name or name == "log_alpha")

    def state_dict(self) -> dict[str, Any]:
        """SAC's saved state has no count of updates. The optimiser's count of its steps serves on loading."""
        state = super().state_dict()
        del state["updates"]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        step_counts = [int(entry.get("step", 0)) for entry in state["optimizer"]["state"].values()]
        super().load_state_dict({**state, "updates": max(step_counts, default=0)})


def _build_sac_loss(factory: LossFactory, policy: Any, specs: EnvSpecs) -> LossModule:
    actor = policy_part(policy, "actor", needed_by="SAC", factory="soft_actor_critic")
    qvalues = policy_part(policy, "qvalues", needed_by="SAC", factory="soft_actor_critic")
    if isinstance(actor, DeterministicActor):
        raise ValueError("SAC needs a stochastic actor, such as soft_actor_critic builds")
    device = next(actor.parameters()).device
    qvalues = [qvalue.to(device) for qvalue in qvalues]

    action_spec = specs.action_spec
    defaults = {"num_qvalue_nets": len(qvalues), "loss_function": "l2", "action_spec": action_spec}
    if isinstance(action_spec, Bounded):
        # A component whose bounds are equal is a constant, and has no entropy to aim at.
        can_vary = action_spec.space.high > action_spec.space.low
        defaults["target_entropy"] = -float(can_vary.sum())
    return build_loss(factory, actor, qvalues, **defaults)
