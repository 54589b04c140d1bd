"""How many worker processes there are, what they share, and keeping the process that forks them."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

from ...common.arguments import positive_seconds, whole_number
from ..processes.fork_server import ForkServer
from ..processes.heartbeat import Heartbeat, Timeouts

# What workers share that need TorchRL: importing it in each would take positive_seconds, and hundreds of megabytes.
TORCHRL = ("rollspec.collectors.distributed", "rollspec.collectors.inference.direct")


class WorkerOptions(NamedTuple):
    """How many processes, with 0 for the caller's own, and how they are run."""

    number: int
    timeouts: Timeouts = Timeouts()
    max_restarts: int = 0
    preload: tuple[str, ...] = ()  # modules that they share
    progress: Heartbeat | None = None  # where the caller's own process notes what it is doing
    cautious: bool = False  # there is one for each env only until that is known to be needless

    @classmethod
    def checked(cls, number: int, step_timeout: Any, startup_timeout: Any, max_restarts: Any) -> WorkerOptions:
        timeouts = Timeouts(
            positive_seconds("step_timeout", step_timeout), positive_seconds("startup_timeout", startup_timeout)
        )
        return cls(number, timeouts, whole_number("max_restarts", max_restarts, 0))


def keeping_workers(*, for_collector: bool = False) -> contextlib.AbstractContextManager[None]:
    """Inside this block, workers start in milliseconds after the first: the process that forks them is kept.

    For repeated calls of `evaluate` or `record_replays`. Each still gets fresh processes, and so the same results.
    `for_collector` starts that process now for workers that run a built-in policy, to import torch while you do.
    """
    return ForkServer.keeping(TORCHRL[:1] if for_collector else None)
