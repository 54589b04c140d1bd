"""Joins the parts of a batch, key by key. A value may be an array or a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...common.keys import Key, Values
from ...specs.leaves import Array
from .layout import INFO


def join_envs(parts: Sequence[Values]) -> Values:
    """Concatenate the values of several sets of envs."""
    return {key: _concatenate(values, 0) for key, values in _by_key(parts).items()}


def join_times(parts: Sequence[Values]) -> Values:
    """Concatenate `[envs, steps, ...]` values that follow each other in time."""
    return {key: _concatenate(values, 1) for key, values in _by_key(parts).items()}


def stack_steps(steps: Sequence[Values]) -> Values:
    """Stack the `[envs, ...]` values of single steps into `[envs, steps, ...]`."""
    if len(steps) == 1:
        return {key: _only_step(value) for key, value in steps[0].items()}
    return {key: _stack(values) for key, values in _by_key(steps).items()}


def _only_step(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value[:, None]
    # A view of a tensor from inference mode would still be one, and autograd refuses those.
    if value.is_inference():
        value = value.clone()
    return value.unsqueeze(1)


def _by_key(parts: Sequence[Values]) -> dict[Key, list[Any]]:
    """Raises `ValueError` unless all parts have the same keys."""
    keys = parts[0].keys()
    for part in parts:
        if part.keys() != keys:
            names = sorted(".".join(key) for key in keys ^ part.keys())
            raise ValueError(f"{names} were written on some steps or envs, but not on all")
    columns = {}
    for key in keys:
        values = [part[key] for part in parts]
        columns[key] = _with_one_shape(key, values) if is_info_key(key) else values
    return columns


def _concatenate(values: list[Any], axis: int) -> Any:
    if not _all_arrays(values):
        import torch

        return torch.cat(list(map(as_tensor, values)), axis)
    # An array from Ray's object store is read-only, so even a lone one is copied.
    if len(values) == 1 and values[0].flags.writeable:
        return values[0]
    return np.concatenate(values, axis)


def _stack(values: list[Any]) -> Any:
    if not _all_arrays(values):
        import torch

        return torch.stack(list(map(as_tensor, values)), 1)
    # `np.stack` is several times slower for many small arrays.
    return np.array(values).swapaxes(0, 1).copy()


def as_tensor(value: Any) -> Any:
    """An array's tensor shares its memory. `torch.as_tensor` would copy a tensor on some devices."""
    import torch

    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def _all_arrays(values: list[Any]) -> bool:
    return set(map(type, values)) == {np.ndarray}


def is_info_key(key: Key) -> bool:
    return key[: len(INFO)] == INFO


def _with_one_shape(key: Key, values: list[Array]) -> list[Array]:
    """An entry of info has no known shape until some step has it. Before that, each step holds a single NaN."""
    widest = max(values, key=lambda value: value.ndim)
    return [
        value if value.ndim == widest.ndim else widen_gaps(key, value, widest.shape[value.ndim :]) for value in values
    ]


def widen_gaps(key: Key, gaps: Array, shape: Sequence[int]) -> Array:
    """Replace each NaN that stands for a missing entry of info with an array of them."""
    if not np.isnan(gaps).all():
        name = ".".join(key[len(INFO) :])
        raise ValueError(f"info[{name!r}] is one number in some places, and an array in others")
    return np.full((*gaps.shape, *shape), np.nan)
