"""TorchRL's collectors that have workers. They differ only in when they ask for batches, and how they join them."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torchrl.collectors
from tensordict import TensorDict, TensorDictBase
from torch.nn.parameter import is_lazy

from ..common.arguments import whole_number
from ..common.copied_generators import warn_of_copied_generators
from ..common.refusals import Fixed, Refused
from .collector_pool import CollectorPool
from .collector_worker import CollectorWorker, CollectorWorkerSetup
from .compat_collector import CompatCollector, Hook
from .env_setup import with_copies_reseeded
from .policy_lifecycle import GivenWeights, call_policy_factory, copy_weights, load_policy_state, policy_state
from .progress import Stats
from .rollout_options import Devices, RolloutOptions
from .torchrl_arguments import MultiCollectorArguments, UserPolicy, per_worker, read_arguments, signature_of
from .worker_view import Query

_NO_PROCESSES = "It keeps its processes to itself. Reach the workers with map_fn and get_distant_attr."


class _MultiCollector(CompatCollector):
    """Starts a worker for each env, and keeps the policies that the workers act with copies of."""

    # Whether a batch has a part from every worker, so that the workers share `frames_per_batch` among them.
    _joins_batches: bool

    collector_class = Fixed(None)
    preemptive_threshold = Fixed(1.0)
    frames_per_worker = Fixed(math.inf)
    fake_tensordict = Refused("Nor does TorchRL's. Call it on a Collector with no workers.")
    procs = Refused(_NO_PROCESSES)
    pipes = Refused(_NO_PROCESSES)
    queue_out = Refused(_NO_PROCESSES)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # TorchRL's `MultiAsyncCollector` takes the same arguments, but its signature does not list them.
        arguments = read_arguments(MultiCollectorArguments, torchrl.collectors.MultiSyncCollector, args, kwargs)
        super().__init__(arguments)
        self.num_workers = _count_workers(arguments)
        self._num_workers = self.num_workers
        self.create_env_fn = per_worker("create_env_fn", arguments.create_env_fn, self.num_workers)
        env_kwargs = per_worker("create_env_kwargs", arguments.create_env_kwargs, self.num_workers)
        self.create_env_kwargs: list[Mapping[str, Any]] = [{} if kwargs is None else kwargs for kwargs in env_kwargs]
        self.policy_factory = per_worker("policy_factory", arguments.policy_factory, self.num_workers)
        devices = _devices_by_worker(arguments, self.num_workers)
        self.storing_device, self.policy_device, self.env_device = zip(*devices, strict=True)
        self.cat_results = arguments.cat_results
        _check_cat_results(self.cat_results, self._joins_batches)

        split = _split_frames(arguments.frames_per_batch, self.num_workers, self._joins_batches)
        self.requested_frames_per_batch = split.requested
        self._frames_by_worker = split.by_worker

        if arguments.num_threads is not None:
            torch.set_num_threads(arguments.num_threads)
        self.num_threads = torch.get_num_threads()
        self.num_sub_threads = arguments.num_sub_threads
        self.update_at_each_batch = arguments.update_at_each_batch
        self._workers = CollectorPool(self._worker_setups(arguments, devices))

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
                self._forget_episodes()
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
        (value,) = self._ask({0: self._query(0, "getattr_env", (attr,))})
        return value

    def get_distant_attr(self, attr: str) -> list[Any]:
        """Return what a path such as "env.transform[0].max_steps" leads to in each worker."""
        return self._ask({index: self._query(index, attr) for index in range(self.num_workers)})

    def map_fn(
        self,
        method_name: str,
        list_of_args: Sequence[tuple[Any, ...]] | None = None,
        list_of_kwargs: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[Any]:
        """Call the method that a path leads to in each worker. The lists have each worker's arguments."""
        if list_of_args is None:
            list_of_args = [()] * self.num_workers
        args = per_worker("list_of_args", list_of_args, self.num_workers)
        kwargs = per_worker("list_of_kwargs", list_of_kwargs, self.num_workers)
        indices = range(self.num_workers)
        return self._ask({index: self._query(index, method_name, args[index], kwargs[index]) for index in indices})

    def stats(self, workers: str = "aggregate") -> Stats:
        """Any but the aggregate waits for the batches that are under way."""
        stats = super().stats(workers)
        stats["workers"] = self.num_workers
        stats["workers_alive"] = self._workers.num_alive
        if workers != "aggregate":
            for index, own in enumerate(self.map_fn("stats")):
                stats |= {f"worker_{index}/{name}": value for name, value in own.items()}
        return stats

    def frames_per_batch_worker(self, *, worker_idx: int | None = None) -> int:
        if worker_idx is None:
            return math.ceil(sum(self._frames_by_worker) / self.num_workers)
        return self._frames_by_worker[worker_idx]

    def worker_policy_versions(self) -> dict[int, int | str | None]:
        """A worker is told the version with each request, so all collect their next batch with the latest."""
        return dict.fromkeys(range(self.num_workers), self.policy_version)

    def get_cached_weights(self, model_id: str) -> None:
        """TorchRL caches weights only for a `weight_updater`."""

    def _query(
        self, index: int, path: str, args: tuple[Any, ...] | None = None, kwargs: Mapping[str, Any] | None = None
    ) -> Query:
        return Query(path, args, kwargs or {}, self._frames_by_worker[index], self.policy_version)

    def _ask(self, queries: Mapping[int, Query]) -> list[Any]:
        with self.pause():
            self._send_policies()
            return self._workers.ask(queries)

    def _set_hook(self, name: str, hook: Hook) -> None:
        if not self.closed:
            with self.pause():
                self._workers.call_each(range(self.num_workers), CollectorWorker.set_hook, name, hook)
        super()._set_hook(name, hook)

    def __repr__(self) -> str:
        name = type(self).__name__
        return f"{name}(num_workers={self.num_workers}, frames_per_batch={self.requested_frames_per_batch})"

    def _worker_setups(
        self, arguments: MultiCollectorArguments, devices: Sequence[Devices]
    ) -> list[CollectorWorkerSetup]:
        makers = with_copies_reseeded(self.create_env_fn)
        warn_of_copied_generators(list(zip(makers, self.create_env_kwargs, strict=True)))
        setups = []
        for index in range(self.num_workers):
            setup = CollectorWorkerSetup(
                worker_index=index,
                num_workers=self.num_workers,
                env_maker=makers[index],
                env_kwargs=self.create_env_kwargs[index],
                rollout_options=RolloutOptions.from_arguments(arguments, devices[index], self.policy_version_tracker),
                num_sub_threads=arguments.num_sub_threads,
                init_fn=arguments.init_fn,
                hooks=self._hooks,
            )
            setups.append(setup)
        return setups

    def _build_policies(self, arguments: MultiCollectorArguments) -> list[UserPolicy]:
        """Return each worker's policy. Workers with the same factory share one. Those with none get `policy`."""
        factories = self.policy_factory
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
        if self.update_at_each_batch:
            self.update_policy_weights_()
        else:
            self._send_policies()

    def _request_batches(self, worker_indices: Sequence[int], random_actions: bool) -> None:
        """Have these workers collect, with policies that are up to date."""
        self._refresh_policies()
        for index in worker_indices:
            self._workers.request_batch(index, self._request_for(self._frames_by_worker[index], random_actions))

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


