"""Carries out a job in the workers: it sends each its part of the state and the policy, and joins their rows."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from ...common.keys import Key, Values
from ..batches.joining import join_envs, join_times
from ..batches.layout import numeric_fields
from ..batches.packing import move_into
from ..batches.segment import NO_STEP, Episode, Segment
from ..batches.shared_batches import SharedBatch, SharedBatches
from ..inference.forward import acting_network_of
from ..inference.policy_copies import CopySettings, PolicySender, snapshot_policy
from ..processes.backend import Failure, request
from ..processes.shared_memory import Arena
from ..rollouts.rollouts import Rollouts
from ..rollouts.state import RolloutJob, RolloutResult, RolloutState
from .rollout_envs import RolloutEnvs
from .rollout_host import BatchMemory, CollectReply, RolloutHost


class _RunningJob(NamedTuple):
    """A job that the workers are busy with.

    Attributes:
        policy_tensors: What `PolicySender` has made of the policy's tensors, or None if there is no policy.
        replies: Each worker's. There are several if an env raised, and a replacement collected the remaining steps.
    """

    job: RolloutJob
    policy_tensors: object
    batch: SharedBatch
    replies: list[list[CollectReply]]


class WorkerRollouts(Rollouts):
    """The `Rollouts` whose policy runs in workers. `submit` returns at once, and `result` waits for them.

    Args:
        envs: They must be bound.
        send_whole_policy: Otherwise a built-in policy is sent as its bare network, and the workers need no TorchRL.
    """

    def __init__(self, envs: RolloutEnvs, send_whole_policy: bool) -> None:
        self._envs = envs
        self._workers = envs.workers
        self._send_whole_policy = send_whole_policy
        self._sender = PolicySender(self._workers.arena)
        self._batches: SharedBatches | None = None
        self._running: _RunningJob | None = None
        self._last_job_was_finished = True

    @property
    def envs(self) -> RolloutEnvs:
        return self._envs

    def submit(self, job: RolloutJob) -> None:
        if not self._last_job_was_finished:
            # It was interrupted, so a worker may lack the policy, or may have been killed in the batch's memory.
            self._sender = PolicySender(self._workers.arena)
            self._batches = None
        self._last_job_was_finished = False

        policy_tensors = None if job.policy is None else self._publish_policy(job)
        replies: list[list[CollectReply]] = [[] for _ in self._workers.indices]
        self._running = _RunningJob(job, policy_tensors, self._free_batch(job.num_steps), replies)
        for worker_index in self._workers.indices:
            self._submit_part(self._running, worker_index)

    def _publish_policy(self, job: RolloutJob) -> object:
        network = None if self._send_whole_policy else acting_network_of(job.policy)
        policy = job.policy if network is None else network
        settings = CopySettings.of_this_process() if job.copy_settings is None else job.copy_settings
        self._sender.update(snapshot_policy(policy, settings, self._sender.snapshot))
        return self._workers.broadcast(self._sender.tensors)

    def _free_batch(self, num_steps: int) -> SharedBatch:
        if self._batches is None or self._batches.num_steps != num_steps:
            arena = self._workers.arena
            fields = numeric_fields(self._workers.layout.row)
            # Memory that the workers cannot reach is reused all the same: new memory is several times slower to fill.
            with contextlib.closing(Arena()) if arena is None else contextlib.nullcontext(arena) as memory:
                self._batches = SharedBatches(memory, fields, len(self._workers.all_envs), num_steps)
        return self._batches.take_free()

    def _submit_part(self, running: _RunningJob, worker_index: int) -> None:
        """Ask a worker for those of its steps that it has not yet delivered."""
        workers = self._workers
        job = running.job
        rows = workers.rows_of(worker_index)
        earlier = running.replies[worker_index]
        steps_done = sum(reply.num_steps for reply in earlier)
        state = earlier[-1].result.state if earlier else job.state.to_send(rows)
        part = RolloutJob(state, job.num_steps - steps_done, job.options, policy_version=job.policy_version)

        memory = None
        if workers.arena is not None:
            memory = BatchMemory(running.batch.region, (len(workers.all_envs), job.num_steps), rows, steps_done)
        pickled_policy = None
        if job.policy is not None:
            pickled_policy = self._sender.pickle_for((worker_index, workers.launch_counts[worker_index]))
        collect = request(RolloutHost.collect, part, memory, pickled_policy, running.policy_tensors)
        workers.submit(worker_index, collect)

    def result(self) -> RolloutResult:
        running = self._running
        assert running is not None
        self._running = None

        def submit_rest(worker_index: int, failure: Failure) -> None:
            if failure.partial_reply is not None:
                running.replies[worker_index].append(failure.partial_reply)
            self._submit_part(running, worker_index)

        for worker_index, reply in self._workers.gather(self._workers.indices, submit_rest):
            self._workers.add_report(worker_index, reply.changes)
            running.replies[worker_index].append(reply)

        self._last_job_was_finished = True
        return self._join(running)

    def _join(self, running: _RunningJob) -> RolloutResult:
        assert self._batches is not None
        keys_in_memory: dict[Key, None] = {}  # A dict keeps them in order.
        other_values = []
        episodes: list[Episode] = []
        end_steps: list[int] = []
        for worker_index, replies in enumerate(running.replies):
            parts = []
            first_step = 0
            for reply in replies:
                others, moved_keys = self._move_to_batch(reply, running.batch, worker_index, first_step)
                keys_in_memory |= dict.fromkeys(moved_keys)
                parts.append(others)
                segment = reply.result.segment
                episodes += segment.episodes
                end_steps += [step if step == NO_STEP else first_step + step for step in segment.end_steps]
                first_step += reply.num_steps
            other_values.append(join_times(parts))

        in_memory = {key: running.batch.arrays[key] for key in keys_in_memory}
        values = self._batches.hand_over(running.batch.region, in_memory) | join_envs(other_values)
        last_results = [replies[-1].result for replies in running.replies]
        state = RolloutState.join([result.state for result in last_results])
        return RolloutResult(state, Segment(values, episodes, end_steps), last_results[0].how_policy_ran)

    def _move_to_batch(
        self, reply: CollectReply, batch: SharedBatch, worker_index: int, first_step: int
    ) -> tuple[Values, list[Key]]:
        """Return the reply's values that are not in the batch's memory, and the keys of those that are."""
        values = reply.result.segment.values
        if self._workers.arena is not None:
            return values, reply.keys_in_memory
        rows = self._workers.rows_of(worker_index)
        steps = slice(first_step, first_step + reply.num_steps)
        others = move_into({key: array[rows, steps] for key, array in batch.arrays.items()}, values)
        return others, [key for key in values if key not in others]

    def release_memory(self) -> None:
        self._sender = PolicySender(None)
        self._batches = None
        self._running = None
