"""A worker process's life: take on the caller's surroundings, then answer its messages."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pickle
import signal
import socket
import sys
from dataclasses import dataclass
from typing import Any

from ...common.internals import run_exit_handlers
from .backend import WorkerContext, portable
from .channel import Channel
from .heartbeat import IGNORE_SIGTERM, PID, Heartbeat
from .shared_memory import Region
from .system import yield_on_waking


@dataclass(frozen=True)
class Launch:
    """Read from shared memory, so that the caller need not wait for a worker to take it."""

    path: list[str]
    argv: list[str]
    folder: str
    environ: dict[str, str]
    builder: bytes  # which can be unpickled only in those surroundings
    progress: Region
    spin: bool


def serve(connection: socket.socket, arena: int, where: Region) -> None:
    launch: Launch = pickle.loads(where.map(arena))
    sys.path[:], sys.argv[:] = launch.path, launch.argv
    importlib.invalidate_caches()
    os.chdir(launch.folder)
    os.environ.clear()
    os.environ.update(launch.environ)
    progress = Heartbeat(launch.progress.map(arena))
    progress.slots[PID] = os.getpid()
    _leave_signals_to_the_caller(progress)
    yield_on_waking()
    channel, hosted = Channel(connection), None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, *args = channel.receive() or ("step",)
            if method == "close":
                break
            try:
                hosted = hosted or pickle.loads(launch.builder)(WorkerContext(progress, arena))
                reply = getattr(hosted, method)(*args)
            except (Exception, KeyboardInterrupt) as error:
                reply = portable(error)
            try:
                channel.send(reply)
            except (pickle.PickleError, TypeError) as error:
                channel.send(portable(error))
            if launch.spin and method == "step":
                channel.spin()
    if hosted is not None:
        hosted.close()
    del hosted
    gc.collect()  # so that files which the user's code left open are flushed
    run_exit_handlers()


def _leave_signals_to_the_caller(progress: Heartbeat) -> None:
    """Schedulers signal every process, and a caller that handles the signal still needs its workers, to save."""

    def terminate(number: int, _: Any) -> None:
        if not progress.slots[IGNORE_SIGTERM] or os.getpid() != progress.slots[PID]:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    signal.signal(signal.SIGTERM, terminate)
    signal.signal(signal.SIGINT, lambda *_: None)  # not SIG_IGN, which the worker's own children would inherit
