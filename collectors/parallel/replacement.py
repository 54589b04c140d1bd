"""Brings a new worker to where a failed one was. `EnvWorkers.replace` does that."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from ..batches.layout import Layout
from ..env_groups.protocol import EnvHost, EnvMetadata
from ..env_groups.saved_envs import SavedEnvs
from ..env_groups.shard import EnvShard, Seeding
from ..processes.backend import Failure, Request, request
from .cached_specs import check_same_specs
from .mirror import EnvMirror
from .starting_points import StartingPoints

LostEnvs = dict[int, str]  # By env index, why an env has had to begin a new episode.


class Binding(NamedTuple):
    """The layout that the workers are bound to, and the request that binds one."""

    layout: Layout
    request: Request[Any]


@dataclasses.dataclass(frozen=True)
class Replacement:
    """The replacing of one worker: a new one is launched and bound, and then its envs are restored.

    Attributes:
        binding: None if the other workers have not been bound yet.
        starting_points: Here a restart is counted each time that the envs begin afresh.
        seeds_global_rngs: See `Seeding`.
        global_stream: One that no earlier worker had. Envs that are restored count no restart, and go on with it.
        launch: Starts a worker in place of the last, and waits for its envs.
        ask: Sends that worker a request, and returns its reply or a `Failure`.
    """

    shard: EnvShard
    binding: Binding | None
    mirror: EnvMirror
    starting_points: StartingPoints
    seeds_global_rngs: bool
    global_stream: int
    launch: Callable[[Seeding], list[EnvMetadata] | Failure]
    ask: Callable[[Request[Any]], Any]

    def run(self, saved: SavedEnvs | None) -> LostEnvs:
        """Without `saved`, all the envs begin new episodes. `max_restarts` limits how often this tries again."""
        outcome = self._try_once(saved)
        while isinstance(outcome, Failure):
            if not outcome.retry:
                saved = None
            outcome = self._try_once(saved)
        return outcome

    def _try_once(self, saved: SavedEnvs | None) -> LostEnvs | Failure:
        if saved is None:
            self.starting_points.count_restart(self.shard)
        seeding = self.starting_points.seeding_of(self.shard)._replace(seeds_global_rngs=self.seeds_global_rngs)
        metadata = self.launch(seeding if saved is None else self._seeding_to_restore(seeding, saved))
        if isinstance(metadata, Failure):
            return metadata

        if self.binding is not None:
            check_same_specs(self.binding.layout.specs, "the other envs", metadata, self.shard.start_index)
            report = self.ask(self.binding.request)
            if isinstance(report, Failure):
                return report
            self.mirror.add_report(self.shard, report)

        if saved is None:
            return dict.fromkeys(self.shard.indices, "the failure may come again")
        return self._restore(saved, seeding)

    def _seeding_to_restore(self, seeding: Seeding, saved: SavedEnvs) -> Seeding:
        """Each env is built on its saved seed, and with no attributes: restoring sets those when their time comes."""
        seeds = [env.get("seed", seed) for env, seed in zip(saved.envs, seeding.env_seeds(self.shard), strict=True)]
        return seeding._replace(attrs=[{}] * len(self.shard), fixed_env_seeds=seeds)

    def _restore(self, saved: SavedEnvs, seeding: Seeding) -> LostEnvs | Failure:
        fallback_seeding = seeding._replace(seed_epoch=seeding.seed_epoch + 1, global_stream=self.global_stream)
        reply = self.ask(request(EnvHost.restore, saved, fallback_seeding))
        if isinstance(reply, Failure):
            return reply
        restored, report = reply
        self.mirror.add_report(self.shard, report)
        lost: LostEnvs = restored.lost
        if lost:
            self.starting_points.count_restart(self.shard)
        return lost
