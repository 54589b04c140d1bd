"""What each env would begin from if it were built or reseeded now: the seed, its epoch, and its attributes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..batches.copying import snapshot
from ..env_groups.saved_envs import SavedEnv
from ..env_groups.shard import EnvShard, Seeding


class StartingPoints:
    """The record from which each worker's `Seeding` is made. `EnvWorkers` holds it, and lends it to a `Replacement`.

    Attributes:
        attrs: For each env, the latest value of every attribute that has been set.
        num_seedings: How often all envs have been given a new start.
    """

    def __init__(self, all_envs: EnvShard, seeding: Seeding) -> None:
        self._all_envs = all_envs
        self.seed = seeding.seed
        self._fixed_env_seeds = seeding.fixed_env_seeds
        self._seed_epochs = [seeding.seed_epoch] * len(all_envs)  # The envs of one worker have the same.
        self.attrs: list[dict[str, Any]] = [{} for _ in all_envs.indices]
        for own, given in zip(self.attrs, seeding.attrs, strict=False):
            own.update(given)
        self.num_seedings = 0

    @property
    def highest_seed_epoch(self) -> int:
        return max(self._seed_epochs)

    def seeding_of(self, shard: EnvShard) -> Seeding:
        rows = self._all_envs.rows_of(shard)
        fixed_seeds = None if self._fixed_env_seeds is None else self._fixed_env_seeds[rows]
        return Seeding(self.seed, self._seed_epochs[rows.start], self.attrs[rows], fixed_seeds)

    def repeated_for(self, more_envs: EnvShard) -> StartingPoints:
        """The same for a whole multiple of the envs."""
        attrs = self.attrs * (len(more_envs) // len(self.attrs))
        return StartingPoints(more_envs, Seeding(self.seed, self.highest_seed_epoch, attrs))

    def reseed(self, seed: int, seed_epoch: int) -> None:
        self.seed = seed
        self._fixed_env_seeds = None
        self._seed_epochs = [seed_epoch] * len(self._all_envs)
        self.num_seedings += 1

    def count_restart(self, shard: EnvShard) -> None:
        self._set_seed_epoch(shard, self.seeding_of(shard).seed_epoch + 1)

    def load(self, seeding: Seeding, saved: Sequence[SavedEnv]) -> None:
        """Take the saved attributes, and the seeding of any env that turns out to be lost."""
        self.reseed(seeding.seed, seeding.seed_epoch)
        self.attrs = [dict(env["attrs"]) for env in saved]

    def go_back_to(self, shard: EnvShard, saved: Sequence[SavedEnv]) -> None:
        """All of a worker's envs have been restored, so it goes on as if it had never stopped."""
        self._set_seed_epoch(shard, max(env["epoch"] for env in saved))

    def _set_seed_epoch(self, shard: EnvShard, count: int) -> None:
        self._seed_epochs[self._all_envs.rows_of(shard)] = [count] * len(shard)

    def set_attr(self, env_index: int, name: str, value: object) -> None:
        self.attrs[env_index - self._all_envs.start_index][name] = snapshot(value)

    def forget_attr(self, name: str) -> None:
        for attrs in self.attrs:
            del attrs[name]
