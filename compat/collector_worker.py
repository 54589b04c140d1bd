"""The object that runs in each worker of a collector. `CollectorPool` calls its methods from the user's process."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase

from ..common.captured_tensors import apply_tensor_changes, mark_captured
from ..common.transform_statistics import NormalizerReading, Statistics, read_statistics, write_statistics
from ..specs import EnvSpecs
from .compat_collector import Hook
from .env_setup import build_collector_env
from .policy_lifecycle import copy_weights
from .rollout_options import BatchRequest, RolloutOptions
from .tensordict_rollout import TensorDictRollout
from .torchrl_arguments import EnvKwargs, EnvMaker, UserPolicy
from .worker_view import Answer, Query, WorkerCounts, WorkerView, answer


@dataclass(frozen=True)
class CollectorWorkerSetup:
    """What one worker is started with. The fields from `num_sub_threads` on are TorchRL's arguments."""

    worker_index: int
    num_workers: int
    env_maker: EnvMaker
    env_kwargs: EnvKwargs
    rollout_options: RolloutOptions
    num_sub_threads: int
    init_fn: Callable[[], None] | None
    hooks: Mapping[str, Hook]


class BatchReply(NamedTuple):
    """A worker's batch, and the statistics of its env's transforms after that batch."""

    batch: TensorDictBase
    readings: list[NormalizerReading]
    pid: int


class CollectorWorker:
    """Builds one env, and collects from it with a copy of the caller's policy.

    Args:
        setup: This worker's.
        captured: The tensors that the env's maker and keywords hold, which are kept equal to the caller's.
        tick: It starts the worker's timeout again.
    """

    def __init__(self, setup: CollectorWorkerSetup, captured: Sequence[torch.Tensor], tick: Callable[[], None]) -> None:
        if setup.num_sub_threads != 1:
            torch.set_num_threads(setup.num_sub_threads)
        if setup.init_fn is not None:
            setup.init_fn()
        mark_captured(captured)

        self.policy: UserPolicy = None  # The `WorkerPool` sets this to a current copy before each call.
        self._setup = setup
        self._captured = captured
        self._tick = tick
        self._hooks = dict(setup.hooks)
        self._counts = WorkerCounts()
        self._env = build_collector_env(setup.env_maker, setup.env_kwargs, setup.rollout_options)

        # The rollout is made at its first use, since a policy factory may need the env's specs before that.
        self._rollout: TensorDictRollout | None = None
        self._adopted_policy: UserPolicy = None  # What `policy` was when the rollout last got one.
        self._acting_policy: UserPolicy = None  # The same, or its copy on the policy's device.

    def specs(self) -> EnvSpecs:
        return EnvSpecs.from_torchrl(self._env)

    def first_weights(self) -> dict[str, Any]:
        """Return the policy's weights after a first call, which gives lazy layers theirs."""
        self._current_rollout()
        weights: dict[str, Any] = self._acting_policy.state_dict()
        return weights

    def collect(
        self, request: BatchRequest, tensor_changes: Mapping[int, torch.Tensor], statistics: Statistics | None
    ) -> BatchReply:
        """Take over the caller's changes to captured tensors, and all workers' merged statistics. Then collect."""
        setup = self._setup
        apply_tensor_changes(self._captured, tensor_changes)
        rollout = self._current_rollout()
        if statistics is not None:
            write_statistics(self._env, statistics)
        if setup.rollout_options.version_tracker is not None:
            setup.rollout_options.version_tracker.version = request.policy_version

        self._run_hook("pre_collect_hook")
        batch = rollout.collect(request)
        self._counts.frames += batch.numel()
        self._counts.batches += 1
        self._run_hook("post_collect_hook", batch)
        return BatchReply(batch, read_statistics(self._env), os.getpid())

    def set_hook(self, name: str, hook: Hook) -> None:
        self._hooks[name] = hook

    def _run_hook(self, name: str, *args: TensorDictBase) -> None:
        hook = self._hooks[name]
        if hook is not None:
            hook(*args)

    def set_seed(self, seed: int, static_seed: bool) -> int:
        """Seed the env and this process's generators, and return the next worker's seed."""
        next_seed: int = self._current_rollout().env.set_seed(seed, static_seed=static_seed)
        torch.manual_seed(seed)
        np.random.seed(seed)
        return next_seed

    def reset(self) -> None:
        self._current_rollout().reset()

    def state_dict(self, statistics: Statistics | None) -> dict[str, Any]:
        """Return the rollout's state, with all workers' merged statistics in place of this one's."""
        if statistics is not None:
            write_statistics(self._env, statistics)
        return self._current_rollout().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._current_rollout().load_state_dict(state)

    def answer(self, query: Query) -> Answer:
        rollout = self._current_rollout()
        view = WorkerView(rollout, self._acting_policy, self._hooks, self._setup.worker_index, self._counts, query)
        return answer(view, query)

    def close(self) -> None:
        self._env.close(raise_if_closed=False)

    def _current_rollout(self) -> TensorDictRollout:
        """Return the rollout, which acts with `policy` as that is now."""
        if self._rollout is None:
            self._rollout = self._start_rollout()
        elif self.policy is not self._adopted_policy:
            self._adopt_policy()
            self._rollout.set_policy(self._acting_policy)
        copy_weights(self._acting_policy, self.policy)
        return self._rollout

    def _start_rollout(self) -> TensorDictRollout:
        setup = self._setup
        self._adopt_policy()
        rollout = TensorDictRollout(
            self._env, self._acting_policy, setup.rollout_options, setup.worker_index, setup.num_workers, self._tick
        )
        # The rollout may have put transforms for the policy's state around the env.
        self._env = rollout.env
        return rollout

    def _adopt_policy(self) -> None:
        """The pool replaces `policy` with a new object whenever more than its weights has changed."""
        self._adopted_policy = self.policy
        self._acting_policy = _on_accelerator(self.policy, self._setup.rollout_options.devices.policy)


def _on_accelerator(policy: UserPolicy, device: torch.device | None) -> UserPolicy:
    """Return the policy itself, or a copy if it is to run on an accelerator. The pool's copy must stay on the CPU."""
    if device is None or device.type == "cpu" or not isinstance(policy, torch.nn.Module):
        return policy
    return copy.deepcopy(policy).to(device)
