"""A replay buffer that stores each observation once, and is saved and loaded without a copy."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...common.keys import Key

Array = NDArray[Any]
FORMAT = "rollspec-transitions"
_BLOCK_BYTES = 8 * 2**20


class Column:
    """Rows in blocks, which are allocated when first written, and copied before a write if a state shares them."""

    def __init__(self, shape: Sequence[int], dtype: Any, capacity: int) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self._length = max(1, min(capacity, _BLOCK_BYTES // max(1, math.prod(shape) * self.dtype.itemsize)))
        self._blocks: list[Array] = []
        self._shared: set[int] = set()

    def __getitem__(self, rows: Array) -> Array:
        if len(self._blocks) == 1:
            return self._blocks[0].take(rows, 0)
        values, (blocks, places) = np.empty((len(rows), *self.shape), self.dtype), np.divmod(rows, self._length)
        for block in np.unique(blocks).tolist():
            values[blocks == block] = self._blocks[block][places[blocks == block]]
        return values

    def __setitem__(self, rows: Array, values: Array) -> None:
        blocks, places = np.divmod(rows, self._length)
        for block in np.unique(blocks).tolist():
            while block >= len(self._blocks):
                self._blocks.append(self._new_block())
            if block in self._shared:
                self._shared.remove(block)
                old, self._blocks[block] = self._blocks[block], self._new_block()
                self._blocks[block][: len(old)] = old
            self._blocks[block][places[blocks == block]] = values[blocks == block]

    def _new_block(self) -> Array:
        return np.zeros((self._length, *self.shape), self.dtype)

    def state_dict(self, count: int) -> dict[str, Any]:
        """Of the first `count` rows, as bytes: torch cannot store every dtype."""
        used = [block[: count - n * self._length] for n, block in enumerate(self._blocks) if n * self._length < count]
        self._shared = set(range(len(used)))
        blocks = [torch.from_numpy(block.reshape(len(block), -1).view(np.uint8)) for block in used]
        return {"shape": self.shape, "dtype": self.dtype.str, "length": self._length, "blocks": blocks}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Column:
        self = cls(state["shape"], state["dtype"], 1)
        self._blocks = [block.numpy().view(self.dtype).reshape(len(block), *self.shape) for block in state["blocks"]]
        self._length, self._shared = state["length"], set(range(len(self._blocks)))
        return self


class Transitions:
    """A ring of rows. A row's next observation is that of a later row where the two are equal, and else a final one.

    `observed` are the keys that `next` has too.
    """

    def __init__(self, observed: Sequence[Key], capacity: int) -> None:
        self._observed, self.capacity = list(observed), capacity
        self.count = self._cursor = 0
        self._columns: dict[Key, Column] = {}  # a key of `observed` has its final observations under `next`
        self._links = np.zeros(capacity, np.int64)  # the following row, or the complement of a final one's place
        self._finals = np.zeros(0, bool)  # which places are in use
        self._open = np.zeros(0, np.int64)  # each env's last row, which the next batch may go on from

    def extend(self, values: Mapping[Key, Array], num_envs: int) -> None:
        """Add the rows of each env in turn."""
        size = len(next(iter(values.values())))
        if size > self.capacity:
            return self.extend({key: value[-self.capacity :] for key, value in values.items()}, 1)
        self._columns = self._columns or {k: Column(v.shape[1:], v.dtype, self.capacity) for k, v in values.items()}
        rows, steps = (self._cursor + np.arange(size)) % self.capacity, size // num_envs
        if len(self._open) == num_envs:
            places = ~self._links[self._open]
            goes_on = self._equal(
                {k: self._columns["next", *k][places] for k in self._observed}, values, np.s_[::steps]
            )
            self._finals[places[goes_on]], self._links[self._open[goes_on]] = False, rows[::steps][goes_on]
        dropped = self._links[rows[rows < self.count]]
        self._finals[~dropped[dropped < 0]] = False
        following = {key: values["next", *key] for key in self._observed}
        final = ~np.append(self._equal({k: v[:-1] for k, v in following.items()}, values, np.s_[1:]), False)
        final[steps - 1 :: steps] = True
        self._links[rows], places = np.roll(rows, -1), self._claim(int(final.sum()))
        self._links[rows[final]] = ~places
        for key, column in self._columns.items():
            if key[0] == "next" and key[1:] in following:
                column[places] = values[key][final]
            else:
                column[rows] = values[key]
        self._open, self._cursor = rows[steps - 1 :: steps], int(rows[-1] + 1) % self.capacity
        self.count = min(self.count + size, self.capacity)

    def _equal(self, following: Mapping[Key, Array], values: Mapping[Key, Array], rows: slice) -> Array:
        same = [(one == values[key][rows]).all(tuple(range(1, one.ndim))) for key, one in following.items()]
        return np.all(same, 0)  # type: ignore[no-any-return]

    def _claim(self, count: int) -> Array:
        if (lacking := count - int((~self._finals).sum())) > 0:
            self._finals = np.append(self._finals, np.zeros(lacking, bool))
        places = np.flatnonzero(~self._finals)[:count]
        self._finals[places] = True
        return places

    def __getitem__(self, rows: Array) -> dict[Key, Array]:
        links, values = self._links[rows], {}
        for key, column in self._columns.items():
            if key[0] == "next" and key[1:] in self._observed:
                values[key] = self._columns[key[1:]][np.maximum(links, 0)]
                values[key][links < 0] = column[~links[links < 0]]
            else:
                values[key] = column[rows]
        return values

    def state_dict(self) -> dict[str, Any]:
        counts = {("next", *key): len(self._finals) for key in self._observed}
        arrays = {"links": self._links[: self.count], "finals": self._finals, "open": self._open}
        return {
            "format": FORMAT,
            "version": 2,
            "ring": (self.capacity, self.count, self._cursor),
            "columns": {key: column.state_dict(counts.get(key, self.count)) for key, column in self._columns.items()},
            **{name: torch.tensor(array) for name, array in arrays.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Into a buffer that is empty."""
        capacity, count, cursor = state["ring"]
        if capacity != self.capacity:
            (stored := Transitions(self._observed, capacity)).load_state_dict(state)
            return self.refill(stored, count, cursor)
        self.count, self._cursor = count, cursor
        self._columns = {key: Column.from_state(column) for key, column in state["columns"].items()}
        self._links[:count], self._finals, self._open = (state[n].numpy().copy() for n in ("links", "finals", "open"))

    def refill(self, stored: Any, count: int, cursor: int) -> None:
        """From another ring, oldest first."""
        order = np.roll(np.arange(count), -cursor)[-self.capacity :]
        for start in range(0, len(order), 256):
            self.extend(stored[order[start : start + 256]], 1)
