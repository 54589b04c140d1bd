"""Arrays and tensors inside dicts and tuples, as a vector env's observations, actions and infos hold them.

Some envs take and give torch tensors, as Isaac Lab's do. They have imported torch, so this never imports it first.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def device_in(nested: Any) -> torch.device | None:
    """Return where its tensors are, or None if it has none."""
    return next((value.device for value in _values_in(nested) if is_tensor(value)), None)


def to_host(nested: Any) -> Any:
    """Turn each tensor into an array. On the CPU, that shares its memory."""
    if type(nested) is np.ndarray:
        return nested
    return _map(nested, lambda value: value.numpy(force=True) if is_tensor(value) else value)


def to_device(nested: Any, device: torch.device) -> Any:
    """Turn each array of numbers into a tensor, and put all tensors on the device."""
    import torch

    def convert(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype != object:
            value = torch.from_numpy(value)
        return value.to(device) if is_tensor(value) else value

    return _map(nested, convert)


def copy_nested(nested: Any) -> Any:
    """Copy each array and tensor, since an env may write to its own again."""

    def copy(value: Any) -> Any:
        if is_tensor(value):
            return value.clone()
        return value.copy() if isinstance(value, np.ndarray | list) else value

    return _map(nested, copy)


def _map(nested: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(nested, Mapping):
        return {key: _map(item, function) for key, item in nested.items()}
    if isinstance(nested, tuple):
        return tuple(_map(item, function) for item in nested)
    return function(nested)


def _values_in(nested: Any) -> Iterator[Any]:
    if isinstance(nested, Mapping):
        nested = tuple(nested.values())
    if not isinstance(nested, tuple):
        yield nested
        return
    for item in nested:
        yield from _values_in(item)
