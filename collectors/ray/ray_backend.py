"""The `Backend` whose workers are Ray actors."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import time
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import cloudpickle

from ..processes.backend import CLOSE, HostBuilder, Lost, Request, WorkerContext, portable_failure
from ..processes.heartbeat import Heartbeat
from ..processes.pool import ABORT_SECONDS
from .checkpoint_copies import CheckpointCopies, CheckpointFiles, CheckpointSender
from .cluster import connected, import_ray

_CANCEL_SECONDS = 1.0
_PING_SECONDS = 1.0


class ActorResources(NamedTuple):
    """What each actor declares to Ray."""

    cpus: int
    gpus: float


class Actor:
    """What runs in an actor. `path` and `environ` are the caller's, and the host is built at the first request."""

    def __init__(self, path: list[str], environ: dict[str, str], pickled_builder: bytes) -> None:
        # This helps on nodes that share the caller's disk.
        sys.path += [entry for entry in path if entry not in sys.path]
        os.environ.update(environ)
        self._pickled_builder = pickled_builder
        self._host: Any = None
        self._checkpoints = CheckpointCopies()

    def keep_checkpoint(self, files: CheckpointFiles) -> None:
        self._checkpoints.add(files)

    def ping(self) -> None:
        """Like any call, this fails once Ray has lost the actor."""

    def answer(self, pickled_request: bytes, *broadcast_args: Any) -> Any:
        """An error is returned and not raised, since Ray would change its type."""
        try:
            request: Request[Any] = pickle.loads(pickled_request)
            if request.method == CLOSE.method:
                self._checkpoints.remove_all()
            if self._host is None:
                self._host = pickle.loads(self._pickled_builder)(WorkerContext(Heartbeat()))
            return request._replace(args=request.args + broadcast_args).run_on(self._host)
        except Exception as error:
            return portable_failure(error)


class _Starting(NamedTuple):
    """An actor that has yet to answer its first request, with what it takes to start it again."""

    builder: HostBuilder
    dead_nodes_before: int
    request: Request[Any] | None = None


def _value_or_error(reference: Any) -> Any:
    ray = import_ray()
    try:
        return ray.get(reference)
    except ray.exceptions.RayError as error:
        return error


class _Pings:
    """Finds the actors that are lost while their replies are awaited.

    A reply cannot always tell. If a node is lost while a large reply is on its way, Ray waits on for the rest of it.
    """

    def __init__(self, actors: dict[int, Any]) -> None:
        self._ray = import_ray()
        self._actors = actors
        self._unanswered: dict[int, Any] = {}

    def error_of(self, worker_index: int) -> Exception | None:
        """Return Ray's error if the actor's last ping has failed. This does not wait: a busy actor answers later."""
        if worker_index not in self._unanswered:
            self._unanswered[worker_index] = self._actors[worker_index].ping.remote()
        answered, _ = self._ray.wait([self._unanswered[worker_index]], timeout=0)
        if not answered:
            return None
        error: Exception | None = _value_or_error(self._unanswered.pop(worker_index))
        return error


