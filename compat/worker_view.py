"""What `map_fn` and `get_distant_attr` find in a worker, where TorchRL has a whole `Collector`."""

from __future__ import annotations

import dataclasses
import math
import pickle
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import cloudpickle
from torchrl.collectors import BaseCollector
from torchrl.envs import EnvBase

from ..common.refusals import NotSupportedError
from .compat_collector import Hook
from .progress import Progress, Stats
from .tensordict_rollout import TensorDictRollout
from .torchrl_arguments import UserPolicy


class Query(NamedTuple):
    """A path such as "env.transform[0].max_steps". With `args`, the method that it leads to is called."""

    path: str
    args: tuple[Any, ...] | None
    kwargs: Mapping[str, Any]
    num_frames: int  # In each of this worker's batches.
    policy_version: int | str | None


class Answer(NamedTuple):
    """A query's result or its error. Either is pickled here, since any error that leaves a worker closes them all."""

    pickled: bytes
    is_error: bool

    def value(self) -> Any:
        value = pickle.loads(self.pickled)
        if self.is_error:
            raise value
        return value


class WorkerView:
    """Each public member is that of TorchRL's `Collector`. A view is made for one query."""

    def __init__(
        self,
        rollout: TensorDictRollout,
        policy: UserPolicy,
        hooks: Mapping[str, Hook],
        worker_index: int,
        counts: WorkerCounts,
        query: Query,
    ) -> None:
        self.env: EnvBase = rollout.env
        self.policy = policy
        self.pre_collect_hook = hooks["pre_collect_hook"]
        self.post_collect_hook = hooks["post_collect_hook"]
        self.worker_idx = worker_index
        self.policy_version = query.policy_version
        self.n_env = self.env.batch_size.numel()
        self.frames_per_batch = math.ceil(query.num_frames / self.n_env)
        self.requested_frames_per_batch = self.frames_per_batch * self.n_env
        self.reset = rollout.reset
        self.set_seed = self.env.set_seed
        self._frames = counts.frames  # Scripts read these two of TorchRL's.
        self._iter = counts.batches - 1

    def getattr_env(self, attr: str) -> Any:
        return getattr(self.env, attr)

    def getattr_policy(self, attr: str) -> Any:
        return getattr(self.policy, attr)

    def get_policy_version(self) -> int | str | None:
        return self.policy_version

    def stats(self) -> Stats:
        """The caller assembles trajectories and writes to the replay buffer, so a worker's counts of those are 0."""
        stats: Stats = dataclasses.asdict(Progress(stepped_frames=self._frames))
        stats["frames"] = self._frames
        stats["batches"] = self._iter + 1
        stats["requested_frames_per_batch"] = self.requested_frames_per_batch
        if isinstance(self.policy_version, int):
            stats["policy_version"] = self.policy_version
        return stats


@dataclasses.dataclass
class WorkerCounts:
    """What one worker has collected."""

    frames: int = 0
    batches: int = 0


def answer(view: WorkerView, query: Query) -> Answer:
    try:
        return Answer(cloudpickle.dumps(_follow(view, query)), is_error=False)
    except Exception as error:
        return Answer(cloudpickle.dumps(error), is_error=True)


def _follow(view: WorkerView, query: Query) -> Any:
    first_name, *_ = re.split(r"[.\[]", query.path)
    if not hasattr(view, first_name):
        known = ", ".join(name for name in dir(view) if not name.startswith("_"))
        raise NotSupportedError(f"a worker of rollspec.compat does not support {first_name}. It has {known}.")
    if query.args is None:
        return BaseCollector.get_distant_attr(view, query.path)
    if query.path.startswith("policy."):
        # What the call changed would be overwritten before the next batch.
        raise NotImplementedError(
            f"rollspec.compat does not support map_fn({query.path!r}). Call it on your policy, which workers follow."
        )
    return BaseCollector.cascade_execute(view, query.path, *query.args, **query.kwargs)
