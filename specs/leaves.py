"""`Leaf`: the description of one array in a batch. Collectors and policies work from leaves.

A nested observation, such as a `Dict` space, is a tree, and each array at the end of a branch is a leaf. Collectors
look at a space only where they build or read a value in the env's own form.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import DTypeLike

from ..common.keys import Array as Array
from ..common.keys import Key as Key
from .space_json import decode_array, encode_array

MASK_NAME = "action_mask"  # What an env calls its action mask, in its observation or its info.
MASK: Key = (MASK_NAME,)  # Where a batch has it.

# These are inside a group of agents, with the names that TorchRL gives them.
PRESENT: Key = ("mask",)  # Whether each agent is in the episode at this step.
AGENT_FLAGS = ("done", "terminated", "truncated")


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array of an observation, an action or a reward.

    Attributes:
        key: Where it is in a batch.
        kind: `"box"` holds numbers between bounds, `"index"` and `"onehot"` hold categorical choices, `"binary"` holds
            zeros and ones, and `"text"` holds a string.
        shape: For one env at one step.
        dtype: In a batch.
        low: The inclusive lower bounds in a batch, in the leaf's shape. An index starts at 0 there.
        high: The inclusive upper bounds, likewise.
        env_dtype: In the env's own value, which may be float64 where a batch has float32.
        path: The keys and indices that lead to it in the env's own value.
        start: Where an index starts in the env's own value: an array in the leaf's shape. It is 0 for other kinds.
        segments: The length of each one-hot vector in the last dimension.
        space: Gymnasium's space, for a box or a text that came from one.
    """

    key: Key
    kind: Literal["box", "index", "binary", "onehot", "text"]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    low: Array
    high: Array
    env_dtype: np.dtype[Any]
    path: tuple[Any, ...] = ()
    start: Any = 0
    segments: tuple[int, ...] = ()
    space: Space[Any] | None = None

    @property
    def name(self) -> str:
        return ".".join(self.key)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def choices(self) -> tuple[int, ...]:
        """The number of options in each of the leaf's categorical choices."""
        if self.kind == "index":
            counts = self.high.ravel() + 1
            return tuple(counts.tolist())
        return self.segments

    @cached_property
    def shifted(self) -> bool:
        """Whether the env's indices start anywhere but at 0."""
        return bool(np.any(self.start))

    @cached_property
    def unsigned_high(self) -> Array:
        """`high` as unsigned integers. As one of those a negative index is huge, so one test covers both bounds."""
        return self.high.astype(np.uint64)

    def to_dict(self) -> dict[str, Any]:
        """Return JSON data that describes the leaf as a batch has it."""
        return {
            "key": list(self.key),
            "kind": self.kind,
            "shape": list(self.shape),
            "dtype": str(self.dtype),
            "low": encode_array(self.low),
            "high": encode_array(self.high),
            "segments": list(self.segments),
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Leaf:
        """Read `to_dict`'s data, for an env whose own keys and dtypes are also the batch's, as a TorchRL env's are."""
        key = tuple(data["key"])
        kind = data["kind"]
        shape = tuple(data["shape"])
        if kind == "text":
            return text_leaf(key, path=key)
        if kind not in ("box", "index", "binary", "onehot"):
            raise ValueError(f"unknown kind of leaf {kind!r}")
        dtype = np.dtype(data["dtype"])
        low = decode_array(data["low"], shape, dtype)
        high = decode_array(data["high"], shape, dtype)
        return cls(key, kind, shape, dtype, low, high, env_dtype=dtype, path=key, segments=tuple(data["segments"]))


def space_leaves(space: Space[Any], key: Key, path: tuple[Any, ...] = ()) -> Iterator[Leaf]:
    """Yield the leaves of a space that is at `key` in a batch, and at `path` in the env's own value."""
    if isinstance(space, spaces.Dict):
        for name, item in space.items():
            yield from space_leaves(item, (*key, str(name)), (*path, name))
    elif isinstance(space, spaces.Tuple):
        for index, item in enumerate(space):
            yield from space_leaves(item, (*key, str(index)), (*path, index))
    elif isinstance(space, spaces.Box):
        yield _box_leaf(space, key, path)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        yield _index_leaf(space, key, path)
    elif isinstance(space, spaces.MultiBinary):
        yield binary_leaf(key, space.shape, np.int8, path)
    else:
        yield text_leaf(key, path, space)


def _box_leaf(space: spaces.Box, key: Key, path: tuple[Any, ...]) -> Leaf:
    env_dtype = np.dtype(space.dtype)
    dtype = np.dtype(np.float32) if env_dtype == np.float64 else env_dtype
    with np.errstate(over="ignore"):  # A bound that is too large for float32 becomes infinite.
        low = space.low.astype(dtype)
        high = space.high.astype(dtype)
    return Leaf(key, "box", space.shape, dtype, low, high, env_dtype, path, space=space)


def _index_leaf(space: spaces.Discrete[Any] | spaces.MultiDiscrete, key: Key, path: tuple[Any, ...]) -> Leaf:
    counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, np.int64)
    return Leaf(
        key,
        "index",
        counts.shape,
        counts.dtype,
        low=np.zeros_like(counts),
        high=np.asarray(counts - 1),
        env_dtype=np.dtype(space.dtype),
        path=path,
        start=np.asarray(space.start, np.int64),
    )


def binary_leaf(key: Key, shape: tuple[int, ...], dtype: DTypeLike, path: tuple[Any, ...] = ()) -> Leaf:
    low = np.zeros(shape, dtype)
    high = np.ones(shape, dtype)
    return Leaf(key, "binary", shape, low.dtype, low, high, env_dtype=low.dtype, path=path)


def text_leaf(key: Key, path: tuple[Any, ...], space: Space[Any] | None = None) -> Leaf:
    """Text is kept in arrays of objects, and its bounds mean nothing."""
    dtype = np.dtype(object)
    return Leaf(key, "text", (), dtype, low=np.zeros(()), high=np.zeros(()), env_dtype=dtype, path=path, space=space)


def reward_leaf(reward_space: Space[Any] | None = None) -> Leaf:
    """A reward is a float32 vector in a batch. It has one unbounded element unless the env declares a space."""
    if reward_space is None:
        reward_space = spaces.Box(-np.inf, np.inf, (1,))
    (leaf,) = space_leaves(reward_space, ("reward",))
    low = leaf.low.astype(np.float32).ravel()
    high = leaf.high.astype(np.float32).ravel()
    return replace(leaf, kind="box", shape=low.shape, dtype=low.dtype, low=low, high=high)