class RayBackend:
    """`env_arguments` are those that the envs are built with, which may name checkpoints to send."""

    arena = None

    def __init__(
        self,
        address: str | None,
        num_actors: int,
        resources: ActorResources,
        startup_timeout: float,
        env_arguments: Any,
    ) -> None:
        self._ray = import_ray()
        self._resources = resources
        self._startup_timeout = startup_timeout
        self._env_arguments = env_arguments
        self._connection = contextlib.ExitStack()
        self._environ = self._connection.enter_context(connected(address, resources.cpus * num_actors))
        self._path = [os.path.abspath(entry) for entry in sys.path]
        # These are all by worker index.
        self._actors: dict[int, Any] = {}
        self._checkpoint_senders: dict[int, CheckpointSender] = {}
        self._pending_replies: dict[int, Any] = {}
        self._starting: dict[int, _Starting] = {}

    def start(self, worker_index: int, builder: HostBuilder) -> None:
        if worker_index in self._actors:
            self._ray.kill(self._actors[worker_index])
        self._starting[worker_index] = _Starting(builder, self._count_dead_nodes())
        actor_class = self._ray.remote(Actor).options(
            num_cpus=self._resources.cpus, num_gpus=self._resources.gpus, scheduling_strategy="SPREAD"
        )
        actor = actor_class.remote(self._path, self._environ, cloudpickle.dumps(builder))
        self._actors[worker_index] = actor
        self._checkpoint_senders[worker_index] = CheckpointSender(actor.keep_checkpoint.remote)

    def submit(self, worker_index: int, request: Request[Any]) -> None:
        if worker_index in self._starting:
            self._starting[worker_index] = self._starting[worker_index]._replace(request=request)
        self._checkpoint_senders[worker_index].send_those_in([request.args, self._env_arguments])

        # Ray fetches a reference only if it is an argument by itself.
        broadcast_args: tuple[Any, ...] = ()
        if request.args and isinstance(request.args[-1], self._ray.ObjectRef):
            broadcast_args = request.args[-1:]
            request = request._replace(args=request.args[:-1])
        # The rest is pickled here, since arrays that Ray passes arrive read-only.
        actor = self._actors[worker_index]
        self._pending_replies[worker_index] = actor.answer.remote(cloudpickle.dumps(request), *broadcast_args)

    def broadcast(self, value: Any) -> Any:
        return self._ray.put(value)

    def results(self, worker_indices: Collection[int]) -> Iterator[tuple[int, Any]]:
        waiting = [index for index in worker_indices if index in self._pending_replies]
        while waiting:
            worker_index, reply = self._next_reply(waiting)
            if isinstance(reply, self._ray.exceptions.RayError):
                if self._was_placed_on_a_dead_node(worker_index, reply):
                    self._start_again(worker_index)
                    continue
                reply = Lost(str(reply), None, died=True)
            waiting.remove(worker_index)
            del self._pending_replies[worker_index]
            self._starting.pop(worker_index, None)
            yield worker_index, reply

    def _next_reply(self, worker_indices: list[int]) -> tuple[int, Any]:
        """Return the first reply to come, or Ray's error in its place. Only an actor's start has a timeout here."""
        by_reference = {self._pending_replies[index]: index for index in worker_indices}
        starting = [index for index in worker_indices if index in self._starting]
        startup_deadline = time.monotonic() + self._startup_timeout
        pings = _Pings(self._actors)
        while True:
            ready, _ = self._ray.wait(list(by_reference), timeout=_PING_SECONDS)
            if ready:
                return by_reference[ready[0]], _value_or_error(ready[0])
            if starting and time.monotonic() > startup_deadline:
                cause = (
                    f"it was not ready after {self._startup_timeout:g} s. Does the cluster have free CPUs and GPUs? "
                    "If it is only slow, raise startup_timeout."
                )
                return starting[0], Lost(cause, None, died=False)
            for worker_index in worker_indices:
                error = pings.error_of(worker_index)
                if error is not None:
                    return worker_index, error

    def _was_placed_on_a_dead_node(self, worker_index: int, error: Exception) -> bool:
        """Ray may place a replacement on a node that it has yet to find dead. That is no second failure."""
        if worker_index not in self._starting or not isinstance(error, self._ray.exceptions.ActorDiedError):
            return False
        return self._count_dead_nodes() > self._starting[worker_index].dead_nodes_before

    def _start_again(self, worker_index: int) -> None:
        starting = self._starting[worker_index]
        assert starting.request is not None
        self.start(worker_index, starting.builder)
        self.submit(worker_index, starting.request)

    def _count_dead_nodes(self) -> int:
        return sum(not node["Alive"] for node in self._ray.nodes())

    def cancel(self) -> list[int]:
        pending = self._pending_replies
        self._pending_replies = {}
        if not pending:
            return []
        done, _ = self._ray.wait(list(pending.values()), num_returns=len(pending), timeout=_CANCEL_SECONDS)
        return [index for index, reference in pending.items() if reference not in done]

    def close(self, seconds: float) -> None:
        with self._connection:
            if not self._ray.is_initialized():
                return
            if seconds > ABORT_SECONDS:
                closing = [actor.answer.remote(pickle.dumps(CLOSE)) for actor in self._actors.values()]
                self._ray.wait(closing, num_returns=len(closing), timeout=seconds)
            for actor in self._actors.values():
                self._ray.kill(actor)
