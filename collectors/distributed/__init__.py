"""A rollout in each worker."""

from .caller import RolloutWorkers, WorkerSampler
from .plan import Plan

__all__ = ["Plan", "RolloutWorkers", "WorkerSampler"]
