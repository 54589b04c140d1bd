"""`ReplayRecorder`: `record_replays` in the background, for a training loop that leaves a core idle.

One worker gets a copy of the policy's network, and plays as the caller would have, on workers of its own. It writes no
file: the caller does, which knows the secrets and may hold the folder's lock.
"""

from __future__ import annotations

import contextlib
import math
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...common.machine import can_fork, cores_per_rank
from ...common.pickling import dumps
from ...policies.interface import BuiltInPolicy
from ...specs import EnvSpecs
from ..inference.devices import resolve_device
from ..inference.recurrent_state import initial_state
from ..parallel.preloads import TORCH_PRELOAD
from ..parallel.worker_options import keeping_workers
from ..processes.backend import Failure, Lost, WorkerContext, request
from ..processes.heartbeat import Timeouts
from ..processes.process_backend import ProcessBackend
from .episode_plan import EpisodePlan
from .episodes import play_episodes
from .player import PlayedEpisodes
from .record_replays import ReplayJob, parts_of, plan_replays, record_here, write_replays

_NO_TIMEOUTS = Timeouts(math.inf, math.inf)  # The worker holds the workers of its envs to the usual ones.
_CLOSE_SECONDS = 2.0


class _RunningJob(NamedTuple):
    job: ReplayJob
    part: EpisodePlan
    check_specs: Callable[[EnvSpecs], None]


class ReplayRecorder:
    """Writes the files that `record_replays` would, and plays their episodes while you go on. Close it when done.

    That takes a built-in policy on the CPU that is not recurrent, torch held to one thread, a second core, at most 8
    episodes, an env that is not a `BatchedSimulator`, and no checkpoint as an opponent. Otherwise `start` does it all.
    """

    def __init__(self) -> None:
        self._backend: ProcessBackend | None = None
        self._running: _RunningJob | None = None
        self._paths: list[Path] = []

    def start(self, env: Any, policy: Any, folder: str | os.PathLike[str], **options: Any) -> None:
        """Takes the arguments of `record_replays`. The policy may be changed as soon as this returns."""
        self._write_running()
        job = plan_replays(env, policy, folder, **options)
        if not _can_play_in_background(job.plan, policy):
            self._paths += record_here(job, policy)
            return
        [part] = parts_of(job.plan)
        pickled = dumps((part, policy.acting_network(), job.greedy))
        self._ready_backend().submit(0, request(_PlayerHost.play, pickled))
        self._running = _RunningJob(job, part, policy.check_specs)

    def _ready_backend(self) -> ProcessBackend:
        """The worker is kept for as long as this process has the same variables, folder and import path."""
        if self._backend is None or not self._backend.has_callers_surroundings():
            self.close()
            self._backend = ProcessBackend(1, _NO_TIMEOUTS, TORCH_PRELOAD, {})
            self._backend.start(0, _PlayerHost)
        return self._backend

    @property
    def busy(self) -> bool:
        """Whether `finish` would have to wait."""
        return self._running is not None and self._backend is not None and not self._backend.has_answered(0)

    def finish(self) -> list[Path]:
        """Wait, write the files, and return the paths of all since the last call. Raises as `record_replays` does."""
        self._write_running()
        paths = self._paths
        self._paths = []
        return paths

    def _write_running(self) -> None:
        running = self._running
        if running is None:
            return
        self._running = None
        played = self._receive()
        running.check_specs(played.specs)  # The bare network has not done so.
        self._paths += write_replays(running.job, running.part.all_envs.sources, played)

    def _receive(self) -> PlayedEpisodes:
        assert self._backend is not None
        try:
            [(_, reply)] = self._backend.results([0])
            if isinstance(reply, Lost):
                raise RuntimeError(f"the worker that plays the episodes was lost: {reply.cause}")
        except BaseException:
            self.close()  # The next `start` gets a new worker.
            raise
        if isinstance(reply, Failure):
            raise reply.error
        played: PlayedEpisodes = reply
        return played

    def close(self) -> None:
        """End the worker. Episodes that `finish` has not written are lost."""
        backend = self._backend
        self._backend = None
        self._running = None
        if backend is not None:
            backend.close(_CLOSE_SECONDS)


def _can_play_in_background(plan: EpisodePlan, policy: Any) -> bool:
    # A worker has one thread, and another number might round differently.
    if not can_fork() or cores_per_rank() < 2 or torch.get_num_threads() > 1:
        return False
    if not isinstance(policy, BuiltInPolicy) or policy.acting_network() is None:
        return False
    device = resolve_device(None, policy)
    is_recurrent = bool(initial_state(policy, 1, device))
    if is_recurrent or device.type != "cpu" or plan.keeper is not None:
        return False
    first_part, *other_parts = parts_of(plan)
    has_checkpoint_opponent = bool(first_part.workers.preload)  # Self-play may remove that file at any time.
    return not other_parts and not has_checkpoint_opponent


class _PlayerHost:
    """The host in the worker. It keeps the process that forks the workers of its envs."""

    def __init__(self, context: WorkerContext) -> None:
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(keeping_workers())

    def play(self, pickled: bytes) -> PlayedEpisodes:
        return play_episodes(*pickle.loads(pickled))

    def close(self) -> None:
        self._stack.close()
