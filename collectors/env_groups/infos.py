"""Infos: the entries that `info_keys` names, and whole infos batched as gymnasium batches them."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...common.keys import Key, info_at
from ...specs.errors import BadDataError
from ..batches.copying import snapshot
from ..batches.layout import Arrays
from ..batches.observations import as_numbers

_SCALARS = frozenset([bool, int, float, str, np.bool_, np.int32, np.int64, np.float32, np.float64])


class InfoPicker:
    """Takes the named entries as float64, which holds counters and level seeds exactly. A gap is NaN."""

    def __init__(self, keys: Sequence[Key], size: int) -> None:
        self._size, self._shapes = size, dict.fromkeys(keys, ())
        self.missing = set(keys)
        self.seen: set[str] = set()  # the names that infos had, for as long as one of ours was missing

    def begin(self) -> None:
        self._values = {key: np.full((self._size, *shape), np.nan) for key, shape in self._shapes.items()}

    def add(self, index: int, info: Mapping[str, Any]) -> None:
        for key, values in self._values.items():
            if (value := info_at(info, key)) is None:
                continue
            if values.ndim > 1 or not isinstance(value, numbers.Real):
                value, values = self._fitted(key, value)
            values[index] = value
            self.missing.discard(key)
        if self.missing:
            self.seen.update(_names(info))

    def _fitted(self, key: Key, value: Any) -> tuple[Any, Any]:
        array = as_numbers(name := f"info[{'.'.join(key)!r}], named in info_keys,", value)
        array = array.reshape(()) if array.size == 1 else array
        if key in self.missing and array.shape:
            self._shapes[key], self._values[key] = array.shape, np.full((self._size, *array.shape), np.nan)
        if array.shape != self._shapes[key]:
            raise BadDataError(f"{name} has shape {array.shape}, but it had {self._shapes[key]} before")
        return array, self._values[key]

    def finish(self) -> Arrays:
        return {("next", "info", *key): values for key, values in self._values.items()}


def _names(info: Mapping[str, Any], prefix: str = "") -> Iterable[str]:
    for name, value in info.items():
        yield from _names(value, f"{prefix}{name}.") if isinstance(value, Mapping) else [f"{prefix}{name}"]


Columns = dict[Any, tuple[list[int], Any]]  # by key: the envs that have it, and their values or nested columns


def add_info(columns: Columns, index: int, info: Mapping[str, Any]) -> None:
    """Values are copied at once, since envs reuse them."""
    for key, value in info.items():
        nested = isinstance(value, dict) and key != "final_obs"
        if key not in columns:
            columns[key] = [], {} if nested else []
        envs, values = columns[key]
        envs.append(index)
        if nested:
            add_info(values, index, value)
        else:
            values.append(value if type(value) in _SCALARS else snapshot(value))


def pack_infos(columns: Columns) -> Columns:
    """NumPy's scalars are slow to pickle, so a column of one such type becomes its dtype and its bytes."""
    for key, (envs, values) in columns.items():
        if isinstance(values, dict):
            pack_infos(values)
        elif isinstance(values[0], np.number) and key != "final_obs" and len(set(map(type, values))) == 1:
            columns[key] = envs, (values[0].dtype.str, np.array(values).tobytes())
    return columns


def batch_infos(infos: dict[Any, Any], columns: Columns, size: int) -> dict[Any, Any]:
    """Add the columns as `gymnasium.vector.VectorEnv` would: the first value decides an array's type."""
    for key, (envs, values) in columns.items():
        if key not in infos:
            infos[key], infos[f"_{key}"] = _empty(key, values, size), np.zeros(size, bool)
        infos[f"_{key}"][envs] = True
        if isinstance(values, dict):
            batch_infos(infos[key], values, size)
        elif isinstance(values, tuple):
            infos[key][envs] = np.frombuffer(values[1], values[0])
        else:
            array = infos[key]
            for env, value in zip(envs, values, strict=True):
                array[env] = value
    return infos


def _empty(key: Any, values: Any, size: int) -> Any:
    if isinstance(values, dict | tuple):
        return {} if isinstance(values, dict) else np.zeros(size, values[0])
    first = None if key == "final_obs" else values[0]
    if type(first) in (int, float, bool) or isinstance(first, np.number):
        return np.zeros(size, type(first))
    return np.zeros((size, *first.shape), first.dtype) if isinstance(first, np.ndarray) else np.full(size, None)
