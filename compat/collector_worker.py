"""What each worker of a multi-process collector runs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..common.captured_tensors import apply_tensor_changes, mark_captured
from ..common.transform_statistics import read_statistics, write_statistics
from ..specs import EnvSpecs
from .policy_caller import copy_weights
from .tensordict_rollout import Loop


class Worker:
    """`captured` are the tensors inside `make`."""

    policy: Any = None  # which the pool keeps current

    def __init__(
        self, make: Any, captured: Sequence[Any], options: Any, index: int, count: int, tick: Callable[[], None]
    ) -> None:
        if options.num_sub_threads != 1:
            torch.set_num_threads(options.num_sub_threads)
        if options.init_fn is not None:
            options.init_fn()
        mark_captured(captured)
        self._captured, self._options, self._used = captured, options, self
        self._loop = Loop(make, options, tick, index, count)

    def specs(self) -> EnvSpecs:
        return EnvSpecs.from_torchrl(self._loop.env)

    def _ready(self) -> Loop:
        device = self._options.policy_device
        moved = device is not None and device.type != "cpu" and isinstance(self.policy, torch.nn.Module)
        if self._used is not self.policy:
            self._used, self._acting = self.policy, copy.deepcopy(self.policy).to(device) if moved else self.policy
            self._loop.use(self._acting)
        copy_weights(self._acting, self.policy)
        return self._loop

    def first_weights(self) -> Any:
        """Those that lazy layers have been given by a first call."""
        self._ready()
        return self._acting.state_dict()

    def collect(self, frames: int, random: bool, exploration: Any, changes: Any, statistics: Any, version: Any) -> Any:
        apply_tensor_changes(self._captured, changes)
        loop, options = self._ready(), self._options
        if statistics is not None:
            write_statistics(loop.env, statistics)
        if loop.version is not None:
            loop.version.version = version
        if options.pre_collect_hook is not None:
            options.pre_collect_hook()
        batch = loop.collect(frames, random, exploration)
        if options.post_collect_hook is not None:
            options.post_collect_hook(batch)
        return batch, read_statistics(loop.env)

    def set_seed(self, seed: int, static_seed: bool) -> Any:
        following = self._ready().env.set_seed(seed, static_seed=static_seed)
        torch.manual_seed(seed)
        np.random.seed(seed)
        return following

    def reset(self) -> None:
        self._ready().reset()

    def state_dict(self, statistics: Any) -> dict[str, Any]:
        if statistics is not None:
            write_statistics(self._loop.env, statistics)
        return self._ready().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._ready().load_state_dict(state)

    def attribute(self, name: str) -> Any:
        return [getattr(self._loop.env, name)] if hasattr(self._loop.env, name) else []

    def close(self) -> None:
        self._loop.env.close(raise_if_closed=False)
