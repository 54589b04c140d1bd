"""Observations between an env's own form and arrays, with the checks on what envs return."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ...common.keys import nest
from ...specs import EnvSpecs
from ...specs.env_specs import leaves_of
from ...specs.errors import BadDataError
from ...specs.leaves import MASK, Array, Leaf
from ...specs.live_envs import unbatch
from ...specs.masks import flatten_mask
from .layout import Arrays, Layout

Writer = Callable[[int, Any], None]


def pick(value: Any, leaf: Leaf, path: Sequence[Any] | None = None) -> Any:
    try:
        for part in leaf.path if path is None else path:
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
    assert layout.mask is not None and specs.action_space is not None
    source, size = layout.mask
    given = (observation if source == "observation" else info).get(MASK[0])
    if given is None:
        if final:
            return True
        raise BadDataError(f"the {source} has no action_mask, though it had one after the first reset")
    mask = flatten_mask(given, specs.action_space)
    if mask.size != size:
        raise BadDataError(f"action_mask has {mask.size} entries, but it had {size} after the first reset")
    return mask


def join_leaves(space: Space[Any] | None, leaves: Sequence[Leaf], values: Iterable[Any]) -> Any:
    """Build a value of the space, or a vector env's values, from one for each leaf. With no space, keys nest."""
    parts = iter(values)
    if space is None:
        return nest({leaf.path: next(parts) for leaf in leaves})
    if isinstance(space, spaces.Dict):
        return {key: join_leaves(item, leaves, parts) for key, item in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(join_leaves(item, leaves, parts) for item in space)
    return next(parts)


def to_env(leaf: Leaf, values: Array) -> Any:
    """A copy of several envs' observations, in the form that a vector env gives."""
    if leaf.kind == "text":
        return tuple(values)
    return (values + leaf.start if leaf.kind == "index" else values).astype(leaf.env_dtype)


def spaces_of(specs: EnvSpecs) -> tuple[Space[Any], Space[Any]]:
    """The observation and action spaces. An env with keys of its own has them in a `Dict`."""
    if specs.observation_space is not None and specs.action_space is not None:
        return specs.observation_space, specs.action_space
    observation, action = (
        nest({leaf.key: leaf for leaf in leaves_of(specs).by_role[r]}) for r in ("observation", "action")
    )
    return _space(observation), _space(action)


def _space(leaf: Leaf | dict[str, Any]) -> Space[Any]:
    if isinstance(leaf, dict):
        return spaces.Dict([(name, _space(item)) for name, item in leaf.items()])
    if leaf.kind == "index":
        return spaces.MultiDiscrete(leaf.high + 1, leaf.dtype) if leaf.shape else spaces.Discrete(leaf.choices[0])
    return spaces.Text(4096) if leaf.kind == "text" else spaces.Box(leaf.low, leaf.high, leaf.shape, leaf.dtype.type)


def observation_arrays(layout: Layout, observations: Any, masks: Any) -> Arrays:
    """Check a vector env's observations, and copy them in the batch's terms."""
    source, arrays = layout.mask and layout.mask.source, Arrays()
    for leaf in (leaf for leaf in layout.observation if not (source and leaf.key == MASK)):
        value = pick(observations, leaf)
        shape = np.shape(value)
        if len(shape) != 1 + len(leaf.shape):
            raise ValueError(
                f"{leaf.name} has shape {shape}, but it should be a row of {leaf.shape} for each env. For a single "
                "observation, add that dimension."
            )
        size = len(next(iter(arrays.values()), value))
        arrays[leaf.key] = np.array(to_batch(leaf, value, (size,)), leaf.dtype)
    if masks is None and source == "info":
        raise ValueError('this env has an action mask. Pass it: act(observations, action_mask=infos["action_mask"]).')
    if source:
        masks = observations[MASK[0]] if masks is None else masks
        rows = [{MASK[0]: unbatch(masks, index)} for index in range(size)]
        arrays[MASK] = np.empty((size, *layout.before[MASK].shape), bool)
        for index, row in enumerate(rows):
            arrays[MASK][index] = read_mask(layout, row, row, final=True)
    elif masks is not None:
        raise ValueError("action_mask was given, but these specs have no mask that is apart from the observation")
    return arrays


def not_finite(leaf: Leaf, value: Any) -> BadDataError:
    if np.isnan(value):
        return BadDataError(f"{leaf.name} holds NaN, but its space holds numbers")
    return BadDataError(f"{leaf.name} holds {value}, but it should be finite as a {leaf.dtype} (clip it in a wrapper)")