def _devices_by_worker(arguments: MultiCollectorArguments, num_workers: int) -> list[Devices]:
    storing = per_worker("storing_device", arguments.storing_device, num_workers)
    policy = per_worker("policy_device", arguments.policy_device, num_workers)
    env = per_worker("env_device", arguments.env_device, num_workers)
    default = per_worker("device", arguments.device, num_workers)
    return list(map(Devices.parse, storing, policy, env, default))


class _FrameSplit(NamedTuple):
    """The frames that the user asked for in a batch, and those that each worker collects at a time."""

    requested: int
    by_worker: list[int]


def _split_frames(frames_per_batch: int | Sequence[int], num_workers: int, joins_batches: bool) -> _FrameSplit:
    """A batch has the frames of one number, or the sum of a list. Workers whose batches are joined share those."""
    given = per_worker("frames_per_batch", frames_per_batch, num_workers)
    by_worker = [whole_number("frames_per_batch", frames, 1) for frames in given]
    is_list = isinstance(frames_per_batch, Sequence)
    requested = sum(by_worker) if is_list else by_worker[0]
    if not joins_batches:
        by_worker = [requested] * num_workers
    elif not is_list:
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

    buffers = Refused("Keep the batches that it yields.")
    out_buffer = Refused("Keep the batches that it yields.")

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
        # Parts whose keys or shapes differ, as those of different tasks do, make a lazy stack.
        return [TensorDict.maybe_dense_stack(parts)]


class MultiAsyncCollector(_MultiCollector):
    """Takes the arguments of `torchrl.collectors.MultiAsyncCollector`. Each batch is one worker's, as they finish."""

    _joins_batches = False

    out_tensordicts = Refused("Keep the batches that it yields.")
    running = Refused("Read closed, or after start() call is_running.")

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
