"""A worker's life: take on the caller's context, then run the host's methods as they are asked for."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import os
import pickle
import socket
import sys
import traceback
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle

from ...specs.errors import EnvError, env_error
from ...specs.source import EnvSource
from ..groups.progress import PID, SIZE, Progress
from ..settings import Settings
from .channel import Channel
from .host import Host
from .memory import Region
from .system import yield_on_waking


@dataclass(frozen=True)
class Orders:
    """Read from shared memory, so that the caller need not wait for a worker to take them."""

    path: list[str]
    argv: list[str]
    folder: str
    environ: dict[str, str]
    settings: Settings  # without the sources, which can be unpickled only in the caller's context
    packed: list[tuple[str, Region]]  # each env's label and source
    envs: range
    board: Region  # every worker's progress
    slot: int
    spin: bool


@dataclass(frozen=True)
class Failure:
    error: BaseException
    fatal: bool = True  # whether it has ended a Ray actor's engine


def serve(connection: socket.socket, arena: int, where: Region) -> None:
    orders: Orders = pickle.loads(where.map(arena))
    sys.path[:], sys.argv[:] = orders.path, orders.argv
    importlib.invalidate_caches()
    os.chdir(orders.folder)
    os.environ.clear()
    os.environ.update(orders.environ)
    progress = Progress(memoryview(orders.board.map(arena))[orders.slot * SIZE :][:SIZE])
    progress.slots[PID] = os.getpid()
    yield_on_waking()
    channel, host = Channel(connection), None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            message = channel.receive()
            method, *args = message or ("step",)
            if method == "close":
                break
            try:
                host = host or _host(orders, arena, progress)
                reply = getattr(host, method)(*args)
            except Exception as error:
                reply = Failure(portable(error))
            try:
                channel.send(reply)
            except (pickle.PickleError, TypeError) as error:
                channel.send(Failure(portable(error)))
            if orders.spin and method == "step":
                channel.spin()
    if host is not None:
        host.close()
    del host
    gc.collect()  # so that files which the envs left open are flushed
    atexit._run_exitfuncs()


def _host(orders: Orders, arena: int, progress: Progress) -> Host:
    sources: dict[Region, EnvSource] = {}
    for index in orders.envs:
        label, region = orders.packed[index]
        if region not in sources:
            try:
                sources[region] = EnvSource.unpack(bytes(region.map(arena)))
            except Exception as error:
                raise env_error(orders.settings.first + index, label, "constructor", error) from None
    own = tuple(sources[orders.packed[index][1]] for index in orders.envs)
    return Host(replace(orders.settings, sources=own), orders.envs, len(orders.packed), progress, arena)


def portable(error: Exception) -> Any:
    """The error itself if it survives pickling, with its traceback as a note."""
    if isinstance(error, EnvError):
        return error
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In a worker:\n{trace}")
    return error
