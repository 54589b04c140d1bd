"""TorchRL's multi-process collectors."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torchrl.collectors
from tensordict import TensorDictBase
from torchrl.envs.transforms import PolicyVersion

from ..collectors import WorkerPool
from ..common.arguments import whole_number
from ..common.captured_tensors import TensorWatcher, find_captured
from ..common.transform_statistics import merge_statistics
from .collector_worker import Worker
from .compat_collector import SUPPORTED, TRUE, Base
from .policy_caller import from_factory
from .torchrl_arguments import bind, each, signature_of

_SUPPORTED = SUPPORTED | {
    "num_workers",
    "update_at_each_batch",
    "cat_results",
    "init_fn",
    "num_threads",
    "num_sub_threads",
}
_PER_WORKER = ("create_env_kwargs", "storing_device", "policy_device", "env_device")
_OURS_ALONE = ("create_env_fn", "policy", "policy_factory", "postproc", "replay_buffer")


class _Multi(Base):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(options := bind(torchrl.collectors.MultiSyncCollector, args, kwargs, _SUPPORTED, TRUE))
        envs = options.create_env_fn
        count = options.num_workers or (len(envs) if isinstance(envs, Sequence) else None)
        count = self.num_workers = whole_number("num_workers", count, 1)
        self.create_env_fn, self.cat_results = each(envs, count, "create_env_fn"), options.cat_results
        if self.cat_results not in (None, "stack") and not (
            isinstance(self, MultiSyncCollector) and type(self.cat_results) is int
        ):
            raise ValueError(f"cat_results is 'stack', or for MultiSyncCollector a dimension, not {self.cat_results!r}")
        self._sizes = [
            whole_number("frames_per_batch", n, 1) for n in each(options.frames_per_batch, count, "frames_per_batch")
        ]
        self.requested_frames_per_batch = (
            sum(self._sizes) if isinstance(options.frames_per_batch, Sequence) else self._sizes[0]
        )
        if isinstance(self, MultiSyncCollector) and not isinstance(options.frames_per_batch, Sequence):
            self._sizes = [-(-size // count) for size in self._sizes]
        tracker = options.track_policy_version
        self.policy_version_tracker = PolicyVersion() if tracker is True else tracker or None
        if options.num_threads is not None:
            torch.set_num_threads(options.num_threads)
        self._watchers = [
            TensorWatcher(find_captured([make, self._own(index).create_env_kwargs]).tensors)
            for index, make in enumerate(self.create_env_fn)
        ]
        self._pool = WorkerPool([self._builder(index) for index in range(count)])
        self._arrived: deque[tuple[int, TensorDictBase]] = deque()
        self._statistics: Any = None
        self._attach_policies(options)

    def _own(self, index: int) -> Any:
        """The options as one worker needs them."""
        own = copy.copy(self._options)
        for name in _PER_WORKER:
            value = each(getattr(own, name), self.num_workers, name)[index]
            setattr(own, name, torch.device(value) if value is not None and name.endswith("device") else value)
        vars(own).update(dict.fromkeys(_OURS_ALONE))
        return own

    def _builder(self, index: int) -> Any:
        captured = self._watchers[index].tensors
        return functools.partial(Worker, self.create_env_fn[index], captured, self._own(index), index, self.num_workers)

    def _attach_policies(self, options: Any) -> None:
        self.policy = self._source = options.policy
        factories = each(options.policy_factory, self.num_workers, "policy_factory")
        built = {id(f): f and from_factory(f, lambda: self._ask("specs", [0])[0]) for f in dict.fromkeys(factories)}
        self._policies = [self._source if factory is None else built[id(factory)] for factory in factories]
        self._acting = list({id(policy): policy for policy in self._policies}.values())
        self.policy = self._acting[0] if self.policy is None else self.policy
        self._weights_changed()
        for policy in self._acting:
            if isinstance(policy, torch.nn.Module) and any(map(torch.nn.parameter.is_lazy, policy.parameters())):
                policy.load_state_dict(self._ask("first_weights", [self._policies.index(policy)])[0])
        self._weights_changed()

    def _weights_changed(self) -> None:
        """Only here, in the caller's thread: a loss swaps a policy's parameters while it runs."""
        for index, policy in enumerate(self._policies):
            if policy is not None:
                self._pool.set_policy(index, policy)

    def _submit(self, indices: Iterable[int]) -> None:
        if not self.is_running():
            if self._options.update_at_each_batch:
                self.update_policy_weights_()
            else:
                self._weights_changed()
        for index in indices:
            changes, random = self._watchers[index].changes(), self._is_random()
            request = self._sizes[index], random, self.exploration_type, changes, self._statistics, self.policy_version
            self._pool.submit(index, "collect", *request)

    def _receive(self, count: int) -> None:
        replies = sorted((self._pool.result() for _ in range(count)), key=lambda reply: reply[0])
        self._arrived += [(index, batch) for index, (batch, _) in replies]
        if readings := [reading for _, (_, reading) in replies if reading]:
            self._statistics = merge_statistics(readings, self._watchers[replies[0][0]].tensors, self._statistics)

    def _ask(self, method: str, indices: Iterable[int], *args: Any) -> list[Any]:
        self._receive(len(self._pool.busy))
        for index in (indices := list(indices)):
            self._pool.submit(index, method, *args)
        replies = dict(self._pool.result() for _ in indices)
        return [replies[index] for index in indices]

    def start(self) -> None:
        self._weights_changed()
        super().start()

    @contextlib.contextmanager
    def _beginning_anew(self) -> Iterator[None]:
        with self.pause():
            yield
            self._arrived.clear()
            self._open, self._whole = {}, []

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed each worker with what the one before it returned, and reset them all."""
        with self._beginning_anew():
            for index in range(self.num_workers):
                (seed,) = self._ask("set_seed", [index], seed, static_seed)
            self.reset()
        return seed

    def reset(self, reset_idx: Sequence[bool] | None = None) -> None:
        chosen = [index for index in range(self.num_workers) if reset_idx is None or reset_idx[index]]
        with self._beginning_anew() if reset_idx is None else self.pause():
            self._ask("reset", chosen)

    def state_dict(self) -> OrderedDict[str, Any]:
        with self.pause():
            self._receive(len(self._pool.busy))
            states = zip(
                self._policies, self._ask("state_dict", range(self.num_workers), self._statistics), strict=True
            )
            workers = {f"worker{index}": self._policy_state(policy) | own for index, (policy, own) in enumerate(states)}
            return OrderedDict(workers | self._counters())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        with self._beginning_anew():
            for index, policy in enumerate(self._policies):
                if "policy_state_dict" in (state := state_dict[f"worker{index}"]):
                    policy.load_state_dict(state["policy_state_dict"])
                self._ask("load_state_dict", [index], state)
            self._load_counters(state_dict)
            self._statistics = None

    def getattr_env(self, attr: str) -> Any:
        with self.pause():
            for value in self._ask("attribute", [0], attr)[0]:
                return value
        raise AttributeError(f"the env has no attribute {attr!r}")

    def _close(self, close_env: bool) -> None:
        self._pool.close()

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(num_workers={self.num_workers}, frames_per_batch={self.requested_frames_per_batch})"
        )


