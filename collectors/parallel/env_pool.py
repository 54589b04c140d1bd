"""Opens the `Pool` of an `EnvWorkers`: it picks the back end, and has a worker's death name the env."""

from __future__ import annotations

import functools

from ...specs.errors import EnvError
from ..env_groups.phases import lost_worker_error
from ..env_groups.shard import EnvShard
from ..processes.backend import Backend, Lost
from ..processes.heartbeat import Heartbeat
from ..processes.in_process_backend import InProcessBackend
from ..processes.pool import Pool
from ..processes.process_backend import ProcessBackend
from .local_worker import LocalWorkerBackend
from .preloads import preload_for
from .worker_options import WorkerOptions


def open_pool(all_envs: EnvShard, shards: list[EnvShard], options: WorkerOptions, heartbeat: Heartbeat) -> Pool:
    """No worker is started yet. `heartbeat` serves envs that are in this process."""
    backend = _open_backend(all_envs, len(shards), options, heartbeat)
    # The pool is given no method of its holder. With that cycle, a dropped collector's workers would not end at once.
    return Pool(backend, options.max_restarts, functools.partial(_explain_loss, shards))


def _open_backend(all_envs: EnvShard, num_shards: int, options: WorkerOptions, heartbeat: Heartbeat) -> Backend:
    if options.open_backend is not None:
        return options.open_backend(all_envs, num_shards, options.timeouts)
    if options.num_workers == 0:
        return InProcessBackend(heartbeat)
    preload = preload_for(all_envs, options.preload)
    if not options.local_worker:
        return ProcessBackend(num_shards, options.timeouts, preload, all_envs.environ)
    processes = ProcessBackend(num_shards - 1, options.timeouts, preload, all_envs.environ)
    return LocalWorkerBackend(processes, num_shards - 1, all_envs.environ)


def _explain_loss(shards: list[EnvShard], worker_index: int, lost: Lost) -> EnvError:
    shard = shards[worker_index]
    row = 0 if lost.place is None else lost.place.item
    return lost_worker_error(shard.start_index + row, shard.sources[row].label, lost)
