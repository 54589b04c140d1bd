"""What runs inside the fork server. `ForkServer` starts it at `main`.

The server runs none of the user's code, so it can always act. It reports how each worker ended, and when the caller
has gone it kills them all, however stuck they are.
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
import sys
from typing import NamedTuple

import psutil

from ...common.machine import end_children
from ...common.temporary import temporary_environ
from .serve import serve
from .shared_memory import Region
from .system import adopt_orphans, kill_family

# The offset and size of the worker's `Launch`, and whether to acknowledge. Three descriptors come with it.
FORK_REQUEST = struct.Struct("qq?")


class _NewWorker(NamedTuple):
    """What a forked process is to serve."""

    channel: socket.socket
    arena_descriptor: int
    launch: Region


def main(control_descriptor: int, caller_pid: int, preload: list[str]) -> None:
    """Never returns, neither in the server nor in the workers that it forks."""
    control = socket.socket(fileno=control_descriptor)
    _import_shared_modules(preload, control, caller_pid)
    adopt_orphans()

    worker = _Supervisor(control, caller_pid).run()
    if worker is None:
        end_children(psutil.Process())
        exit_code = 0
    else:
        exit_code = _run_worker(worker)

    sys.stdout.flush()
    sys.stderr.flush()
    # The interpreter's own exit would wait for any thread that the user's code has left running.
    os._exit(exit_code)


def _import_shared_modules(modules: list[str], control: socket.socket, caller_pid: int) -> None:
    """This takes seconds, so the process exits at once if the caller goes meanwhile."""

    def exit_if_abandoned(*_: object) -> None:
        poll = select.poll()
        poll.register(control, 0)  # A hang-up is reported without being asked for.
        if os.getppid() != caller_pid or poll.poll(0):
            os._exit(0)

    # A timer, since on macOS a process that has had a second thread cannot safely fork.
    signal.signal(signal.SIGALRM, exit_if_abandoned)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    gc.disable()
    with _mig_slice_hidden():
        for module in modules:
            importlib.import_module(module)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)

    # A garbage collection in a worker would write to every object, and so copy every page that it shares.
    gc.freeze()
    gc.enable()


def _mig_slice_hidden() -> contextlib.AbstractContextManager[None]:
    """Importing TorchRL counts the GPUs. To count a MIG slice torch starts the driver, which no fork could then use."""
    if not os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-"):
        return contextlib.nullcontext()
    # With these, torch answers that there is no GPU without asking the driver.
    return temporary_environ({"CUDA_VISIBLE_DEVICES": "", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"})


def _run_worker(worker: _NewWorker) -> int:
    """Return the exit code."""
    try:
        serve(worker.channel, worker.arena_descriptor, worker.launch)
    except SystemExit as stop:
        if stop.code is None:
            return 0
        return stop.code if isinstance(stop.code, int) else 1
    return 0


class _Supervisor:
    """The server's loop. It waits for fork requests, for requests to kill, and for workers to exit."""

    def __init__(self, control: socket.socket, caller_pid: int) -> None:
        self._control = control
        self._caller_pid = caller_pid
        self._lifelines: dict[int, socket.socket] = {}  # By the worker's pid.

        # Each signal writes to this pair of sockets, so that a worker's exit ends the wait in `poll`.
        self._wakeup, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)

        # The server ends only with the caller, which may still need its workers after a signal to every process.
        numbers = (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
        self._original_handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}

    def run(self) -> _NewWorker | None:
        """This returns in each new worker. In the server, it returns None once the caller has gone."""
        while os.getppid() == self._caller_pid:
            ready = self._wait()
            self._kill_unwanted_workers(ready)
            self._report_exited_workers()
            if self._control.fileno() not in ready:
                continue
            request, descriptors, _, _ = socket.recv_fds(self._control, FORK_REQUEST.size, 3)
            if not request:
                break
            worker = self._fork(request, *descriptors)
            if worker is not None:
                return worker

        signal.set_wakeup_fd(-1)
        for pid in list(self._lifelines):
            self._end_worker(pid)
        return None

    def _wait(self) -> set[int]:
        """Return the descriptors that can be read."""
        poll = select.poll()
        for connection in (self._control, self._wakeup, *self._lifelines.values()):
            poll.register(connection, select.POLLIN)
        ready = {descriptor for descriptor, _ in poll.poll(250)}
        if self._wakeup.fileno() in ready:
            self._wakeup.recv(4096)
        return ready

    def _kill_unwanted_workers(self, ready: set[int]) -> None:
        for pid, lifeline in list(self._lifelines.items()):
            if lifeline.fileno() in ready:
                self._end_worker(pid)

    def _report_exited_workers(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if pid == 0:
                return
            # Any other child is an orphan that an env had started.
            if pid in self._lifelines:
                self._end_worker(pid, status)

    def _end_worker(self, pid: int, status: int | None = None) -> None:
        """Kill what is left of a worker's processes, and tell the caller its exit code."""
        kill_family(pid)
        if status is None:
            _, status = os.waitpid(pid, 0)
        exit_code = os.waitstatus_to_exitcode(status)
        with self._lifelines.pop(pid) as lifeline, contextlib.suppress(OSError):
            lifeline.send(str(exit_code).encode())

    def _fork(self, request: bytes, channel: int, lifeline: int, arena: int) -> _NewWorker | None:
        """Return None in the server."""
        offset, size, acknowledge = FORK_REQUEST.unpack(request)
        if acknowledge:
            self._control.send(b".")

        pid = os.fork()
        if pid == 0:
            self._leave_the_server()
            os.close(lifeline)
            os.set_inheritable(channel, False)
            os.set_inheritable(arena, False)
            return _NewWorker(socket.socket(fileno=channel), arena, Region(offset, size))

        # The worker does this too, but it may have to be killed before it has run.
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        self._lifelines[pid] = socket.socket(fileno=lifeline)
        os.close(channel)
        os.close(arena)
        return None

    def _leave_the_server(self) -> None:
        """In a new worker, give up the server's process group, sockets and signal handlers."""
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for connection in (self._control, self._wakeup, self._wakeup_writer, *self._lifelines.values()):
            connection.close()
        for number, handler in self._original_handlers.items():
            signal.signal(number, handler)
