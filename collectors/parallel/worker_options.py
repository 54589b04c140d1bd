"""How many workers there are to be and how they are run, and keeping the process that forks them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from ...common.arguments import positive_seconds, whole_number
from ..env_groups.shard import EnvShard
from ..processes.backend import Backend
from ..processes.fork_server import ForkServer
from ..processes.heartbeat import Heartbeat, Timeouts

# What the fork server imports for workers that run a policy. In each worker, that would take seconds and hundreds of
# megabytes. The modules are named as text, since importing them here would bring torch.
TORCH_PRELOAD = ("rollspec.collectors.placement",)
TORCHRL_PRELOAD = (*TORCH_PRELOAD, "rollspec.collectors.inference.direct")


class WorkerOptions(NamedTuple):
    """How a set of workers is run.

    Attributes:
        num_workers: With 0, the envs are in this process.
        preload: The modules that the workers share.
        isolate_unless_declared: There is a worker for each env, unless the first env declares `shares_nothing`.
        heartbeat: If this process is itself a worker, its heartbeat.
        open_backend: Makes the back end, if not the usual one, from all envs, the number of workers and the timeouts.
    """

    num_workers: int
    timeouts: Timeouts = Timeouts()
    max_restarts: int = 0
    preload: tuple[str, ...] = ()
    isolate_unless_declared: bool = False
    heartbeat: Heartbeat | None = None
    open_backend: Callable[[EnvShard, int, Timeouts], Backend] | None = None


def checked_options(num_workers: int, step_timeout: float, startup_timeout: float, max_restarts: int) -> WorkerOptions:
    """From a user's arguments."""
    timeouts = Timeouts(
        positive_seconds("step_timeout", step_timeout), positive_seconds("startup_timeout", startup_timeout)
    )
    return WorkerOptions(num_workers, timeouts, whole_number("max_restarts", max_restarts, 0))


def keeping_workers(*, for_collector: bool = False) -> contextlib.AbstractContextManager[None]:
    """Inside this block, workers start in milliseconds after the first: the process that forks them is kept.

    For repeated calls of `evaluate` or `record_replays`. Each still gets fresh processes, and so the same results.
    `for_collector` starts that process now for workers that run a built-in policy, to import torch while you do.
    """
    return ForkServer.keeping(TORCH_PRELOAD if for_collector else None)
