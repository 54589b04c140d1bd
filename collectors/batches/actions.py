"""Actions on their way to the envs, with the checks on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from ...specs.leaves import Array, Leaf
from .layout import Arrays, Layout
from .observations import join_leaves, numbers_of, pick


def check_actions(leaf: Leaf, values: Array, size: int, first: int, whose: str) -> None:
    """Raise `ValueError` unless these are an action for each env, in the batch's terms. Boxes may overflow."""

    if values.shape != (size, *leaf.shape):
        one_hot = leaf.kind == "index" and values.shape[1:] == (sum(leaf.choices),)
        raise ValueError(
            f"{whose} {leaf.name} has shape {values.shape}, but for {size} envs the action spec says "
            f"{(size, *leaf.shape)}." + (" It looks one-hot: give an index, as Categorical does." if one_hot else "")
        )
    if leaf.kind == "box":
        if np.count_nonzero(finite := np.isfinite(values)) != finite.size:
            raise _refusal(whose, leaf, first, values, ~finite, "an action should be finite, never NaN")
    elif leaf.kind == "index":
        if values.dtype.kind not in "iub":
            if (nan := np.isnan(values)).any():
                raise _refusal(whose, leaf, first, values, nan, "an index should be an integer, never NaN")
            raise ValueError(f"{whose} {leaf.name} has dtype {values.dtype}, but an index should be an integer")
        # Read as unsigned, a negative index is too large as well.
        if np.count_nonzero(outside := values.astype(np.uint64) > leaf.unsigned_high):
            raise _refusal(whose, leaf, first, values, outside, f"the action spec has indices from 0 to {leaf.high}")
    elif leaf.kind != "text":
        if (other := (values != 0) & (values != 1)).any():
            raise _refusal(whose, leaf, first, values, other, "the action spec holds only 0 and 1")
        if leaf.kind == "onehot":
            counts = np.add.reduceat(values.astype(np.int64), np.cumsum([0, *leaf.segments[:-1]]), axis=-1)
            if (counts != 1).any():
                raise _refusal(whose, leaf, first, counts, counts != 1, "a one-hot action holds exactly one 1")


def _refusal(whose: str, leaf: Leaf, first: int, values: Array, bad: Array, expected: str) -> ValueError:
    env = first + int(np.argwhere(bad)[0, 0])
    return ValueError(f"{whose} {leaf.name} for env {env} holds {values[bad][0]}, but {expected}")


def action_writer(leaf: Leaf, target: Array, first: int) -> Callable[[Array], None]:
    """Return a function that checks a policy's actions, and writes them to `target` in the env's own terms."""
    low, high = (leaf.space.low, leaf.space.high) if isinstance(leaf.space, spaces.Box) else (leaf.low, leaf.high)
    size, is_box, rounded, shifted = len(target), leaf.kind == "box", leaf.env_dtype.kind != "f", leaf.shifted

    def write(values: Array) -> None:
        check_actions(leaf, values, size, first, "the policy's")
        if is_box:
            values = np.rint(values.astype(np.float64)) if rounded and values.dtype.kind == "f" else values
            target[...] = np.minimum(np.maximum(values, low), high)
        else:
            target[...] = values + leaf.start if shifted else values

    return write


def env_actions(layout: Layout, actions: Any, targets: Arrays) -> Arrays:
    """Check a vector env's actions and write them unchanged. Return those whose dtype their target lacks."""
    unshared = {}
    for leaf in layout.action:
        value, target = pick(actions, leaf), targets[leaf.key]
        value = np.array(value, object) if leaf.kind == "text" else numbers_of(leaf.name, value)
        check_actions(leaf, value - leaf.start if leaf.shifted else value, len(target), 0, "the")
        if leaf.kind == "box" and value.dtype != target.dtype:
            unshared[leaf.key] = value.copy()
        else:
            target[...] = value
    return unshared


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
    return [join_leaves(space, layout.action, (column[i] for column in columns)) for i in range(count)]
