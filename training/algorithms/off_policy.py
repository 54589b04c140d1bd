"""`OffPolicyAlgorithm`, a base class that stores each batch, and trains on samples of all so far."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensordict import TensorDictBase
from torchrl.objectives import LossModule

from ...common.arguments import whole_number
from ...common.keys import Values
from ...specs import EnvSpecs
from ..compiled.gradients import RunLoss, run_on_whole_minibatch
from ..ranks.ranks import learning_ranks
from .base import Algorithm
from .buffer_losses import TD_ERROR, check_reads_steps, check_reads_weights, run_with_td_errors
from .buffers.prioritized_buffer import PrioritizedBuffer
from .buffers.replay_buffer import BufferFactory, ReplayBuffer, share_of_states, without_transitions
from .losses import discount_of, fixed_keywords, unwrap_loss, warn_of_replaced_value
from .settings import check_setting
from .shared_normalizers import bodies_to_normalize
from .targets import TargetWeights, initialize_targets

if TYPE_CHECKING:
    from ...collectors import MultiSyncCollector

_TORCHRL_GAMMA = 0.99  # What a loss has if nobody has chosen its discount.


class OffPolicyAlgorithm(Algorithm):
    """Adds a replay buffer and a count of updates to `Algorithm`, and saves both.

    A subclass is called with the policy and the specs. It builds its loss, and overrides `gradient_step`.

    Args:
        loss: A TorchRL loss with a `value_estimator`, or any with a buffer named `gamma`.
        specs: The env's.
        settings: As for `Algorithm`, and also `gamma`, which goes to the loss.
        buffer_size, minibatch_size: In frames. Several ranks each have a share.
        buffer: `ReplayBuffer`, `PrioritizedBuffer`, `HindsightBuffer`, or a partial of one.
        n_steps: Learn from the rewards of this many steps, before the value of what follows them.
        learning_starts: Frames to collect before the first update.
        updates_per_frame: Calls of `gradient_step` for each frame collected.
        run_loss, options: `Algorithm`'s.

    Attributes:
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
        buffer: BufferFactory = ReplayBuffer,
        n_steps: int = 1,
        learning_starts: int = 100,
        updates_per_frame: float = 1.0,
        run_loss: RunLoss = run_on_whole_minibatch,
        **options: Any,
    ) -> None:
        if "gamma" not in settings:
            raise ValueError(f"an off-policy algorithm's settings need a gamma, and these have only {list(settings)}")
        capacity = math.ceil(whole_number("buffer_size", buffer_size, 1) / learning_ranks().world_size)
        self._replay_buffer = _build_buffer(buffer, specs, capacity, n_steps)
        if isinstance(self.replay_buffer, PrioritizedBuffer):
            run_loss = functools.partial(run_with_td_errors, run_loss)
        super().__init__(loss, settings, run_loss=run_loss, **options)
        self._device = next(loss.parameters()).device
        self.num_updates = 0
        self._minibatch_size = self.ranks.share("minibatch_size", whole_number("minibatch_size", minibatch_size, 1))
        self._learning_starts = whole_number("learning_starts", learning_starts, 0)
        self._updates_per_frame = check_setting("updates_per_frame", updates_per_frame)
        self._initialize_loss()
        self._target_weights = TargetWeights(loss)

    @property
    def replay_buffer(self) -> ReplayBuffer:
        """The latest `buffer_size` transitions. It cannot be replaced, since the loss was checked against it."""
        return self._replay_buffer

    def attach_collector(self, collector: MultiSyncCollector) -> None:
        self.replay_buffer.attach_collector(collector)

    def learn(self, batch: TensorDictBase, settings: Mapping[str, float], fraction_done: float) -> dict[str, float]:
        """Store the batch, and take as many gradient steps as its frames have earned."""
        discount_of(self.loss).fill_(settings["gamma"])
        self._target_weights = TargetWeights(self.loss)  # The user may have moved the loss, or replaced some tensors.
        frames_before = self.replay_buffer.num_frames
        self.replay_buffer.add(batch)
        for body in bodies_to_normalize(self.loss):
            body.update_normalization(batch)
        num_steps = self._steps_earned(frames_before, self.replay_buffer.num_frames)
        minibatches = self.replay_buffer.sample(
            num_steps, self._minibatch_size, gamma=settings["gamma"], fraction_done=fraction_done, device=self._device
        )
        for minibatch in minibatches:
            self.num_updates += 1
            self.gradient_step(minibatch, settings)
        self._target_weights.warn_if_trained_by(self.optimizer)
        return {}

    @abstractmethod
    def gradient_step(self, minibatch: Values, settings: Mapping[str, float]) -> None:
        """Call `optimize` on a minibatch from the replay buffer, and `update_targets` when that is due."""

    def optimize(self, minibatch: Values | TensorDictBase, *, batch_dims: int = 1, diagnostics: bool = True) -> Values:
        """As `Algorithm.optimize`. With priorities, it also gives the buffer the TD errors of its latest minibatch."""
        if not isinstance(self.replay_buffer, PrioritizedBuffer):
            return super().optimize(minibatch, batch_dims=batch_dims, diagnostics=diagnostics)
        outputs = super().optimize(minibatch, batch_dims=batch_dims, diagnostics=True)
        self.replay_buffer.update_priorities(outputs.pop(TD_ERROR))
        return outputs

    def update_targets(self, tau: float) -> None:
        """Move the loss's target networks this share of the way to the trained ones. 1 copies them.

        They are TorchRL's, or modules such as `target_q` beside `q`. It warns if the loss has none, or has a module
        with `target` in its name that it cannot pair with a trained one.
        """
        self._target_weights.move(tau)

    def prepare_loss(self) -> None:
        self._initialize_loss()
        self._target_weights = TargetWeights(self.loss)

    def _initialize_loss(self) -> None:
        if self.replay_buffer.n_steps > 1:
            check_reads_steps(self.loss)
        if isinstance(self.replay_buffer, PrioritizedBuffer):
            check_reads_weights(self.loss)
        discount = discount_of(self.loss)
        warn_of_replaced_value("gamma", discount, self.settings["gamma"], default=_TORCHRL_GAMMA)
        discount.fill_(self.settings["gamma"])
        initialize_targets(self.loss)
        getattr(unwrap_loss(self.loss), "target_entropy", None)  # TorchRL makes this a buffer when it is first read.

    def _steps_earned(self, own_frames_before: int, own_frames_after: int) -> int:
        frames_before = own_frames_before * self.ranks.world_size
        frames_after = own_frames_after * self.ranks.world_size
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


