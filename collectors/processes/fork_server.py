"""The caller's handle on the fork server: a process that imports what workers share, and then forks them.

Forking the caller would be unsafe after CUDA or threads, and spawning would import torch once for each worker.
What runs inside the server is in `supervisor.py`.
"""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
from collections.abc import Iterator, Mapping
from typing import ClassVar, NamedTuple

from ...common.imports import python_command
from ...common.machine import can_fork
from . import supervisor, system
from .shared_memory import Region

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def worker_environ(extra: Mapping[str, str]) -> dict[str, str]:
    """The caller's environment variables, with numerical libraries held to one thread, and then `extra`."""
    return {**os.environ, **dict.fromkeys(_THREAD_VARIABLES, "1"), **extra}


class WorkerSockets(NamedTuple):
    """The caller's ends of a new worker's two sockets.

    Attributes:
        channel: Carries requests to the worker, and its replies.
        lifeline: Leads to the server. The caller shuts it to have the worker killed, and the server writes the
            worker's exit code to it.
    """

    channel: socket.socket
    lifeline: socket.socket


class _ServerKey(NamedTuple):
    """Callers that agree in all of these can share a server."""

    caller_pid: int
    preload: tuple[str, ...]
    environ: frozenset[tuple[str, str]]


class ForkServer:
    """Get one from `acquire`. Collectors that are open together share it, and the last to `release` it ends it."""

    _running: ClassVar[dict[_ServerKey, ForkServer]] = {}
    _kept: ClassVar[list[ForkServer] | None] = None  # Those that the innermost `keeping` block holds.

    def __init__(self, key: _ServerKey) -> None:
        self._key = key
        self._users = 0
        self._control, server_end = socket.socketpair()
        with server_end:
            code = f"from {supervisor.__name__} import main; main(*argument)"
            self._process = subprocess.Popen(
                python_command(code, [server_end.fileno(), key.caller_pid, key.preload]),
                stdin=subprocess.DEVNULL,
                pass_fds=[server_end.fileno()],
                env=worker_environ(dict(key.environ)),
                start_new_session=True,  # Ctrl-C is for the caller, which may want to save first.
            )

    @classmethod
    def acquire(cls, preload: tuple[str, ...], environ: Mapping[str, str]) -> ForkServer:
        """Return a server that imports the `preload` modules with these variables set. It may still be importing."""
        key = _ServerKey(os.getpid(), preload, frozenset(environ.items()))
        server = cls._running.get(key)
        if server is None or not server.alive:
            server = cls(key)
            cls._running[key] = server
        if cls._kept is not None and server not in cls._kept:
            cls._kept.append(server)
            server.add_user()
        server.add_user()
        return server

    @classmethod
    @contextlib.contextmanager
    def keeping(cls, preload: tuple[str, ...] | None) -> Iterator[None]:
        """Servers that are acquired in this block stay until it ends. With `preload`, that server starts now."""
        kept: list[ForkServer] = []
        outer = cls._kept
        cls._kept = kept
        try:
            if preload is not None and can_fork():
                cls.acquire(preload, {}).release()
            yield
        finally:
            cls._kept = outer
            for server in kept:
                server.release()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def fork(self, arena_descriptor: int, launch: Region) -> WorkerSockets:
        """Ask for a worker, without waiting for it. It will read its `Launch` from that region of the arena."""
        channel, worker_channel = socket.socketpair()
        lifeline, server_lifeline = socket.socketpair()
        request = supervisor.FORK_REQUEST.pack(launch.offset, launch.size, system.ACKNOWLEDGE)
        descriptors = [worker_channel.fileno(), server_lifeline.fileno(), arena_descriptor]
        # If the server has died, the lifeline will say so.
        with worker_channel, server_lifeline, contextlib.suppress(ConnectionError):
            socket.send_fds(self._control, [request], descriptors)
            if system.ACKNOWLEDGE:
                self._control.recv(1)
        return WorkerSockets(channel, lifeline)

    def add_user(self) -> None:
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if self._users == 0:
            self._stop()

    def _stop(self) -> None:
        if self._running.get(self._key) is self:
            del self._running[self._key]
        # Closing would not be enough, since a fork of the caller may hold a copy of the socket.
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()
        try:
            self._process.wait(1)
        except subprocess.TimeoutExpired:
            system.kill_family(self._process.pid)
            self._process.wait()
