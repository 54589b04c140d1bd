"""The caller's side of a collector's workers. The classes in `multi_collectors.py` each hold one `CollectorPool`."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import psutil
from tensordict import TensorDictBase

from ..collectors import WorkerPool
from ..common.captured_tensors import TensorWatcher, find_captured
from ..common.transform_statistics import Statistics, merge_statistics
from .collector_worker import BatchReply, CollectorWorker, CollectorWorkerSetup
from .rollout_options import BatchRequest
from .torchrl_arguments import UserPolicy
from .worker_view import Answer, Query

Args = TypeVarTuple("Args")
ResultT = TypeVar("ResultT")


class WorkerBatch(NamedTuple):
    """A batch, and the worker that collected it."""

    worker_index: int
    batch: TensorDictBase


class CollectorPool:
    """Runs a `CollectorWorker` for each setup, and keeps their batches until they are taken.

    It also keeps the workers' envs alike. Changes to the tensors that an env's maker has captured are sent with each
    request, and so are the transform statistics, which are merged from every reply.
    """

    def __init__(self, setups: Sequence[CollectorWorkerSetup]) -> None:
        self._num_workers = len(setups)
        self._watchers = []
        builders = []
        for setup in setups:
            captured = find_captured([setup.env_maker, setup.env_kwargs]).tensors
            self._watchers.append(TensorWatcher(captured))
            # These two are pickled together, so in the worker they hold the same tensors.
            builders.append(functools.partial(CollectorWorker, setup, captured))
        # A worker's first call also resets the env and may compile the policy, so it gets as long as a start-up.
        self._pool = WorkerPool(builders, step_timeout=600.0)
        self._collecting: set[int] = set()
        self._arrived: deque[WorkerBatch] = deque()
        self._statistics: Statistics | None = None
        self._pids: dict[int, int] = {}  # Of each worker that has sent a batch.

    @property
    def num_alive(self) -> int:
        if self._pool.closed:
            return 0
        return self._num_workers - sum(not psutil.pid_exists(pid) for pid in list(self._pids.values()))

    def set_policy(self, worker_index: int, policy: UserPolicy) -> None:
        self._pool.set_policy(worker_index, policy)

    def idle_workers(self) -> list[int]:
        """Return the workers that are not collecting, and have no batch that waits to be taken."""
        if not self._collecting.issuperset(self._pool.busy):  # Ctrl-C has left some other call unanswered.
            self._wait_until_idle()
        occupied = {arrival.worker_index for arrival in self._arrived}.union(self._pool.busy)
        return [index for index in range(self._num_workers) if index not in occupied]

    def request_batch(self, worker_index: int, request: BatchRequest) -> None:
        tensor_changes = self._watchers[worker_index].changes()
        self._submit(worker_index, CollectorWorker.collect, request, tensor_changes, self._statistics)
        self._collecting.add(worker_index)

    def take_first_batch(self) -> WorkerBatch:
        """Return the batch that arrived first, and wait for one if there is none."""
        if not self._arrived:
            self._receive_batches(1)
        return self._arrived.popleft()

    def take_all_batches(self) -> list[TensorDictBase]:
        """Wait for all workers that are collecting, and return every batch, in the workers' order."""
        self._wait_until_idle()
        arrivals = sorted(self._arrived, key=lambda arrival: arrival.worker_index)
        self._arrived.clear()
        return [arrival.batch for arrival in arrivals]

    def discard_batches(self) -> None:
        """Forget the batches that have arrived."""
        self._arrived.clear()

    def call(self, worker_index: int, method: Callable[[CollectorWorker, *Args], ResultT], *args: *Args) -> ResultT:
        """Call a method of `CollectorWorker` in one worker, once all have finished their batches."""
        (result,) = self.call_each([worker_index], method, *args)
        return result

    def call_each(
        self, worker_indices: Sequence[int], method: Callable[[CollectorWorker, *Args], ResultT], *args: *Args
    ) -> list[ResultT]:
        """As `call`, in several workers at once."""
        self._wait_until_idle()
        for index in worker_indices:
            self._submit(index, method, *args)
        results = dict(self._pool.result() for _ in worker_indices)
        return [results[index] for index in worker_indices]

    def ask(self, queries: Mapping[int, Query]) -> list[Any]:
        """Return the workers' answers, each to its own query. An error in one is raised, and closes nothing."""
        self._wait_until_idle()
        for index, query in queries.items():
            self._submit(index, CollectorWorker.answer, query)
        answers: dict[int, Answer] = dict(self._pool.result() for _ in queries)
        return [answers[index].value() for index in queries]

    def state_dicts(self) -> list[dict[str, Any]]:
        """Return each worker's state. All of them hold the merged statistics."""
        # Wait first, since a batch that is under way changes those.
        self._wait_until_idle()
        return self.call_each(range(self._num_workers), CollectorWorker.state_dict, self._statistics)

    def load_state_dicts(self, states: Sequence[Mapping[str, Any]]) -> None:
        for index, state in enumerate(states):
            self.call(index, CollectorWorker.load_state_dict, state)
        # The statistics that were merged so far would overwrite the loaded ones.
        self._statistics = None

    def close(self) -> None:
        self._pool.close()

    def _submit(self, worker_index: int, method: Callable[[CollectorWorker, *Args], object], *args: *Args) -> None:
        self._pool.submit(worker_index, method.__name__, *args)

    def _wait_until_idle(self) -> None:
        self._receive_batches(len(self._pool.busy))

    def _receive_batches(self, count: int) -> None:
        """Wait for this many results, and keep those that are batches, even if Ctrl-C ends the wait."""
        replies: dict[int, BatchReply] = {}
        try:
            for _ in range(count):
                index, result = self._pool.result()
                self._collecting.discard(index)
                if isinstance(result, BatchReply):
                    replies[index] = result
        finally:
            self._keep_batches(replies)

    def _keep_batches(self, replies: Mapping[int, BatchReply]) -> None:
        """They are handled in the workers' order, so that the merge is repeatable."""
        readings = []
        for index, reply in sorted(replies.items()):
            self._arrived.append(WorkerBatch(index, reply.batch))
            self._pids[index] = reply.pid
            if reply.readings:
                readings.append(reply.readings)
        if readings:
            captured = self._watchers[min(replies)].tensors
            self._statistics = merge_statistics(readings, captured, self._statistics)
