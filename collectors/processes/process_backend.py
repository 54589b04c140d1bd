"""Worker processes on this machine: the caller's side."""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import signal
import socket
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ...common.machine import can_fork, describe_exit, usable_cores
from ...common.pickling import dumps
from .backend import Builder, Lost, Message
from .channel import SPIN_SECONDS, Channel
from .fork_server import ForkServer, worker_environ
from .heartbeat import CALL, CANCEL, IGNORE_SIGTERM, PID, RUNNING, SIZE, Heartbeat, Timeouts
from .serve import Launch
from .shared_memory import Arena, Region
from .system import kill_family

_REST_TIME = 1.0  # for a worker to give up what it was doing


class ProcessBackend:
    """A `Backend` whose workers share the `preload` modules, and have the `environ` variables set."""

    def __init__(self, count: int, timeouts: Timeouts, preload: tuple[str, ...], environ: Mapping[str, str]) -> None:
        if not can_fork():
            raise ValueError(f"worker processes need Linux or macOS, not {sys.platform}. Use num_workers=0, or WSL.")
        self._timeouts, self._preload, self._environ = timeouts, preload, environ
        self._template = ForkServer.acquire(preload, environ)
        self._surroundings = list(sys.path), list(sys.argv), os.getcwd(), worker_environ(environ)
        # Whoever has a core to itself polls for a while before it blocks. With a worker for each core, the last takes
        # turns with the caller.
        self._spin, self._spinners = count < (cores := usable_cores()), cores - 1 if count <= cores else 0
        self._workers: dict[int, _Worker] = {}
        self._launches: dict[int, tuple[Builder, Region, Heartbeat]] = {}
        self._owner, self._look_at_signals = os.getpid(), 0.0
        self._memory = Arena()
        self.arena: Arena | None = self._memory

    def start(self, slot: int, builder: Builder) -> None:
        arena = self._memory
        if (old := self._workers.pop(slot, None)) is not None:
            old.dismiss()
            old.end(time.monotonic() + _REST_TIME / 2)
        if not self._template.alive:
            dead, self._template = self._template, ForkServer.acquire(self._preload, self._environ)
            dead.release()
        if slot not in self._launches or self._launches[slot][0] is not builder:
            launch = Launch(*self._surroundings, dumps(builder), arena.allocate(SIZE), slot < self._spinners)
            progress = Heartbeat(launch.progress.map(arena.descriptor))
            self._launches[slot] = builder, arena.store(pickle.dumps(launch)), progress
        _, where, progress = self._launches[slot]
        progress.slots[:] = Heartbeat().slots
        self._workers[slot] = _Worker(progress, self._timeouts, *self._template.fork(arena.descriptor, where))

    def submit(self, slot: int, message: Message) -> None:
        self._workers[slot].send(message)

    def results(self, slots: Collection[int], seconds: float = float("inf")) -> Iterator[tuple[int, Any]]:
        poll, waiting, began = select.poll(), {}, time.monotonic()
        for slot in slots:
            for descriptor in self._workers[slot].descriptors:
                waiting[descriptor] = slot
                poll.register(descriptor, select.POLLIN)
        if (now := began) > self._look_at_signals:
            self._look_at_signals, handled = now + 0.01, callable(signal.getsignal(signal.SIGTERM))
            for worker in self._workers.values():
                worker.progress.slots[IGNORE_SIGTERM] = handled
        spin_until = began + SPIN_SECONDS * self._spin
        while waiting and now - began < seconds:
            ready = dict(poll.poll(0 if now < spin_until else 100))
            now = time.monotonic()
            for slot in {waiting[each]: None for each in ready or (waiting if now > spin_until else ())}:
                worker = self._workers[slot]
                if ready:
                    reply = worker.receive() if worker.channel.descriptor in ready else worker.death()
                elif (reply := worker.stall(now)) is None:
                    continue
                for descriptor in worker.descriptors:
                    del waiting[descriptor]
                    poll.unregister(descriptor)
                yield slot, reply

    def cancel(self) -> list[int]:
        busy = [slot for slot, worker in self._workers.items() if worker.busy and not worker.in_mid_message]
        for slot in busy:
            self._workers[slot].progress.slots[CANCEL] = True
        for slot, _ in self.results(busy, _REST_TIME):
            self._workers[slot].progress.slots[CANCEL] = False
        return [slot for slot, worker in self._workers.items() if worker.busy]

    def close(self, seconds: float) -> None:
        if os.getpid() != self._owner:
            return  # in a fork of the caller
        deadline = time.monotonic() + seconds
        workers, self._workers, self._launches = self._workers, {}, {}
        try:
            for worker in workers.values():
                worker.dismiss()
            for worker in workers.values():
                worker.end(deadline)
        finally:
            self._template.release()
            self._memory.close()


class _Worker:
    def __init__(
        self, progress: Heartbeat, timeouts: Timeouts, channel: socket.socket, lifeline: socket.socket
    ) -> None:
        self.progress, self._timeouts, self.channel, self._lifeline = progress, timeouts, Channel(channel), lifeline
        # The lifeline tells of a death even if a process that the worker started holds the channel open.
        self.descriptors = self.channel.descriptor, lifeline.fileno()
        self.busy = self.in_mid_message = False
        self._seen: list[int] = []
        self._since = 0.0
        channel.settimeout(min(timeouts.startup_timeout, 1e6))  # in case it stops in mid-message

    def send(self, message: Message) -> None:
        self.busy = self.in_mid_message = True
        try:  # noqa: SIM105 (this runs at every step)
            self.channel.send(message)
        except OSError:
            pass  # waiting for the reply will find out why
        self.in_mid_message, self._seen = False, []

    def receive(self) -> Any:
        self.in_mid_message = True
        try:
            reply = self.channel.receive()
        except (EOFError, OSError):
            return self.death()
        self.busy = self.in_mid_message = False
        return reply

    def death(self) -> Lost:
        code = self._exit_code(2.0)
        return Lost("its process was lost" if code is None else describe_exit(code), self.progress.place, died=True)

    def stall(self, now: float) -> Lost | None:
        """Time runs only while the caller waits, and starts again whenever the worker gets further."""
        if (seen := self.progress.slots.tolist()) != self._seen:
            self._seen, self._since = seen, now
        setting = "startup_timeout" if seen[CALL] < RUNNING else "step_timeout"
        if now - self._since <= (limit := getattr(self._timeouts, setting)):
            return None
        cause = f"no answer after {limit:g} s. If it is only slow, raise {setting}."
        return Lost(cause, self.progress.place, died=False)

    def _exit_code(self, timeout: float) -> int | None:
        self._lifeline.settimeout(max(timeout, 1e-3))
        try:
            return int(self._lifeline.recv(16, socket.MSG_PEEK))
        except (OSError, ValueError):
            return None

    def _have_killed(self) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def dismiss(self) -> None:
        """An idle worker closes its object; a busy one may be stuck, and is killed."""
        if self.busy:
            self._have_killed()
        else:
            self.send(("close",))

    def end(self, deadline: float) -> None:
        """Wait for a dismissed worker until the deadline, and then kill it."""
        if self.progress.slots[PID] and self._exit_code(deadline - time.monotonic()) is None:
            self._have_killed()
            if self._exit_code(1.0) is None:  # the template is gone
                kill_family(self.progress.slots[PID])
        self.channel.close()
        self._lifeline.close()
