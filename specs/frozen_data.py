"""Read-only copies of the arguments in an `EnvRecipe`, which still know which sequences were lists.

A dict is frozen as a `MappingProxyType`, a list as a `FrozenList`, and a NumPy array as a mapping with the key `ARRAY`.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from ..common.serializable import ARRAY, jsonable

MAX_DEPTH = 32

# The keys and indices that lead to a value inside nested data, as JSON stores them.
DataPath = list[str | int]


class FrozenList(tuple[Any, ...]):
    """A tuple that stands for a list, and that `thaw` turns back into one."""


class FoundSequence(NamedTuple):
    """A list or a tuple inside frozen data."""

    path: DataPath
    is_tuple: bool


def freeze_mapping(value: object, where: str) -> Mapping[str, Any]:
    """Return a read-only deep copy of a mapping. `where` names it in errors.

    Raises:
        TypeError: It is not a mapping, or holds something other than JSON data, tuples and numeric arrays.
        ValueError: It is nested too deeply.
    """
    if not isinstance(value, Mapping):
        raise TypeError(f"{where} must be a mapping, not {value!r}")
    frozen: Mapping[str, Any] = _freeze(value, where, depth=0)
    return frozen


def _freeze(value: Any, where: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"{where} is past a recipe's nesting limit of {MAX_DEPTH} levels")
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = jsonable(value, keep_arrays=True)

    if isinstance(value, AutoresetMode):
        return value.value
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        entries = {key: _freeze(item, f"{where}.{key}", depth + 1) for key, item in value.items()}
        return MappingProxyType(entries)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        items = [_freeze(item, f"{where}[{index}]", depth + 1) for index, item in enumerate(value)]
        return tuple(items) if _is_real_tuple(value) else FrozenList(items)
    raise TypeError(
        f"{where} is {value!r}, but a recipe holds only plain data (numbers, strings, lists, tuples, numeric "
        "arrays, and dicts with string keys). Pass a function that builds the env in place of the recipe."
    )


def _is_real_tuple(value: object) -> bool:
    return isinstance(value, tuple) and not isinstance(value, FrozenList)


def thaw(value: Any, sequence_type: type[list[Any] | tuple[Any, ...]] | None = None) -> Any:
    """Copy frozen data into ordinary dicts. Each sequence becomes a `sequence_type`, or by default what it was."""
    if isinstance(value, Mapping):
        if ARRAY in value:
            sequence_type = list  # An array's elements are always stored in lists.
        return {key: thaw(item, sequence_type) for key, item in value.items()}
    if isinstance(value, tuple):
        items = [thaw(item, sequence_type) for item in value]
        if sequence_type is not None:
            return sequence_type(items)
        return tuple(items) if _is_real_tuple(value) else items
    return value


def find_sequences(value: Any, path: DataPath) -> Iterator[FoundSequence]:
    """Yield each list and tuple in the frozen data that is at `path`, except those that hold an array's elements."""
    if isinstance(value, tuple):
        yield FoundSequence(path, _is_real_tuple(value))
        for index, item in enumerate(value):
            yield from find_sequences(item, [*path, index])
    elif isinstance(value, Mapping) and ARRAY not in value:
        for key, item in value.items():
            yield from find_sequences(item, [*path, key])


def restore_tuples(value: Any, tuple_paths: Container[DataPath] | Literal[True], path: DataPath) -> Any:
    """Copy the JSON data that is at `path`, turning the lists at `tuple_paths` into tuples. True means every list."""
    if isinstance(value, dict):
        return {key: restore_tuples(item, tuple_paths, [*path, key]) for key, item in value.items()}
    if isinstance(value, list):
        items = [restore_tuples(item, tuple_paths, [*path, index]) for index, item in enumerate(value)]
        is_tuple = tuple_paths is True or path in tuple_paths
        return tuple(items) if is_tuple else items
    return value
