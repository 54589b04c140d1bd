"""TorchRL's collectors and `ParallelEnv`, with their signatures and batches, on rollspec's workers.

These collectors share only the worker processes with `rollspec.collectors`. They have a rollout loop of their own
(`tensordict_rollout.py`) and their own way to call a policy (`policy_caller.py`), since TorchRL's transforms need the
env's own TensorDicts. So a change to the other package's loop, inference or saved state does not reach them. Each
public class has the name of TorchRL's, so `MultiSyncCollector` here is not the one in `rollspec.collectors`.

For the collectors, start at `compat_collector.py`, which hands out the batches. A `TensorDictRollout` makes them, in
the caller's process (`single_collector.py`) or in each worker of a `WorkerPool` (`multi_collectors.py`).

For `ParallelEnv`, start at `parallel_env.py`. It is a `VectorEnv` in which each TorchRL env is a `WorkerEnv`.

`torchrl_arguments.py` lists the arguments that are supported. All others are refused by name, as are the members that
a class marks as `Refused`.
"""

from .multi_collectors import AsyncCollector, MultiAsyncCollector, MultiSyncCollector
from .parallel_env import ParallelEnv
from .single_collector import Collector

__all__ = ["AsyncCollector", "Collector", "MultiAsyncCollector", "MultiSyncCollector", "ParallelEnv"]
