"""Actions on their way to the envs, with the checks on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from ...specs.leaves import Array, Leaf
from .flags import all_true
from .layout import Arrays, Layout
from .nesting import join_leaves, pick_leaf
from .observations import as_numbers

_FEW_INDICES = 32


class ActionChecker:
    """Checks one leaf of some envs' actions, in the batch's form. A box's value may be out of bounds.

    Args:
        leaf: Of the action.
        num_envs: How many rows the actions have.
        start_index: The index of the first of those envs, for messages.
        whose: The first words of a message, such as "the policy's".
    """

    def __init__(self, leaf: Leaf, num_envs: int, start_index: int, whose: str) -> None:
        self._leaf = leaf
        self._shape = (num_envs, *leaf.shape)
        self._start_index = start_index
        self._whose = whose
        # A few single indices are quicker to check in Python than in NumPy.
        has_few_indices = leaf.kind == "index" and not leaf.shape and 0 < num_envs <= _FEW_INDICES
        self._allowed_indices = range(int(leaf.high) + 1) if has_few_indices else None

    def check(self, values: Array) -> None:
        """Raises `ValueError`."""
        kind = self._leaf.kind
        if values.shape != self._shape:
            raise self._shape_error(values)
        if kind == "box":
            finite = np.isfinite(values)
            if not all_true(finite):
                self._refuse(values, ~finite, "an action should be finite, never NaN")
        elif kind == "index":
            self._check_indices(values)
        elif kind in ("binary", "onehot"):
            self._check_bits(values)

    def _shape_error(self, values: Array) -> ValueError:
        leaf = self._leaf
        message = (
            f"{self._whose} {leaf.name} has shape {values.shape}, but for {self._shape[0]} envs the action spec says "
            f"{self._shape}."
        )
        if leaf.kind == "index" and values.shape[1:] == (sum(leaf.choices),):
            message += " It looks one-hot: give an index, as Categorical does."
        return ValueError(message)

    def _check_indices(self, values: Array) -> None:
        leaf = self._leaf
        if values.dtype.kind not in "iub":
            self._refuse(values, np.isnan(values), "an index should be an integer, never NaN")
            raise ValueError(f"{self._whose} {leaf.name} has dtype {values.dtype}, but an index should be an integer")
        if self._allowed_indices is not None:
            indices = values.tolist()
            if min(indices) in self._allowed_indices and max(indices) in self._allowed_indices:
                return
        # Read as unsigned, a negative index is too large as well.
        inside = values.astype(np.uint64) <= leaf.unsigned_high
        if not all_true(inside):
            self._refuse(values, ~inside, f"the action spec has indices from 0 to {leaf.high}")

    def _check_bits(self, values: Array) -> None:
        self._refuse(values, (values != 0) & (values != 1), "the action spec holds only 0 and 1")
        if self._leaf.kind == "onehot":
            starts = np.cumsum([0, *self._leaf.segments[:-1]])
            ones = np.add.reduceat(values.astype(np.int64), starts, axis=-1)
            self._refuse(ones, ones != 1, "a one-hot action holds exactly one 1")

    def _refuse(self, values: Array, wrong: Array, rule: str) -> None:
        """Raise for the first value that is wrong, if there is one."""
        if np.count_nonzero(wrong):
            env_index = self._start_index + int(np.argwhere(wrong)[0, 0])
            subject = f"{self._whose} {self._leaf.name} for env {env_index}"
            raise ValueError(f"{subject} holds {values[wrong][0]}, but {rule}")


class ActionWriter:
    """Checks one leaf of a policy's actions, and writes it to `target` in the env's own form."""

    def __init__(self, leaf: Leaf, target: Array, start_index: int) -> None:
        self._leaf = leaf
        self._target = target
        self._checker = ActionChecker(leaf, len(target), start_index, "the policy's")
        self._low, self._high = env_bounds(leaf)
        if leaf.kind == "box":
            # NumPy's arithmetic is slower when it has to broadcast.
            self._low = np.full(target.shape, self._low)
            self._high = np.full(target.shape, self._high)

    def write(self, values: Array) -> None:
        leaf = self._leaf
        self._checker.check(values)
        if leaf.kind == "box":
            if leaf.env_dtype.kind != "f" and values.dtype.kind == "f":
                values = np.rint(values.astype(np.float64))
            # This is quicker than `np.clip`.
            values = np.minimum(np.maximum(values, self._low), self._high)
        elif leaf.shifted:
            values = values + leaf.start
        self._target[...] = values


def env_bounds(leaf: Leaf) -> tuple[Array, Array]:
    """The lowest and highest values, from the space where there is one: the leaf's may be rounded to float32."""
    if isinstance(leaf.space, spaces.Box):
        return leaf.space.low, leaf.space.high
    return leaf.low, leaf.high


class VectorActionWriter:
    """Checks the actions that are given to a vector env, and writes them to `targets` unchanged."""

    def __init__(self, layout: Layout, targets: Arrays) -> None:
        self._targets = targets
        self._checkers = [(leaf, ActionChecker(leaf, len(targets[leaf.key]), 0, "the")) for leaf in layout.action]

    def write(self, actions: Any) -> Arrays:
        """Return the leaves that were not written, since their target's dtype could not hold them exactly."""
        unwritten = {}
        for leaf, checker in self._checkers:
            given = pick_leaf(actions, leaf)
            values = np.array(given, object) if leaf.kind == "text" else as_numbers(leaf.name, given)
            checker.check(values - leaf.start if leaf.shifted else values)

            target = self._targets[leaf.key]
            if leaf.kind == "box" and values.dtype != target.dtype:
                unwritten[leaf.key] = values.copy()
            else:
                target[...] = values
        return unwritten


def split_actions(layout: Layout, actions: Arrays) -> Sequence[Any]:
    """Return an action for each row. They are copies, since some envs keep or change what they are given."""
    first_leaf = layout.action[0]
    is_nested = bool(first_leaf.path)
    if not is_nested:
        return action_rows(first_leaf, actions[first_leaf.key].copy())
    columns = [action_rows(leaf, actions[leaf.key].copy()) for leaf in layout.action]
    return [join_leaves(layout.specs.action_space, layout.action, row) for row in zip(*columns, strict=True)]


def action_rows(leaf: Leaf, values: Any) -> Sequence[Any]:
    """The rows of one leaf. A box with no dimensions needs arrays, where plain indexing would give scalars."""
    if leaf.kind == "box" and not leaf.shape:
        return [values[row, ...] for row in range(len(values))]
    rows: Sequence[Any] = values
    return rows
