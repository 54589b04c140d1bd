"""Choosing where the policy runs, and opening the envs and the sampler for that."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ...common.cuda_graphs import GraphedPolicy
from ...specs import SpecRegistry
from ..env_groups.shard import EnvShard, Seeding
from ..parallel.env_workers import EnvWorkers
from ..parallel.shared_envs import SharedEnvs
from ..parallel.worker_options import WorkerOptions
from ..processes.heartbeat import Timeouts
from ..rollout import Rollout
from ..sampler import Sampler
from ..vector_env import VectorEnv
from .worker_rollouts import RolloutWorkers, WorkerSampler


class Plan(NamedTuple):
    """How some envs and their policy are run."""

    workers: WorkerOptions
    in_workers: bool = False  # whether the policy is
    device: str = "cpu"
    rollout: Callable[..., Rollout] = Rollout
    overlap: bool = False
    halves: bool = False
    graphs: bool = False

    def acts_in_workers(self, inference: str, share: EnvShard, steps: int) -> bool:
        """Also refuse what cannot be arranged."""
        if inference not in ("auto", "workers", "central", "halves"):
            raise ValueError(f"inference must be 'auto', 'workers', 'central' or 'halves', not {inference!r}")
        if self.halves and self.workers.number < 2:
            raise ValueError("inference='halves' needs envs in at least 2 workers. Use 'central'.")
        kind: Any = getattr(self.rollout, "func", self.rollout)
        if self.halves and kind.choose_actions is not Rollout.choose_actions:
            raise ValueError("choose_actions takes a row for every env, which inference='halves' lacks. Use 'central'.")
        on_cpu = self.device.startswith("cpu")
        if self.graphs and on_cpu:
            raise ValueError("cudagraph_policy=True needs the policy on a GPU. Pass device='cuda'.")
        possible = on_cpu and not share.isolated
        if inference == "workers" and self.workers.number and not possible:
            why = "isolated envs run without torch" if on_cpu else f"workers run on the CPU, not on {self.device}"
            raise ValueError(f"inference='workers' is not possible, since {why}. Use 'central'.")
        wanted = inference == "workers" or (inference == "auto" and (steps > 1 or self.overlap))
        return possible and self.workers.number > 0 and wanted

    def open_envs(self, share: EnvShard, seeding: Seeding, registry: SpecRegistry | None = None) -> EnvWorkers:
        if self.in_workers:
            return RolloutWorkers(share, self.workers, seeding, registry, Plan(WorkerOptions(0), rollout=self.rollout))
        if self.overlap:  # the whole of central inference moves to one process beside the caller
            inner = self._replace(workers=self.workers._replace(max_restarts=0, preload=()), overlap=False)
            timeouts = (
                Timeouts(math.inf, math.inf) if self.workers.number else self.workers.timeouts
            )  # it keeps those itself
            return RolloutWorkers(share, self.workers._replace(number=1, timeouts=timeouts), seeding, registry, inner)
        return SharedEnvs(share, self.workers, seeding, registry)

    def open_sampler(self, envs: EnvWorkers, policy: Any, **options: Any) -> Sampler:
        if isinstance(envs, RolloutWorkers):
            return WorkerSampler(envs, policy, **options)
        assert isinstance(envs, SharedEnvs)
        rollout = self.rollout(VectorEnv._of(envs), policy, **options)
        rollout._runner._graphs = GraphedPolicy() if self.graphs else None
        if self.halves:
            rollout._halve()
        return rollout
