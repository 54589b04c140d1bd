"""How many workers there are to be and how they are run, and keeping the process that forks them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from ...common.arguments import positive_seconds, whole_number
from ...specs.source import captured_by
from ..env_groups.shard import EnvShard
from ..processes.backend import Backend
from ..processes.fork_server import ForkServer
from ..processes.heartbeat import Heartbeat, Timeouts
from .preloads import TORCH_PRELOAD


class WorkerOptions(NamedTuple):
    """How a set of workers is run.

    Attributes:
        num_workers: With 0, the envs are in this process.
        local_worker: The last of the workers is this process.
        preload: The modules that the workers share, if they are to do more than step envs.
        isolate_unless_declared: There is a worker for each env, unless the first env declares `shares_nothing`.
        heartbeat: If this process is itself a worker, its heartbeat.
        open_backend: Makes the back end, if not the usual one, from all envs, the number of workers and the timeouts.
    """

    num_workers: int
    timeouts: Timeouts = Timeouts()
    max_restarts: int = 0
    local_worker: bool = False
    preload: tuple[str, ...] = ()
    isolate_unless_declared: bool = False
    heartbeat: Heartbeat | None = None
    open_backend: Callable[[EnvShard, int, Timeouts], Backend] | None = None

    @property
    def workers_only_step(self) -> bool:
        """Whether every env is in a forked process that runs nothing but envs."""
        return self.num_workers > 0 and not self.local_worker and not self.preload and self.open_backend is None


def checked_options(num_workers: int, step_timeout: float, startup_timeout: float, max_restarts: int) -> WorkerOptions:
    """From a user's arguments."""
    timeouts = Timeouts(
        positive_seconds("step_timeout", step_timeout), positive_seconds("startup_timeout", startup_timeout)
    )
    return WorkerOptions(num_workers, timeouts, whole_number("max_restarts", max_restarts, 0))


def with_local_worker(options: WorkerOptions, local_worker: bool, all_envs: EnvShard) -> WorkerOptions:
    """Check the user's `local_worker`, and add it to the options."""
    if not isinstance(local_worker, bool):
        raise TypeError(f"local_worker must be true or false, not {local_worker!r}")
    if not local_worker or options.num_workers == 0:
        return options
    if all_envs.isolated or options.isolate_unless_declared:
        raise ValueError("local_worker=True puts some envs in this process, but each of these is to have its own")
    for source in all_envs.distinct_sources:
        if captured_by(source).tensors:
            raise ValueError(
                f"{source.label} has captured tensors. A worker needs copies of those, but with local_worker=True some "
                "envs would use yours. Leave it out, or create the tensors inside the function."
            )
    return options._replace(local_worker=True)


def keeping_workers(*, for_collector: bool = False) -> contextlib.AbstractContextManager[None]:
    """Inside this block, workers start in milliseconds after the first: the process that forks them is kept.

    For repeated calls of `evaluate` or `record_replays`. Each still gets fresh processes, and so the same results.
    `for_collector` starts that process now for workers that run a built-in policy, to import torch while you do.
    """
    return ForkServer.keeping(TORCH_PRELOAD if for_collector else None)
