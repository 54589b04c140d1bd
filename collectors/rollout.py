"""`Rollout`: batches from envs that the user holds, and the class to subclass in order to change how a collector works.

The loop itself is in `rollouts/loop.py`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from ..common.arguments import whole_number
from ..common.seeds import draw_seed
from ..specs import EnvSpecs
from ..specs.live_envs import is_torchrl
from .batches.segment import Episode
from .batches.tensordicts import to_tensordict
from .env_groups.saved_envs import ExtraState
from .inference.devices import device_of, resolve_device
from .inference.preparing import exploration_name
from .parallel.borrowed_envs import borrow_envs
from .rollouts.local_rollouts import LocalRollouts
from .rollouts.producer import BatchProducer
from .rollouts.rollouts import Rollouts
from .rollouts.state import ActingOptions
from .vector_env import VectorEnv, shared_envs_of

if TYPE_CHECKING:
    from tensordict import TensorDict, TensorDictBase


class Rollout:
    """Collects batches of real transitions, as a collector does, from envs that you hold.

    A subclass may override `choose_actions`, `collect`, and `get_extra_state` with `set_extra_state`. It may use any
    name with a leading underscore for itself, except `_rollspec_producer`.

    Args:
        envs: A rollspec `VectorEnv`, any gymnasium vector env, or a TorchRL env, batched or not. They are reset
            now, and stay yours to close.
        policy: A TensorDict module. With None, actions are seeded random samples.
        seed: Fixes the envs and the sampled actions. None draws one.
        device: Where the policy runs and the batch is built. By default the policy's, or a TorchRL env's.
        exploration_type: TorchRL's, or its name.

    Attributes:
        episodes: Those that finished in the last batch.
    """

    def __init__(
        self,
        envs: Any,
        policy: Any = None,
        *,
        seed: int | None = None,
        device: str | torch.device | None = None,
        exploration_type: Any = "random",
    ) -> None:
        seed = draw_seed() if seed is None else whole_number("seed", seed, 0)
        if device is None and device_of(policy) is None and is_torchrl(envs):
            device = envs.device
        # This comes before the envs are seeded, since it initialises CUDA, whose generator is seeded with them.
        device = resolve_device(device, policy)
        options = ActingOptions(exploration_name(exploration_type))

        self.envs = envs
        self.episodes: list[Episode] = []
        self._rollspec_producer = BatchProducer(_rollouts_over(envs, seed, device), seed, device, options)
        self.policy = policy

    @property
    def policy(self) -> Any:
        """Each batch uses it as it is then. Setting another starts its recurrent state at zero; episodes go on."""
        return self._rollspec_producer.policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        with self._rollspec_producer.lock:
            self._rollspec_producer.set_policy(policy)

    @property
    def specs(self) -> EnvSpecs:
        """The specs of one env."""
        return self._rollspec_producer.workers.specs

    @property
    def seed(self) -> int:
        """The seed that was given, or else the one that was drawn."""
        return self._rollspec_producer.state.seed

    def collect(self, steps: int) -> TensorDict:
        """Return the next `[num_envs, steps]` batch, which is yours to keep. `episodes` has those that ended in it.

        If it is interrupted, as by Ctrl-C, its rows are dropped, and the next batch begins new episodes.

        Raises:
            EnvError: An env raised, died, hung or returned bad data.
        """
        if type(steps) is not int or steps < 1:
            steps = whole_number("steps", steps, 1)
        is_overridden = type(self).choose_actions is not Rollout.choose_actions
        choose_actions = self.choose_actions if is_overridden else None

        def make_batch() -> TensorDict:
            batch = self._rollspec_producer.next_batch(steps, choose_actions)
            self.episodes = batch.episodes
            return batch.data

        return self._rollspec_producer.hand_over(make_batch)

    def choose_actions(self, data: TensorDictBase) -> TensorDictBase:
        """Write a step's actions to `data`, which has a row for each env: its observation, `is_init` and any state.

        By default the policy does, or actions are random. All that is written goes into the batch, and what is written
        under `next` is state: it comes back at the following step, and a reset zeroes it.
        """
        if self.policy is not None:
            result = self.policy(data)
            return data if result is None else result
        producer = self._rollspec_producer
        assert isinstance(producer.rollouts, LocalRollouts)
        actions = to_tensordict(producer.rollouts.draw_random_actions(), data.shape, self.specs.groups)
        return data.update(actions.to(producer.device))

    def state_dict(self) -> dict[str, Any]:
        """Return all that is needed to go on in mid-episode, as data that loads with `weights_only=True`."""
        with self._rollspec_producer.lock:
            return self._rollspec_producer.state_dict(extra_states_of(self))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from `state_dict()`, the policy's weights included, by replaying each env's episode.

        An env that does not arrive where it was begins a new episode, with a warning.
        """
        with self._rollspec_producer.lock:
            extra_states = self._rollspec_producer.load_state_dict(state_dict)
            self.episodes = []
            load_extra_states(self, extra_states)

    def get_extra_state(self) -> Any:
        """Return what a subclass needs saved with a `state_dict`: plain data, arrays and tensors."""
        return None

    def set_extra_state(self, state: Any) -> None:
        """Go on from `get_extra_state()`."""


def _rollouts_over(envs: Any, seed: int, device: torch.device) -> Rollouts:
    # A collector whose workers run the policy passes those.
    if isinstance(envs, Rollouts):
        return envs
    shared_envs = shared_envs_of(envs) if isinstance(envs, VectorEnv) else borrow_envs(envs, seed)
    return LocalRollouts(shared_envs, device)


def producer_of(rollout: Rollout) -> BatchProducer:
    """The inside of a rollout, for the collector. A member of `Rollout` would be promised to users."""
    return rollout._rollspec_producer  # noqa: SLF001


def extra_states_of(rollout: Rollout) -> list[ExtraState]:
    state = rollout.get_extra_state()
    if state is None:
        return []
    all_envs = producer_of(rollout).workers.all_envs
    return [ExtraState(all_envs.start_index, len(all_envs), state)]


def load_extra_states(rollout: Rollout, extra_states: list[ExtraState]) -> None:
    """Give the rollout the state that a rollout with the same envs has saved, if there is one."""
    all_envs = producer_of(rollout).workers.all_envs
    for extra in extra_states:
        if extra.start_index == all_envs.start_index and extra.num_envs == len(all_envs):
            rollout.set_extra_state(extra.state)
