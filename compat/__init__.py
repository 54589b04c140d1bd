"""TorchRL's collectors and `ParallelEnv`, with their signatures and batches, on rollspec's workers."""

from .multi_collectors import AsyncCollector, MultiAsyncCollector, MultiSyncCollector
from .parallel_env import ParallelEnv
from .single_collector import Collector

__all__ = ["AsyncCollector", "Collector", "MultiAsyncCollector", "MultiSyncCollector", "ParallelEnv"]
