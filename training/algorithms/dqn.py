"""Deep Q-learning, on TorchRL's `DQNLoss`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from tensordict import TensorDictBase
from torchrl.objectives import DQNLoss

from ...common.arguments import whole_number
from ...common.keys import Values
from ...specs import EnvSpecs
from .buffers.replay_buffer import BufferFactory, ReplayBuffer
from .losses import LossFactory, build_loss, policy_part, takes_keyword
from .off_policy import OffPolicyAlgorithm
from .schedules import ScheduleConfig
from .settings import check_setting


class DQN(OffPolicyAlgorithm):
    """DQN for a policy with a `.qvalue` and an `.epsilon`.

    Args:
        policy: Such as `q_network` builds.
        specs: The env's.
        lr, weight_decay: AdamW's.
        gamma: The discount.
        buffer_size, minibatch_size: In frames.
        buffer, n_steps: As for `OffPolicyAlgorithm`.
        learning_starts: Frames to collect before the first update.
        updates_per_frame: Steps of the optimiser for each frame collected.
        target_update_every: Updates between copies to the target network.
        final_epsilon, exploration_fraction: Epsilon falls from 1 to the first over this share of the run.
        double: Double DQN.
        max_grad_norm: None does not clip.
        schedules: As for `Algorithm`, such as `{"lr": "linear"}`.
        loss: Called with the Q-network, and those of `DQNLoss`'s keywords that it takes.
        compile: As for `LossStep`. "auto" traces on the CPU, for under a million parameters.
    """

    def __init__(
        self,
        policy: Any,
        specs: EnvSpecs,
        *,
        lr: float = 1e-4,
        weight_decay: float = 0.0,
        gamma: float = 0.99,
        buffer_size: int = 100_000,
        minibatch_size: int = 64,
        buffer: BufferFactory = ReplayBuffer,
        n_steps: int = 1,
        learning_starts: int = 1000,
        updates_per_frame: float = 0.5,
        target_update_every: int = 128,
        final_epsilon: float = 0.04,
        exploration_fraction: float = 0.16,
        double: bool = False,
        max_grad_norm: float | None = 10.0,
        schedules: Mapping[str, ScheduleConfig] | None = None,
        loss: LossFactory = DQNLoss,
        compile: bool | str = "auto",
    ) -> None:
        qvalue = policy_part(policy, "qvalue", needed_by="DQN", factory="q_network")
        epsilon = policy_part(policy, "epsilon", needed_by="DQN", factory="q_network")
        action_space = getattr(policy, "action_space", "categorical")
        if double and not takes_keyword(loss, "double_dqn"):
            warnings.warn("double=True has no effect, since this loss takes no double_dqn", stacklevel=2)
        super().__init__(
            build_loss(loss, qvalue, double_dqn=double, action_space=action_space, loss_function="smooth_l1"),
            specs,
            {"lr": lr, "weight_decay": weight_decay, "gamma": gamma, "final_epsilon": final_epsilon},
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
        self._target_update_every = whole_number("target_update_every", target_update_every, 1)
        self._exploration_fraction = check_setting("exploration_fraction", exploration_fraction)
        self._epsilon = epsilon  # The policy's own tensor, so writing it changes how the policy acts.
        self._epsilon.fill_(1.0)

    def learn(self, batch: TensorDictBase, settings: Mapping[str, float], fraction_done: float) -> dict[str, float]:
        super().learn(batch, settings, fraction_done)
        self._epsilon.fill_(self._epsilon_at(fraction_done, settings["final_epsilon"]))
        return {"epsilon": float(self._epsilon)}

    def gradient_step(self, minibatch: Values, settings: Mapping[str, float]) -> None:
        self.optimize(minibatch)
        if self.num_updates % self._target_update_every == 0:
            self.update_targets(tau=1.0)

    def _epsilon_at(self, fraction_done: float, final_epsilon: float) -> float:
        if not self._exploration_fraction:
            return final_epsilon
        share_left = max(0.0, 1 - fraction_done / self._exploration_fraction)
        return share_left + (1 - share_left) * final_epsilon
