"""Joining arrays or tensors that belong to one key of a batch."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...common.keys import Key, Values


def join(parts: Sequence[Values], axis: int, stack: bool = False) -> Values:
    """Concatenate or stack each key's values. Raises `ValueError` unless all parts have the same keys."""
    keys = parts[0].keys()
    if len(parts) == 1 and stack:
        return {key: value[:, None] for key, value in parts[0].items()}
    if odd := next((keys ^ part.keys() for part in parts if part.keys() != keys), None):
        raise ValueError(f"{sorted('.'.join(key) for key in odd)} were written on some steps or envs, but not on all")
    return {key: _join(key, [part[key] for part in parts], axis, stack) for key in keys}


def _join(key: Key, values: list[Any], axis: int, stack: bool) -> Any:
    if key[:2] == ("next", "info"):
        values = _alike(key, values)
    if set(map(type, values)) == {np.ndarray}:
        if len(values) == 1 and values[0].flags.writeable:  # those in Ray's object store are not
            return values[0]
        # `np.stack` is several times slower for many small arrays.
        return np.array(values).swapaxes(0, axis).copy() if stack else np.concatenate(values, axis)
    torch = sys.modules["torch"]
    values = [torch.from_numpy(value) if isinstance(value, np.ndarray) else value for value in values]
    return torch.stack(values, axis) if stack else torch.cat(values, axis)


def _alike(key: Key, values: list[Any]) -> list[Any]:
    """An entry of info has no known shape until some step has it, and is one NaN until then."""
    widest = max(values, key=lambda value: value.ndim)
    return [widen(key, value, widest.shape[value.ndim :]) if value.ndim < widest.ndim else value for value in values]


def widen(key: Key, gaps: Any, shape: Sequence[int]) -> Any:
    if not np.isnan(gaps).all():
        raise ValueError(f"info[{'.'.join(key[2:])!r}] is one number in some places, and an array in others")
    return np.full((*gaps.shape, *shape), np.nan)
