"""Carries out jobs with the policy in this process. The envs may be here too, or in workers."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from ...common.cuda_graphs import GraphedPolicy
from ...common.keys import Values
from ...common.seeds import SeedPurpose, seed_sequence
from ...policies.interface import PolicyFn
from ..batches.carry_over import CarryOver
from ..batches.layout import Arrays, take_rows
from ..batches.rollout_buffer import RolloutBuffer
from ..batches.segment import complete_segment, truncate_at
from ..env_groups.protocol import SAME_STEP
from ..inference.devices import check_device
from ..inference.forward import Forward, select_forward
from ..inference.inference import Inference
from ..inference.random_actions import RandomActions
from ..parallel.shared_envs import SharedEnvs
from .env_slice import EnvSlice
from .halves import Halves, split_in_halves
from .loop import Loop, StepLoop
from .rollouts import Rollouts
from .state import RolloutJob, RolloutResult


class _Batch(NamedTuple):
    """A batch that is being collected."""

    job: RolloutJob
    forward: Forward
    loop: Loop


class LocalRollouts(Rollouts):
    """`submit` takes all the steps, and `result` completes the batch."""

    def __init__(self, envs: SharedEnvs, device: torch.device) -> None:
        self._envs = envs
        self._device = device
        self._slices: list[EnvSlice] = []
        self._graphs = GraphedPolicy()
        self._policy_on_device: Any = None  # The last policy that was found to be on the right device.
        self._random_actions: RandomActions | None = None
        self._batch: _Batch | None = None

        # These are only for a vector env that cannot reset a member in the step that ends its episode.
        self._has_reset_steps = SAME_STEP not in envs.workers.wait_until_built()[0].autoreset_modes
        self._carry_over: CarryOver | None = None
        self._carried_for: tuple[int, int] | None = None

    @property
    def envs(self) -> SharedEnvs:
        return self._envs

    def submit(self, job: RolloutJob) -> None:
        workers = self._envs.workers
        self._batch = None
        if job.policy is not self._policy_on_device:
            check_device(job.policy, self._device)
            self._policy_on_device = job.policy
        self._envs.set_mode(SAME_STEP)

        actor = job.policy if job.choose_actions is None else job.choose_actions
        graphs = self._graphs if job.options.cuda_graph else None
        forward = select_forward(actor, workers.layout, job.options.exploration, job.copy_settings, graphs)
        slices = self._slices_for(job)
        with workers.scope, forward.acting() as policy_fn:
            loop = self._open_loop(slices[0], job, forward, policy_fn)
            if job.options.in_halves:
                with forward.acting() as second_policy_fn:
                    second_loop = self._open_loop(slices[1], job, forward, second_policy_fn)
                    self._run(Halves(loop, second_loop), job, forward)
            else:
                self._run(loop, job, forward)

    def _run(self, loop: Loop, job: RolloutJob, forward: Forward) -> None:
        self._batch = _Batch(job, forward, loop)
        if self._has_reset_steps:
            self._run_until_enough_real_steps(loop, job)
        else:
            loop.run(job.num_steps)

    def _slices_for(self, job: RolloutJob) -> list[EnvSlice]:
        if not self._slices:
            all_workers = self._envs.workers.indices
            parts = split_in_halves(all_workers) if job.options.in_halves else [all_workers]
            self._slices = [EnvSlice(self._envs, part, self._device) for part in parts]
        return self._slices

    def _open_loop(self, env_slice: EnvSlice, job: RolloutJob, forward: Forward, policy_fn: PolicyFn) -> StepLoop:
        staging = env_slice.staging
        staging.start_batch()
        recurrent = job.state.recurrent_of(env_slice.rows, self._device)
        random_actions = self._open_random_actions(env_slice, job)
        inference = Inference(forward, policy_fn, staging, recurrent, random_actions)

        out: Arrays = {}
        max_steps = job.num_steps
        if self._has_reset_steps:
            max_steps *= 2  # At worst, every other step is spent on a reset.
        elif job.out is not None:
            out = take_rows(job.out, env_slice.rows)
        buffer = RolloutBuffer(
            env_slice.layout, env_slice.arrays, max_steps, staging.staged_keys, out, self._has_reset_steps
        )
        return StepLoop(env_slice, inference, buffer)

    def _open_random_actions(self, env_slice: EnvSlice, job: RolloutJob) -> RandomActions | None:
        """Return them if they are to replace whatever the policy chooses."""
        state = job.state
        is_warm_up = state.frames < job.options.init_random_frames
        if not is_warm_up and job.policy is not None:
            return None
        rng = np.random.default_rng(seed_sequence(state.seed, SeedPurpose.ACTIONS, state.frames))
        rows = slice(env_slice.env_indices.start, env_slice.env_indices.stop)
        self._random_actions = RandomActions(env_slice.layout, rng, rows, self._envs.workers.all_envs.total_envs)
        # With no policy, an override of `choose_actions` gets them from `draw_random_actions`, and may change them.
        if not is_warm_up and job.choose_actions is not None:
            return None
        return self._random_actions

    def draw_random_actions(self) -> Values:
        """For the default `choose_actions`, during a batch that has no policy."""
        assert self._random_actions is not None
        return self._random_actions.draw(self._envs.arrays).actions

    def _run_until_enough_real_steps(self, loop: Loop, job: RolloutJob) -> None:
        carry_over = self._carry_over_for(job)
        missing_steps = job.num_steps
        while missing_steps > 0:
            loop.run(missing_steps)
            missing_steps = carry_over.missing_steps(loop.reset_steps(), job.num_steps)

    def _carry_over_for(self, job: RolloutJob) -> CarryOver:
        """Carried steps are dropped if they are another policy's, or if the envs have begun anew since."""
        workers = self._envs.workers
        current = (job.policy_version, workers.num_seedings)
        if self._carry_over is None or current != self._carried_for:
            if self._carry_over is not None:
                self._envs.begin_new_trajectories(self._carry_over.rows_with_steps())
            self._carry_over = CarryOver(len(workers.all_envs), workers.all_envs.start_index)
            self._carried_for = current
        return self._carry_over

    def result(self) -> RolloutResult:
        assert self._batch is not None
        job, forward, loop = self._batch
        self._batch = None
        segment, recurrent = loop.finish()
        if self._carry_over is not None:
            segment, dropped_rows = self._carry_over.take(segment, job.num_steps)
            self._envs.begin_new_trajectories(dropped_rows)

        all_envs = self._envs.workers.all_envs
        counts_before = job.state.trajectory_counts
        segment, counts = complete_segment(segment, counts_before, all_envs.start_index, all_envs.total_envs)
        state = job.state._replace(trajectory_counts=counts, recurrent=recurrent)
        return RolloutResult(state, segment, forward.description)

    def partial_result(self) -> RolloutResult | None:
        """With halves or reset steps, the envs may have taken different numbers of steps, so there is none."""
        if self._batch is None or self._has_reset_steps:
            return None
        loop = self._batch.loop
        if not isinstance(loop, StepLoop) or loop.num_steps == 0:
            return None
        result = self.result()
        truncate_at(result.segment.values, slice(None), -1, self._envs.workers.layout.groups)
        return result
