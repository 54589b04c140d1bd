"""What a worker is doing, where the caller can see it even after the worker has died."""

from __future__ import annotations

from typing import Any, NamedTuple

# The worker writes the first five. CALL is a number of the hosted object's choosing, and ITEM says which of its parts
# is being called. ROUND tells one time that it gets there from another. The caller writes the last two.
PID, CALL, ITEM, ROUND, TICK, CANCEL, IGNORE_SIGTERM = range(7)
SIZE = 64  # a cache line, so that workers do not slow each other
RUNNING = 16  # a call below this is part of starting up


class Timeouts(NamedTuple):
    """Seconds that one call may take."""

    step_timeout: float = 300.0
    startup_timeout: float = 600.0


class Heartbeat:
    def __init__(self, memory: Any = None) -> None:
        self.slots = memoryview(bytearray(SIZE) if memory is None else memory).cast("q")

    def begin(self, call: int, item: int = 0) -> None:
        slots = self.slots
        slots[ITEM] = item
        slots[CALL] = call
        slots[TICK] += 1

    @property
    def place(self) -> tuple[int, int, int]:
        return self.slots[CALL], self.slots[ITEM], self.slots[ROUND]
