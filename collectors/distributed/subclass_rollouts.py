"""In a worker, carries out each job through the user's subclass of `Rollout`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from ...common.keys import Values
from ..batches.layout import TRAJ_IDS
from ..batches.segment import NO_STEP, Episode, Segment
from ..batches.tensordicts import from_tensordict
from ..env_groups.saved_envs import ExtraState
from ..parallel.shared_envs import SharedEnvs
from ..rollout import Rollout, extra_states_of, load_extra_states, producer_of
from ..rollouts.rollouts import Rollouts
from ..rollouts.state import RolloutJob, RolloutResult
from ..vector_env import VectorEnv


class SubclassRollouts(Rollouts):
    """The `Rollouts` of a worker whose collector was given a subclass of `Rollout`.

    `make_rollout` is the subclass, or a partial of it. It is called at the first job, which brings the policy.
    """

    def __init__(self, envs: SharedEnvs, make_rollout: Callable[..., Rollout], device: torch.device) -> None:
        self._envs = envs
        self._make_rollout = make_rollout
        self._device = device
        self._rollout: Rollout | None = None
        self._loaded_extra_states: list[ExtraState] = []  # Kept until there is a rollout.
        self._job: RolloutJob | None = None

    @property
    def envs(self) -> SharedEnvs:
        return self._envs

    def submit(self, job: RolloutJob) -> None:
        self._job = job

    def result(self) -> RolloutResult:
        job = self._job
        assert job is not None
        if self._rollout is None:
            self._rollout = self._build_rollout(job)
        producer = producer_of(self._rollout)
        producer.go_on_from(job)
        values = from_tensordict(self._rollout.collect(job.num_steps))

        start_index = self._envs.workers.all_envs.start_index
        episodes = self._rollout.episodes
        end_steps = [_end_step(episode, values, episode.env_index - start_index) for episode in episodes]
        state = producer.state._replace(frames=job.state.frames)
        return RolloutResult(state, Segment(values, episodes, end_steps), producer.how_policy_ran)

    def _build_rollout(self, job: RolloutJob) -> Rollout:
        options = {"seed": job.state.seed, "device": self._device, "exploration_type": job.options.exploration}
        with self._envs.workers.scope:
            rollout = self._make_rollout(VectorEnv(self._envs), job.policy, **options)
        load_extra_states(rollout, self._loaded_extra_states)
        return rollout

    def partial_result(self) -> RolloutResult | None:
        """There is none if `collect` is overridden, since that would not have seen these steps."""
        if self._rollout is None or type(self._rollout).collect is not Rollout.collect:
            return None
        return producer_of(self._rollout).rollouts.partial_result()

    def extra_states(self) -> list[ExtraState]:
        return self._loaded_extra_states if self._rollout is None else extra_states_of(self._rollout)

    def load_extra_states(self, states: list[ExtraState]) -> None:
        if self._rollout is not None:
            load_extra_states(self._rollout, states)
            return
        start_index = self._envs.workers.all_envs.start_index
        self._loaded_extra_states = [extra for extra in states if extra.start_index == start_index]


def _end_step(episode: Episode, values: Values, row: int) -> int:
    """An `Episode` does not say at which step it ended, but the batch shows where its trajectory does."""
    if TRAJ_IDS not in values:
        return NO_STEP
    steps = np.flatnonzero(values[TRAJ_IDS][row].numpy(force=True) == episode.traj_id)
    return int(steps[-1]) if len(steps) else NO_STEP
