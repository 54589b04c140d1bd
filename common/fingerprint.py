"""Telling whether an object has changed in anything but the numbers that its tensors hold.

A trace of a loss, a CUDA graph of a policy and a worker's copy of a policy each follow the tensors' numbers, and fix
all else. So each holds only while its `Fingerprint` does. That lists nothing to watch: it has all that can be reached
through attributes, containers, hooks and classes. What a function finds in its globals or its closure is out of reach.
"""

from __future__ import annotations

import ctypes
import enum
import gc
import itertools
import logging
import operator
import pickle
import random
import sys
import types
import weakref
from array import array
from collections import OrderedDict
from collections.abc import Callable, Container
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from .internals.modules import gradient_hook_ids
from .internals.tensordicts import TENSORDICT_BOOKKEEPING
from .transform_statistics import POLICY_ATTRIBUTE

_SCALAR_TYPES = frozenset([type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size, torch.device])
_CONTAINER_TYPES = frozenset([dict, OrderedDict, list, set])
_TENSOR_TYPES = frozenset([Tensor, nn.Parameter])

# These count by their identity. Looking inside would lead to the whole program.
_CLOSED_TYPES = (
    types.FunctionType,
    types.BuiltinFunctionType,
    types.ModuleType,
    types.FrameType,
    property,
    staticmethod,
    classmethod,
    enum.Enum,
    logging.Logger,
    random.SystemRandom,  # It has no state.
    torch.Generator,  # A trace draws from it, as it reads from a tensor.
)

# These keep their state in memory of their own, and not in other objects.
_PICKLED_TYPES = (np.ndarray, np.generic, np.random.Generator, np.random.RandomState, random.Random)
_MEMORY_TYPES: tuple[Any, ...] = (*_PICKLED_TYPES, bytearray, array, ctypes.Array, ctypes.c_int.__base__)

_LIBRARIES = sys.stdlib_module_names | {"numpy", "torch", "tensordict", "torchrl", "gymnasium"}


# It returns what counts of an object that is no scalar, plain container or plain tensor.
PartsOf: TypeAlias = Callable[[Any], list[object]]


class Fingerprint:
    """An object as it is now. Two fingerprints are equal if nothing changed between them but numbers in tensors.

    It is the object's `Outline`, with where its tensors lie in memory and what its arrays hold.
    """

    def __init__(self, root: object, parts_of: PartsOf | None = None) -> None:
        self.root = root
        self.outline = Outline(root, parts_of)
        self._references = gc.get_referents(*self.outline.mutables)
        self._keys = self._read_keys()
        self._places = self._read_places()
        self._contents = self._read_memories()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fingerprint):
            return NotImplemented
        return (
            self.outline.entries == other.outline.entries
            and self._places == other._places
            and self._contents == other._contents
        )

    def is_untouched(self) -> bool:
        """Whether every object that was found still refers to the very same objects. That is much quicker than a walk.

        If so, a new fingerprint would equal this one. If not, it still may, as when an equal number has replaced one.
        """
        references = gc.get_referents(*self.outline.mutables)
        return (
            len(references) == len(self._references)
            and all(map(operator.is_, references, self._references))
            and not any(self.outline.empty_containers)
            and self._read_keys() == self._keys
            and self._read_places() == self._places
            and self._read_memories() == self._contents
        )

    def _read_keys(self) -> list[object]:
        # Python's garbage collector does not report keys that are strings.
        return list(itertools.chain.from_iterable(self.outline.dicts))

    def _read_places(self) -> list[object]:
        return [
            (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.requires_grad, gradient_hook_ids(tensor))
            for tensor in self.outline.tensors
        ]

    def _read_memories(self) -> list[bytes]:
        return [_memory_of(item) for item in self.outline.memories]


