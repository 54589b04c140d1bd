"""Keeping the workers' copies of a policy equal to the caller's.

The policy is pickled before every batch with its tensors left out, which is quick. The tensors go through
shared memory, and the pickle is sent only if it has changed. So a plain attribute, or `eval()`, reaches
the workers just as a weight does.
"""

from __future__ import annotations

import io
import pickle
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import cloudpickle
import torch

from ..specs.leaves import Array
from .acting import GENERATORS, Actor
from .workers.memory import ALIGNMENT, Arena, Region, as_bytes, round_up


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


class Shipment(NamedTuple):
    region: Region
    pickled: bytes | None  # None if the worker has it


def _tensor(*place: Any) -> torch.Tensor:
    raise NotImplementedError("a name for pickles to hold; unpack supplies the function")


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []
        self.places: list[Any] = []
        self.size = 0

    def reducer_override(self, item: Any) -> Any:
        kind = type(item)
        if kind is OrderedDict and not item and not vars(item):  # a module has a dozen, which are slow to pickle
            return OrderedDict, ()
        if (kind is not torch.nn.Parameter and kind is not torch.Tensor) or item.layout is not torch.strided:
            return super().reducer_override(item)
        last = item.ndim == 4 and not item.is_contiguous() and item.is_contiguous(memory_format=torch.channels_last)
        place = (self.size, tuple(item.shape), item.dtype, last, kind is torch.nn.Parameter)
        self.tensors.append(item)
        self.places.append(place)
        self.size += round_up(item.nbytes, ALIGNMENT)
        return _tensor, place


def _split(actor: Actor) -> tuple[bytes, _Pickler]:
    pickler = _Pickler(file := io.BytesIO())
    try:
        pickler.dump(actor)
    except Exception as error:
        raise TypeError(
            f'the policy cannot be sent to the workers: {error}. Use inference="central" to run it here.'
        ) from error
    return file.getvalue(), pickler


def _copy(targets: Iterable[torch.Tensor], sources: Iterable[torch.Tensor]) -> None:
    with torch.inference_mode():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def pack(actor: Actor) -> tuple[bytes, Array]:
    """The pickle and the tensors' bytes, for another machine."""
    pickled, pickler = _split(actor)
    memory = torch.zeros(pickler.size, dtype=torch.uint8)
    _copy([Place(*place).view(memory) for place in pickler.places], pickler.tensors)
    return pickled, memory.numpy()


def unpack(pickled: bytes, memory: torch.Tensor) -> tuple[Actor, list[torch.Tensor], list[torch.Tensor]]:
    """Return a copy of the policy, its tensors, and the views of `memory` that they came from."""
    tensors: list[torch.Tensor] = []
    views: list[torch.Tensor] = []

    def tensor(*fields: Any) -> torch.Tensor:
        views.append((place := Place(*fields)).view(memory))
        own = views[-1].clone()
        tensors.append(torch.nn.Parameter(own, requires_grad=False) if place.parameter else own)
        return tensors[-1]

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return tensor if (module, name) == (__name__, "_tensor") else super().find_class(module, name)

    actor = (unpickler := Unpickler(io.BytesIO(pickled))).load()
    generators = tuple(item for item in unpickler.memo.copy().values() if isinstance(item, GENERATORS))
    return actor._replace(is_copy=True, generators=generators), tensors, views


class Publisher:
    """The caller's side."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._region = Region(0, 0)
        self._pickled = b""
        self._holders: set[int] = set()  # the workers that have this pickle

    def publish(self, actor: Actor) -> None:
        pickled, pickler = _split(actor)
        if pickled != self._pickled:
            if pickler.size >= self._region.size:
                self._region = self._arena.allocate(2 * pickler.size)
            memory = torch.from_numpy(as_bytes(self._region.map(self._arena.descriptor)))
            self._views = [Place(*place).view(memory) for place in pickler.places]
            self._pickled, self._holders = pickled, set()
        _copy(self._views, pickler.tensors)

    def shipment(self, worker: int) -> Shipment:
        known = worker in self._holders
        self._holders.add(worker)
        return Shipment(self._region, None if known else self._pickled)


class Mirror:
    """A worker's side. Its tensors are copies, so a policy that writes to them disturbs no other worker."""

    _tensors: list[torch.Tensor]
    _views: list[torch.Tensor]

    def __init__(self, arena: int) -> None:
        self._arena = arena

    def update(self, shipment: Shipment) -> Actor:
        if shipment.pickled is None:
            _copy(self._tensors, self._views)
        else:
            memory = torch.from_numpy(as_bytes(shipment.region.map(self._arena)))
            self._actor, self._tensors, self._views = unpack(shipment.pickled, memory)
        return self._actor


def weights_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    # Module's own methods: TorchRL's losses override them, to hide their target networks.
    kinds = (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers)
    return {name: tensor for kind in kinds for name, tensor in kind(module, remove_duplicate=False)}


def load_weights(module: torch.nn.Module, weights: Mapping[str, torch.Tensor]) -> None:
    own = weights_of(module)
    if odd := [
        name
        for name in own | dict(weights)
        if name not in own or name not in weights or own[name].shape != weights[name].shape
    ]:
        raise ValueError(f"these weights do not fit the policy: they differ in {', '.join(odd[:5])}")
    with torch.no_grad():
        for name, tensor in own.items():
            tensor.copy_(weights[name])
