"""The template: a process that imports what workers share, forks them, and outlives none of them.

Forking the caller would be unsafe after CUDA or threads, and spawning would import torch once for each
worker. The template runs no user code, so it can always act: it reports how a worker ended, and kills
them all, however stuck, when the caller has gone.

Each worker has a lifeline, a socket between the caller and the template. The caller shuts it to have
the worker killed, and the template writes the worker's exit code to it.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import psutil

from ...common.imports import python_command
from ...common.machine import can_fork, end_children
from . import system
from .shared_memory import Region
from .system import adopt_orphans, kill_family

_HANDLED = [getattr(signal, name) for name in ("SIGCHLD", "SIGINT", "SIGTERM") if hasattr(signal, name)]
_REQUEST = struct.Struct("qq?")  # the launch's region, and whether to acknowledge
ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"], "1"
)


class ForkServer:
    """The caller's handle. Collectors that are open together share one, and the last to close ends it."""

    _open: ClassVar[dict[Any, ForkServer]] = {}
    _kept: ClassVar[list[ForkServer] | None] = None

    @classmethod
    def acquire(cls, preload: tuple[str, ...], environ: Mapping[str, str]) -> ForkServer:
        key = (os.getpid(), preload, *sorted(environ.items()))
        if key not in cls._open or not cls._open[key].alive:
            cls._open[key] = cls(key, preload, environ)
        if cls._kept is not None and cls._open[key] not in cls._kept:
            cls._kept.append(cls._open[key])
            cls._open[key]._users += 1
        cls._open[key]._users += 1
        return cls._open[key]

    def __init__(self, key: Any, preload: tuple[str, ...], environ: Mapping[str, str]) -> None:
        self._key, self._users = key, 0
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                python_command(
                    f"from {__name__} import main; main(*argument)", [theirs.fileno(), os.getpid(), preload]
                ),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **ONE_THREAD, **environ},
                start_new_session=True,  # Ctrl-C is for the caller, which may want to save first
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def fork(self, arena: int, launch: Region) -> tuple[socket.socket, socket.socket]:
        """Ask for a worker, without waiting for it. Return its channel and its lifeline."""
        (channel, their_channel), (lifeline, their_lifeline) = socket.socketpair(), socket.socketpair()
        # If the template has died, the lifeline will say so.
        with their_channel, their_lifeline, contextlib.suppress(ConnectionError):
            descriptors = [their_channel.fileno(), their_lifeline.fileno(), arena]
            socket.send_fds(self._control, [_REQUEST.pack(*launch, system.ACKNOWLEDGE)], descriptors)
            if system.ACKNOWLEDGE:
                self._control.recv(1)
        return channel, lifeline

    def release(self) -> None:
        self._users -= 1
        if self._users:
            return
        if self._open.get(self._key) is self:
            del self._open[self._key]
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)  # a fork of the caller may hold a copy
        self._control.close()
        try:
            self._process.wait(1)
        except subprocess.TimeoutExpired:
            kill_family(self._process.pid)
            self._process.wait()


@contextlib.contextmanager
def keeping_fork_servers(preload: Sequence[str] | None) -> Iterator[None]:
    """Those that are used in this block stay until it ends. With `preload`, that one starts now."""
    outer, kept = ForkServer._kept, list[ForkServer]()
    ForkServer._kept = kept
    try:
        if preload is not None and can_fork():
            ForkServer.acquire(tuple(preload), {}).release()
        yield
    finally:
        ForkServer._kept = outer
        for template in kept:
            template.release()


def main(descriptor: int, caller: int, preload: list[str]) -> None:
    control = socket.socket(fileno=descriptor)
    # A timer and not a thread: on macOS, a process that has had a second thread cannot safely fork.
    signal.signal(signal.SIGALRM, lambda *_: _exit_if_abandoned(control, caller))
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    gc.disable()
    for module in preload:
        importlib.import_module(module)
    from .serve import serve

    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    gc.freeze()  # a collection would write to every object, and unshare its page
    gc.enable()
    adopt_orphans()
    code = 0
    if (work := _Supervisor(control, caller).run()) is None:
        end_children(psutil.Process())
    else:
        try:
            serve(*work)
        except SystemExit as stop:  # the interpreter's own exit would wait for threads that the user's code left
            code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _exit_if_abandoned(control: socket.socket, caller: int) -> None:
    poll = select.poll()
    poll.register(control, 0)  # a hang-up is always reported
    if os.getppid() != caller or poll.poll(0):
        os._exit(0)


class _Supervisor:
    def __init__(self, control: socket.socket, caller: int) -> None:
        self._control, self._caller = control, caller
        self._lifelines: dict[int, socket.socket] = {}  # by pid
        self._alarm, self._alarm_writer = socket.socketpair()

    def run(self) -> tuple[socket.socket, int, Region] | None:
        """Return None when the caller has gone; in a new worker, return what it is to serve."""
        self._alarm_writer.setblocking(False)
        signal.set_wakeup_fd(self._alarm_writer.fileno(), warn_on_full_buffer=False)
        # It ends with the caller, which may still need its workers after a signal to every process.
        handlers = {number: signal.signal(number, lambda *_: None) for number in _HANDLED}
        while os.getppid() == self._caller:
            poll = select.poll()
            for connection in (self._control, self._alarm, *self._lifelines.values()):
                poll.register(connection, select.POLLIN)
            ready = dict(poll.poll(250))
            if self._alarm.fileno() in ready:
                self._alarm.recv(4096)
            for pid, lifeline in list(self._lifelines.items()):
                if lifeline.fileno() in ready:
                    self._end(pid)
            with contextlib.suppress(ChildProcessError):
                while (status := os.waitpid(-1, os.WNOHANG))[0]:
                    if status[0] in self._lifelines:  # otherwise an orphan
                        self._end(*status)
            if self._control.fileno() in ready:
                request, descriptors, *_ = socket.recv_fds(self._control, _REQUEST.size, 3)
                if not request:
                    break
                offset, size, acknowledge = _REQUEST.unpack(request)
                if acknowledge:
                    self._control.send(b".")
                if (channel := self._fork(*descriptors)) is not None:
                    for number, handler in handlers.items():
                        signal.signal(number, handler)
                    return channel, descriptors[2], Region(offset, size)
        for pid in list(self._lifelines):
            self._end(pid)
        return None

    def _fork(self, channel: int, lifeline: int, arena: int) -> socket.socket | None:
        if pid := os.fork():
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)  # here too, in case it is to be killed before it has run
            self._lifelines[pid] = socket.socket(fileno=lifeline)
            os.close(channel)
            os.close(arena)
            return None
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        os.close(lifeline)
        for connection in (self._control, self._alarm, self._alarm_writer, *self._lifelines.values()):
            connection.close()
        for descriptor in (channel, arena):
            os.set_inheritable(descriptor, False)
        return socket.socket(fileno=channel)

    def _end(self, pid: int, status: int | None = None) -> None:
        kill_family(pid)
        if status is None:
            status = os.waitpid(pid, 0)[1]
        with self._lifelines.pop(pid) as lifeline, contextlib.suppress(OSError):
            lifeline.send(str(os.waitstatus_to_exitcode(status)).encode())
