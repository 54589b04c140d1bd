"""The loop at the heart of the collector: act, step the envs, and store the row."""

from __future__ import annotations

from typing import Protocol

from ...common.keys import Values
from ...specs.leaves import Array
from ..batches.masks import check_some_action_is_legal
from ..batches.rollout_buffer import RolloutBuffer
from ..batches.segment import Segment
from ..env_groups.phases import Phase
from ..inference.inference import Decision, Inference
from ..parallel.shared_envs import StepResult
from .env_slice import EnvSlice


class Loop(Protocol):
    """Collects the steps of one batch. It is a `StepLoop`, or two of them as `Halves`."""

    def run(self, num_steps: int) -> None:
        """Take this many more steps."""

    def reset_steps(self) -> Array:
        """`[envs, steps]`: whether each step so far was spent on a reset."""

    def finish(self) -> tuple[Segment, Values]:
        """Return the steps and the policy's recurrent state. Call this after the policy's `acting` block has ended."""


class StepLoop:
    """A `Loop` over the envs of some workers."""

    def __init__(self, env_slice: EnvSlice, inference: Inference, buffer: RolloutBuffer) -> None:
        self._slice = env_slice
        self._envs = env_slice.envs
        self._heartbeat = env_slice.envs.workers.heartbeat
        self._inference = inference
        self._buffer = buffer

    def run(self, num_steps: int) -> None:
        for _ in range(num_steps):
            decision = self._act()
            result = self._envs.step(self._slice.worker_indices)
            self._store(decision, result)

    def start_step(self) -> Decision:
        """Choose the actions, and set the envs going."""
        decision = self._act()
        self._envs.submit(self._slice.worker_indices)
        return decision

    def finish_step(self, decision: Decision) -> None:
        """Wait for the envs, and store the step."""
        self._store(decision, self._envs.finish(self._slice.worker_indices))

    def _act(self) -> Decision:
        """Choose the actions, and write them to the envs' arrays."""
        self._buffer.begin_step()
        if self._slice.masks:
            self._check_masks()
        decision = self._inference.decide()
        self._slice.staging.write_actions(decision.values)
        return decision

    def _store(self, decision: Decision, result: StepResult) -> None:
        if result.lost_envs:
            decision, result = self._repeat_step(decision, result)
        self._heartbeat.end_step(next_phase=Phase.POLICY)
        self._inference.commit(decision)

        # These are what the buffer cannot copy from the envs' arrays.
        values = decision.values
        if self._slice.staging.staged_keys:
            values = self._staged_observations(decision) | values
        if self._slice.picks_infos:
            values = values | result.picked_infos()
        self._buffer.end_step(values, result.finished_episodes())

    def _staged_observations(self, decision: Decision) -> Values:
        staging = self._slice.staging
        inputs = {key: value for key, value in decision.inputs.items() if key in staging.staged_keys}
        return inputs | staging.next_observations()

    def _check_masks(self) -> None:
        env_slice = self._slice
        check_some_action_is_legal(env_slice.masks, env_slice.layout, env_slice.arrays, env_slice.start_index)

    def _repeat_step(self, decision: Decision, result: StepResult) -> tuple[Decision, StepResult]:
        """Take this step again for a replaced worker whose envs have begun new episodes. The others keep theirs."""
        reports = dict(result.reports)
        while result.lost_envs:
            rows = [index - self._slice.start_index for index in result.lost_envs]
            self._buffer.begin_step_again(rows)
            self._check_masks()
            decision = decision.replace_rows(rows, self._inference.decide())
            self._slice.staging.write_actions(decision.values)
            result = self._envs.step(self._envs.workers.workers_of(result.lost_envs))
            reports |= result.reports
        return decision, StepResult(reports, lost_envs=[])

    @property
    def num_steps(self) -> int:
        return self._buffer.num_steps

    def reset_steps(self) -> Array:
        return self._buffer.reset_steps()

    def finish(self) -> tuple[Segment, Values]:
        segment = self._buffer.to_segment()
        self._inference.finish(segment.values)
        return segment, self._inference.recurrent_state()