class MultiSyncCollector(_Multi):
    """Takes the arguments of `torchrl.collectors.MultiSyncCollector`. A batch has a part from every worker."""

    @signature_of(torchrl.collectors.MultiSyncCollector)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def _next_batches(self) -> list[TensorDictBase]:
        self._submit(sorted({*range(self.num_workers)} - {*self._pool.busy, *dict(self._arrived)}))
        self._receive(len(self._pool.busy))
        parts = [batch for _, batch in sorted(self._arrived, key=lambda arrival: arrival[0])]
        self._arrived.clear()
        if self.replay_buffer is not None:
            return parts
        if len({part.device for part in parts}) > 1:
            parts = [part.cpu() for part in parts]
        return [torch.stack(parts) if self.cat_results in (None, "stack") else torch.cat(parts, self.cat_results)]


class MultiAsyncCollector(_Multi):
    """Takes the arguments of `torchrl.collectors.MultiAsyncCollector`. Each batch is one worker's, as they finish."""

    @signature_of(torchrl.collectors.MultiAsyncCollector)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def _next_batches(self) -> list[TensorDictBase]:
        if idle := {*range(self.num_workers)} - {*self._pool.busy, *dict(self._arrived)}:
            self._submit(sorted(idle))
        if not self._arrived:
            self._receive(1)
        index, batch = self._arrived.popleft()
        self._frames += batch.numel()  # for whether the next is random
        self._submit([index] if self._frames < self.total_frames else [])
        self._frames -= batch.numel()
        return [batch]


class AsyncCollector(MultiAsyncCollector):
    """Takes the arguments of `torchrl.collectors.AsyncCollector`: one env, in a worker that collects ahead."""

    @signature_of(torchrl.collectors.AsyncCollector)
    def __init__(self, create_env_fn: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__([create_env_fn], *args, **kwargs)
