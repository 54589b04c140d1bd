"""Values between an env's own form and arrays, with the checks on what envs return."""

from __future__ import annotations

import math
import numbers
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ...specs.errors import BadDataError
from ...specs.leaves import MASK, Array, Key, Leaf, flatten_mask
from ..layout import Arrays, Layout

Writer = Callable[[int, Any], None]


def pick(value: Any, leaf: Leaf) -> Any:
    try:
        for part in leaf.path:
            value = value[part]
    except (LookupError, TypeError):
        raise BadDataError(f"{leaf.name} is missing: got {reprlib.repr(value)} where its space has more") from None
    return value


def to_batch(leaf: Leaf, value: Any, leading: tuple[int, ...] = ()) -> Any:
    """Check an observation's leaf against its space, and return it in the batch's terms."""
    if leaf.kind == "text":
        if leaf.space is not None and not all(isinstance(item, str) for item in (value if leading else [value])):
            raise BadDataError(f"{leaf.name} is {reprlib.repr(value)}, but its space holds text")
        return value
    array = numbers_of(leaf.name, value)
    if array.shape != leading + leaf.shape:
        raise BadDataError(f"{leaf.name} has shape {array.shape}, but its space says {leading + leaf.shape}")
    if leaf.kind == "box" and (leaf.dtype.kind == "f" or array.dtype == leaf.dtype):
        return array
    with np.errstate(invalid="ignore"):
        cast = array.astype(leaf.dtype)
    if (changed := cast != array).any():
        raise BadDataError(f"{leaf.name} holds {array[changed][0]}, but its space holds {leaf.env_dtype} values")
    if leaf.kind == "box":
        return cast
    cast = cast - leaf.start if leaf.kind == "index" else cast
    if (outside := (cast < leaf.low) | (cast > leaf.high)).any():
        low, high = (np.broadcast_to(b + leaf.start, array.shape)[outside][0] for b in (leaf.low, leaf.high))
        raise BadDataError(f"{leaf.name} holds {array[outside][0]}, but its space goes from {low} to {high}")
    return cast


def numbers_of(name: str, value: Any) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = np.empty((), object)
    if array.dtype.kind not in "biuf":
        raise BadDataError(f"{name} is {reprlib.repr(value)}, but it should hold numbers")
    return array


def observation_writer(leaves: Sequence[Leaf], targets: Sequence[Array]) -> Writer:
    """Return a function that checks one env's observation and copies it into that env's rows."""
    if len(leaves) == 1 and not leaves[0].path:
        return _leaf_writer(leaves[0], targets[0])
    writers = [(leaf, _leaf_writer(leaf, target)) for leaf, target in zip(leaves, targets, strict=True)]

    def write(index: int, observation: Any) -> None:
        for leaf, write_leaf in writers:
            write_leaf(index, pick(observation, leaf))

    return write


def _leaf_writer(leaf: Leaf, target: Array) -> Writer:
    """The usual value is recognised in a few comparisons; anything else gets the full check."""
    shape, dtype, ndarray, is_box = leaf.shape, leaf.env_dtype, np.ndarray, leaf.kind == "box"
    if is_box and len(shape) == 1 and dtype == target.dtype and dtype != np.float16:
        rows = [row.data for row in target]

        def write_vector(index: int, value: Any) -> None:
            try:
                rows[index][:] = value  # a memoryview takes only its own shape and dtype
            except (TypeError, ValueError):
                target[index] = to_batch(leaf, value)

        return write_vector

    def write(index: int, value: Any) -> None:
        if is_box and type(value) is ndarray and value.shape == shape and value.dtype == dtype:
            target[index] = value
        else:
            target[index] = to_batch(leaf, value)

    if leaf.kind != "index" or shape:
        return write
    start, high = int(leaf.start), int(leaf.high)

    def write_index(index: int, value: Any) -> None:
        if isinstance(value, int | np.integer) and 0 <= (choice := int(value) - start) <= high:
            target[index] = choice
        else:
            target[index] = to_batch(leaf, value)

    return write_index


def read_mask(layout: Layout, observation: Any, info: Mapping[str, Any], final: bool) -> Any:
    """Nothing is chosen after an episode's last step, so the mask may be absent or empty there."""
    specs = layout.specs
    assert specs._mask is not None and specs.action_space is not None
    source, size = specs._mask
    given = (observation if source == "observation" else info).get(MASK[0])
    if given is None:
        if final:
            return True
        raise BadDataError(f"the {source} has no action_mask, though it had one after the first reset")
    mask = flatten_mask(given, specs.action_space)
    if mask.size != size:
        raise BadDataError(f"action_mask has {mask.size} entries, but it had {size} after the first reset")
    return mask


def info_path(info: Mapping[str, Any], key: Key) -> Key:
    """A name with dots that the info lacks stands for a nested one."""
    return key if key[0] in info else (*key[0].split("."), *key[1:])


def read_info(info: Mapping[str, Any], key: Key) -> Any:
    value: Any = info
    for part in info_path(info, key):
        value = value.get(part) if isinstance(value, Mapping) else None
    if value is None:
        return math.nan
    if isinstance(value, numbers.Real):
        return value
    name = f"info[{'.'.join(key)!r}], named in info_keys,"
    if (array := numbers_of(name, value)).size != 1:
        raise BadDataError(f"{name} has shape {array.shape}, but it should be one number")
    return array.item()


def join_actions(layout: Layout, parts: Iterator[Any], space: Space[Any] | None) -> Any:
    """Build an action, or a vector env's actions, from a value for each leaf."""
    if space is None:
        return {leaf.key: next(parts) for leaf in layout.action}
    if isinstance(space, spaces.Dict):
        return {key: join_actions(layout, parts, item) for key, item in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(join_actions(layout, parts, item) for item in space)
    return next(parts)


def split_actions(layout: Layout, actions: Arrays, count: int) -> Sequence[Any]:
    """Return an action for each env, in memory of its own: envs keep and change what they are given."""
    columns: list[Any] = []
    for leaf in layout.action:
        column = actions[leaf.key].copy()
        scalar_box = leaf.kind == "box" and not leaf.shape
        columns.append([column[i, ...] for i in range(count)] if scalar_box else column)
    space = layout.specs.action_space
    if space is not None and not isinstance(space, spaces.Dict | spaces.Tuple):
        return columns[0]  # type: ignore[no-any-return]
    return [join_actions(layout, (column[i] for column in columns), space) for i in range(count)]
