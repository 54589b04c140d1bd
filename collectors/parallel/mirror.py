"""What `EnvWorkers` needs of the object that follows the workers' envs from the caller's side."""

from __future__ import annotations

from typing import Any, Protocol

from ..batches.layout import Layout
from ..env_groups.saved_envs import SavedEnvs
from ..env_groups.shard import EnvShard
from ..processes.backend import Request
from ..processes.shared_memory import Arena


class EnvMirror(Protocol):
    """A record of each worker's envs, enough to restore them in a replacement. A worker is known by its shard."""

    def forget(self, shard: EnvShard) -> None:
        """A new worker is about to start for this shard."""

    def bind(self, layout: Layout, all_envs: EnvShard, arena: Arena | None) -> Request[Any]:
        """The specs are known now. Return the request that makes any worker ready to step. Its reply is a report."""

    def add_report(self, shard: EnvShard, report: object) -> None:
        """Take in what the worker has said of its envs."""

    def last_known(self, shard: EnvShard) -> SavedEnvs:
        """The envs as they were before the request that their worker has died of, without `attrs` and `epoch`."""
