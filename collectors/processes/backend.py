"""What a worker is, and how it is asked.

A worker builds one object, its host, and then calls that object's methods as requests arrive. A `Backend` decides where
that happens: in the caller's own process, in worker processes, or on Ray.
"""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Protocol, TypeVar

import cloudpickle

from ...common.errors import WorkerError
from .heartbeat import Heartbeat, Place
from .shared_memory import Arena

Arguments = ParamSpec("Arguments")
Reply = TypeVar("Reply")


class WorkerContext(NamedTuple):
    """What a worker gives to its host."""

    heartbeat: Heartbeat
    arena_descriptor: int | None = None  # Of the memory that it shares with the caller, if there is any.


# It is called in the worker, and returns the host, which must have a `close` method.
HostBuilder = Callable[[WorkerContext], Any]


class Request(NamedTuple, Generic[Reply]):
    """A call of one of the host's methods. Make one with `request`."""

    method: str
    args: tuple[Any, ...] = ()

    def run_on(self, host: Any) -> Reply:
        reply: Reply = getattr(host, self.method)(*self.args)
        return reply


def request(
    method: Callable[Concatenate[Any, Arguments], Reply], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Request[Reply]:
    """For example `request(StepHost.reseed, seeding)`. A type checker sees the arguments, and the reply's type."""
    assert not kwargs
    return Request(method.__name__, args)


STEP: Request[Any] = Request("step")  # This one is so common that it travels as a single byte.
CLOSE: Request[None] = Request("close")


class Failure(NamedTuple):
    """Comes in place of a reply, if the host's method has raised.

    Attributes:
        partial_reply: What the host had done before that, if it is of any use.
        retry: Set by the `Pool`: a replacement should restore the worker's state, and do the same work again.
    """

    error: BaseException
    partial_reply: Any = None
    retry: bool = False


class Lost(NamedTuple):
    """Comes in place of a reply, if the worker has died or has taken too long."""

    cause: str
    place: Place | None  # None where the caller cannot see the worker's heartbeat.
    died: bool


class Backend(Protocol):
    """Runs workers. Each is known by its index, which passes on to its replacement."""

    @property
    def arena(self) -> Arena | None:
        """The memory that the workers share with the caller, if they can."""

    def start(self, worker_index: int, builder: HostBuilder) -> None:
        """Start a worker, in place of any that has this index, and do not wait for it."""

    def submit(self, worker_index: int, request: Request[Any]) -> None:
        """Send a request to a worker that has answered all earlier ones."""

    def results(self, worker_indices: Collection[int]) -> Iterator[tuple[int, Any]]:
        """Yield each worker's index with its reply, `Failure` or `Lost`, as they come."""

    def broadcast(self, value: Any) -> Any:
        """Return what to send, as the last argument of a request, for a large value that all workers are to get."""

    def cancel(self) -> list[int]:
        """Drop every unanswered request. Return the workers that could not be brought to rest."""

    def close(self, seconds: float) -> None:
        """Give idle workers this long to close their hosts, and then end them all."""


def portable_failure(error: BaseException) -> Failure:
    """A failure that can be sent to the caller. It holds the error itself, if that survives pickling."""
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    # A traceback does not survive pickling. A `WorkerError` has it in its message already.
    if not isinstance(error, WorkerError):
        error.add_note(f"In a worker:\n{trace}")
    return Failure(error)
