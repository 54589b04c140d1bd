"""Deep Q-learning, on TorchRL's `DQNLoss`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tensordict import TensorDictBase
from torchrl.objectives import DQNLoss, HardUpdate

from ...common.arguments import whole_number
from ...specs import EnvSpecs
from .base import Algorithm, build_loss, check_setting, part_of
from .replay_buffer import Experience


class DQN(Algorithm):
    """DQN for a policy with a `.qvalue` and an `.epsilon`.

    Args:
        policy: Such as `q_network` builds.
        specs: The env's.
        lr, weight_decay: AdamW's.
        gamma: The discount.
        buffer_size, minibatch_size: In frames.
        learning_starts: Frames to collect before the first update.
        updates_per_frame: Steps of the optimiser for each frame collected.
        target_update_every: Updates between copies to the target network.
        final_epsilon, exploration_fraction: Epsilon falls from 1 to the first over this share of the run.
        double: Double DQN.
        max_grad_norm: None does not clip.
        schedules: Settings that decay to 0 over the run, such as `{"lr": "linear"}`.
        loss: Called with the Q-network, and those of `DQNLoss`'s keywords that it takes.
        compile: As for `LossStep`. "auto" records on the CPU, for under a million parameters.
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
        learning_starts: int = 1000,
        updates_per_frame: float = 0.5,
        target_update_every: int = 128,
        final_epsilon: float = 0.04,
        exploration_fraction: float = 0.16,
        double: bool = False,
        max_grad_norm: float | None = 10.0,
        schedules: Mapping[str, str] | None = None,
        loss: Callable[..., Any] = DQNLoss,
        compile: bool | str = "auto",
    ) -> None:
        qvalue, self._epsilon = (part_of(policy, name, "DQN", "q_network") for name in ("qvalue", "epsilon"))
        options = {
            "action_space": getattr(policy, "action_space", "categorical"),
            "loss_function": "smooth_l1",
        }
        settings = {"lr": lr, "weight_decay": weight_decay, "gamma": gamma, "final_epsilon": final_epsilon}
        super().__init__(
            build_loss(loss, qvalue, double_dqn=double, **options), settings, schedules, max_grad_norm, compile
        )
        self._estimator = self.loss.value_estimator
        self._targets = HardUpdate(self.loss, value_network_update_interval=0)  # at each of our calls
        self._target_every = whole_number("target_update_every", target_update_every, 1)
        self._exploration = check_setting("exploration_fraction", exploration_fraction)
        self._replay = Experience(specs, buffer_size, minibatch_size, learning_starts, updates_per_frame)
        self._updates = 0
        self._epsilon.fill_(1.0)

    def _learn(self, batch: TensorDictBase, settings: Mapping[str, float], done: float) -> dict[str, float]:
        self._estimator.gamma.fill_(settings["gamma"])
        for minibatch in self._replay.minibatches(batch, self._epsilon.device):
            self._step(minibatch, len(minibatch["next", "done"]))
            self._updates += 1
            if self._updates % self._target_every == 0:
                self._targets.step()
        left = max(0.0, 1 - done / self._exploration) if self._exploration else 0.0
        self._epsilon.fill_(left + (1 - left) * settings["final_epsilon"])
        return {"epsilon": float(self._epsilon)}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"replay": self._replay.state_dict(), "updates": self._updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._replay.load_state_dict(state["replay"])
        self._updates = state["updates"]
