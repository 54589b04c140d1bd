"""TorchRL's collectors that have workers. They differ only in when they ask for batches, and how they join them."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torchrl.collectors
from tensordict import TensorDictBase
from torch.nn.parameter import is_lazy

from ..common.arguments import whole_number
from .collector_pool import CollectorPool
from .collector_worker import BatchRequest, CollectorWorker, CollectorWorkerSetup
from .compat_collector import CompatCollector
from .policy_lifecycle import GivenWeights, call_policy_factory, copy_weights, load_policy_state, policy_state
from .rollout_options import Devices, RolloutOptions
from .torchrl_arguments import MultiCollectorArguments, UserPolicy, per_worker, read_arguments, signature_of


class _MultiCollector(CompatCollector):
    """Starts a worker for each env, and keeps the policies that the workers act with copies of."""

    # Whether a batch has a part from every worker, so that the workers share `frames_per_batch` among them.
    _joins_batches: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # TorchRL's `MultiAsyncCollector` takes the same arguments, but its signature does not list them.
        arguments = read_arguments(MultiCollectorArguments, torchrl.collectors.MultiSyncCollector, args, kwargs)
        super().__init__(arguments)
        self.num_workers = _count_workers(arguments)
        self.create_env_fn = per_worker("create_env_fn", arguments.create_env_fn, self.num_workers)
        self.cat_results = arguments.cat_results
        _check_cat_results(self.cat_results, self._joins_batches)

        split = _split_frames(arguments.frames_per_batch, self.num_workers, self._joins_batches)
        self.requested_frames_per_batch = split.requested
        self._frames_by_worker = split.by_worker

        if arguments.num_threads is not None:
            torch.set_num_threads(arguments.num_threads)
        self._update_at_each_batch = arguments.update_at_each_batch
        self._workers = CollectorPool(self._worker_setups(arguments))

        self._policy_by_worker = self._build_policies(arguments)
        self.policy = self._policy_by_worker[0] if arguments.policy is None else arguments.policy
        self._send_policies()
        self._initialize_lazy_layers()

    def start(self) -> None:
        self._send_policies()
        super().start()

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed each worker with what the one before it returned, and reset them all."""
        with self.pause():
            for index in range(self.num_workers):
                seed = self._workers.call(index, CollectorWorker.set_seed, seed, static_seed)
            self.reset()
        return seed

    def reset(self, reset_idx: Sequence[bool] | None = None) -> None:
        """Reset the env of every worker, or of those for which `reset_idx` is true."""
        with self.pause():
            if reset_idx is None:
                self._workers.call_each(range(self.num_workers), CollectorWorker.reset)
                self._workers.discard_batches()
                self._trajectories.clear()
            else:
                indices = [index for index in range(self.num_workers) if reset_idx[index]]
                self._workers.call_each(indices, CollectorWorker.reset)

    def state_dict(self) -> OrderedDict[str, Any]:
        with self.pause():
            state: OrderedDict[str, Any] = OrderedDict()
            for index, rollout_state in enumerate(self._workers.state_dicts()):
                state[f"worker{index}"] = policy_state(self._policy_by_worker[index]) | rollout_state
            state.update(self._counters_state())
            return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        with self.pause():
            states = [state_dict[f"worker{index}"] for index in range(self.num_workers)]
            for policy, state in zip(self._policy_by_worker, states, strict=True):
                load_policy_state(policy, state)
            self._workers.load_state_dicts(states)
            self._workers.discard_batches()
            self._load_counters_state(state_dict)

    def getattr_env(self, attr: str) -> Any:
        """Return an attribute of the first worker's env."""
        with self.pause():
            # Ask first, since an error in a worker would close them all.
            if not self._workers.call(0, CollectorWorker.has_env_attribute, attr):
                raise AttributeError(f"the env has no attribute {attr!r}")
            return self._workers.call(0, CollectorWorker.env_attribute, attr)

    def __repr__(self) -> str:
        name = type(self).__name__
        return f"{name}(num_workers={self.num_workers}, frames_per_batch={self.requested_frames_per_batch})"

    def _worker_setups(self, arguments: MultiCollectorArguments) -> list[CollectorWorkerSetup]:
        env_kwargs = per_worker("create_env_kwargs", arguments.create_env_kwargs, self.num_workers)
        storing_devices = per_worker("storing_device", self.storing_device, self.num_workers)
        policy_devices = per_worker("policy_device", self.policy_device, self.num_workers)
        env_devices = per_worker("env_device", self.env_device, self.num_workers)

        setups = []
        for index in range(self.num_workers):
            devices = Devices.parse(storing_devices[index], policy_devices[index], env_devices[index])
            setup = CollectorWorkerSetup(
                worker_index=index,
                num_workers=self.num_workers,
                env_maker=self.create_env_fn[index],
                env_kwargs=env_kwargs[index],
                rollout_options=RolloutOptions.from_arguments(arguments, devices, self.policy_version_tracker),
                num_sub_threads=arguments.num_sub_threads,
                init_fn=arguments.init_fn,
                pre_collect_hook=arguments.pre_collect_hook,
                post_collect_hook=arguments.post_collect_hook,
            )
            setups.append(setup)
        return setups

    def _build_policies(self, arguments: MultiCollectorArguments) -> list[UserPolicy]:
        """Return each worker's policy. Workers with the same factory share one. Those with none get `policy`."""
        factories = per_worker("policy_factory", arguments.policy_factory, self.num_workers)
        policy_by_factory: dict[Callable[..., UserPolicy] | None, UserPolicy] = {None: arguments.policy}
        for factory in factories:
            if factory not in policy_by_factory:
                policy_by_factory[factory] = call_policy_factory(
                    factory, lambda: self._workers.call(0, CollectorWorker.specs)
                )
        return [policy_by_factory[factory] for factory in factories]

    def _initialize_lazy_layers(self) -> None:
        """Take a lazy policy's first weights from one of its workers, or each would draw its own."""
        for index, policy in enumerate(self._policy_by_worker):
            if isinstance(policy, torch.nn.Module) and any(map(is_lazy, policy.parameters())):
                policy.load_state_dict(self._workers.call(index, CollectorWorker.first_weights))
        self._send_policies()

    def _send_policies(self) -> None:
        """Give the pool the policies as they are now.

        The background thread must not call this: in the user's thread, a loss swaps a policy's parameters as it runs.
        """
        for index, policy in enumerate(self._policy_by_worker):
            if policy is not None:
                self._workers.set_policy(index, policy)

    def _refresh_policies(self) -> None:
        """Bring the workers' policies up to date, unless the background thread is collecting."""
        if self.is_running():
            return
        if self._update_at_each_batch:
            self.update_policy_weights_()
        else:
            self._send_policies()

    def _request_batches(self, worker_indices: Sequence[int], random_actions: bool) -> None:
        """Have these workers collect, with policies that are up to date."""
        self._refresh_policies()
        for index in worker_indices:
            request = BatchRequest(
                self._frames_by_worker[index], random_actions, self.exploration_type, self.policy_version
            )
            self._workers.request_batch(index, request)

    def _first_policy(self) -> UserPolicy:
        return self._policy_by_worker[0]

    def _update_weights(self, source: GivenWeights | None) -> None:
        if source is None:
            source = self._arguments.policy
        distinct_policies = {id(policy): policy for policy in self._policy_by_worker}
        for policy in distinct_policies.values():
            copy_weights(policy, source)
        self._send_policies()

    def _close(self, close_env: bool) -> None:
        self._workers.close()