class Outline:
    """One walk through all that can be reached from an object.

    Args:
        root: The object.
        parts_of: By default, all that an object refers to counts.

    Attributes:
        entries: The types, keys, scalars and tensors' ids that were found, in a flat list that can be compared.
        objects: All that was looked into. Holding them keeps their ids from being used again.
        tensors: Those that are tensors with an address.
        mutables: Those in which a reference could be replaced.
        dicts, empty_containers: Those of these kinds.
        memories: Those that keep their state in memory of their own, as an array does.
    """

    def __init__(self, root: object, parts_of: PartsOf | None = None) -> None:
        self.entries: list[object] = []
        self.objects: list[Any] = []
        self.tensors: list[Tensor] = []
        self.mutables: list[Any] = []
        self.dicts: list[Any] = []
        self.empty_containers: list[Any] = []
        self.memories: list[Any] = []
        self._walk(root, self._parts_of if parts_of is None else parts_of)

    def _walk(self, root: object, parts_of: PartsOf) -> None:
        outline = self.entries
        positions: dict[int, int] = {}  # The keys are ids, and the values are positions in `objects`.
        queue: list[Any] = [root]
        for item in queue:
            kind = type(item)
            if kind in _SCALAR_TYPES:
                outline += (kind, item)
            elif kind is tuple:
                outline += (kind, len(item))
                queue += item
            elif id(item) in positions:
                outline.append(positions[id(item)])
            else:
                positions[id(item)] = len(self.objects)
                self.objects.append(item)
                parts = self._look_into(item, parts_of)
                outline += (kind, len(parts))
                queue += parts

    def _look_into(self, item: Any, parts_of: PartsOf) -> list[object]:
        kind = type(item)
        if kind in _TENSOR_TYPES:
            return self._tensor_parts(item)
        if kind not in _CONTAINER_TYPES:
            return parts_of(item)
        if not item:
            self.empty_containers.append(item)
            return []
        if isinstance(item, dict):
            # The envs' statistics are kept on a policy, but have no part in what it computes.
            return self._dict_parts(item, ignored=(POLICY_ATTRIBUTE,))
        self.mutables += (item, (item,))  # The tuple marks where the references of this container end.
        return list(item)

    def _dict_parts(self, entries: dict[Any, Any], ignored: Container[str]) -> list[object]:
        self.mutables.append(entries)
        self.dicts.append(entries)
        parts: list[object] = []
        for key, value in entries.items():
            kind = type(value)
            if type(key) is not str:
                parts += (key, value)
            elif kind is OrderedDict and not value:  # Each module has a dozen of these, for its hooks.
                self.empty_containers.append(value)
            elif key in ignored:
                continue
            elif kind in _SCALAR_TYPES:
                self.entries += (key, kind, value)
            elif kind in _CONTAINER_TYPES and not value:
                self.entries += (key, kind, 0)
                self.empty_containers.append(value)
            else:
                self.entries.append(key)
                parts.append(value)
        return parts

    def _tensor_parts(self, tensor: Tensor) -> list[object]:
        self.entries += (id(tensor), tensor.dtype, tensor.device)
        try:
            self.entries.append(tensor.shape)
            tensor.data_ptr()
        except (RuntimeError, ValueError):  # A lazy module's weight has no shape yet, and a sparse tensor no address.
            self.mutables.append(tensor)  # Its class changes when it gets a shape.
        else:
            self.tensors.append(tensor)
        return []

    def _parts_of(self, item: Any) -> list[object]:
        if type(item) in weakref.ProxyTypes:
            return [id(item), getattr(item, "__dict__", None)]
        if isinstance(item, _CLOSED_TYPES):
            return [id(item)]
        if isinstance(item, Tensor):
            return self._tensor_parts(item)
        if isinstance(item, _MEMORY_TYPES):
            self.memories.append(item)
            return list(item.flat) if _is_array_of_objects(item) else []
        if isinstance(item, type):
            return [id(item), *self._class_parts(item)]
        if isinstance(item, weakref.ref):
            return [item()]
        if _is_tensordict(type(item)) and hasattr(item, "__dict__"):
            return self._dict_parts(vars(item), ignored=TENSORDICT_BOOKKEEPING)

        getattr(item, "__dict__", None)  # Python makes that dict when it is first asked for.
        self.mutables.append(item)
        if isinstance(item, dict):
            self.dicts.append(item)
            return [id(item), *item.keys(), *gc.get_referents(item)]
        # These are its class, its attributes and slots, a method's object, a partial's arguments, and so on.
        return [id(item), *gc.get_referents(item)]

    def _class_parts(self, kind: type) -> list[object]:
        """A class of the user's, or any kind of module, may be given another method or another default."""
        is_module = issubclass(kind, nn.Module) and kind is not nn.Module and not _is_tensordict(kind)
        if not is_module and str(kind.__module__).partition(".")[0] in _LIBRARIES:
            return []
        (entries,) = gc.get_referents(vars(kind))
        # Python adds some of these when it first needs them.
        own_records = [name for name, value in entries.items() if name.startswith("__") and not callable(value)]
        return [*self._dict_parts(entries, ignored={*own_records, "_abc_impl"}), *kind.__bases__]


def _memory_of(item: Any) -> bytes:
    if _is_array_of_objects(item):
        return bytes(item.tobytes())  # These are the objects' addresses. The objects need not be picklable.
    return pickle.dumps(item) if isinstance(item, _PICKLED_TYPES) else bytes(item)


def _is_array_of_objects(item: object) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == object


def _is_tensordict(kind: type) -> bool:
    tensordict = sys.modules.get("tensordict")
    return tensordict is not None and issubclass(kind, tensordict.TensorDictBase)
