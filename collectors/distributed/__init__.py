"""A rollout in each worker."""

from .plan import Plan
from .worker_rollouts import RolloutWorkers, WorkerSampler

__all__ = ["Plan", "RolloutWorkers", "WorkerSampler"]