def _count_workers(arguments: MultiCollectorArguments) -> int:
    count = arguments.num_workers
    if not count and isinstance(arguments.create_env_fn, Sequence):
        count = len(arguments.create_env_fn)
    return whole_number("num_workers", count, 1)


class _FrameSplit(NamedTuple):
    """The frames that the user asked for in a batch, and those that each worker collects at a time."""

    requested: int
    by_worker: list[int]


def _split_frames(frames_per_batch: int | Sequence[int], num_workers: int, joins_batches: bool) -> _FrameSplit:
    """A list has each worker's frames. One number is shared among the workers only if their batches are joined."""
    given = per_worker("frames_per_batch", frames_per_batch, num_workers)
    by_worker = [whole_number("frames_per_batch", frames, 1) for frames in given]
    if isinstance(frames_per_batch, Sequence):
        return _FrameSplit(sum(by_worker), by_worker)
    requested = by_worker[0]
    if joins_batches:
        by_worker = [math.ceil(requested / num_workers)] * num_workers
    return _FrameSplit(requested, by_worker)


def _check_cat_results(cat_results: str | int | None, joins_batches: bool) -> None:
    if cat_results in (None, "stack"):
        return
    if type(cat_results) is not int or not joins_batches:
        raise ValueError(f"cat_results is 'stack', or for MultiSyncCollector a dimension, not {cat_results!r}")


class MultiSyncCollector(_MultiCollector):
    """Takes the arguments of `torchrl.collectors.MultiSyncCollector`. A batch has a part from every worker."""

    _joins_batches = True

    @signature_of(torchrl.collectors.MultiSyncCollector)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def _collect(self) -> list[TensorDictBase]:
        self._request_batches(self._workers.idle_workers(), self._needs_random_actions())
        parts = self._workers.take_all_batches()
        if self.replay_buffer is not None:
            return parts

        if len({part.device for part in parts}) > 1:
            parts = [part.cpu() for part in parts]
        if isinstance(self.cat_results, int):
            return [torch.cat(parts, self.cat_results)]
        return [torch.stack(parts)]


class MultiAsyncCollector(_MultiCollector):
    """Takes the arguments of `torchrl.collectors.MultiAsyncCollector`. Each batch is one worker's, as they finish."""

    _joins_batches = False

    @signature_of(torchrl.collectors.MultiAsyncCollector)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def _collect(self) -> list[TensorDictBase]:
        idle_workers = self._workers.idle_workers()
        if idle_workers:
            self._request_batches(idle_workers, self._needs_random_actions())
        worker_index, batch = self._workers.take_first_batch()

        # That worker collects its next batch while the user works on this one, unless this one is the last.
        is_last = self._frames + batch.numel() >= self.total_frames
        if is_last:
            self._refresh_policies()  # With `update_at_each_batch`, the last batch counts a policy version too.
        else:
            self._request_batches([worker_index], self._needs_random_actions(uncounted_frames=batch.numel()))
        return [batch]


class AsyncCollector(MultiAsyncCollector):
    """Takes the arguments of `torchrl.collectors.AsyncCollector`: one env, in a worker that collects ahead."""

    @signature_of(torchrl.collectors.AsyncCollector)
    def __init__(self, create_env_fn: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__([create_env_fn], *args, **kwargs)
