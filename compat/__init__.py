"""TorchRL's collectors and `ParallelEnv`, with their signatures and batches, on rollspec's workers."""

from .multi import AsyncCollector, MultiAsyncCollector, MultiSyncCollector
from .parallel_env import ParallelEnv
from .single import Collector

__all__ = ["AsyncCollector", "Collector", "MultiAsyncCollector", "MultiSyncCollector", "ParallelEnv"]
