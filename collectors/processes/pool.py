"""The coordinator: asking a back end's workers, counting their failures, and closing them."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ...common.errors import WorkerError
from .backend import Backend, Failure, Lost, Message

CLOSE_TIME = 10.0  # for workers to close their objects, which may mean writing a video
ABORT_TIME = 0.5  # after an error, or at exit


class Pool:
    """A worker that raises `WorkerError`, dies or hangs has failed. Any other exception is the caller's mistake.

    Args:
        backend: Runs the workers.
        max_restarts: How many failures to hand to the caller, who then starts another worker, before raising.
        explain: Makes the error for a slot's worker that was lost.
    """

    def __init__(self, backend: Backend, max_restarts: int, explain: Callable[[int, Lost], WorkerError]) -> None:
        self.backend, self.max_restarts, self._explain = backend, max_restarts, explain
        self.restarts = 0
        self.retrying: dict[int, Any] = {}  # by slot, where the worker died whose work is being done again
        self._finalizer = weakref.finalize(self, backend.close, ABORT_TIME)

    def submit(self, messages: Mapping[int, Message]) -> None:
        for slot, message in messages.items():
            self.backend.submit(slot, message)

    def results(self, slots: Collection[int]) -> dict[int, Any]:
        """Wait for each slot's reply. A worker that failed gives its `WorkerError` in a `Failure`."""
        replies: dict[int, Any] = dict.fromkeys(slots)  # in order, whichever answers first
        mistake, failed = None, False
        try:
            for slot, reply in self.backend.results(slots):
                if type(reply) is Lost:
                    error = self._explain(slot, reply)
                    error._death, reply = (reply.place,) if reply.died else None, Failure(error)
                if type(reply) is Failure:
                    if isinstance(reply.error, WorkerError):
                        failed = True
                        self._count(slot, reply.error)
                    else:
                        mistake = mistake or reply.error
                replies[slot] = reply
        except Exception:
            self.close(abort=True)  # at once: another worker may be stuck
            raise
        if mistake is not None:
            if failed:  # and would not be replaced
                self.close(abort=True)
            raise mistake
        return replies

    def _count(self, slot: int, error: WorkerError) -> None:
        if error._death is not None and error._death == self.retrying.pop(slot, None):
            error._death = None  # the same failure again, so the work itself kills
            return
        if self.restarts >= self.max_restarts:
            error._partial = None
            if self.restarts:
                error.args = (f"{error}\nThat is one failure more than max_restarts={self.max_restarts}.",)
            raise error
        self.restarts += 1
        if error._death is not None:
            self.retrying[slot] = error._death
        message = f"replacing a worker (restart {self.restarts} of {self.max_restarts}). The cause: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    def close(self, abort: bool = False) -> None:
        if self._finalizer.detach():
            self.backend.close(ABORT_TIME if abort else CLOSE_TIME)
