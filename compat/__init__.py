"""TorchRL's collectors and `ParallelEnv`, with their signatures and batches, on rollspec's workers.

For the collectors, start at `compat_collector.py`, which hands out the batches. A `TensorDictRollout` makes them, in
the caller's process (`single_collector.py`) or in each worker of a `WorkerPool` (`multi_collectors.py`).

For `ParallelEnv`, start at `parallel_env.py`. It is a `VectorEnv` in which each TorchRL env is a `WorkerEnv`.

`torchrl_arguments.py` lists the arguments that are supported. All others are refused by name.
"""

from .multi_collectors import AsyncCollector, MultiAsyncCollector, MultiSyncCollector
from .parallel_env import ParallelEnv
from .single_collector import Collector

__all__ = ["AsyncCollector", "Collector", "MultiAsyncCollector", "MultiSyncCollector", "ParallelEnv"]
