"""The errors for which a worker is replaced. Any other exception in a worker is a mistake of the caller's."""

from __future__ import annotations

from collections.abc import Hashable


class WorkerError(RuntimeError):
    """What a worker runs has failed, or the worker itself has. The message says all that is known."""


class WorkerCrashError(WorkerError):
    """The worker's process died. The cause may lie outside it, so its work is worth trying again.

    Attributes:
        place: What it was doing, if that is known. A second crash in the same place is the work's own fault.
    """

    place: Hashable = None
