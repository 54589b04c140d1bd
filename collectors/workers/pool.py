"""A set of workers: starting them, asking them things, and replacing those that fail."""

from __future__ import annotations

import os
import pickle
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...specs import EnvSpecs, SpecMismatchError
from ...specs.errors import EnvError
from ..groups.group import Description
from ..groups.progress import SIZE, Progress
from ..layout import Arrays, Ended, Layout, allocate, numeric
from ..settings import Settings, split
from .handles import LocalWorker, Message, ProcessWorker, Worker, replies
from .host import Seeding
from .memory import Arena, Region, as_bytes, carve
from .serve import Failure, Orders
from .system import usable_cores
from .template import ONE_THREAD, Template

CLOSE_TIME = 10.0  # for envs to close, which may mean writing a video
HASTY_CLOSE_TIME = 0.5  # after an error, on Ctrl-C, or at exit


@dataclass(frozen=True)
class Replaced:
    """In place of a reply: the worker failed, and another stands ready with new episodes."""

    error: EnvError


class _Processes:
    """What must be cleaned up, apart from the pool so that a finalizer can hold it."""

    def __init__(self, settings: Settings) -> None:
        self.workers: dict[int, Worker] = {}
        self.arena = Arena() if settings.num_workers else None
        self.template: Template | None = None
        self._owner = os.getpid()

    def close(self, seconds: float) -> None:
        if os.getpid() != self._owner:
            return  # in a fork of the caller
        deadline = time.monotonic() + seconds
        workers, self.workers = self.workers, {}
        try:
            for worker in workers.values():
                worker.dismiss()
            for worker in workers.values():
                worker.end(deadline)
        finally:
            if self.template is not None:
                self.template.release()
            if self.arena is not None:
                self.arena.close()


