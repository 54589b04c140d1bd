"""The caller's handle on one worker process. `ProcessBackend` has one for each worker."""

from __future__ import annotations

import contextlib
import select
import socket
import time
from typing import Any

from ...common.machine import describe_exit
from .backend import CLOSE, STEP, Lost, Request
from .channel import Channel
from .fork_server import WorkerSockets
from .heartbeat import FIRST_RUNNING_PHASE, Heartbeat, Timeouts
from .system import kill_family

_LONGEST_SOCKET_TIMEOUT = 1e6  # A socket refuses infinity.


class WorkerProcess:
    """Sends requests to a worker, and notices when it has answered, died or stalled.

    Attributes:
        busy: It has a request that it has not answered.
        in_mid_message: The caller was interrupted in sending or receiving, so the channel is of no more use.
    """

    def __init__(self, sockets: WorkerSockets, heartbeat: Heartbeat, timeouts: Timeouts) -> None:
        # A worker may also stop in the middle of a message.
        sockets.channel.settimeout(min(timeouts.startup_timeout, _LONGEST_SOCKET_TIMEOUT))
        self._channel = Channel(sockets.channel)
        self._lifeline = sockets.lifeline
        self._heartbeat = heartbeat
        self._timeouts = timeouts
        # The lifeline is watched too, since a process that the worker has started may hold the channel open after the
        # worker's death.
        self._poll = select.poll()
        self._poll.register(self._channel.descriptor, select.POLLIN)
        self._poll.register(self._lifeline, select.POLLIN)
        self._has_message = False
        self.busy = False
        self.in_mid_message = False
        self._last_heartbeat: bytes | None = None
        self._last_progress_time = 0.0

    def send(self, request: Request[Any]) -> None:
        if self.busy:
            raise RuntimeError("these envs are in the middle of a step, and can be asked nothing else until it ends")
        self.in_mid_message = True
        self.busy = True
        try:  # noqa: SIM105 (this runs at every step)
            self._channel.send(None if request is STEP else tuple(request))
        except OSError:
            pass  # Waiting for the reply will find out why.
        self.in_mid_message = False
        self._last_heartbeat = None

    def wait(self, seconds: float, spin: bool) -> bool:
        """Return whether it has answered or died in that time. With `spin`, poll for a moment before blocking."""
        if spin:
            self._channel.spin()
        ready = dict(self._poll.poll(1000 * seconds))
        self._has_message = self._channel.descriptor in ready
        return bool(ready)

    def receive(self) -> Any:
        """Once `wait` has returned True, return its reply, or `Lost` if it has died."""
        if not self._has_message:
            return self._death()
        self.in_mid_message = True
        try:
            reply = self._channel.receive()
        except (EOFError, OSError):
            return self._death()
        self.busy = False
        self.in_mid_message = False
        return reply

    def _death(self) -> Lost:
        exit_code = self._wait_for_exit(2.0)
        cause = "its process was lost" if exit_code is None else describe_exit(exit_code)
        return Lost(cause, self._heartbeat.place, died=True)

    def check_for_stall(self) -> Lost | None:
        """The clock runs only while the caller waits, and starts again whenever the heartbeat has changed."""
        now = time.monotonic()
        heartbeat = bytes(self._heartbeat)
        if heartbeat != self._last_heartbeat:
            self._last_heartbeat = heartbeat
            self._last_progress_time = now
        setting = "startup_timeout" if self._heartbeat.phase < FIRST_RUNNING_PHASE else "step_timeout"
        limit = getattr(self._timeouts, setting)
        if now - self._last_progress_time <= limit:
            return None
        cause = f"no answer after {limit:g} s. If it is only slow, raise {setting}."
        return Lost(cause, self._heartbeat.place, died=False)

    def set_cancelled(self, cancelled: bool) -> None:
        self._heartbeat.cancel = cancelled

    def set_ignores_sigterm(self, ignores: bool) -> None:
        self._heartbeat.ignore_sigterm = ignores

    def dismiss(self) -> None:
        """An idle worker is asked to close its host. A busy one may be stuck, and is killed."""
        if self.busy:
            self._ask_server_to_kill()
        else:
            self.send(CLOSE)

    def end(self, deadline: float) -> None:
        """Wait for a dismissed worker until the deadline, and then kill it."""
        has_started = self._heartbeat.pid != 0
        if has_started and self._wait_for_exit(deadline - time.monotonic()) is None:
            self._ask_server_to_kill()
            if self._wait_for_exit(1.0) is None:  # The fork server itself has gone.
                kill_family(self._heartbeat.pid)
        self._channel.close()
        self._lifeline.close()

    def _ask_server_to_kill(self) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def _wait_for_exit(self, seconds: float) -> int | None:
        """Return the exit code, if the fork server reports one in time. It stays there to be read again."""
        try:
            self._lifeline.settimeout(max(seconds, 1e-3))
            return int(self._lifeline.recv(16, socket.MSG_PEEK))
        except (OSError, ValueError):
            return None
