"""Keeping other processes' copies of a policy equal to the caller's.

Its tensors are copied through shared memory before every batch. The rest travels as a pickle, made again only when
the policy's outline has changed. So a plain attribute, or `eval()`, reaches the workers just as a weight does.
"""

from __future__ import annotations

import io
import operator
import pickle
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch.nn.parallel import DistributedDataParallel

from ...specs.leaves import Array
from ..processes.shared_memory import ALIGNMENT, Arena, Region, round_up
from .forward import GENERATORS, CopySettings

_ATOMS = frozenset([type(None), bool, int, float, str, bytes, torch.dtype, torch.Size, torch.device])
_TENSORS = frozenset([torch.Tensor, torch.nn.Parameter])


class Place(NamedTuple):
    """Where a tensor lies in shared memory, and how to make it again."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool
    parameter: bool

    def view(self, memory: torch.Tensor) -> torch.Tensor:
        size = torch.Size(self.shape).numel() * self.dtype.itemsize
        flat = memory[self.offset : self.offset + size].view(self.dtype)
        if self.channels_last:
            count, channels, height, width = self.shape
            return flat.view(count, height, width, channels).permute(0, 3, 1, 2)
        return flat.view(self.shape)


def _tensor(*place: Any) -> torch.Tensor:
    raise NotImplementedError("a name for pickles to hold; PolicyCopy supplies the function")


class _Pickler(cloudpickle.Pickler):
    """Leaves tensors out."""

    def __init__(self, value: Any) -> None:
        super().__init__(file := io.BytesIO())
        self.tensors: list[torch.Tensor] = []
        self.places: list[Any] = []
        self.size = 0
        self.dump(value)
        self.pickled = file.getvalue()

    def reducer_override(self, item: Any) -> Any:
        kind = type(item)
        if kind is OrderedDict and not item and not vars(item):  # a module has a dozen, which are slow to pickle
            return OrderedDict, ()
        if kind is DistributedDataParallel:  # whose process group cannot travel, and has no part in acting
            return operator.getitem, ((item.module,), 0)
        if kind not in _TENSORS or item.layout is not torch.strided or item.is_meta:
            return super().reducer_override(item)
        last = item.ndim == 4 and not item.is_contiguous() and item.is_contiguous(memory_format=torch.channels_last)
        place = (self.size, tuple(item.shape), item.dtype, last, kind is torch.nn.Parameter)
        self.tensors.append(item)
        self.places.append(place)
        self.size += round_up(item.nbytes, ALIGNMENT)
        return _tensor, place


def _outline(policy: Any) -> list[Any]:
    """A value that differs whenever the policy's pickle would, in a fraction of the time.

    Modules, containers and scalars are looked at directly. Only what else they hold is pickled.
    """
    marks: list[Any] = []
    others, seen, todo = [], set(), [policy]
    for item in todo:
        if (kind := type(item)) in _ATOMS:
            marks += kind, item
        elif kind in _TENSORS:
            marks += id(item), item.shape, item.dtype, item.device
        elif id(item) in seen:
            marks.append(id(item))
        else:
            seen.add(id(item))
            if kind is DistributedDataParallel:
                todo.append(item.module)
            elif isinstance(item, torch.nn.Module):
                others.append(kind)  # a class from a script or notebook travels with its code and globals
                todo.append(item.__getstate__())
            elif kind is dict or kind is OrderedDict:
                marks += kind, len(item)
                for key, value in item.items():
                    if (type(value) is not OrderedDict or value) and key != "env_statistics":  # which is not acted on
                        (marks if type(key) is str else todo).append(key)
                        todo.append(value)
            elif kind in (list, tuple, set):
                marks += kind, len(item)
                todo += item
            else:
                others.append(item)
    pickler = _Pickler(others)
    return [*marks, pickler.pickled, *map(id, pickler.tensors)]


def _copy(targets: Iterable[torch.Tensor], sources: Iterable[torch.Tensor]) -> None:
    with torch.inference_mode():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def snapshot(policy: Any, settings: CopySettings, last: Snapshot | None) -> Snapshot:
    """`last` itself, if the policy has changed only in its tensors' values."""
    try:
        outline = [settings[:2], *_outline(policy)]
        if last is not None and last.outline == outline:
            return last
        return Snapshot(outline, _Pickler((policy, settings[:2])))  # which keeps the tensors, and so their ids
    except Exception as error:
        raise TypeError(
            f'the policy cannot be sent to the workers: {error}. Use inference="central" to run it here.'
        ) from error


class Snapshot(NamedTuple):
    outline: list[Any]
    pickler: _Pickler


class PolicySender:
    """The caller's side. With no arena, `memory` is an array to send."""

    memory: Region | Array

    def __init__(self, arena: Arena | None) -> None:
        self._arena, self._region = arena, Region(0, 0)
        self.sent: Snapshot | None = None
        self.holders: set[int] = set()  # the slots whose workers have the pickle

    def update(self, policy: Snapshot) -> None:
        pickler = policy.pickler
        if policy is not self.sent:
            if self._arena is None:
                self.memory = (memory := torch.zeros(pickler.size, dtype=torch.uint8)).numpy()
            else:
                if pickler.size >= self._region.size:
                    self.memory = self._region = self._arena.allocate(2 * pickler.size)
                memory = torch.from_numpy(self._region.map_bytes(self._arena.descriptor))
            self._views = [Place(*place).view(memory) for place in pickler.places]
            self.sent, self.holders = policy, set()
        _copy(self._views, pickler.tensors)

    def pickle_for(self, slot: int) -> bytes | None:
        known = slot in self.holders
        self.holders.add(slot)
        return None if known or self.sent is None else self.sent.pickler.pickled


class PolicyCopy:
    """A worker's side. Its tensors are its own, so a policy that writes to them disturbs no other worker."""

    policy: Any
    settings: CopySettings

    def __init__(self, arena: int | None, device: torch.device | str) -> None:
        self._arena, self._device = arena, device

    def update(self, pickled: bytes | None, memory: Region | Array) -> None:
        if pickled is not None or not isinstance(memory, Region):
            if isinstance(memory, Region):
                assert self._arena is not None
                shared = torch.from_numpy(memory.map_bytes(self._arena))
            else:
                shared = torch.tensor(memory)
            if pickled is not None:
                self._load(pickled, shared)
            self._views = [place.view(shared) for place in self._places]
        _copy(self._tensors, self._views)

    def _load(self, pickled: bytes, shared: torch.Tensor) -> None:
        self._places: list[Place] = []
        self._tensors: list[torch.Tensor] = []

        def tensor(*fields: Any) -> torch.Tensor:
            self._places.append(place := Place(*fields))
            own = place.view(shared).to(self._device, copy=True)
            self._tensors.append(torch.nn.Parameter(own, requires_grad=False) if place.parameter else own)
            return self._tensors[-1]

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                return tensor if (module, name) == (__name__, "_tensor") else super().find_class(module, name)

        self.policy, settings = (unpickler := Unpickler(io.BytesIO(pickled))).load()
        generators = tuple(item for item in unpickler.memo.copy().values() if isinstance(item, GENERATORS))
        self.settings = CopySettings(*settings, generators)  # type: ignore[call-arg]
