"""`WorkerPool`: the user's own objects in rollspec's workers, for collecting in a way that a `Rollout` cannot."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from ..specs.errors import EnvError
from .env_groups.phases import Phase, lost_worker_error
from .inference.policy_copies import (
    CopySettings,
    PolicyCopy,
    PolicySender,
    PolicySnapshot,
    PolicyUpdate,
    snapshot_policy,
)
from .parallel.preloads import TORCHRL_PRELOAD
from .parallel.worker_options import checked_options
from .processes.backend import Failure, Lost, WorkerContext, request
from .processes.pool import Pool
from .processes.process_backend import ProcessBackend

ObjectBuilder = Callable[[Callable[[], None]], Any]


class WorkerPool:
    """A process for each builder, which has a current copy of a policy, and ends when the caller does.

    Args:
        builders: Each is called in its worker with a function `tick`, and returns an object that has `close()`.
            A long method calls `tick()` at each step, which starts the timeout again.
        step_timeout: The seconds that a method may take, from its start or its last `tick()`.
        startup_timeout: The seconds that a builder may take, or the loading of a policy.

    Attributes:
        busy: The workers that have yet to answer, the earliest first.
    """

    def __init__(
        self, builders: Sequence[ObjectBuilder], *, step_timeout: float = 300.0, startup_timeout: float = 600.0
    ) -> None:
        options = checked_options(len(builders), step_timeout, startup_timeout, max_restarts=0)
        self._backend = ProcessBackend(len(builders), options.timeouts, TORCHRL_PRELOAD, {})
        self._pool = Pool(self._backend, options.max_restarts, _explain_loss)
        self._senders = [PolicySender(self._backend.arena) for _ in builders]
        self._policies: list[PolicySnapshot | None] = [None] * len(builders)
        self.busy: list[int] = []
        for index, builder in enumerate(builders):
            self._backend.start(index, functools.partial(_ObjectHost, builder))

    def set_policy(self, index: int, policy: Any) -> None:
        """Note the policy as it is now. Its tensors' values are read again at each `submit`, from any thread."""
        self._policies[index] = snapshot_policy(policy, CopySettings.of_this_process(), self._policies[index])

    def submit(self, index: int, method: str, *args: Any) -> None:
        """Start a call in an idle worker. Its object's `policy` attribute is first set to the copy, if there is one."""
        if self.closed:
            raise RuntimeError(f"worker {index} is closed")
        if index in self.busy:
            raise RuntimeError(f"worker {index} is busy")
        self._backend.submit(index, request(_ObjectHost.call, self._policy_update_for(index), method, args))
        self.busy.append(index)

    def _policy_update_for(self, index: int) -> PolicyUpdate | None:
        snapshot = self._policies[index]
        if snapshot is None:
            return None
        sender = self._senders[index]
        sender.update(snapshot)
        return PolicyUpdate(sender.pickle_for(index), sender.tensors)

    def result(self) -> tuple[int, Any]:
        """Wait for any busy worker, and return its index and what its method returned.

        Raises:
            EnvError: The worker died or hung. After that, or any error of the method's, the pool is closed.
        """
        if not self.busy:
            raise RuntimeError("no worker is busy")
        index, reply = next(self._backend.results(self.busy))
        self.busy.remove(index)
        if isinstance(reply, Lost):
            reply = Failure(_explain_loss(index, reply))
        if isinstance(reply, Failure):
            self._pool.close(abort=True)
            raise reply.error
        return index, reply

    @property
    def closed(self) -> bool:
        """Whether `close`, or an error, has ended the workers."""
        return self._pool.closed

    def close(self) -> None:
        """End every worker. Calls that are under way give no result."""
        self.busy = []
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _explain_loss(index: int, lost: Lost) -> EnvError:
    return lost_worker_error(index, f"worker {index}", lost)


class _ObjectHost:
    """The host in each worker, around the user's object."""

    def __init__(self, builder: ObjectBuilder, context: WorkerContext) -> None:
        self._heartbeat = context.heartbeat
        self._policy_copy = PolicyCopy(context.arena_descriptor, torch.device("cpu"))
        self._heartbeat.begin(Phase.CONSTRUCTOR)
        tick = functools.partial(self._heartbeat.begin, Phase.STEP)
        self._object = builder(tick)

    def call(self, policy_update: PolicyUpdate | None, method: str, args: tuple[Any, ...]) -> Any:
        if policy_update is None:
            return self._call_method(method, args)
        self._heartbeat.begin(Phase.STARTUP)  # Unpickling the policy may import anything.
        self._policy_copy.update(policy_update)
        self._object.policy = self._policy_copy.policy
        assert self._policy_copy.settings is not None
        with self._policy_copy.settings.applied():
            return self._call_method(method, args)

    def _call_method(self, method: str, args: tuple[Any, ...]) -> Any:
        self._heartbeat.begin(Phase.COMMAND)
        return getattr(self._object, method)(*args)

    def close(self) -> None:
        self._object.close()
