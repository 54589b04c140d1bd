"""The envs' infos: the numbers that `info_keys` names, and whole infos, batched as gymnasium batches them."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...common.keys import Key, info_at
from ...specs.errors import BadDataError
from ...specs.leaves import Array
from ..batches.copying import snapshot
from ..batches.layout import INFO, Arrays
from ..batches.observations import as_numbers
from .protocol import InfoNames


class InfoPicker:
    """Takes the named entries out of each step's infos.

    They are kept as float64, which holds counters and level seeds exactly. Where an info lacks one, it is NaN.
    """

    def __init__(self, keys: Sequence[Key], num_envs: int) -> None:
        self._num_envs = num_envs
        self._shapes: dict[Key, tuple[int, ...]] = dict.fromkeys(keys, ())
        self._values: Arrays = {}
        self._missing = set(keys)
        self._seen_names: set[str] = set()  # Gathered only for as long as some key is missing.

    def begin_step(self) -> None:
        self._values = {key: np.full((self._num_envs, *shape), np.nan) for key, shape in self._shapes.items()}

    def add(self, row: int, info: Mapping[str, Any]) -> None:
        for key, shape in self._shapes.items():
            value = info_at(info, key)
            if value is None:
                continue
            if shape or not isinstance(value, numbers.Real):
                value = self._checked(key, value)
            self._values[key][row] = value
            self._missing.discard(key)
        if self._missing:
            self._seen_names.update(_dotted_names(info))

    def _checked(self, key: Key, value: Any) -> Array:
        """The first value of an entry sets its shape, and every later one must have the same."""
        name = f"info[{'.'.join(key)!r}], named in info_keys,"
        array = as_numbers(name, value)
        if array.size == 1:
            array = array.reshape(())
        if key in self._missing and array.shape:
            self._shapes[key] = array.shape
            self._values[key] = np.full((self._num_envs, *array.shape), np.nan)
        if array.shape != self._shapes[key]:
            raise BadDataError(f"{name} has shape {array.shape}, but it had {self._shapes[key]} before")
        return array

    def end_step(self) -> Arrays:
        """Return the step's values, keyed as in the batch."""
        return {INFO + key: values for key, values in self._values.items()}

    def names(self) -> InfoNames:
        return InfoNames(self._missing, self._seen_names)


def _dotted_names(info: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in info.items():
        if isinstance(value, Mapping):
            yield from _dotted_names(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"


# Several envs' whole infos. Under each key are the indices of the envs that have it, and their values: a list,
# further columns for a nested dict, or after `pack_infos` a dtype with bytes. Plain containers pickle most quickly.
InfoColumns = dict[Any, tuple[list[int], Any]]

_IMMUTABLE_TYPES = frozenset([bool, int, float, str, np.bool_, np.int32, np.int64, np.float32, np.float64])
_FINAL_OBS = "final_obs"  # Gymnasium keeps each env's whole, in an array of objects, whatever its type.


def add_info(columns: InfoColumns, env_index: int, info: Mapping[str, Any]) -> None:
    """Values are copied at once, since envs reuse them."""
    for key, value in info.items():
        is_immutable = type(value) in _IMMUTABLE_TYPES
        is_nested = not is_immutable and isinstance(value, dict) and key != _FINAL_OBS
        if key not in columns:
            columns[key] = ([], {} if is_nested else [])
        env_indices, values = columns[key]
        env_indices.append(env_index)
        if is_immutable:
            values.append(value)
        elif is_nested:
            add_info(values, env_index, value)
        else:
            values.append(snapshot(value))


def pack_infos(columns: InfoColumns) -> InfoColumns:
    """NumPy's scalars are slow to pickle, so a column of one such type becomes its dtype and its bytes."""
    packed: InfoColumns = {}
    for key, (env_indices, values) in columns.items():
        if isinstance(values, dict):
            values = pack_infos(values)
        elif isinstance(values[0], np.number) and key != _FINAL_OBS and len(set(map(type, values))) == 1:
            values = (values[0].dtype.str, np.array(values).tobytes())
        packed[key] = (env_indices, values)
    return packed


def batch_infos(parts: Iterable[InfoColumns], num_envs: int) -> dict[Any, Any]:
    """Return the infos as a gymnasium vector env gives them: an array for each key, and under `_key` who has it."""
    infos: dict[Any, Any] = {}
    for columns in parts:
        _add_columns(infos, columns, num_envs)
    return infos


def _add_columns(infos: dict[Any, Any], columns: InfoColumns, num_envs: int) -> None:
    for key, (env_indices, values) in columns.items():
        if key not in infos:
            infos[key] = _empty_column(key, values, num_envs)
            infos[f"_{key}"] = np.zeros(num_envs, bool)
        where = _as_index(env_indices)
        infos[f"_{key}"][where] = True
        if isinstance(values, dict):
            _add_columns(infos[key], values, num_envs)
        elif isinstance(values, tuple):
            dtype, data = values
            infos[key][where] = np.frombuffer(data, dtype)
        else:
            column = infos[key]
            for env_index, value in zip(env_indices, values, strict=True):
                column[env_index] = value


def _as_index(env_indices: list[int]) -> slice | list[int]:
    """Most keys are in the info of every env of a worker, and a slice is several times quicker to index with."""
    first = env_indices[0]
    consecutive = range(first, first + len(env_indices))
    return slice(first, consecutive.stop) if env_indices == list(consecutive) else env_indices


def _empty_column(key: Any, values: Any, num_envs: int) -> Any:
    """As in gymnasium, the first value decides the type."""
    if isinstance(values, dict):
        return {}
    if isinstance(values, tuple):
        dtype, _ = values
        return np.zeros(num_envs, dtype)
    first = None if key == _FINAL_OBS else values[0]
    if type(first) in (int, float, bool) or isinstance(first, np.number):
        return np.zeros(num_envs, type(first))
    if isinstance(first, np.ndarray):
        return np.zeros((num_envs, *first.shape), first.dtype)
    return np.full(num_envs, None)
