"""Steps envs, runs policies on them, and makes batches. `docs/architecture.md` says how the folders fit together.

Names are imported on first use, since workers import this package and many never need torch.
"""

from typing import TYPE_CHECKING, Any

from ..common.imports import import_large
from ..specs.errors import EnvError

if TYPE_CHECKING:
    from .batches.segment import Episode
    from .collector import MultiSyncCollector
    from .evaluation.check import CheckReport, check
    from .evaluation.collect import collect_dataset, collect_episodes
    from .evaluation.evaluate import Evaluation, evaluate
    from .evaluation.record_replays import record_replays
    from .evaluation.replay import Replay
    from .evaluation.replay_recorder import ReplayRecorder
    from .evaluation.simulator import BatchedSimulator
    from .parallel.worker_options import keeping_workers
    from .ray.ray_collector import RayCollector
    from .rollout import Rollout
    from .runner import PolicyRunner
    from .vector_env import VectorEnv
    from .worker_pool import WorkerPool

__all__ = [
    "BatchedSimulator",
    "CheckReport",
    "EnvError",
    "Episode",
    "Evaluation",
    "MultiSyncCollector",
    "PolicyRunner",
    "RayCollector",
    "Replay",
    "ReplayRecorder",
    "Rollout",
    "VectorEnv",
    "WorkerPool",
    "check",
    "collect_dataset",
    "collect_episodes",
    "evaluate",
    "keeping_workers",
    "record_replays",
]

_MODULES = {
    "BatchedSimulator": "evaluation.simulator",
    "CheckReport": "evaluation.check",
    "Episode": "batches.segment",
    "Evaluation": "evaluation.evaluate",
    "MultiSyncCollector": "collector",
    "PolicyRunner": "runner",
    "RayCollector": "ray.ray_collector",
    "Replay": "evaluation.replay",
    "ReplayRecorder": "evaluation.replay_recorder",
    "Rollout": "rollout",
    "VectorEnv": "vector_env",
    "WorkerPool": "worker_pool",
    "check": "evaluation.check",
    "collect_dataset": "evaluation.collect",
    "collect_episodes": "evaluation.collect",
    "evaluate": "evaluation.evaluate",
    "keeping_workers": "parallel.worker_options",
    "record_replays": "evaluation.record_replays",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_large(f".{_MODULES[name]}", __name__)
    return getattr(module, name)
