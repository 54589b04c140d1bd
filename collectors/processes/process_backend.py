"""The `Backend` whose workers are processes on this machine."""

from __future__ import annotations

import collections
import ctypes
import math
import os
import pickle
import signal
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from ...common.machine import can_fork, cores_per_rank
from ...common.pickling import dumps
from .backend import HostBuilder, Request
from .fork_server import ForkServer, worker_environ
from .heartbeat import Heartbeat, Timeouts
from .serve import Launch, Surroundings
from .shared_memory import Arena, Region
from .worker_process import WorkerProcess

_CANCEL_SECONDS = 1.0  # For a worker to give up what it was doing.
_REPLACE_SECONDS = 0.5  # For a worker that is being replaced to close its host.
_STALL_CHECK_SECONDS = 0.1  # In this time, each worker that is waited for is looked at once.
_SIGTERM_CHECK_SECONDS = 0.01


class _StoredLaunch(NamedTuple):
    """A replacement is started from the same pickle as the first worker, unless it has another builder."""

    builder: HostBuilder
    region: Region
    heartbeat: Heartbeat


class ProcessBackend:
    """Its workers are forked from a server that has imported the `preload` modules, and have `environ` set."""

    def __init__(
        self, num_workers: int, timeouts: Timeouts, preload: tuple[str, ...], environ: Mapping[str, str]
    ) -> None:
        if not can_fork():
            raise ValueError(f"worker processes need Linux or macOS, not {sys.platform}. Use num_workers=0, or WSL.")
        self._timeouts = timeouts
        self._preload = preload
        self._environ = environ
        self._surroundings = Surroundings.of_this_process(worker_environ(environ))
        self._server = ForkServer.acquire(preload, environ)
        self._caller_pid = os.getpid()
        self.arena = Arena()
        self._workers: dict[int, WorkerProcess] = {}
        self._launches: dict[int, _StoredLaunch] = {}
        self._next_sigterm_check = 0.0

        # A process that has a core to itself polls for a while before it blocks. With a worker for each core, the last
        # worker takes turns with the caller, so neither of those two polls.
        cores = cores_per_rank()
        self._spins = num_workers < cores
        self._num_spinning_workers = cores - 1 if num_workers <= cores else 0

    def has_callers_surroundings(self) -> bool:
        """Whether a back end that was made now would give its workers the same variables, folder and import path."""
        return self._surroundings == Surroundings.of_this_process(worker_environ(self._environ))

    def start(self, worker_index: int, builder: HostBuilder) -> None:
        replaced = self._workers.pop(worker_index, None)
        if replaced is not None:
            replaced.dismiss()
            replaced.end(time.monotonic() + _REPLACE_SECONDS)
        if not self._server.alive:
            dead_server = self._server
            self._server = ForkServer.acquire(self._preload, self._environ)
            dead_server.release()

        launch = self._launches.get(worker_index)
        if launch is None or launch.builder is not builder:
            launch = self._store_launch(worker_index, builder)
            self._launches[worker_index] = launch
        launch.heartbeat.clear()
        sockets = self._server.fork(self.arena.descriptor, launch.region)
        self._workers[worker_index] = WorkerProcess(sockets, launch.heartbeat, self._timeouts)

    def _store_launch(self, worker_index: int, builder: HostBuilder) -> _StoredLaunch:
        heartbeat_region = self.arena.allocate(ctypes.sizeof(Heartbeat))
        spins = worker_index < self._num_spinning_workers
        launch = Launch(self._surroundings, dumps(builder), heartbeat_region, spins)
        heartbeat = Heartbeat.from_buffer(heartbeat_region.map(self.arena.descriptor))
        return _StoredLaunch(builder, self.arena.store(pickle.dumps(launch)), heartbeat)

    def submit(self, worker_index: int, request: Request[Any]) -> None:
        self._workers[worker_index].send(request)

    def has_answered(self, worker_index: int) -> bool:
        """Whether `results` would give this worker's reply, or its death, at once."""
        self._share_sigterm_handling(time.monotonic())
        return self._workers[worker_index].wait(0, spin=False)

    def results(self, worker_indices: Collection[int], seconds: float = math.inf) -> Iterator[tuple[int, Any]]:
        """As `Backend.results`, but it gives up on the remaining workers after `seconds`."""
        now = time.monotonic()
        self._share_sigterm_handling(now)
        give_up_at = now + seconds
        # The last worker shares the caller's core. By waiting for it first, the caller wakes once and not for each.
        waiting = collections.deque(worker_indices)
        while waiting and time.monotonic() < give_up_at:
            worker_index = waiting.pop()
            worker = self._workers[worker_index]
            if worker.wait(_STALL_CHECK_SECONDS / (len(waiting) + 1), self._spins):
                yield worker_index, worker.receive()
                continue
            stall = worker.check_for_stall()
            if stall is None:
                waiting.appendleft(worker_index)
            else:
                yield worker_index, stall

    def _share_sigterm_handling(self, now: float) -> None:
        """Tell the workers whether the caller handles SIGTERM. It is too slow to find that out at every step."""
        if now < self._next_sigterm_check:
            return
        self._next_sigterm_check = now + _SIGTERM_CHECK_SECONDS
        handled = callable(signal.getsignal(signal.SIGTERM))
        for worker in self._workers.values():
            worker.set_ignores_sigterm(handled)

    def broadcast(self, value: Any) -> Any:
        return value

    def cancel(self) -> list[int]:
        reachable = [index for index, worker in self._workers.items() if worker.busy and not worker.in_mid_message]
        for worker_index in reachable:
            self._workers[worker_index].set_cancelled(True)
        for _ in self.results(reachable, _CANCEL_SECONDS):
            pass
        for worker in self._workers.values():
            worker.set_cancelled(False)
        return [index for index, worker in self._workers.items() if worker.busy or worker.in_mid_message]

    def close(self, seconds: float) -> None:
        # A fork of the caller must leave the workers to the caller.
        if os.getpid() != self._caller_pid:
            return
        deadline = time.monotonic() + seconds
        workers = list(self._workers.values())
        self._workers = {}
        self._launches = {}
        try:
            for worker in workers:
                worker.dismiss()
            for worker in workers:
                worker.end(deadline)
        finally:
            self._server.release()
            self.arena.close()
