"""Objects of your own in rollspec's workers, for a way of collecting that a `Rollout` cannot express."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

from ..specs.errors import env_error
from .env_groups.group import Call
from .inference.forward import CopySettings, as_copy
from .inference.policy_copies import PolicyCopy, PolicySender, Snapshot, snapshot
from .parallel.worker_options import TORCHRL, WorkerOptions
from .processes.backend import Failure, Lost, WorkerContext
from .processes.pool import Pool
from .processes.process_backend import ProcessBackend


class WorkerPool:
    """A process for each builder, which has a current copy of a policy, and ends when the caller does.

    Args:
        builders: Each is called in its worker with a function `tick`, and returns an object that has `close()`.
            A long method calls `tick()` at each step, which starts the timeout again.
        step_timeout, startup_timeout: As for a collector.
    """

    def __init__(
        self,
        builders: Sequence[Callable[[Callable[[], None]], Any]],
        *,
        step_timeout: float = 300.0,
        startup_timeout: float = 600.0,
    ) -> None:
        timeouts = WorkerOptions.checked(len(builders), step_timeout, startup_timeout, 0).timeouts
        self._backend = ProcessBackend(len(builders), timeouts, TORCHRL, {})
        self._pool = Pool(self._backend, 0, _explain)
        self._senders = [PolicySender(self._backend.arena) for _ in builders]
        self._policies: list[Snapshot | None] = [None] * len(builders)
        self.busy: list[int] = []  # the workers that have yet to answer, the earliest first
        for index, builder in enumerate(builders):
            self._backend.start(index, functools.partial(_Host, builder))

    def set_policy(self, index: int, policy: Any) -> None:
        """Note the policy as it is now. Its tensors' values are read again at each `submit`, from any thread."""
        self._policies[index] = snapshot(policy, CopySettings.current(), self._policies[index])

    def submit(self, index: int, method: str, *args: Any) -> None:
        """Start a call in an idle worker. Its object's `policy` attribute is first set to the copy, if there is one."""
        if self.closed or index in self.busy:
            raise RuntimeError(f"worker {index} is {'closed' if self.closed else 'busy'}")
        weights: tuple[Any, ...] = ()
        if (policy := self._policies[index]) is not None:
            (sender := self._senders[index]).update(policy)
            weights = sender.pickle_for(index), sender.memory
        self._backend.submit(index, ("call", weights, method, args))
        self.busy.append(index)

    def result(self) -> tuple[int, Any]:
        """Wait for any busy worker, and return its index and what its method returned.

        Raises:
            EnvError: The worker died or hung. After that, or any error of the method's, the pool is closed.
        """
        if not self.busy:
            raise RuntimeError("no worker is busy")
        index, reply = next(self._backend.results(self.busy))
        self.busy.remove(index)
        if type(reply) in (Lost, Failure):
            self._pool.close(abort=True)
            raise reply.error if type(reply) is Failure else _explain(index, reply)
        return index, reply

    @property
    def closed(self) -> bool:
        return self._pool.closed

    def close(self) -> None:
        self.busy = []
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _explain(index: int, lost: Lost) -> Any:
    return env_error(index, f"worker {index}", Call(lost.place[0] if lost.place else 0).text, lost.cause)


class _Host:
    def __init__(self, builder: Callable[..., Any], context: WorkerContext) -> None:
        self._progress, self._copy = context.progress, PolicyCopy(context.arena, "cpu")
        self._progress.begin(Call.CONSTRUCTOR)
        self._hosted = builder(functools.partial(self._progress.begin, Call.STEP))

    def call(self, weights: tuple[Any, ...], method: str, args: tuple[Any, ...]) -> Any:
        self._progress.begin(Call.STARTUP)  # unpickling the policy may import anything
        if weights:
            self._copy.update(*weights)
            self._hosted.policy = self._copy.policy
        with as_copy(self._copy.settings) if weights else contextlib.nullcontext():
            return getattr(self._hosted, method)(*args)

    def close(self) -> None:
        self._hosted.close()
