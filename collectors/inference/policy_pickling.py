"""Pickles a policy without the values of its tensors, and tells quickly whether that pickle would have changed.

`policy_copies.py` uses both to keep the workers' copies up to date.
"""

from __future__ import annotations

import io
import operator
import pickle
from collections import OrderedDict
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch.nn.parallel import DistributedDataParallel

from ...common.fingerprint import Outline
from ..processes.shared_memory import ALIGNMENT, round_up

_TENSOR_TYPES = frozenset([torch.Tensor, torch.nn.Parameter])


class TensorPlace(NamedTuple):
    """Where a tensor lies in a block of bytes, and how to make it again."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool
    is_parameter: bool

    def view(self, memory: torch.Tensor) -> torch.Tensor:
        num_bytes = torch.Size(self.shape).numel() * self.dtype.itemsize
        flat = memory[self.offset : self.offset + num_bytes].view(self.dtype)
        if not self.channels_last:
            return flat.view(self.shape)
        count, channels, height, width = self.shape
        return flat.view(count, height, width, channels).permute(0, 3, 1, 2)


class PolicyPickle(NamedTuple):
    """The pickle, the tensors that it leaves out, and their places in a block of `num_bytes`."""

    data: bytes
    tensors: list[torch.Tensor]
    places: list[TensorPlace]
    num_bytes: int


def pickle_policy(value: Any) -> PolicyPickle:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return PolicyPickle(file.getvalue(), pickler.tensors, pickler.places, pickler.num_bytes)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []
        self.places: list[TensorPlace] = []
        self.num_bytes = 0

    def reducer_override(self, item: Any) -> Any:
        kind = type(item)
        if kind in _TENSOR_TYPES and item.layout is torch.strided and not item.is_meta:
            return _tensor_at, tuple(self._place(item))
        # Each module has a dozen of these for its hooks, and their usual pickle is slow.
        if kind is OrderedDict and not item and not vars(item):
            return OrderedDict, ()
        # Its process group cannot travel, and has no part in acting. This unpickles as the module inside it.
        if kind is DistributedDataParallel:
            return operator.getitem, ([item.module], 0)
        return super().reducer_override(item)

    def _place(self, tensor: torch.Tensor) -> TensorPlace:
        channels_last = (
            tensor.ndim == 4 and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)
        )
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        place = TensorPlace(self.num_bytes, tuple(tensor.shape), tensor.dtype, channels_last, is_parameter)
        self.tensors.append(tensor)
        self.places.append(place)
        self.num_bytes += round_up(tensor.nbytes, ALIGNMENT)
        return place


def _tensor_at(*place: Any) -> torch.Tensor:
    """Stands for a tensor in a pickle. `_Unpickler` calls its own method in place of this."""
    raise pickle.UnpicklingError("this pickle has no tensors, and needs unpickle_policy")


class UnpickledPolicy(NamedTuple):
    """The value, its tensors with their places, and every object that it is made of."""

    value: Any
    tensors: list[torch.Tensor]
    places: list[TensorPlace]
    objects: list[Any]


def unpickle_policy(data: bytes, memory: torch.Tensor, device: torch.device) -> UnpickledPolicy:
    """Each tensor is a copy, on the device, of its place in `memory`."""
    unpickler = _Unpickler(data, memory, device)
    value = unpickler.load()
    return UnpickledPolicy(value, unpickler.tensors, unpickler.places, list(unpickler.memo.copy().values()))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, memory: torch.Tensor, device: torch.device) -> None:
        super().__init__(io.BytesIO(data))
        self._memory = memory
        self._device = device
        self.tensors: list[torch.Tensor] = []
        self.places: list[TensorPlace] = []

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._make_tensor if found is _tensor_at else found

    def _make_tensor(self, *fields: Any) -> torch.Tensor:
        place = TensorPlace(*fields)
        tensor = place.view(self._memory).to(self._device, copy=True)
        if place.is_parameter:
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        self.tensors.append(tensor)
        self.places.append(place)
        return tensor


def outline_of(policy: Any) -> list[Any]:
    """Return a value that changes whenever the policy's pickle would, in a fraction of the time.

    That is the `Outline` of its fingerprint, and a pickle of all that is no module, container or scalar. A
    tensor counts by its `id`, which is safe for as long as the `PolicyPickle` of that moment keeps the tensor alive.
    """
    to_pickle: list[object] = []

    def parts_that_travel(item: object) -> list[object]:
        if type(item) is DistributedDataParallel:
            return [item.module]
        if isinstance(item, torch.nn.Module):
            # A class from a script or a notebook travels with its code and its globals, which may change.
            to_pickle.append(type(item))
            return [item.__getstate__()]
        to_pickle.append(item)
        return []

    outline = Outline(policy, parts_that_travel)
    rest = pickle_policy(to_pickle)
    return [*outline.entries, rest.data, *map(id, rest.tensors)]