def _build_buffer(factory: BufferFactory, specs: EnvSpecs, capacity: int, n_steps: int) -> ReplayBuffer:
    expected = "buffer must be ReplayBuffer, PrioritizedBuffer or HindsightBuffer from rollspec.training, or a partial"
    is_other_class = isinstance(factory, type) and not issubclass(factory, ReplayBuffer)
    if is_other_class or not callable(factory):
        raise ValueError(f"{expected}, not {factory!r}. The command takes buffer=prioritized or buffer=hindsight.")
    n_steps = whole_number("n_steps", n_steps, 1)
    if n_steps == 1:
        return factory(specs, capacity)
    if fixed_keywords(factory).get("n_steps", n_steps) != n_steps:
        raise ValueError("the algorithm and its buffer were given different n_steps. Give it to the algorithm alone.")
    return factory(specs, capacity, n_steps=n_steps)


def state_for_other_ranks(algorithm_states: Sequence[Any], rank: int, world_size: int) -> Any:
    """What a rank loads, given the states of another number of ranks: rank 0's, with a share of all transitions."""
    first = algorithm_states[0]
    if not isinstance(first, Mapping) or "replay" not in first:
        return first
    return {**first, "replay": share_of_states([state["replay"] for state in algorithm_states], rank, world_size)}


def state_for_best_checkpoint(algorithm_state: Any) -> Any:
    """What `best.pt` holds of any algorithm's `state_dict`: all but the transitions in a replay buffer of ours."""
    if not isinstance(algorithm_state, Mapping) or "replay" not in algorithm_state:
        return algorithm_state
    return {**algorithm_state, "replay": without_transitions(algorithm_state["replay"])}
