"""Holds a rollout's state between batches, and turns each request for a batch into a job.

`Rollout` and the collector both work through this class, wherever their policy runs.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from ...common.files import check_format
from ...common.migrations.collector_state import upgrade_collector_state
from ...common.secrets import reveal, same_variables_throughout
from ...common.serializable import to_serializable
from ...common.transform_statistics import attach_statistics
from ...common.weights import load_weights, weights_of
from ..batches.segment import Episode, Segment
from ..batches.tensordicts import to_tensordict
from ..env_groups.saved_envs import ExtraState
from ..env_groups.shard import Seeding
from ..inference.policy_copies import CopySettings
from ..inference.preparing import prepare_policy
from ..inference.recurrent_state import initial_state
from ..parallel.interfaces import ParallelEnvs
from ..parallel.saving import check_state_fits, load_envs, save_envs
from .info_keys import InfoKeyWatcher
from .rollouts import Rollouts
from .state import ActingOptions, RolloutJob, RolloutState

if TYPE_CHECKING:
    from tensordict import TensorDict

STATE_FORMAT = "rollspec-collector"
STATE_VERSION = 1

Result = TypeVar("Result")
_logger = logging.getLogger("rollspec")


class Batch(NamedTuple):
    """What the user gets: the rows, and the episodes that ended in them."""

    data: TensorDict
    episodes: list[Episode]


def read_state(state_dict: Mapping[str, Any], envs: ParallelEnvs) -> dict[str, Any]:
    """Return a saved state in the terms of the current version. Raises `ValueError` if it is not a collector's.

    The envs' attributes may give back secrets that the state was saved without.
    """
    saved = upgrade_collector_state(check_format(dict(state_dict), "this state", STATE_FORMAT, STATE_VERSION))
    return dict(reveal(saved, given=envs.workers.attrs))


class BatchProducer:
    """The only owner of a `RolloutState`. It sees to it that each batch goes on from the last, or begins new episodes.

    Whoever calls a method must hold `lock`.

    Args:
        rollouts: Carries out the jobs. Its envs are reset from the seed, unless they have just been.
        device: Where the batch is put.
    """

    def __init__(self, rollouts: Rollouts, seed: int, device: torch.device, options: ActingOptions) -> None:
        self.rollouts = rollouts
        self.device = device
        self.workers = rollouts.envs.workers
        self._ownership = self.workers.ownership
        self.lock = self._ownership.lock
        self._token = object()
        self._options = options
        self._state = RolloutState.initial(seed, len(self.workers.all_envs))
        self._policy: Any = None
        self._policy_version = 0
        self._copy_settings: CopySettings | None = None
        self._in_worker = False
        self._job_is_running = False
        self._how_policy_ran = ""
        self._info_keys = InfoKeyWatcher(self.workers)
        self._continue_or_reseed(seed_epoch=0)

    @property
    def state(self) -> RolloutState:
        return self._state

    @property
    def policy(self) -> Any:
        return self._policy

    def set_policy(self, policy: Any) -> None:
        if policy is self._policy:
            return
        if policy is not None:
            prepare_policy(policy, self.workers.layout, self.device, self._state.seed)
        self._drop_batch_ahead()
        # A recurrent state that was loaded while there was no policy is meant for this one.
        if self._policy is not None or not self._state.recurrent:
            self._state = self._state._replace(recurrent=None)
        self._policy = policy
        self._policy_version += 1

    def set_options(self, options: ActingOptions) -> None:
        self._options = options

    def set_seed(self, seed: int) -> None:
        self._drop_batch_ahead()
        self._state = self._state._replace(seed=seed)
        self.workers.reseed(Seeding(seed))
        self._ownership.claim(self._token)

    def go_on_from(self, job: RolloutJob) -> None:
        """In a worker, take all that the next batch depends on from the caller's job."""
        self._state = job.state
        self._options = job.options
        self._policy = job.policy
        self._policy_version = job.policy_version
        self._copy_settings = job.copy_settings
        self._in_worker = True

    # Batches

    def hand_over(self, make_batch: Callable[[], Result]) -> Result:
        """Call a function that calls `next_batch`, under the lock, and return its result.

        If anything is raised after the batch has been counted, such as Ctrl-C, the user will never see that batch. Its
        frames are then taken back, and the next batch begins new episodes.
        """
        frames_before = None
        # The `try` is outside the `with`, since Ctrl-C can also strike while the lock is being released.
        try:
            with self.lock:
                frames_before = self._state.frames
                return make_batch()
        except BaseException:
            with self.lock:
                if frames_before is not None and self._state.frames != frames_before:
                    self._interrupt()
                    self._state = self._state._replace(frames=frames_before)
            raise

    def next_batch(self, num_steps: int, choose_actions: Callable[[Any], Any] | None = None) -> Batch:
        segment = self._next_segment(num_steps, choose_actions)
        layout = self.workers.layout
        episodes = segment.episodes_in_order(layout.specs)
        values = segment.values
        if self.workers.all_envs.info_keys:
            values = self._info_keys.keep_shapes(values)
            is_first_batch = self._state.frames == num_steps * self.workers.all_envs.total_envs
            if (is_first_batch or episodes) and not self._in_worker:
                self._info_keys.warn_of_unseen_keys(only_misspellings=not episodes)

        shape = (len(self.workers.all_envs), num_steps)
        device = None if self.device.type == "cpu" else self.device
        return Batch(to_tensordict(values, shape, layout.groups, device), episodes)

    def _next_segment(self, num_steps: int, choose_actions: Callable[[Any], Any] | None) -> Segment:
        self.wait_for_job()
        batch_ahead = self._state.batch_ahead
        if batch_ahead is not None and batch_ahead.num_steps != num_steps:
            self._drop_batch_ahead()
        if self._state.batch_ahead is None:
            self.start_job(num_steps, choose_actions)
            self.wait_for_job()
        else:
            self._continue_or_reseed()

        state = self._state
        assert state.batch_ahead is not None
        frames = state.frames + num_steps * self.workers.all_envs.total_envs
        self._state = state._replace(frames=frames, batch_ahead=None)
        return state.batch_ahead

    def start_job(self, num_steps: int, choose_actions: Callable[[Any], Any] | None = None) -> None:
        """Start on the next batch. With `overlap=True`, the collector calls this as soon as it has the last one."""
        self._continue_or_reseed()
        self._fill_in_recurrent_state()
        job = RolloutJob(
            self._state,
            num_steps,
            self._options,
            self._policy,
            self._policy_version,
            self._copy_settings,
            choose_actions,
        )
        try:
            self.rollouts.envs.transforms.send_tensor_changes()
            self.rollouts.submit(job)
            self._job_is_running = True
        except BaseException:
            self._interrupt()
            raise

    def wait_for_job(self) -> None:
        """If a batch has been started, wait for it, and keep it. The workers can be asked nothing else before that."""
        if not self._job_is_running:
            return
        try:
            self._job_is_running = False
            result = self.rollouts.result()
            self._state = self._state.after(result)
            if not self._in_worker:
                self.rollouts.envs.transforms.pool_statistics()
                attach_statistics(self._policy, self.workers.attrs[0])
        except BaseException:
            self._interrupt()
            raise
        if result.how_policy_ran != self._how_policy_ran:
            self._how_policy_ran = result.how_policy_ran
            _logger.debug("The policy %s.", result.how_policy_ran)

    @property
    def how_policy_ran(self) -> str:
        """The `description` of the last batch's `Forward`."""
        return self._how_policy_ran

    def _fill_in_recurrent_state(self) -> None:
        if self._state.recurrent is None:
            recurrent = initial_state(self._policy, len(self.workers.all_envs), self.device)
            self._state = self._state._replace(recurrent=recurrent)

    def _continue_or_reseed(self, seed_epoch: int | None = None) -> None:
        """Begin new episodes, unless the envs are as our last batch has left them, or as our seed begins them."""
        workers = self.workers
        workers.ensure_ready()
        if self._ownership.is_held_by(self._token):
            return
        if not self._ownership.is_free or workers.seed != self._state.seed:
            if seed_epoch is None:
                seed_epoch = workers.highest_seed_epoch + 1
            workers.reseed(Seeding(self._state.seed, seed_epoch))
        self._ownership.claim(self._token)

    def _drop_batch_ahead(self) -> None:
        self.wait_for_job()
        if self._state.batch_ahead is not None:
            self._ownership.revoke()
            self._state = self._state._replace(batch_ahead=None)

    def _interrupt(self) -> None:
        """The envs have taken steps that the user will not get. To go on from there would leave a hole in the data."""
        self.workers.interrupt()
        self._job_is_running = False
        self._state = self._state._replace(batch_ahead=None)

    # Saved state

    @same_variables_throughout()
    def state_dict(self, extra_states: Sequence[ExtraState]) -> dict[str, Any]:
        self.wait_for_job()
        self._continue_or_reseed()
        self._fill_in_recurrent_state()
        has_weights = isinstance(self._policy, torch.nn.Module)
        return {
            "format": STATE_FORMAT,
            "version": STATE_VERSION,
            **save_envs(self.rollouts.envs, extra_states),
            **self._state.to_dict(),
            "policy": to_serializable(weights_of(self._policy)) if has_weights else None,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> list[ExtraState]:
        """Return the extra states that it holds."""
        saved = read_state(state_dict, self.rollouts.envs)
        self.wait_for_job()
        check_state_fits(self.rollouts.envs, saved)
        if saved["policy"] and self._policy is None:
            raise ValueError("the state holds a policy's weights, which would be lost. Call set_policy before loading.")
        if saved["policy"] is not None and isinstance(self._policy, torch.nn.Module):
            load_weights(self._policy, saved["policy"])
        elif saved["policy"]:
            warnings.warn("the state's weights are not loaded, since this policy is not a torch module", stacklevel=1)

        try:
            self._state = RolloutState.from_dict(saved)
            loaded = load_envs(self.rollouts.envs, saved, self._state.frames)
            self._ownership.claim(self._token)
        except BaseException:
            self._interrupt()
            raise
        attach_statistics(self._policy, self.workers.attrs[0])
        return loaded.extra_states

    def close(self) -> None:
        """Give the last warning about `info_keys`, and close the envs."""
        workers = self.workers
        try:
            if self._state.frames and not workers.closed and self._info_keys.has_unseen_keys:
                self.wait_for_job()
                workers.ensure_ready()
                self._info_keys.warn_of_unseen_keys()
            if self._job_is_running and not workers.closed:
                workers.cancel()
        finally:
            self._job_is_running = False
            workers.close()
            self.rollouts.release_memory()
