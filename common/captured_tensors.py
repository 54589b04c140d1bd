"""What a function that builds an env has captured. A network in a transform must follow the caller's."""

from __future__ import annotations

import contextlib
import io
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .pickling import WorkerPickler


class Captured(NamedTuple):
    """The tensors that pickling a value would copy, and whether it uses TorchRL."""

    tensors: list[Any]
    uses_torchrl: bool


def find_captured(value: Any) -> Captured:
    finder = _Finder(value)
    return Captured(finder.tensors, finder.uses_torchrl)


class _Finder(WorkerPickler):
    def __init__(self, value: Any) -> None:
        super().__init__(io.BytesIO())
        self.tensors: list[Any] = []
        self.uses_torchrl = False
        if value is not None and "torch" in sys.modules:
            with contextlib.suppress(Exception):  # sending it will say why
                self.dump(value)

    def reducer_override(self, item: Any) -> Any:
        torch = sys.modules["torch"]
        if type(item) in (torch.Tensor, torch.nn.Parameter):
            if item.layout is torch.strided and not item.is_meta:
                self.tensors.append(item)
            return tuple, ()
        named = [item]
        if isinstance(item, types.FunctionType) and not str(item.__module__).startswith("cloudpickle"):
            named += map(item.__globals__.get, item.__code__.co_names)  # which may be pickled by its name alone
        for value in named:
            module = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", "")
            self.uses_torchrl |= str(module).startswith(("torchrl", "rollspec.compat"))
        return super().reducer_override(item)


class TensorWatcher:
    """Tells which of the caller's tensors have changed."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self.tensors, self._sent = tensors, [tensor.detach().clone() for tensor in tensors]

    def changes(self) -> dict[int, Any]:
        changed = {}
        for number, (tensor, sent) in enumerate(zip(self.tensors, self._sent, strict=True)):
            if not tensor.equal(sent):
                changed[number] = self._sent[number] = tensor.detach().clone()
        return changed


def mark_captured(tensors: Sequence[Any]) -> None:
    """In a worker, so that a tensor can be traced to the caller's."""
    for place, tensor in enumerate(tensors):
        tensor.rollspec_number = place


def apply_tensor_changes(tensors: Sequence[Any], changes: Mapping[int, Any]) -> None:
    for place, value in changes.items():
        tensors[place].data.copy_(value)
