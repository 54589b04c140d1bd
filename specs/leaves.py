"""Leaves: the flat view of specs that collectors and policies work from."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from ..common.keys import Key as Key
from .space_json import decode_array, encode_array

Array = NDArray[Any]
MASK: Key = ("action_mask",)
# In a group of agents:
PRESENT: Key = ("mask",)
AGENT_FLAGS = ("done", "terminated", "truncated")


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array of an observation, an action or a reward.

    `low` and `high` are inclusive, have the leaf's shape, and describe the values in the batch: an
    index starts at 0 there, and at `start` in the env.
    """

    key: Key
    kind: Literal["box", "index", "binary", "onehot", "text"]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    low: Array
    high: Array
    env_dtype: np.dtype[Any]
    path: tuple[Any, ...] = ()  # where it is in the env's own value
    start: Any = 0
    segments: tuple[int, ...] = ()  # of a one-hot leaf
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
        return tuple((self.high.ravel() + 1).tolist()) if self.kind == "index" else self.segments

    @cached_property
    def shifted(self) -> bool:
        return bool(np.any(self.start))

    @cached_property
    def unsigned_high(self) -> Array:
        return self.high.astype(np.uint64)

    def to_dict(self) -> dict[str, Any]:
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
        """Read a leaf of a TorchRL env, whose own keys and dtypes are also the batch's."""
        key, kind, shape = tuple(data["key"]), data["kind"], tuple(data["shape"])
        if kind == "text":
            return text_leaf(key, key)
        if kind not in ("box", "index", "binary", "onehot"):
            raise ValueError(f"unknown kind of leaf {kind!r}")
        dtype = np.dtype(data["dtype"])
        low, high = (decode_array(data[bound], shape, dtype) for bound in ("low", "high"))
        return cls(key, kind, shape, dtype, low, high, dtype, key, segments=tuple(data["segments"]))


def text_leaf(key: Key, path: tuple[Any, ...], space: Space[Any] | None = None) -> Leaf:
    dtype = np.dtype(object)
    return Leaf(key, "text", (), dtype, np.zeros(()), np.zeros(()), dtype, path, space=space)


def binary_leaf(key: Key, shape: tuple[int, ...], dtype: Any, path: tuple[Any, ...] = ()) -> Leaf:
    dtype = np.dtype(dtype)
    return Leaf(key, "binary", shape, dtype, np.zeros(shape, dtype), np.ones(shape, dtype), dtype, path)


def space_leaves(space: Space[Any], key: Key, path: tuple[Any, ...] = ()) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for name, item in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from space_leaves(item, (*key, str(name)), (*path, name))
    elif isinstance(space, spaces.Box):
        own = np.dtype(space.dtype)
        dtype = np.dtype(np.float32) if own == np.float64 else own
        with np.errstate(over="ignore"):
            low, high = space.low.astype(dtype), space.high.astype(dtype)
        yield Leaf(key, "box", space.shape, dtype, low, high, own, path, space=space)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, np.int64)
        low, high = np.zeros_like(counts), np.asarray(counts - 1)
        start = np.asarray(space.start, np.int64)
        yield Leaf(key, "index", counts.shape, counts.dtype, low, high, np.dtype(space.dtype), path, start)
    elif isinstance(space, spaces.MultiBinary):
        yield binary_leaf(key, space.shape, np.int8, path)
    else:
        yield text_leaf(key, path, space)
