"""A group as a worker runs it: each method answers one message."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ...common.global_rng import get_global_rng_state, set_global_rng_state
from ...common.keys import Key
from ...specs.source import import_code
from ..batches.layout import AUTORESET, WITH_INFOS, Arrays, Layout, allocate, numeric_fields
from ..processes.backend import WorkerContext
from ..processes.shared_memory import Region, view_arrays
from .attributes import EnvCommand
from .batched import BatchedEnvGroup
from .group import MODES, Call, EnvMetadata, Group
from .infos import pack_infos
from .serial import IsBatched, SerialEnvGroup
from .shard import EnvShard, Seeding

# The episodes that ended and began, the arrays that are not shared, and whole infos. A plain tuple pickles quickest.
Report = tuple[list[Any], list[Any], Arrays, Any]


class EnvWorker:
    """`rows` are the group's among the caller's `size` envs. `kind` stands in for the usual classes of group."""

    def __init__(self, share: EnvShard, rows: slice, size: int, kind: Any, context: WorkerContext) -> None:
        self._share, self._rows, self._size, self._context = share, rows, size, context
        kind = kind or (BatchedEnvGroup if share.sources[0].recipe.batched else SerialEnvGroup)
        self.group: Group = kind(share, context.progress)
        self._texts: list[Key] = []

    def start(self, seeding: Seeding, reset: bool) -> list[EnvMetadata]:
        """Build the envs. No env is reset before all are built, since constructors can disturb shared state too."""
        for source in self._share.distinct:
            import_code(source)  # first: torch's generator can be seeded only once torch is there
        had_torch, seeds = "torch" in sys.modules, seeding.seeds(self._share)
        seeding.seed_global_rngs(self._share)
        with self.group.blaming():
            try:
                self.group.build(seeds, seeding.attrs)
            except IsBatched as found:
                self.group = BatchedEnvGroup(self._share, self._context.progress, *found.args)
                self.group.build(seeds, seeding.attrs)
            if reset:
                self.group.reset(dict(enumerate(seeds)))
        if "torch" in sys.modules and not had_torch:
            seeding._replace(epoch=seeding.epoch + 2**32).seed_global_rngs(self._share)
        return self.describe()

    def describe(self) -> list[EnvMetadata]:
        with self.group.blaming():
            descriptions = self.group.describe()
        distinct: dict[Any, Any] = {}  # equal specs become one object, which is pickled and parsed once
        return [d._replace(specs=distinct.setdefault(d.specs, d.specs)) for d in descriptions]

    def bind(self, layout: Layout, shared: Region | Arrays) -> Report | None:
        if isinstance(shared, Region):
            assert self._context.arena is not None
            texts = {key: field for key, field in layout.step.items() if field.dtype == object}
            self._texts = [key for key in texts if key in layout.row]
            whole = view_arrays(shared.map_bytes(self._context.arena), numeric_fields(layout.step), self._size)
            shared = allocate(texts, self.group.size)
            shared |= {key: array[self._rows] for key, array in whole.items()}
        self._actions = {leaf.key: shared[leaf.key] for leaf in layout.action}
        self._mode, self._with_infos = shared[AUTORESET].data, shared[WITH_INFOS].data
        with self.group.blaming():
            self.group.bind(layout, shared)
        return self._report()

    def step(self, actions: Arrays | None = None) -> Report | None:
        """`actions` are those that shared memory cannot hold."""
        group = self.group
        group.infos = {} if self._with_infos[0] else None
        if group.picker:
            group.picker.begin()
        try:
            group.step(MODES[self._mode[0]], self._actions if actions is None else self._actions | actions)
        except Exception as error:
            raise group.fault(error) from None
        return self._report(group.picker.finish() if group.picker else None)

    def _report(self, picked: Arrays | None = None) -> Report | None:
        group = self.group
        if not (group.ended or group.begun or group.infos or picked or self._texts):
            return None
        arrays = {key: group.arrays[key] for key in self._texts} | (picked or {})
        report = group.ended, group.begun, arrays, group.infos and pack_infos(group.infos)
        group.ended, group.begun, group.infos = [], [], None
        return report

    def reset(self, seeds: Mapping[int, int | None], options: Any, seeding: Seeding | None) -> Report | None:
        if seeding is not None:
            seeding.seed_global_rngs(self._share)
        self.group.infos = {}
        with self.group.blaming():
            self.group.reset(self._own(seeds), options)
        return self._report()

    def reseed(self, seeding: Seeding) -> Report | None:
        seeding.seed_global_rngs(self._share)
        self.group.infos = None
        with self.group.blaming():
            self.group.reseed(seeding.seeds(self._share), seeding.attrs)
        return self._report()

    def verify(self, operations: Mapping[int, EnvCommand]) -> None:
        self._context.progress.begin(Call.METHOD)
        self.group.verify(self._own(operations))

    def perform(self, operations: Mapping[int, EnvCommand]) -> dict[int, Any]:
        return self.group.perform(self._own(operations))

    def follow(self, changes: Mapping[int, Any]) -> None:
        self._share.follow(changes)

    def _own(self, by_env: Mapping[int, Any]) -> dict[int, Any]:
        return {index - self._share.first: value for index, value in by_env.items()}

    def info_names(self) -> list[tuple[set[Key], set[str]]]:
        assert self.group.picker is not None
        return [(self.group.picker.missing, self.group.picker.seen)]

    def generators(self) -> tuple[list[Any], dict[str, Any]]:
        """The states of each env's, and of the process's."""
        self._context.progress.begin(Call.METHOD)
        return self.group.generators(), get_global_rng_state()

    def restore(self, saved: Sequence[dict[str, Any]], streams: Any, seeding: Seeding) -> tuple[dict[int, str], Any]:
        seeding.seed_global_rngs(self._share)
        self.group.infos = None
        with self.group.blaming():
            lost = self.group.restore(saved, seeding.seeds(self._share), seeding.attrs)
        if streams is not None:
            set_global_rng_state(streams)
        return lost, self._report()

    def close(self) -> None:
        self.group.close()
