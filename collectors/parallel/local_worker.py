"""The `Backend` for `local_worker=True`: the caller is itself the last worker, so it steps envs instead of waiting."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ...common.seeds import draw_seed
from ..processes.backend import HostBuilder, Request
from ..processes.heartbeat import Heartbeat
from ..processes.in_process_backend import InProcessBackend
from ..processes.process_backend import ProcessBackend
from .env_scope import EnvScope


class LocalWorkerBackend:
    """The worker with `local_index` is in this process, and the others are those of `processes`.

    Like them it has global random generators of its own, and the `environ` variables. Unlike them it has no copy of the
    envs' function, since unpickling a class from the user's script here would overwrite that class's methods.
    """

    def __init__(self, processes: ProcessBackend, local_index: int, environ: Mapping[str, str]) -> None:
        self.arena = processes.arena
        self._processes = processes
        self._local_index = local_index
        self._local = InProcessBackend(Heartbeat(), self.arena.descriptor)
        self._scope = EnvScope(environ)
        self._scope.use_own_rngs(draw_seed())

    def start(self, worker_index: int, builder: HostBuilder) -> None:
        if worker_index != self._local_index:
            self._processes.start(worker_index, builder)
            return
        with self._scope:
            self._local.start(worker_index, builder)

    def submit(self, worker_index: int, request: Request[Any]) -> None:
        backend = self._local if worker_index == self._local_index else self._processes
        backend.submit(worker_index, request)

    def results(self, worker_indices: Collection[int]) -> Iterator[tuple[int, Any]]:
        """The local worker goes first, while the others are busy."""
        if self._local_index in worker_indices:
            with self._scope:
                reply = self._local.reply_of(self._local_index)
            yield self._local_index, reply
        yield from self._processes.results([index for index in worker_indices if index != self._local_index])

    def broadcast(self, value: Any) -> Any:
        return value

    def cancel(self) -> list[int]:
        return self._local.cancel() + self._processes.cancel()

    def close(self, seconds: float) -> None:
        try:
            with self._scope:
                self._local.close(seconds)
        finally:
            self._processes.close(seconds)
