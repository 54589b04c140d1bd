"""`OffPolicyAlgorithm`, a base class that stores each batch, and trains on samples of all so far."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from tensordict import TensorDictBase
from torchrl.objectives import LossModule

from ...common.arguments import whole_number
from ...common.keys import Values
from ...specs import EnvSpecs
from .base import Algorithm
from .buffers.replay_buffer import ReplayBuffer, without_transitions
from .losses import discount_of, unwrap_loss, warn_of_replaced_value
from .settings import check_setting
from .shared_normalizers import bodies_to_normalize
from .targets import TargetWeights, initialize_targets

_TORCHRL_GAMMA = 0.99  # What a loss has if nobody has chosen its discount.


class OffPolicyAlgorithm(Algorithm):
    """Adds a replay buffer and a count of updates to `Algorithm`, and saves both.

    A subclass is called with the policy and the specs. It builds its loss, and overrides `gradient_step`.

    Args:
        loss: A TorchRL loss with a `value_estimator`, or any with a buffer named `gamma`.
        specs: The env's.
        settings: As for `Algorithm`, and also `gamma`, which goes to the loss.
        buffer_size, minibatch_size: In frames.
        learning_starts: Frames to collect before the first update.
        updates_per_frame: Calls of `gradient_step` for each frame collected.
        options: `Algorithm`'s.

    Attributes:
        replay_buffer: The latest `buffer_size` transitions.
        num_updates: Calls of `gradient_step` so far, including one that is under way.
    """

    def __init__(
        self,
        loss: LossModule,
        specs: EnvSpecs,
        settings: Mapping[str, float],
        *,
        buffer_size: int = 100_000,
        minibatch_size: int = 256,
        learning_starts: int = 100,
        updates_per_frame: float = 1.0,
        **options: Any,
    ) -> None:
        if "gamma" not in settings:
            raise ValueError(f"an off-policy algorithm's settings need a gamma, and these have only {list(settings)}")
        super().__init__(loss, settings, **options)
        self._device = next(loss.parameters()).device
        self.replay_buffer = ReplayBuffer(specs, whole_number("buffer_size", buffer_size, 1))
        self.num_updates = 0
        self._minibatch_size = whole_number("minibatch_size", minibatch_size, 1)
        self._learning_starts = whole_number("learning_starts", learning_starts, 0)
        self._updates_per_frame = check_setting("updates_per_frame", updates_per_frame)
        self._initialize_loss()
        self._target_weights = TargetWeights(loss)

    def learn(self, batch: TensorDictBase, settings: Mapping[str, float], fraction_done: float) -> dict[str, float]:
        """Store the batch, and take as many gradient steps as its frames have earned."""
        discount_of(self.loss).fill_(settings["gamma"])
        self._target_weights = TargetWeights(self.loss)  # The user may have moved the loss, or replaced some tensors.
        frames_before = self.replay_buffer.num_frames
        self.replay_buffer.add(batch)
        for body in bodies_to_normalize(self.loss):
            body.update_normalization(batch)
        num_steps = self._steps_earned(frames_before, self.replay_buffer.num_frames)
        for minibatch in self.replay_buffer.sample(num_steps, self._minibatch_size, self._device):
            self.num_updates += 1
            self.gradient_step(minibatch, settings)
        return {}

    @abstractmethod
    def gradient_step(self, minibatch: Values, settings: Mapping[str, float]) -> None:
        """Call `optimize` on a minibatch from the replay buffer, and `update_targets` when that is due."""

    def update_targets(self, tau: float) -> None:
        """Move the loss's target networks, if it has any, this share of the way to the trained ones. 1 copies them."""
        self._target_weights.move(tau)

    def prepare_loss(self) -> None:
        self._initialize_loss()
        self._target_weights = TargetWeights(self.loss)

    def _initialize_loss(self) -> None:
        discount = discount_of(self.loss)
        warn_of_replaced_value("gamma", discount, self.settings["gamma"], default=_TORCHRL_GAMMA)
        discount.fill_(self.settings["gamma"])
        initialize_targets(self.loss)
        getattr(unwrap_loss(self.loss), "target_entropy", None)  # TorchRL makes this a buffer when it is first read.

    def _steps_earned(self, frames_before: int, frames_after: int) -> int:
        if frames_after < self._learning_starts:
            return 0
        # Rounding the two totals, and not their difference, carries a fraction of a step over to the next batch.
        return int(frames_after * self._updates_per_frame) - int(frames_before * self._updates_per_frame)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"replay": self.replay_buffer.state_dict(), "updates": self.num_updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.replay_buffer.load_state_dict(state["replay"])
        self.num_updates = state["updates"]


def state_for_best_checkpoint(algorithm_state: Any) -> Any:
    """What `best.pt` holds of any algorithm's `state_dict`: all but the transitions in a replay buffer of ours."""
    if not isinstance(algorithm_state, Mapping) or "replay" not in algorithm_state:
        return algorithm_state
    return {**algorithm_state, "replay": without_transitions(algorithm_state["replay"])}
