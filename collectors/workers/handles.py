"""The caller's side of one worker, and waiting on several."""

from __future__ import annotations

import contextlib
import select
import socket
import time
from collections.abc import Iterable, Iterator
from typing import Any

from ...specs.errors import describe_exit, env_error
from ..groups.progress import CALL, ENV, PID, Call, Progress
from ..settings import Settings
from .channel import SPIN, Channel
from .host import Host
from .serve import Failure
from .system import kill_family

Message = tuple[Any, ...] | None  # a host's method and its arguments; None is an ordinary step


class LocalWorker:
    """A host in the caller's process. It works when its reply is asked for."""

    def __init__(self, settings: Settings) -> None:
        self.envs = range(settings.num_envs)
        self.host = Host(settings, self.envs, settings.num_envs, Progress())

    def send(self, message: Message) -> None:
        self._message = message

    def receive(self) -> Any:
        method, *args = self._message or ("step",)
        try:
            return getattr(self.host, method)(*args)
        except Exception as error:
            return Failure(error)

    def dismiss(self) -> None:
        self.host.close()

    def end(self, deadline: float) -> None:
        pass


class ProcessWorker:
    def __init__(
        self,
        settings: Settings,
        envs: range,
        progress: Progress,
        channel: socket.socket,
        lifeline: socket.socket,
    ) -> None:
        self.envs, self.channel, self.lifeline = envs, Channel(channel), lifeline
        self._settings, self._progress = settings, progress
        self._busy = False
        self._seen: list[int] = []
        self._since = 0.0
        channel.settimeout(min(settings.startup_timeout, 1e6))  # in case it stops in mid-message

    def send(self, message: Message) -> None:
        self._busy, self._seen = True, []
        try:  # noqa: SIM105 (this runs at every step)
            self.channel.send(message)
        except OSError:
            pass  # waiting for the reply will find out why

    def receive(self) -> Any:
        try:
            reply = self.channel.receive()
        except (EOFError, OSError):
            return self.death()
        self._busy = False
        return reply

    def death(self) -> Failure:
        code = self._exit_code(2.0)
        return self._failure("its process was lost" if code is None else describe_exit(code))

    def stall(self, now: float) -> Failure | None:
        """Time runs only while the caller waits, and starts again whenever the worker gets further."""
        if (seen := self._progress.slots.tolist()) != self._seen:
            self._seen, self._since = seen, now
        setting = Call(seen[CALL]).timeout
        if now - self._since <= (limit := getattr(self._settings, setting)):
            return None
        return self._failure(f"no answer after {limit:g} s. If it is only slow, raise {setting}.")

    def _failure(self, cause: str) -> Failure:
        slots = self._progress.slots
        index = self.envs[slots[ENV]]
        label = self._settings.sources[index].label
        return Failure(env_error(self._settings.first + index, label, Call(slots[CALL]).text, cause))

    def _exit_code(self, timeout: float) -> int | None:
        self.lifeline.settimeout(max(timeout, 1e-3))
        try:
            return int(self.lifeline.recv(16, socket.MSG_PEEK))
        except (OSError, ValueError):
            return None

    def dismiss(self) -> None:
        """An idle worker closes its envs; a busy one may be stuck, and is killed."""
        if not self._busy:
            self.send(("close",))
        else:
            with contextlib.suppress(OSError):
                self.lifeline.shutdown(socket.SHUT_WR)

    def end(self, deadline: float) -> None:
        """Wait for a dismissed worker until the deadline, and then kill it."""
        if self._progress.slots[PID] and self._exit_code(deadline - time.monotonic()) is None:
            with contextlib.suppress(OSError):
                self.lifeline.shutdown(socket.SHUT_WR)
            if self._exit_code(1.0) is None:  # the template is gone
                kill_family(self._progress.slots[PID])
        self.channel.socket.close()
        self.lifeline.close()


Worker = LocalWorker | ProcessWorker


def replies(workers: Iterable[Worker], spin: bool = False) -> Iterator[tuple[Worker, Any]]:
    """Yield each worker's reply as it comes. One that dies or hangs gives a `Failure`."""
    poll, waiting = select.poll() if hasattr(select, "poll") else None, {}
    for worker in workers:
        if isinstance(worker, LocalWorker):
            yield worker, worker.receive()
        else:
            assert poll is not None
            # The lifeline tells of a death even if a process that the env started holds the channel open.
            for descriptor in (worker.channel.descriptor, worker.lifeline.fileno()):
                waiting[descriptor] = worker
                poll.register(descriptor, select.POLLIN)
    spin_until = time.monotonic() + SPIN * spin
    while waiting and poll is not None:
        now = time.monotonic()
        ready = dict(poll.poll(0 if now < spin_until else 100))
        answers: dict[ProcessWorker, Any] = {}
        for worker in (waiting[descriptor] for descriptor in ready):
            if worker not in answers:
                answers[worker] = worker.receive() if worker.channel.descriptor in ready else worker.death()
        if not ready and now >= spin_until:
            answers = {w: stall for w in set(waiting.values()) if (stall := w.stall(time.monotonic()))}
        for worker, answer in answers.items():
            for descriptor in (worker.channel.descriptor, worker.lifeline.fileno()):
                del waiting[descriptor]
                poll.unregister(descriptor)
            yield worker, answer
