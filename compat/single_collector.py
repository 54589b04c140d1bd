"""TorchRL's `Collector`."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torchrl.collectors
from tensordict import TensorDictBase

from ..common.arguments import whole_number
from ..specs import EnvSpecs
from .compat_collector import SUPPORTED, TRUE, Base
from .multi_collectors import MultiAsyncCollector, MultiSyncCollector
from .policy_caller import from_factory
from .tensordict_rollout import Loop
from .torchrl_arguments import bind, signature_of


class Collector(Base):
    """Takes the arguments of `torchrl.collectors.Collector`, and collects in this process.

    With `num_collectors`, or `backend="process"`, it gives a `MultiSyncCollector` or `MultiAsyncCollector` by `sync`.
    """

    @signature_of(torchrl.collectors.Collector)
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("backend") != "process" and (kwargs.get("backend") or kwargs.get("num_collectors") is None):
            return super().__new__(cls)
        kind = MultiSyncCollector if kwargs.pop("sync", None) else MultiAsyncCollector
        count, _ = kwargs.pop("num_collectors", None), kwargs.pop("backend", None)
        envs = args[0] if args else kwargs.get("create_env_fn")
        count = count or (None if isinstance(envs, Sequence) else 1)
        return kind(*args, **kwargs.pop("backend_options", None) or {}, **kwargs, num_workers=count)

    @signature_of(torchrl.collectors.Collector)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        true = TRUE | {"backend": ["direct"], "num_collectors": [1]}
        super().__init__(
            options := bind(torchrl.collectors.Collector, args, kwargs, SUPPORTED | {"track_traj_ids"}, true)
        )
        if options.policy is not None and options.policy_factory is not None:
            raise TypeError("give a policy or a policy_factory, not both")
        if not options.track_traj_ids and (options.split_trajs or options.trajs_per_batch):
            raise ValueError("split_trajs and trajs_per_batch need track_traj_ids=True")
        for name in ("storing_device", "policy_device", "env_device"):
            setattr(options, name, device := getattr(options, name) and torch.device(getattr(options, name)))
            setattr(self, name, device)
        envs = options.create_env_fn
        if isinstance(envs, Sequence) and len(envs) != 1:
            raise ValueError(f"there are {len(envs)} envs. Give num_collectors={len(envs)}, or a ParallelEnv of them.")
        self._loop = loop = Loop(envs[0] if isinstance(envs, Sequence) else envs, options)
        self.policy = self._source = options.policy
        if options.policy_factory is not None:
            self.policy = self._source = from_factory(options.policy_factory, lambda: EnvSpecs.from_torchrl(loop.env))
        devices = {t.device for t in self.policy.parameters()} if isinstance(self.policy, torch.nn.Module) else set()
        if self.policy_device and devices - {torch.empty(0, device=self.policy_device).device, torch.device("meta")}:
            self.policy = copy.deepcopy(self.policy).to(self.policy_device)
        loop.use(self.policy)
        self.env, self.policy_version_tracker, self._acting = loop.env, loop.version, [self.policy]
        self.n_env = self.env.batch_size.numel()
        self.frames_per_batch = -(-whole_number("frames_per_batch", options.frames_per_batch, 1) // self.n_env)
        self.requested_frames_per_batch = self.frames_per_batch * self.n_env

    def _next_batches(self) -> list[TensorDictBase]:
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()
        return [self._loop.collect(self.requested_frames_per_batch, self._is_random(), self.exploration_type)]

    def _finished(self, batch: TensorDictBase) -> TensorDictBase:
        batch = super()._finished(batch)
        if self.post_collect_hook is not None:
            self.post_collect_hook(batch)
        return batch

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the env, and return the next seed. As in TorchRL, call `reset` to begin from it."""
        with self.pause():
            return self.env.set_seed(seed, static_seed=static_seed)  # type: ignore[no-any-return]

    def reset(self, index: Any = None, **kwargs: Any) -> None:
        with self.pause():
            self._loop.reset(index, **kwargs)
            if index is None:
                self._open, self._whole = {}, []

    def state_dict(self) -> OrderedDict[str, Any]:
        with self.pause():
            return OrderedDict(self._policy_state(self.policy) | self._loop.state_dict() | self._counters())

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        with self.pause():
            if "policy_state_dict" in state_dict:
                self.policy.load_state_dict(state_dict["policy_state_dict"], **kwargs)
            self._loop.load_state_dict(state_dict)
            self._load_counters(state_dict)

    def getattr_env(self, attr: str) -> Any:
        return getattr(self.env, attr)

    def _close(self, close_env: bool) -> None:
        if close_env and not self.env.is_closed:
            self.env.close()

    def __repr__(self) -> str:
        return f"Collector(env={self.env}, frames_per_batch={self.requested_frames_per_batch})"