class Pool:
    """Workers are known by their slots, which outlast them. Construction does not wait for any."""

    def __init__(self, settings: Settings, attrs: Sequence[Mapping[str, Any]] = (), epoch: int = 0) -> None:
        self.settings, self.first = settings, settings.first
        self.shares = split(settings.num_envs, settings.num_workers or 1)
        self.seed, self.restarts = settings.seed, 0
        self.epochs = [epoch] * len(self.shares)
        self.attrs = [dict(own) for own in attrs or [{}] * settings.num_envs]  # by `set_env_attr`, for replacements
        self._identities = [0] * len(self.shares)
        self.ragged = self._shielded = False
        self.layout: Layout
        self.arrays: Arrays
        self._shared: Region | Arrays | None = None
        self._spin = settings.num_workers < usable_cores()
        self._processes = _Processes(settings)
        self._finalizer = weakref.finalize(self, self._processes.close, HASTY_CLOSE_TIME)
        try:
            if settings.num_workers:
                self._write_orders()
            for slot in range(len(self.shares)):
                self._launch(slot)
        except BaseException:
            self.close(hasty=True)
            raise

    @property
    def arena(self) -> Arena:
        assert self._processes.arena is not None
        return self._processes.arena

    def _write_orders(self) -> None:
        settings, arena = self.settings, self.arena
        # The template first, since its imports take longest.
        self._processes.template = Template.acquire(settings.preload, settings.environ)
        regions = {id(source): source for source in settings.sources}
        stored = {key: arena.store(source.pack()) for key, source in regions.items()}
        packed = [(source.label, stored[id(source)]) for source in settings.sources]
        board = arena.allocate(SIZE * len(self.shares))
        self._board = as_bytes(board.map(arena.descriptor)).reshape(-1, SIZE)
        context = list(sys.path), list(sys.argv), os.getcwd(), {**os.environ, **ONE_THREAD, **settings.environ}
        bare = replace(settings, sources=())
        self._orders = [
            arena.store(pickle.dumps(Orders(*context, bare, packed, envs, board, slot, self._spin)))
            for slot, envs in enumerate(self.shares)
        ]

    def _launch(self, slot: int) -> None:
        processes = self._processes
        self._identities[slot] = max(self._identities) + 1
        if (template := processes.template) is None:
            processes.workers[slot] = LocalWorker(self.settings)
        else:
            if not template.alive:
                processes.template = Template.acquire(self.settings.preload, self.settings.environ)
                template.release()
                template = processes.template
            self._board[slot] = 0
            sockets = template.fork(self.arena.descriptor, self._orders[slot])
            processes.workers[slot] = ProcessWorker(
                self.settings, self.shares[slot], Progress(self._board[slot]), *sockets
            )
        processes.workers[slot].send(("start", self.seeding(slot)))

    def identity(self, slot: int) -> int:
        """A number that the slot's next worker will not have."""
        return self._identities[slot]

    def seeding(self, slot: int) -> Seeding:
        return Seeding(self.seed, self.epochs[slot], [self.attrs[index] for index in self.shares[slot]])

    def describe(self) -> list[Description]:
        """Wait until the envs are built, and return a description of each."""
        found: dict[int, list[Description]] = {}
        while waiting := [slot for slot in range(len(self.shares)) if slot not in found]:
            for slot, reply in self._gather(waiting).items():
                if isinstance(reply, Failure):
                    self._relaunch(slot)
                else:
                    found[slot], self.ragged = reply
        return [description for slot in sorted(found) for description in found[slot]]

    def bind(self, layout: Layout) -> None:
        """Give the envs their arrays. Unless workers run the policy, `arrays` shows all of them."""
        settings, self.layout = self.settings, layout
        self._texts = [key for key in layout.step if key not in numeric(layout.step)]
        self._text_actions = [leaf.key for leaf in layout.action if leaf.kind == "text"]
        if not settings.num_workers:
            self.arrays = self._shared = allocate(layout.step, settings.num_envs)
        elif not settings.in_workers:
            self._shared = self.arena.allocate_arrays(numeric(layout.step), settings.num_envs)
            self.arrays = allocate({key: layout.step[key] for key in self._texts}, settings.num_envs)
            memory = as_bytes(self._shared.map(self.arena.descriptor))
            self.arrays |= carve(memory, numeric(layout.step), settings.num_envs)
        self.exchange(dict.fromkeys(range(len(self.shares)), ("bind", layout, self._shared)))
        self.fetch_texts()

    def shield(self) -> None:
        """Make workers ignore SIGTERM and SIGINT. Schedulers signal every process, and the caller is to save first."""
        self._shielded = bool(self.settings.num_workers)
        if self._shielded:
            self.ask(lambda _: ("shield",))

    def fetch_texts(self, slots: Iterable[int] | None = None) -> None:
        if self._texts and isinstance(self._shared, Region):
            for slot, texts in self.ask(lambda _: ("texts",), slots).items():
                self._write_texts(slot, texts)

    def _write_texts(self, slot: int, texts: Arrays) -> None:
        for key, values in texts.items():
            self.arrays[key][self.rows(slot)] = values

    def rows(self, slot: int) -> slice:
        return slice(self.shares[slot].start, self.shares[slot].stop)

    def step(self, only: Sequence[int] | None = None) -> tuple[list[Ended], list[int]]:
        """Step the envs, or `only` those of some workers. Also return those that were replaced instead."""
        slots = [slot for slot, envs in enumerate(self.shares) if only is None or envs.start in only]
        messages: dict[int, Message] = dict.fromkeys(slots)
        if self._text_actions:
            messages = {s: ("step", {k: self.arrays[k][self.rows(s)] for k in self._text_actions}) for s in slots}
        ended: list[Ended] = []
        lost: list[int] = []
        for slot, reply in self.exchange(messages, self._spin).items():
            if isinstance(reply, Replaced):
                lost += self.shares[slot]
            elif reply is not None:
                ended += reply[0]
                self._write_texts(slot, reply[1])
        return ended, lost

    def ask(self, message: Callable[[int], Message], slots: Iterable[int] | None = None) -> dict[int, Any]:
        """Return each slot's reply, asking a replacement if its worker fails."""
        answers: dict[int, Any] = {}
        wanted = list(range(len(self.shares)) if slots is None else slots)
        while waiting := [slot for slot in wanted if slot not in answers]:
            got = self.exchange({slot: message(slot) for slot in waiting})
            answers |= {slot: reply for slot, reply in got.items() if not isinstance(reply, Replaced)}
        return {slot: answers[slot] for slot in wanted}

    def exchange(self, messages: Mapping[int, Message], spin: bool = False) -> dict[int, Any]:
        """Send each slot its message. Return its reply or `Replaced`; raise past `max_restarts`."""
        workers = self._processes.workers
        for slot, message in messages.items():
            workers[slot].send(message)
        answers = self._gather(messages, spin)
        for slot, answer in answers.items():
            if isinstance(answer, Failure):
                answers[slot] = self._replace(slot, answer)
        return answers

    def _gather(self, slots: Iterable[int], spin: bool = False) -> dict[int, Any]:
        workers = self._processes.workers
        slot_of = {workers[slot]: slot for slot in slots}
        answers: dict[int, Any] = dict.fromkeys(slot_of.values())  # in order, whichever answers first
        mistake = None
        try:
            for worker, answer in replies(slot_of, spin):
                answers[slot_of[worker]] = answer
                if isinstance(answer, Failure):
                    if isinstance(answer.error, EnvError):
                        self.restarts = count_failure(answer.error, self.restarts, self.settings.max_restarts)
                    else:
                        mistake = mistake or answer.error
        except BaseException:
            # Some replies are still on their way, and would be taken for answers to later questions.
            self.close(hasty=True)
            raise
        if mistake is not None:
            if any(isinstance(a, Failure) and isinstance(a.error, EnvError) for a in answers.values()):
                self.close(hasty=True)
            raise mistake
        return answers

    def _relaunch(self, slot: int) -> None:
        old = self._processes.workers.pop(slot)
        old.dismiss()
        old.end(time.monotonic() + HASTY_CLOSE_TIME)
        self.epochs[slot] += 1
        self._launch(slot)

    def _replace(self, slot: int, failure: Failure) -> Replaced:
        assert isinstance(failure.error, EnvError)
        reply: Any = failure
        while isinstance(reply, Failure):
            self._relaunch(slot)
            reply = self._gather([slot])[slot]
            if not isinstance(reply, Failure):
                check_agreement(self.layout.specs, "the other envs", reply[0], self.first + self.shares[slot].start)
                self._processes.workers[slot].send(("bind", self.layout, self._shared))
                reply = self._gather([slot])[slot]
        self.fetch_texts([slot])
        if self._shielded:
            self.ask(lambda _: ("shield",), [slot])
        return Replaced(failure.error)

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    def close(self, hasty: bool = False) -> None:
        if self._finalizer.detach():
            self._board = np.empty((0, SIZE), np.uint8)
            self.arrays = {}
            self._processes.close(HASTY_CLOSE_TIME if hasty else CLOSE_TIME)


def count_failure(error: EnvError, restarts: int, limit: int) -> int:
    """Raise the error, or warn of it and return the new number of restarts."""
    if restarts >= limit:
        vars(error).pop("piece", None)
        if restarts:
            error.args = (f"{error}\nThat is one failure more than max_restarts={limit}.",)
        raise error
    message = f"replacing a worker (restart {restarts + 1} of {limit}), whose envs begin new episodes"
    warnings.warn(f"{message}. The cause: {error}", RuntimeWarning, stacklevel=2)
    return restarts + 1


def check_agreement(specs: EnvSpecs, whose: str, descriptions: Sequence[Description], first: int) -> None:
    agreed = {id(specs)}
    for index, description in enumerate(descriptions, first):
        if id(description.specs) not in agreed and description.specs != specs:
            raise SpecMismatchError(
                f"the specs of env {index} differ from those of {whose}, and all envs in a batch need the "
                f"same:\n{description.specs._differences(specs)}"
            )
        agreed.add(id(description.specs))
