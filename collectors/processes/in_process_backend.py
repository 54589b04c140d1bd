"""The `Backend` for `num_workers=0`."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from .backend import Failure, HostBuilder, Request, WorkerContext
from .heartbeat import Heartbeat


class InProcessBackend:
    """Keeps the hosts in this process. A request is carried out when its reply is asked for.

    `arena_descriptor` is given if the hosts work beside worker processes, on the memory that those share.
    """

    arena = None

    def __init__(self, heartbeat: Heartbeat, arena_descriptor: int | None = None) -> None:
        self._context = WorkerContext(heartbeat, arena_descriptor)
        self.hosts: dict[int, Any] = {}
        self._requests: dict[int, Request[Any]] = {}

    def start(self, worker_index: int, builder: HostBuilder) -> None:
        if worker_index in self.hosts:
            self.hosts[worker_index].close()
        self.hosts[worker_index] = builder(self._context)

    def submit(self, worker_index: int, request: Request[Any]) -> None:
        self._requests[worker_index] = request

    def results(self, worker_indices: Collection[int]) -> Iterator[tuple[int, Any]]:
        for worker_index in worker_indices:
            yield worker_index, self.reply_of(worker_index)

    def reply_of(self, worker_index: int) -> Any:
        request = self._requests.pop(worker_index)
        try:
            return request.run_on(self.hosts[worker_index])
        except Exception as error:
            return Failure(error)

    def broadcast(self, value: Any) -> Any:
        return value

    def cancel(self) -> list[int]:
        self._requests.clear()
        return []

    def close(self, seconds: float) -> None:
        while self.hosts:
            _, host = self.hosts.popitem()
            host.close()
