"""Envs whose workers also run the policy: starting them, saving them, and knowing enough to replace one."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from ...specs import SpecRegistry
from ..batches.layout import Arrays, Layout
from ..env_groups.protocol import Restored
from ..env_groups.saved_envs import ExtraState, SavedEnvs, SavedRngs, join_saved
from ..env_groups.shard import EnvShard, Seeding
from ..parallel.env_workers import EnvWorkers
from ..parallel.interfaces import EnvChanges
from ..parallel.journal import Journal
from ..parallel.ownership import Ownership
from ..parallel.transform_sync import TransformSync
from ..parallel.worker_options import WorkerOptions
from ..processes.backend import Request, request
from ..processes.shared_memory import Arena
from .rollout_host import RolloutHost, WorkerSetup


class RolloutEnvs:
    """The `ParallelEnvs` whose hosts are `RolloutHost`s. The other arguments are those of `EnvWorkers`."""

    def __init__(
        self,
        setup: WorkerSetup,
        all_envs: EnvShard,
        options: WorkerOptions,
        seeding: Seeding,
        registry: SpecRegistry | None,
        ownership: Ownership | None,
    ) -> None:
        make_host = functools.partial(RolloutHost, setup)
        self.workers = EnvWorkers(
            all_envs, options, seeding, make_host, _JournalCopies(), registry, ownership=ownership
        )
        self.transforms = TransformSync(self.workers)

    def save(self) -> SavedEnvs:
        self.workers.ensure_ready()
        replies = self.workers.ask(lambda _: request(RolloutHost.save))
        return join_saved(list(replies.values()))

    def restore(self, saved: SavedEnvs, seeding: Seeding) -> Restored:
        return self.workers.restore(saved, seeding)

    def take_changes(self) -> EnvChanges:
        joined = EnvChanges([], [], [])
        for changes in self.workers.ask(lambda _: request(RolloutHost.take_changes)).values():
            joined.shards.extend(changes.shards)
            joined.rngs.extend(changes.rngs)
            joined.extra_states.extend(changes.extra_states)
        return joined


@dataclasses.dataclass
class _WorkerCopy:
    """What one worker has reported. If it has workers of its own, it has a journal for each, by start index."""

    journals: dict[int, Journal] = dataclasses.field(default_factory=dict)
    outcomes: dict[int, Arrays] = dataclasses.field(default_factory=dict)
    rngs: list[SavedRngs] = dataclasses.field(default_factory=list)
    extra_states: list[ExtraState] = dataclasses.field(default_factory=list)


class _JournalCopies:
    """The `EnvMirror` of `RolloutEnvs`. Without `max_restarts` the workers report nothing, and it stays empty."""

    def __init__(self) -> None:
        self._layout: Layout | None = None
        self._copies: dict[int, _WorkerCopy] = {}  # By the start index of the worker's shard.

    def forget(self, shard: EnvShard) -> None:
        self._copies[shard.start_index] = _WorkerCopy()

    def bind(self, layout: Layout, all_envs: EnvShard, arena: Arena | None) -> Request[Any]:
        self._layout = layout
        return request(RolloutHost.bind, layout)

    def add_report(self, shard: EnvShard, report: object) -> None:
        if report is None:
            return
        assert isinstance(report, EnvChanges)
        copy = self._copies[shard.start_index]
        for env_indices, journal_changes, outcomes in report.shards:
            if env_indices.start not in copy.journals:
                copy.journals[env_indices.start] = Journal(len(env_indices))
            copy.journals[env_indices.start].apply_changes(journal_changes)
            copy.outcomes[env_indices.start] = outcomes
        copy.rngs = report.rngs
        copy.extra_states = report.extra_states

    def last_known(self, shard: EnvShard) -> SavedEnvs:
        assert self._layout is not None
        copy = self._copies[shard.start_index]
        envs = []
        for start_index in sorted(copy.journals):
            envs += copy.journals[start_index].saved_envs(self._layout, copy.outcomes[start_index])
        return SavedEnvs(envs, copy.rngs, copy.extra_states)
