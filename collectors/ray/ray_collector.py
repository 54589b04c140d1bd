"""The collector for several machines."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

from ...common.arguments import whole_number
from ...specs.registry import EnvLike
from ..collector import MultiSyncCollector, Policy
from ..distributed import RolloutWorkers
from ..env_groups.shard import EnvShard, Seeding, is_list
from ..parallel.env_workers import EnvWorkers
from ..processes.backend import Backend
from .ray_backend import RayBackend


class RayCollector(MultiSyncCollector):
    """A `MultiSyncCollector` whose envs are shared among Ray actors, each a whole local collector.

    It has the same methods and yields the same batch. Every node needs rollspec, the env and the policy's
    code; this process needs no simulator. A lost actor or node counts against `max_restarts`.

    Args:
        env, policy: As for `MultiSyncCollector`.
        address: Of an existing cluster. None uses this process's connection to Ray, or else embeds a
            cluster on this machine until the collector closes.
        num_actors: At most `num_envs`.
        cpus_per_actor: Declared to Ray.
        gpus_per_actor: Declared to Ray. If there is any, each actor runs the policy on its GPU.
        **options: Those of `MultiSyncCollector`. `num_workers` is for each actor, and by default its CPUs;
            `num_envs` is by default one for each worker; `device` is where the batch is put.
    """

    _placement: tuple[str | None, int, float]
    _num_actors: int

    def __init__(
        self,
        env: EnvLike | Sequence[EnvLike],
        policy: Policy | None = None,
        *,
        address: str | None = None,
        num_actors: int = 2,
        cpus_per_actor: int = 1,
        gpus_per_actor: float = 0,
        **options: Any,
    ) -> None:
        if not isinstance(gpus_per_actor, numbers.Real) or not gpus_per_actor >= 0:
            raise ValueError(f"gpus_per_actor must be a number of at least 0, not {gpus_per_actor!r}")
        actors = self._num_actors = whole_number("num_actors", num_actors, 1)
        cpus = whole_number("cpus_per_actor", cpus_per_actor, 1)
        self._placement = address, cpus, gpus_per_actor
        if options.get("num_workers") is None:
            options["num_workers"] = cpus
        if options.get("num_envs") is None and not is_list(env):
            options["num_envs"] = actors * max(whole_number("num_workers", options["num_workers"], 0), 1)
        super().__init__(env, policy, **options)

    def _policy_device(self) -> str:
        return "cuda" if self._placement[2] else "cpu"

    def _open_envs(self, share: EnvShard) -> EnvWorkers:
        """Whatever fails in an actor, the whole actor is replaced."""
        workers = self._plan.workers
        plan = self._plan._replace(workers=workers._replace(max_restarts=0), overlap=False)
        actors = workers._replace(number=self._num_actors)
        return _RolloutActors(self._placement, share, actors, Seeding(self.seed), self._registry, plan)


class _RolloutActors(RolloutWorkers):
    def __init__(self, placement: tuple[str | None, int, float], *args: Any) -> None:
        self._placement = placement
        super().__init__(*args)

    def _backend(self) -> Backend:
        address, cpus, gpus = self._placement
        timeout, arguments = self.workers.timeouts.startup_timeout, [s.recipe.kwargs for s in self.share.sources]
        self._actors = RayBackend(address, len(self.shares), cpus, gpus, timeout, arguments)
        return self._actors

    def _broadcast(self, weights: Any) -> Any:
        return self._actors.ray.put(weights)
