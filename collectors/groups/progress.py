"""What a worker is doing, where the caller can see it even after the worker has died."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

PID, ENV, CALL, TICK = range(4)
SIZE = 64  # a cache line, so that workers do not slow each other


class Call(IntEnum):
    STARTUP = 0
    CONSTRUCTOR = 1
    ATTRIBUTES = 2
    FIRST_RESET = 3
    RESET = 4
    STEP = 5
    POLICY = 6
    METHOD = 7

    @property
    def text(self) -> str:
        names = (
            "start-up",
            "constructor",
            "setting its attributes",
            "reset()",
            "reset()",
            "step()",
            "the policy",
            "a call between steps",
        )
        return names[self]

    @property
    def timeout(self) -> str:
        """The setting that limits it."""
        return "startup_timeout" if self <= Call.FIRST_RESET else "step_timeout"


class Progress:
    def __init__(self, memory: Any = None) -> None:
        self.slots = memoryview(bytearray(SIZE) if memory is None else memory).cast("q")

    def begin(self, call: Call, env: int = 0) -> None:
        """`env` counts from the group's first."""
        slots = self.slots
        slots[ENV] = env
        slots[CALL] = call
        slots[TICK] += 1
