"""Waits for a back end's workers, counts their failures against `max_restarts`, and closes them."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any

from ...common.errors import WorkerCrashError, WorkerError
from .backend import Backend, Failure, Lost

CLOSE_SECONDS = 10.0  # For workers to close their hosts, which may mean writing a video.
ABORT_SECONDS = 0.5  # The same after an error, or when the interpreter exits.


class Pool:
    """A worker has failed if it raises `WorkerError`, dies or hangs. Any other exception is the caller's mistake.

    The pool does not replace a worker: its user does, through the back end.

    Args:
        backend: Runs the workers. It is closed with the pool, at the latest when the pool is garbage-collected.
        max_restarts: How many failures to return before the next is raised.
        explain_loss: Makes the error for a worker that has died or hung, from its index.
    """

    def __init__(self, backend: Backend, max_restarts: int, explain_loss: Callable[[int, Lost], WorkerError]) -> None:
        self.backend = backend
        self.restarts = 0
        self._max_restarts = max_restarts
        self._explain_loss = explain_loss
        self._crash_places: dict[int, Hashable] = {}  # For each worker whose work is being done again.
        self._finalizer = weakref.finalize(self, backend.close, ABORT_SECONDS)

    def results(self, worker_indices: Collection[int]) -> dict[int, Any]:
        """Wait for these workers' replies, and return them in the same order. A failed worker's is a `Failure`.

        Raises:
            WorkerError: One failure too many. The pool is closed then.
            Exception: The caller's mistake, as the host raised it.
        """
        replies: dict[int, Any] = dict.fromkeys(worker_indices)
        mistakes = []
        has_failure = False
        try:
            for worker_index, reply in self.backend.results(worker_indices):
                if type(reply) is Lost:
                    reply = Failure(self._explain_loss(worker_index, reply))
                if type(reply) is Failure:
                    if isinstance(reply.error, WorkerError):
                        reply = self._count_failure(worker_index, reply)
                        has_failure = True
                    else:
                        mistakes.append(reply.error)
                replies[worker_index] = reply
        except Exception:
            # There is no waiting for the other workers, since one may be stuck.
            self.close(abort=True)
            raise

        if mistakes:
            # The exception keeps the user from seeing any failure, and so from replacing that worker.
            if has_failure:
                self.close(abort=True)
            raise mistakes[0]
        return replies

    def _count_failure(self, worker_index: int, failure: Failure) -> Failure:
        """Raise its error if no restart is left. Otherwise return it, saying whether to retry its work."""
        error = failure.error
        if isinstance(error, WorkerCrashError) and self._is_repeated_crash(worker_index, error):
            # The work itself kills the worker. That failure has been counted once already.
            return failure

        if self.restarts >= self._max_restarts:
            if self.restarts:
                error.args = (f"{error}\nThat is one failure more than max_restarts={self._max_restarts}.",)
            raise error
        self.restarts += 1
        message = f"replacing a worker (restart {self.restarts} of {self._max_restarts}). The cause: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)

        if not isinstance(error, WorkerCrashError):
            return failure
        self._crash_places[worker_index] = error.place
        return failure._replace(retry=True)

    def _is_repeated_crash(self, worker_index: int, error: WorkerCrashError) -> bool:
        return worker_index in self._crash_places and self._crash_places.pop(worker_index) == error.place

    def end_retries(self) -> None:
        """The work that was done again has succeeded, so a later crash in the same place is a new failure."""
        self._crash_places.clear()

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    def close(self, abort: bool = False) -> None:
        if self._finalizer.detach():
            self.backend.close(ABORT_SECONDS if abort else CLOSE_SECONDS)
