"""What a worker is doing, kept in shared memory so that the caller can see it even after the worker has died.

That is how an error names the env after a SIGKILL, and how a timeout applies to one call and not to a whole batch.
"""

from __future__ import annotations

import ctypes
from typing import NamedTuple

FIRST_RUNNING_PHASE = 16  # Phases below this are part of starting up, and have the longer timeout.
_FIELD_NAMES = ("pid", "phase", "item", "steps", "beats", "cancel", "ignore_sigterm")


class Timeouts(NamedTuple):
    """The seconds that one call may take."""

    step_timeout: float = 300.0
    startup_timeout: float = 600.0


class Place(NamedTuple):
    """Where a worker is in its work. The fields are those of `Heartbeat`."""

    phase: int
    item: int
    steps: int


class Heartbeat(ctypes.Structure):
    """`Heartbeat()` is in ordinary memory, and `Heartbeat.from_buffer` in shared memory.

    Attributes that the worker writes:
        pid: Its process id, once it runs.
        phase: What kind of call is under way, as a number that the hosted object chooses.
        item: Which of that object's parts is being called, such as an env.
        steps: How many steps of a batch it has taken.
        beats: How many calls have begun.

    Attributes that the caller writes:
        cancel: The worker should give up its request.
        ignore_sigterm: The caller handles SIGTERM, and will still need the worker afterwards.
    """

    _fields_ = [(name, ctypes.c_int64) for name in _FIELD_NAMES]

    def begin(self, phase: int, item: int = 0) -> None:
        """Note that a call begins, which starts the timeout again."""
        self.item = item
        self.phase = phase
        self.beats += 1

    def item_slot(self) -> memoryview:
        """A view whose only element is `item`. That takes half as long to write."""
        position = _FIELD_NAMES.index("item")
        return memoryview(self).cast("B").cast("q")[position : position + 1]

    def begin_batch(self) -> None:
        self.steps = 0

    def end_step(self, next_phase: int) -> None:
        """Count a step of a batch, and begin a call. Raises `KeyboardInterrupt` if the caller has cancelled."""
        self.item = 0
        self.phase = next_phase
        self.steps += 1
        if self.cancel:
            raise KeyboardInterrupt

    @property
    def place(self) -> Place:
        return Place(self.phase, self.item, self.steps)

    def clear(self) -> None:
        ctypes.memset(ctypes.addressof(self), 0, ctypes.sizeof(self))
