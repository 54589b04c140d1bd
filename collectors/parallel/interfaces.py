"""What the two kinds of envs in workers have in common.

`SharedEnvs` has workers that only step envs. `RolloutEnvs`, in `distributed/`, has workers that also run the policy.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

from ..batches.layout import Arrays
from ..env_groups.protocol import Restored
from ..env_groups.saved_envs import ExtraState, SavedEnvs, SavedRngs
from ..env_groups.shard import Seeding
from .env_workers import EnvWorkers
from .journal import JournalChanges
from .transform_sync import TransformSync


class ShardChanges(NamedTuple):
    """How one journal has changed, and the observations and returns that its envs have arrived at."""

    env_indices: range
    journal: JournalChanges
    outcomes: Arrays


class EnvChanges(NamedTuple):
    """What a caller in another process needs in order to restore these envs, should this process die."""

    shards: list[ShardChanges]
    rngs: list[SavedRngs]
    extra_states: list[ExtraState]


class ParallelEnvs(Protocol):
    """Some envs in workers, as whatever saves, restores or commands them needs them."""

    workers: EnvWorkers
    transforms: TransformSync

    def save(self) -> SavedEnvs: ...

    def restore(self, saved: SavedEnvs, seeding: Seeding) -> Restored:
        """An env that cannot be brought back begins a new episode from the seeding."""

    def take_changes(self) -> EnvChanges:
        """Return what has happened since the last call."""
