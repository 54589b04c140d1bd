"""Observations between an env's own form and the batch's, with the checks on what envs return.

In a batch, a discrete value is an index that starts at 0, and float64 is float32.
"""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...specs.errors import BadDataError
from ...specs.leaves import Array, Leaf
from .layout import Arrays, Layout
from .nesting import join_leaves, pick_leaf

# Checks one env's observation, and copies it into the row with that index.
ObservationWriter = Callable[[int, Any], None]


def as_numbers(name: str, value: Any) -> Array:
    """Raises `BadDataError` unless the value is a number, or a regular array of them."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = None
    if array is None or array.dtype.kind not in "biuf":
        raise BadDataError(f"{name} is {reprlib.repr(value)}, but it should hold numbers")
    return array


def not_finite_error(leaf: Leaf, value: float) -> BadDataError:
    if np.isnan(value):
        return BadDataError(f"{leaf.name} holds NaN, but its space holds numbers")
    return BadDataError(f"{leaf.name} holds {value}, but it should be finite as a {leaf.dtype} (clip it in a wrapper)")


def to_batch_form(leaf: Leaf, value: Any, leading: tuple[int, ...] = ()) -> Any:
    """Check one leaf of an observation against its space, and convert it. `leading` is `(num_envs,)` for several."""
    if leaf.kind == "text":
        _check_text(leaf, value, several=bool(leading))
        return value

    array = as_numbers(leaf.name, value)
    if array.shape != leading + leaf.shape:
        raise BadDataError(f"{leaf.name} has shape {array.shape}, but its space says {leading + leaf.shape}")
    if leaf.kind == "box" and (leaf.dtype.kind == "f" or array.dtype == leaf.dtype):
        return array

    integers = _cast_exactly(leaf, array)
    if leaf.kind == "box":
        return integers
    if leaf.kind == "index":
        integers = integers - leaf.start
    outside = (integers < leaf.low) | (integers > leaf.high)
    if outside.any():
        low = np.broadcast_to(leaf.low + leaf.start, array.shape)[outside][0]
        high = np.broadcast_to(leaf.high + leaf.start, array.shape)[outside][0]
        raise BadDataError(f"{leaf.name} holds {array[outside][0]}, but its space goes from {low} to {high}")
    return integers


def _check_text(leaf: Leaf, value: Any, several: bool) -> None:
    # A TorchRL env's non-tensor data has no space, and may be anything.
    if leaf.space is None:
        return
    items = value if several else [value]
    if not all(isinstance(item, str) for item in items):
        raise BadDataError(f"{leaf.name} is {reprlib.repr(value)}, but its space holds text")


def _cast_exactly(leaf: Leaf, array: Array) -> Array:
    with np.errstate(invalid="ignore"):
        cast = array.astype(leaf.dtype)
    changed = cast != array
    if changed.any():
        raise BadDataError(f"{leaf.name} holds {array[changed][0]}, but its space holds {leaf.env_dtype} values")
    return cast


def to_env_form(leaf: Leaf, values: Array) -> Any:
    """Return a copy of one leaf of several envs' observations, as a vector env would give it."""
    if leaf.kind == "text":
        return tuple(values)
    if leaf.kind == "index":
        values = values + leaf.start
    return values.astype(leaf.env_dtype)


def vector_observations(layout: Layout, arrays: Arrays, rows: int | slice = slice(None)) -> Any:
    """Return a copy of the observations in the arrays, as a vector env would give them."""
    values = [to_env_form(leaf, arrays[leaf.key])[rows] for leaf in layout.env_observation]
    return join_leaves(layout.specs.observation_space, layout.env_observation, values)


def observation_arrays(layout: Layout, observations: Any) -> Arrays:
    """The reverse of `vector_observations`, with checks. The first leaf says how many envs there are."""
    arrays: Arrays = {}
    num_envs = None
    for leaf in layout.env_observation:
        value = pick_leaf(observations, leaf)
        shape = np.shape(value)
        if len(shape) != 1 + len(leaf.shape):
            raise ValueError(
                f"{leaf.name} has shape {shape}, but it should be a row of {leaf.shape} for each env. For a single "
                "observation, add that dimension."
            )
        if num_envs is None:
            num_envs = len(value)
        arrays[leaf.key] = np.array(to_batch_form(leaf, value, (num_envs,)), leaf.dtype)
    return arrays


def observation_writer(leaves: Sequence[Leaf], targets: Sequence[Array]) -> ObservationWriter:
    """`targets` has an array for each leaf.

    The writer runs for every env at every step. So it recognises the usual value of each kind of leaf in a few
    comparisons, and gives only other values the full check.
    """
    if len(leaves) == 1 and not leaves[0].path:
        return _leaf_writer(leaves[0], targets[0])
    writers = [(leaf, _leaf_writer(leaf, target)) for leaf, target in zip(leaves, targets, strict=True)]

    def write_nested(index: int, observation: Any) -> None:
        for leaf, write_leaf in writers:
            write_leaf(index, pick_leaf(observation, leaf))

    return write_nested


def vector_rows(leaves: Sequence[Leaf], targets: Sequence[Array]) -> list[Any] | None:
    """If the whole observation is one vector, return a memoryview of each row, as `observation_writer` first tries."""
    if len(leaves) == 1 and not leaves[0].path and _fits_memoryview(leaves[0], targets[0]):
        return [row.data for row in targets[0]]
    return None


def _fits_memoryview(leaf: Leaf, target: Array) -> bool:
    is_vector = leaf.kind == "box" and len(leaf.shape) == 1
    return bool(is_vector and leaf.env_dtype == target.dtype and leaf.env_dtype != np.float16)


def _leaf_writer(leaf: Leaf, target: Array) -> ObservationWriter:
    if _fits_memoryview(leaf, target):
        return _vector_writer(leaf, target)
    if leaf.kind == "index" and not leaf.shape:
        return _index_writer(leaf, target)
    return _array_writer(leaf, target)


def _vector_writer(leaf: Leaf, target: Array) -> ObservationWriter:
    rows = [row.data for row in target]

    def write_vector(index: int, value: Any) -> None:
        try:
            # A memoryview takes only its own shape and dtype, so this is both the check and the copy.
            rows[index][:] = value
        except (TypeError, ValueError):
            target[index] = to_batch_form(leaf, value)

    return write_vector


def _index_writer(leaf: Leaf, target: Array) -> ObservationWriter:
    lowest = int(leaf.start)
    highest = lowest + int(leaf.high)

    def write_index(index: int, value: Any) -> None:
        if isinstance(value, int | np.integer) and lowest <= int(value) <= highest:
            target[index] = int(value) - lowest
        else:
            target[index] = to_batch_form(leaf, value)

    return write_index


def _array_writer(leaf: Leaf, target: Array) -> ObservationWriter:
    is_box = leaf.kind == "box"

    def write_array(index: int, value: Any) -> None:
        if is_box and type(value) is np.ndarray and value.shape == leaf.shape and value.dtype == leaf.env_dtype:
            target[index] = value
        else:
            target[index] = to_batch_form(leaf, value)

    return write_array
