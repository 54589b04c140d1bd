"""`RayCollector`: the collector for several machines."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Sequence
from typing import Any

from ...common.arguments import whole_number
from ...specs.registry import EnvLike
from ..collector import MultiSyncCollector, Policy
from ..env_groups.shard import EnvShard
from ..parallel.env_arguments import is_env_list
from ..placement import Cluster
from ..processes.heartbeat import Timeouts
from .ray_backend import ActorResources, RayBackend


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
        num_actors = whole_number("num_actors", num_actors, 1)
        resources = ActorResources(whole_number("cpus_per_actor", cpus_per_actor, 1), gpus_per_actor)
        if options.get("num_workers") is None:
            options["num_workers"] = resources.cpus
        if options.get("num_envs") is None and not is_env_list(env):
            workers_each = whole_number("num_workers", options["num_workers"], 0)
            options["num_envs"] = num_actors * max(workers_each, 1)

        device = "cuda" if gpus_per_actor else "cpu"
        self._actors: Cluster = Cluster(num_actors, device, functools.partial(_open_backend, address, resources))
        super().__init__(env, policy, **options)

    def _cluster(self) -> Cluster:
        return self._actors


def _open_backend(
    address: str | None, resources: ActorResources, all_envs: EnvShard, num_actors: int, timeouts: Timeouts
) -> RayBackend:
    env_arguments = [source.recipe.kwargs for source in all_envs.distinct_sources]
    return RayBackend(address, num_actors, resources, timeouts.startup_timeout, env_arguments)
