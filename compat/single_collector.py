"""TorchRL's `Collector`, which runs one `TensorDictRollout` in the caller's process."""

from __future__ import annotations

import copy
import inspect
import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torchrl.collectors
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import EnvBase
from torchrl.modules import RandomPolicy

from ..common.arguments import whole_number
from ..common.refusals import NotSupportedError, Refused
from ..specs import EnvSpecs
from .compat_collector import CompatCollector
from .env_setup import build_collector_env
from .multi_collectors import MultiAsyncCollector, MultiSyncCollector
from .policy_lifecycle import (
    GivenWeights,
    announce_new_weights,
    call_policy_factory,
    copy_weights,
    load_policy_state,
    policy_state,
)
from .rollout_options import Devices, RolloutOptions
from .tensordict_rollout import TensorDictRollout
from .torchrl_arguments import EnvMaker, SingleCollectorArguments, UserPolicy, read_arguments, signature_of


class Collector(CompatCollector):
    """Takes the arguments of `torchrl.collectors.Collector`, and collects in this process.

    With `num_collectors`, or `backend="process"`, it gives a `MultiSyncCollector` or `MultiAsyncCollector` by `sync`.
    """

    get_weights_fn = Refused("Read the weights of the policy that you gave.")

    @signature_of(torchrl.collectors.Collector)
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if _asks_for_workers(kwargs):
            return _collector_with_workers(*args, **kwargs)
        return super().__new__(cls)

    @signature_of(torchrl.collectors.Collector)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = read_arguments(SingleCollectorArguments, torchrl.collectors.Collector, args, kwargs)
        super().__init__(arguments)
        if arguments.policy is not None and arguments.policy_factory is not None:
            raise TypeError("give a policy or a policy_factory, not both")
        if not arguments.track_traj_ids and (arguments.split_trajs or arguments.trajs_per_batch):
            raise ValueError("split_trajs and trajs_per_batch need track_traj_ids=True")

        devices = Devices.parse(
            arguments.storing_device, arguments.policy_device, arguments.env_device, arguments.device
        )
        self.storing_device = devices.storing
        self.policy_device = devices.policy
        self.track_traj_ids = arguments.track_traj_ids
        self.return_same_td = arguments.return_same_td
        options = RolloutOptions.from_arguments(
            arguments, devices, self.policy_version_tracker, arguments.track_traj_ids
        )
        env = build_collector_env(_only_env(arguments.create_env_fn), arguments.create_env_kwargs, options)

        self._original_policy = arguments.policy
        if arguments.policy_factory is not None:
            self._original_policy = call_policy_factory(arguments.policy_factory, lambda: EnvSpecs.from_torchrl(env))
        self._acting_policy = _on_device(self._original_policy, devices.policy)
        self._rollout = TensorDictRollout(env, self._acting_policy, options)
        self.policy = RandomPolicy(env.full_action_spec) if self._acting_policy is None else self._acting_policy
        self.env_device = self.env.device

        # As in TorchRL, `frames_per_batch` counts the steps of each env, and the requested frames are those of all.
        self.n_env = self.env.batch_size.numel()
        self.frames_per_batch = math.ceil(whole_number("frames_per_batch", arguments.frames_per_batch, 1) / self.n_env)
        self.requested_frames_per_batch = self.frames_per_batch * self.n_env

    @property
    def env(self) -> EnvBase:
        return self._rollout.env

    @env.setter
    def env(self, env: EnvBase) -> None:
        if env is not self._rollout.env:
            raise NotSupportedError("rollspec's Collector does not support setting env. Give it a TransformedEnv.")

    @property
    def policy_weights(self) -> TensorDictBase:
        """The tensors that the policy acts with, and not copies of them."""
        if not isinstance(self._acting_policy, torch.nn.Module):
            return TensorDict()
        return TensorDict.from_module(self._acting_policy).data

    def rollout(self) -> TensorDictBase:
        """Collect a batch that is not counted towards `total_frames`, post-processed or written to the buffer."""
        with self.pause(), self._interruptible():
            (batch,) = self._collect()
            self._progress.stepped_frames += batch.numel()
        return batch

    def fake_tensordict(self) -> TensorDictBase:
        """Return zeros with the keys and shapes of a batch, after `postproc`."""
        return super()._postprocess(self._rollout.zero_batch(self.frames_per_batch))

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the env, and return the next seed. As in TorchRL, call `reset` to begin from it."""
        with self.pause():
            next_seed: int = self.env.set_seed(seed, static_seed=static_seed)
        return next_seed

    def reset(self, index: Any = None, **kwargs: Any) -> None:
        """Reset the whole env, or only the part of a batched env that `index` selects."""
        with self.pause():
            self._rollout.reset(index, **kwargs)
            if index is None:
                self._forget_episodes()

    def state_dict(self) -> OrderedDict[str, Any]:
        with self.pause():
            return OrderedDict(policy_state(self._acting_policy) | self._rollout.state_dict() | self._counters_state())

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        with self.pause():
            load_policy_state(self._acting_policy, state_dict, **kwargs)
            self._rollout.load_state_dict(state_dict)
            self._load_counters_state(state_dict)

    def getattr_env(self, attr: str) -> Any:
        return getattr(self.env, attr)

    def __repr__(self) -> str:
        return f"Collector(env={self.env}, frames_per_batch={self.requested_frames_per_batch})"

    def _collect(self) -> list[TensorDictBase]:
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()
        request = self._request_for(self.frames_per_batch * self.n_env, self._needs_random_actions())
        return [self._rollout.collect(request)]

    def _postprocess(self, batch: TensorDictBase) -> TensorDictBase:
        batch = super()._postprocess(batch)
        if self.post_collect_hook is not None:
            self.post_collect_hook(batch)
        return batch

    def _first_policy(self) -> UserPolicy:
        return self._acting_policy

    def _update_weights(self, source: GivenWeights | None) -> None:
        if source is None:
            source = self._original_policy
        copy_weights(self._acting_policy, source)
        announce_new_weights(self._acting_policy)

    def _close(self, close_env: bool) -> None:
        if close_env and not self.env.is_closed:
            self.env.close()


def _asks_for_workers(kwargs: Mapping[str, Any]) -> bool:
    if kwargs.get("backend"):
        return bool(kwargs["backend"] == "process")
    return kwargs.get("num_collectors") is not None


def _collector_with_workers(
    *args: Any,
    backend: str | None = None,
    backend_options: Mapping[str, Any] | None = None,
    num_collectors: int | None = None,
    sync: bool | None = None,
    **kwargs: Any,
) -> MultiSyncCollector | MultiAsyncCollector:
    """Build the collector that these arguments of `Collector` stand for."""
    collector_class = MultiSyncCollector if sync else MultiAsyncCollector
    if backend_options is None:
        backend_options = {}
    if not num_collectors:
        # With None, there is a worker for each env of the list.
        envs = args[0] if args else kwargs.get("create_env_fn")
        num_collectors = None if isinstance(envs, Sequence) else 1
    # A config may spell out the defaults of arguments that only a collector with no workers has.
    for name, parameter in inspect.signature(torchrl.collectors.Collector).parameters.items():
        if name in kwargs and kwargs[name] is parameter.default:
            del kwargs[name]
    return collector_class(*args, **backend_options, **kwargs, num_workers=num_collectors)


def _only_env(envs: EnvMaker | Sequence[EnvMaker]) -> EnvMaker:
    if not isinstance(envs, Sequence):
        return envs
    if len(envs) != 1:
        raise ValueError(f"there are {len(envs)} envs. Give num_collectors={len(envs)}, or a ParallelEnv of them.")
    return envs[0]


def _on_device(policy: UserPolicy, device: torch.device | None) -> UserPolicy:
    """Return the policy itself if it is on the device already, and otherwise a copy there."""
    if device is None or not isinstance(policy, torch.nn.Module):
        return policy
    # A tensor's device has an index, which the one that the user named may lack.
    exact_device = torch.empty(0, device=device).device
    if all(weight.device == exact_device or weight.is_meta for weight in policy.parameters()):
        return policy
    return copy.deepcopy(policy).to(device)
