"""Envs in any number of workers, as one set of flat arrays that a step reads and writes."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Mapping
from typing import Any

from gymnasium.vector import AutoresetMode

from ...common.global_rng import RngScope
from ...specs import SpecRegistry
from ..batches.joining import join_envs
from ..batches.layout import AUTORESET, WITH_INFOS, Arrays, Layout, allocate, numeric_fields
from ..env_groups.attributes import EnvCommand
from ..env_groups.env_worker import EnvWorker
from ..env_groups.group import MODES, SAME_STEP, Call, Ended
from ..env_groups.infos import batch_infos
from ..env_groups.shard import EnvShard, Seeding
from ..processes.backend import Builder, Failure, InProcessBackend, Message
from ..processes.heartbeat import CANCEL, ROUND
from ..processes.shared_memory import Region, view_arrays
from .env_workers import EnvWorkers, Saved
from .journal import Journal, outcome_keys
from .worker_options import WorkerOptions


class SharedEnvs(EnvWorkers):
    """Write the actions to `arrays`, call `step`, and read the results there. `kind` is a class of group."""

    arrays: Arrays

    def __init__(
        self,
        share: EnvShard,
        workers: WorkerOptions,
        seeding: Seeding,
        registry: SpecRegistry | None = None,
        reset: bool = True,
        kind: Any = None,
    ) -> None:
        self._kind, self._journals = kind, dict[int, Journal]()
        self._surroundings = _Surroundings({} if workers.number else share.environ)
        self.use_streams(RngScope(seeding.global_seed(share)) if reset else None)
        self.infos: dict[str, Any] = {}  # gathered by `step` and `reset`, in gymnasium's form
        self._ended: list[Ended] = []
        self._picked: dict[int, Arrays] = {}
        super().__init__(share, workers, seeding, registry, reset)

    def use_streams(self, streams: RngScope | None) -> None:
        """The global generators of what runs in this process; with None, the user's own."""
        self._surroundings.streams = streams

    def running(self) -> _Surroundings:
        return self._surroundings

    def seeding(self, slot: int) -> Seeding:
        return super().seeding(slot)._replace(own_globals=bool(self.workers.number or self._surroundings.streams))

    def _builder(self, share: EnvShard) -> Builder:
        return functools.partial(EnvWorker, share, self.share.rows(share), len(self.share), self._kind)

    def _launch(self, slot: int, seeding: Seeding) -> None:
        journal = self._journals[slot] = Journal(len(self.shares[slot]))
        for index, attrs in enumerate(seeding.attrs):
            for name, value in attrs.items():
                journal.note(index, EnvCommand(name, (value,)))
        super()._launch(slot, seeding)

    def bind(self, layout: Layout) -> None:
        self._shared: Region | Arrays
        fields, size = numeric_fields(layout.step), len(self.share)
        self.arrays = self._shared = allocate(layout.step, size)
        self._text_actions = []
        if (arena := self.pool.backend.arena) is not None:
            self._shared = arena.allocate_arrays(fields, size)
            self.arrays |= view_arrays(self._shared.map_bytes(arena.descriptor), fields, size)
            self._text_actions = [leaf.key for leaf in layout.action if leaf.kind == "text"]
        self._actions = [{leaf.key: self.arrays[leaf.key][self.rows(s)] for leaf in layout.action} for s in self.slots]
        # A worker that dies may have written over some of these.
        self.before = {key: self.arrays[key].copy() for key in outcome_keys(layout) if self.workers.max_restarts}
        self._mode, self._stepping = (SAME_STEP, False), dict[int, Any]()
        super().bind(layout)

    def _binding(self, slot: int) -> Message:
        self._journals[slot].fit(self.layout)
        return "bind", self.layout, self._shared

    @property
    def local_group(self) -> Any:
        assert isinstance(self.pool.backend, InProcessBackend)
        return self.pool.backend.objects[0].group

    def _received(self, slot: int, report: Any) -> None:
        if report is None:
            return
        ended, begun, arrays, infos = report
        self._ended += ended
        for index, *start in begun:
            self._journals[slot].begin(index, tuple(start))
        if arrays:
            self._picked[slot] = {key: value for key, value in arrays.items() if key not in self.arrays}
            for key in arrays.keys() & self.arrays.keys():
                self.arrays[key][self.rows(slot)] = arrays[key]
        if infos:
            batch_infos(self.infos, infos, len(self.share))

    def picked(self, slots: Collection[int]) -> Arrays:
        """The last step's `info_keys`."""
        return join_envs([self._picked[slot] for slot in slots])

    def set_mode(self, autoreset: AutoresetMode, with_infos: bool = False) -> None:
        """How steps go from now on. An env that cannot reset in the same step spends its next on that."""
        if (autoreset, with_infos) != self._mode:
            self._mode = autoreset, with_infos
            self.arrays[AUTORESET][:], self.arrays[WITH_INFOS][:] = MODES.index(autoreset), with_infos

    def step(self, slots: Collection[int] | None = None) -> tuple[list[Ended], list[int]]:
        """Step the envs of these workers, by default all. Return the episodes that ended, and any lost envs.

        A lost env's worker was replaced, and it began a new episode. That worker's envs have yet to step.
        """
        if isinstance(backend := self.pool.backend, InProcessBackend) and not self.before:
            return self._step_here(backend), []
        self.submit(self.slots if slots is None else slots)
        return self.finish(self.slots if slots is None else slots)

    def _step_here(self, backend: InProcessBackend) -> list[Ended]:
        """As `submit` and `finish`, with none of their cost. This is the loop of a worker that runs the policy."""
        try:
            report = backend.objects[0].step()
        except Exception:
            self.close(abort=True)
            raise
        backend.progress.begin(Call.POLICY)
        backend.progress.slots[ROUND] += 1
        if backend.progress.slots[CANCEL]:
            raise KeyboardInterrupt
        self._journals[0].record(self._actions[0])
        if report is None:
            return []
        self._received(0, report)
        ended, self._ended = self._ended, []
        return ended

    def submit(self, slots: Collection[int], unshared: Arrays | None = None) -> None:
        """`unshared` are actions in dtypes that `arrays` could not hold exactly."""
        if self._text_actions:
            unshared = {key: self.arrays[key] for key in self._text_actions} | (unshared or {})
        for slot in slots:
            rows = self.rows(slot) if unshared or self.before else None
            for key, array in self.before.items():
                array[rows] = self.arrays[key][rows]
            own = self._stepping[slot] = unshared and {key: value[rows] for key, value in unshared.items()}
            self.pool.backend.submit(slot, ("step", own) if own else None)

    def finish(self, slots: Collection[int]) -> tuple[list[Ended], list[int]]:
        lost: list[int] = []
        while slots:
            replies, slots = self._results(slots), []
            for slot, reply in replies.items():
                if type(reply) is not Failure:
                    self._journals[slot].record(self._actions[slot] | (self._stepping.pop(slot) or {}))
                    self._received(slot, reply)
                elif more := self.revive(slot, reply.error):
                    lost += more
                    del self._stepping[slot]
                else:
                    self.pool.submit({slot: ("step", self._stepping[slot])})
                    slots.append(slot)
        if not lost:
            self.pool.retrying.clear()
        ended, self._ended = self._ended, []
        return ended, lost

    def _settle(self) -> None:
        self._ended, self._stepping = [], {}
        super()._settle()

    def slots_of(self, envs: Collection[int]) -> list[int]:
        return [slot for slot, share in enumerate(self.shares) if any(index in share.indices for index in envs)]

    def reset(self, seeds: Mapping[int, int | None], options: Any = None, seed_workers: bool = False) -> None:
        """Reset some envs. With `seed_workers`, the workers' global generators follow from `self.seed`."""
        self.wait()

        def message(slot: int) -> Message:
            own = {index: seeds[index] for index in self.shares[slot].indices if index in seeds}
            return "reset", own, options, self.seeding(slot) if seed_workers else None

        for slot, reply in self.ask(message, self.slots_of(seeds)).items():
            self._received(slot, reply)
        if not self.bound:
            with self._closing_on_error():
                self._describe_again()
            self.wait()

    def reseed(self, seeding: Seeding) -> None:
        self.use_streams(RngScope(seeding.global_seed(self.share)))
        super().reseed(seeding)

    def _note(self, index: int, operation: EnvCommand) -> None:
        super()._note(index, operation)
        if operation.name != "render":
            (slot,) = self.slots_of([index])
            self._journals[slot].note(index - self.shares[slot].first, operation)

    def _entries(self, slot: int, arrays: Arrays) -> list[dict[str, Any]]:
        rows = self.rows(slot)
        own = {key: arrays[key][rows] for key in outcome_keys(self.layout)}
        return self._with_attrs(slot, self._journals[slot].entries(self.layout, own))

    def _last_known(self, slot: int) -> Saved:
        return {"envs": self._entries(slot, self.before if slot in self._stepping else self.arrays), "streams": []}

    def _streams(self, of_workers: list[Any]) -> list[dict[str, Any]]:
        streams = self._surroundings.streams
        return [{**self._arrangement(), "here": streams and streams.state(), "workers": of_workers}]

    def _arrangement(self) -> dict[str, Any]:
        return {"first": self.share.first, "sizes": list(map(len, self.shares))}

    def save(self) -> Saved:
        self.wait(reset=True)
        replies = self.ask(lambda _: ("generators",)).values()
        entries = [entry for slot in self.slots for entry in self._entries(slot, self.arrays)]
        for entry, generators in zip(entries, (each for reply, _ in replies for each in reply), strict=True):
            entry.get("outcome", {})["random generator"] = generators
        return {"envs": entries, "streams": self._streams([streams for _, streams in replies if self.workers.number])}

    def changes(self) -> tuple[list[Any], Saved]:
        """What a caller in another process needs, to restore these envs should this one die."""
        arrays = {key: self.arrays[key] for key in outcome_keys(self.layout)}
        journals = [
            (share.first, len(share), self._journals[s].changes(), {k: a[self.rows(s)] for k, a in arrays.items()})
            for s, share in enumerate(self.shares)
        ]
        replies = self.ask(lambda _: ("generators",)).values() if self.workers.number else ()
        return journals, {"streams": self._streams([streams for _, streams in replies])}

    def _own_streams(self, saved: Saved) -> Any:
        return next((streams for streams in saved["streams"] if self._arrangement().items() <= streams.items()), None)

    def _restoring(self, slot: int, saved: Saved, seeding: Seeding) -> Message:
        streams = self._own_streams(saved)
        return "restore", saved["envs"], streams["workers"][slot] if streams and streams["workers"] else None, seeding

    def _restored(self, slot: int, saved: Saved, reply: Any) -> tuple[dict[int, str], bool]:
        lost, report = reply
        for index, entry in enumerate(saved["envs"]):
            self._journals[slot].load(index, entry, index not in lost)
        self._received(slot, report)
        first = self.shares[slot].first
        return {first + index: why for index, why in lost.items()}, self._own_streams(saved) is not None

    def restore(self, saved: Saved, seeding: Seeding) -> tuple[dict[int, str], bool]:
        self.use_streams(RngScope(seeding.global_seed(self.share)))
        result = super().restore(saved, seeding)
        here = (self._own_streams(saved) or {}).get("here")
        self.use_streams(RngScope(seeding.global_seed(self.share), here))
        return result


class _Surroundings:
    """Local envs get their variables, and what runs here its own random streams. It may be entered again inside."""

    streams: RngScope | None

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._outer: list[tuple[RngScope | None, dict[str, str | None]]] = []

    def __enter__(self) -> None:
        before = {name: os.environ.get(name) for name in self._environ}
        self._outer.append((self.streams, before))
        if before:
            os.environ.update(self._environ)
        if self.streams is not None:
            self.streams.__enter__()

    def __exit__(self, *_: object) -> None:
        streams, before = self._outer.pop()
        if streams is not None:
            streams.__exit__()
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
