"""Keeps the workers' copies of a policy equal to the caller's.

The policy's tensors are copied through shared memory before every batch. The rest of it travels as a pickle, which is
made and sent again only when the policy has changed in more than its tensors' values. So a plain attribute, or
`eval()`, reaches the workers just as a weight does.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ...specs.leaves import Array
from ..processes.shared_memory import Arena, Region
from .policy_pickling import PolicyPickle, TensorPlace, outline_of, pickle_policy, unpickle_policy

Generator = np.random.BitGenerator | random.Random | torch.Generator


class CopySettings(NamedTuple):
    """What a copy of a policy needs in order to act as it would in the caller.

    Attributes:
        default_dtype, aggregate_log_probs: The caller's global settings of torch and TensorDict.
        generators: The random generators that the copy owns.
    """

    default_dtype: torch.dtype
    aggregate_log_probs: bool
    generators: tuple[Generator, ...] = ()

    @classmethod
    def of_this_process(cls) -> CopySettings:
        from tensordict.nn import composite_lp_aggregate

        return cls(torch.get_default_dtype(), bool(composite_lp_aggregate(nowarn=True)))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        from tensordict.nn import set_composite_lp_aggregate

        own_dtype = torch.get_default_dtype()
        torch.set_default_dtype(self.default_dtype)
        # Every worker got the same generators, and would draw the same numbers from them.
        for generator in self.generators:
            _reseed(generator, int(torch.randint(2**62, ())))
        try:
            with set_composite_lp_aggregate(self.aggregate_log_probs):
                yield
        finally:
            torch.set_default_dtype(own_dtype)


def _reseed(generator: Generator, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


class PolicySnapshot(NamedTuple):
    """A policy as it was at one moment, except that its tensors are the live ones."""

    outline: list[Any]
    pickle: PolicyPickle


def snapshot_policy(policy: Any, settings: CopySettings, previous: PolicySnapshot | None) -> PolicySnapshot:
    """Return `previous` itself, if the policy has changed only in its tensors' values."""
    sent_settings = settings._replace(generators=())
    try:
        outline = [sent_settings, *outline_of(policy)]
        if previous is not None and previous.outline == outline:
            return previous
        return PolicySnapshot(outline, pickle_policy((policy, sent_settings)))
    except Exception as error:
        raise TypeError(
            f'the policy cannot be sent to the workers: {error}. Use inference="central" to run it here.'
        ) from error


class PolicyUpdate(NamedTuple):
    """What a worker is sent before each batch.

    Attributes:
        pickled: The policy without its tensors, or None if the worker has that already.
        tensors: Where their bytes are in shared memory. Where there is none, as on Ray, the bytes themselves.
    """

    pickled: bytes | None
    tensors: Region | Array


class PolicySender:
    """The caller's side."""

    def __init__(self, arena: Arena | None) -> None:
        self._arena = arena
        self.snapshot: PolicySnapshot | None = None  # The latest that was given to `update`.
        self.tensors: Region | Array = Region(0, 0)
        self._views: list[torch.Tensor] = []
        self._receivers: set[Hashable] = set()  # Those that have had the pickle.

    def update(self, snapshot: PolicySnapshot) -> None:
        """Copy the current values of the policy's tensors to where the workers will read them."""
        if snapshot is not self.snapshot:
            memory = self._memory_for(snapshot.pickle.num_bytes)
            self._views = [place.view(memory) for place in snapshot.pickle.places]
            self._receivers = set()
            self.snapshot = snapshot
        _copy_tensors(self._views, snapshot.pickle.tensors)

    def _memory_for(self, num_bytes: int) -> torch.Tensor:
        if self._arena is None:
            self.tensors = np.zeros(num_bytes, np.uint8)
            return torch.from_numpy(self.tensors)
        assert isinstance(self.tensors, Region)
        if num_bytes >= self.tensors.size:
            # A region is never given back, so there is room for the policy to grow.
            self.tensors = self._arena.allocate(2 * num_bytes)
        return torch.from_numpy(self.tensors.map_bytes(self._arena.descriptor))

    def pickle_for(self, receiver: Hashable) -> bytes | None:
        """Return the pickle the first time that it is asked for on behalf of this worker process, and then None."""
        assert self.snapshot is not None
        if receiver in self._receivers:
            return None
        self._receivers.add(receiver)
        return self.snapshot.pickle.data


class PolicyCopy:
    """A worker's side. Its tensors are its own, so a policy that writes to them disturbs no other worker."""

    def __init__(self, arena_descriptor: int | None, device: torch.device) -> None:
        self._arena_descriptor = arena_descriptor
        self._device = device
        self.policy: Any = None
        self.settings: CopySettings | None = None
        self._tensors: list[torch.Tensor] = []
        self._places: list[TensorPlace] = []
        self._views: list[torch.Tensor] = []

    def update(self, update: PolicyUpdate) -> None:
        # Shared memory stays where it is until a new pickle comes, so the views of it stay valid.
        if update.pickled is not None or not isinstance(update.tensors, Region):
            memory = self._memory_of(update.tensors)
            if update.pickled is not None:
                self._load(update.pickled, memory)
            self._views = [place.view(memory) for place in self._places]
        _copy_tensors(self._tensors, self._views)

    def _memory_of(self, tensors: Region | Array) -> torch.Tensor:
        if not isinstance(tensors, Region):
            return torch.tensor(tensors)
        assert self._arena_descriptor is not None
        return torch.from_numpy(tensors.map_bytes(self._arena_descriptor))

    def _load(self, pickled: bytes, memory: torch.Tensor) -> None:
        loaded = unpickle_policy(pickled, memory, self._device)
        self.policy, settings = loaded.value
        generators = tuple(item for item in loaded.objects if isinstance(item, Generator))
        self.settings = settings._replace(generators=generators)
        self._tensors = loaded.tensors
        self._places = loaded.places


def _copy_tensors(targets: Iterable[torch.Tensor], sources: Iterable[torch.Tensor]) -> None:
    with torch.inference_mode():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
