"""Where workers run. A worker builds one object, and calls its methods as messages ask."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, Protocol

import cloudpickle

from ...common.errors import WorkerError
from .heartbeat import Heartbeat
from .shared_memory import Arena

Message = tuple[Any, ...] | None  # a method's name and its arguments; None is `step()`, and travels as one byte


class WorkerContext(NamedTuple):
    """What a worker gives the object that it builds."""

    progress: Heartbeat
    arena: int | None = None  # the descriptor of the memory that it shares with the caller


Builder = Callable[[WorkerContext], Any]


class Failure(NamedTuple):
    """In place of a reply: the method raised."""

    error: Any


class Lost(NamedTuple):
    """In place of a reply: the worker died, or took too long."""

    cause: str
    place: tuple[int, int, int] | None  # its last progress, where that can be known
    died: bool


class Backend(Protocol):
    """Workers are known by their slots, which outlast them."""

    arena: Arena | None

    def start(self, slot: int, builder: Builder) -> None:
        """Put a new worker in the slot, in place of any that is there, and do not wait for it."""

    def submit(self, slot: int, message: Message) -> None: ...

    def results(self, slots: Collection[int]) -> Iterator[tuple[int, Any]]:
        """Yield each slot's reply, `Failure` or `Lost` as it comes."""

    def cancel(self) -> list[int]:
        """Drop every unanswered message. Return the slots whose workers could not be brought to rest."""

    def close(self, seconds: float) -> None:
        """Give idle workers this long to close their objects, and end them all."""


class InProcessBackend:
    """Objects in the caller's own process. Each works when its reply is asked for."""

    arena: Arena | None = None

    def __init__(self, progress: Heartbeat | None = None) -> None:
        self.progress = progress or Heartbeat()
        self.objects: dict[int, Any] = {}
        self._messages: dict[int, Message] = {}

    def start(self, slot: int, builder: Builder) -> None:
        if slot in self.objects:
            self.objects[slot].close()
        self.objects[slot] = builder(WorkerContext(self.progress))

    def submit(self, slot: int, message: Message) -> None:
        self._messages[slot] = message

    def results(self, slots: Collection[int]) -> Iterator[tuple[int, Any]]:
        for slot in slots:
            method, *args = self._messages.pop(slot) or ("step",)
            try:
                reply = getattr(self.objects[slot], method)(*args)
            except Exception as error:
                reply = Failure(error)
            yield slot, reply

    def cancel(self) -> list[int]:
        self._messages.clear()
        return []

    def close(self, seconds: float) -> None:
        while self.objects:
            self.objects.popitem()[1].close()


def portable(error: BaseException) -> Failure:
    """The error itself if it survives pickling, with its traceback as a note unless its message says it all."""
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, WorkerError):
        error.add_note(f"In a worker:\n{trace}")
    return Failure(error)
