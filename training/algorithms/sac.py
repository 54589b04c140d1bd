"""Soft actor-critic, on TorchRL's `SACLoss`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Bounded
from torchrl.objectives import SACLoss, SoftUpdate

from ...common.internals import move_towards
from ...common.migrations.weights import upgrade_weights
from ...common.weights import load_weights, weights_of
from ...specs import EnvSpecs
from .base import Algorithm, build_loss, check_setting, part_of
from .replay_buffer import Experience


class SAC(Algorithm):
    """SAC, with a learned entropy weight, for a policy with an `.actor` and a list of `.qvalues`.

    Args:
        policy: Such as `soft_actor_critic` builds.
        specs: The env's.
        lr, weight_decay: AdamW's, for the actor, the critics and the entropy weight.
        gamma: The discount.
        tau: How far the target networks move at each update.
        buffer_size, minibatch_size: In frames.
        learning_starts: Frames to collect before the first update.
        updates_per_frame: Steps of the optimiser for each frame collected.
        max_grad_norm: None does not clip.
        schedules: Settings that decay to 0 over the run, such as `{"lr": "linear"}`.
        loss: Called with the actor, the critics, and those of `SACLoss`'s keywords that it takes.
        compile: As for `LossStep`. "auto" records on the CPU, for under a million parameters.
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
        learning_starts: int = 100,
        updates_per_frame: float = 1.0,
        max_grad_norm: float | None = None,
        schedules: Mapping[str, str] | None = None,
        loss: Callable[..., Any] = SACLoss,
        compile: bool | str = "auto",
    ) -> None:
        actor, qvalues = (part_of(policy, name, "SAC", "soft_actor_critic") for name in ("actor", "qvalues"))
        self._device = next(actor.parameters()).device
        options = {"num_qvalue_nets": len(qvalues), "loss_function": "l2", "action_spec": specs.action_spec}
        if isinstance(box := specs.action_spec, Bounded):  # a component whose bounds are equal is a constant
            options["target_entropy"] = -float((box.space.high > box.space.low).sum())
        module = build_loss(loss, actor, [qvalue.to(self._device) for qvalue in qvalues], **options)
        settings = {"lr": lr, "weight_decay": weight_decay, "gamma": gamma}
        super().__init__(module, settings, schedules, max_grad_norm, compile)
        self._estimator = self.loss.value_estimator
        self._tau = check_setting("tau", tau)
        SoftUpdate(self.loss, tau=self._tau)  # which gives the targets their first values
        self._replay = Experience(specs, buffer_size, minibatch_size, learning_starts, updates_per_frame)
        self.loss.target_entropy  # noqa: B018 (it becomes a buffer when first read, and checkpoints hold buffers)

    def _learn(self, batch: TensorDictBase, settings: Mapping[str, float], done: float) -> dict[str, float]:
        self._estimator.gamma.fill_(settings["gamma"])
        targets, sources = self._target_pairs()
        for minibatch in self._replay.minibatches(batch, self._device):
            self._step(minibatch, len(minibatch["next", "done"]))
            if targets:
                move_towards(targets, sources, self._tau)
        return {}

    def _target_pairs(self) -> tuple[list[Tensor], list[Tensor]]:
        """To be moved in one call: `SoftUpdate.step` takes as long as a small network's gradient."""
        own = weights_of(self.loss)
        pairs = [
            (tensor, own.get(name.removeprefix("target_")))
            for name, tensor in own.items()
            if name.startswith("target_")
        ]
        moved = [
            (target.data, source.data) for target, source in pairs if source is not None and source.is_floating_point()
        ]
        return [target for target, _ in moved], [source for _, source in moved]

    def inherit(self, state: Mapping[str, Any]) -> None:
        """The critics and the entropy's weight live in the loss, and new ones would undo the actor."""
        own, stored = weights_of(self.loss), state.get("loss", {})
        if "log_alpha" in stored:
            kept = {name: tensor for name, tensor in upgrade_weights(stored, own).items() if name in own}
            load_weights(
                self.loss, own | {n: tensor for n, tensor in kept.items() if "qvalue" in n or n == "log_alpha"}
            )

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"replay": self._replay.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._replay.load_state_dict(state["replay"])
