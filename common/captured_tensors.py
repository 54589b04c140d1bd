"""Keeping a worker's copies of the tensors that an env's function has captured equal to the caller's.

A function that builds an env may refer to tensors of the caller's, such as the weights of a network in a transform.
Pickling gives each worker copies, which would go stale as the caller trains that network. So:

1. The caller lists the tensors with `find_captured`, and pickles that list together with the function. A tensor's index
   in the list then means the same on both sides.
2. Before a batch, the caller asks a `TensorWatcher` which of them have changed.
3. The worker writes those into its copies with `apply_tensor_changes`.
"""

from __future__ import annotations

import contextlib
import io
import sys
import types
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from .pickling import WorkerPickler

if TYPE_CHECKING:
    from torch import Tensor

TensorChanges: TypeAlias = "dict[int, Tensor]"  # It has the new value of each changed tensor, by the tensor's index.

_INDEX_ATTRIBUTE = "rollspec_number"
_TORCHRL_MODULES = ("torchrl", "rollspec.compat")


class Captured(NamedTuple):
    """What pickling a value would take along.

    Attributes:
        libraries: Which of `torch` and `torchrl` a worker is known to import for it. Pickling shows only some of that,
            so `collectors/parallel/preloads.py` adds what workers have seen.
    """

    tensors: list[Tensor]
    libraries: set[str]


def find_captured(value: object) -> Captured:
    """Look through all that pickling the value would reach."""
    if value is None or "torch" not in sys.modules:
        return Captured(tensors=[], libraries=set())
    finder = _CaptureFinder()
    # A value that cannot be pickled raises later, and with a better message, if it is ever sent to a worker.
    with contextlib.suppress(Exception):
        finder.dump(value)
    return Captured(finder.tensors, finder.libraries)


class _CaptureFinder(WorkerPickler):
    """A pickler that is run only to see each object. What it writes is thrown away."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.tensors: list[Tensor] = []
        self.libraries: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules["torch"]
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            if value.layout is torch.strided and not value.is_meta:
                self.tensors.append(value)
            return tuple, ()  # An empty tuple is written in its place, to save copying its data.
        if _refers_to_torchrl(value):
            self.libraries.add("torchrl")
        return super().reducer_override(value)


def _refers_to_torchrl(value: object) -> bool:
    if _is_from_torchrl(value):
        return True
    if not isinstance(value, types.FunctionType) or str(value.__module__).startswith("cloudpickle"):
        return False
    # A function may be pickled by its name alone, and then the pickler never sees the globals that it uses.
    used_globals = [value.__globals__.get(name) for name in value.__code__.co_names]
    return any(_is_from_torchrl(used) for used in used_globals)


def _is_from_torchrl(value: object) -> bool:
    if isinstance(value, types.ModuleType):
        return value.__name__.startswith(_TORCHRL_MODULES)
    module_name = str(getattr(value, "__module__", ""))
    return module_name.startswith(_TORCHRL_MODULES)


class TensorWatcher:
    """Tells the caller which of its captured tensors have changed, by keeping a copy of each."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self._last_seen = [tensor.detach().clone() for tensor in tensors]

    def changes(self) -> TensorChanges:
        """Return the tensors that have changed since the last call, or since this watcher was made."""
        changes = {}
        for index, tensor in enumerate(self.tensors):
            if not tensor.equal(self._last_seen[index]):
                new_value = tensor.detach().clone()
                self._last_seen[index] = new_value
                changes[index] = new_value
        return changes


def apply_tensor_changes(tensors: Sequence[Tensor], changes: Mapping[int, Tensor]) -> None:
    """In a worker, write the caller's changes into the copies of its tensors."""
    for index, new_value in changes.items():
        tensors[index].data.copy_(new_value)


def mark_captured(tensors: Sequence[Tensor]) -> None:
    """In a worker, write each tensor's index on it, for `captured_index`."""
    for index, tensor in enumerate(tensors):
        setattr(tensor, _INDEX_ATTRIBUTE, index)


def captured_index(tensor: Tensor) -> int | None:
    """In a worker, return the index of the caller's tensor that this is a copy of, or None if it is the worker's."""
    return getattr(tensor, _INDEX_ATTRIBUTE, None)
