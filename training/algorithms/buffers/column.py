"""A large array that takes memory only as it fills, and is saved and loaded without a copy.

`TransitionStorage` has one for each key of a transition.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from ....common.keys import Array

_BLOCK_BYTES = 8 * 2**20


class ColumnState(TypedDict):
    """A saved `Column`."""

    shape: tuple[int, ...]  # Of one row.
    dtype: str
    length: int  # The rows in a whole block.
    blocks: list[Tensor]  # As bytes, since torch cannot store every dtype.


class Column:
    """Rows in blocks. A block is allocated when first written, and copied before a write if a saved state shares it."""

    def __init__(self, row_shape: Sequence[int], dtype: DTypeLike, capacity: int) -> None:
        self._row_shape = tuple(row_shape)
        self._dtype = np.dtype(dtype)
        row_bytes = max(1, math.prod(row_shape) * self._dtype.itemsize)
        self._block_length = max(1, min(capacity, _BLOCK_BYTES // row_bytes))
        self._blocks: list[Array] = []
        self._shared_blocks: set[int] = set()

    def read(self, rows: Array) -> Array:
        if len(self._blocks) == 1:
            return self._blocks[0].take(rows, axis=0)
        values = np.empty((len(rows), *self._row_shape), self._dtype)
        block_indices, offsets = np.divmod(rows, self._block_length)
        for index in np.unique(block_indices).tolist():
            in_block = block_indices == index
            values[in_block] = self._blocks[index][offsets[in_block]]
        return values

    def write(self, rows: Array, values: Array) -> None:
        block_indices, offsets = np.divmod(rows, self._block_length)
        for index in np.unique(block_indices).tolist():
            in_block = block_indices == index
            block = self._writable_block(index)
            block[offsets[in_block]] = values[in_block]

    def select(self, rows: Array, capacity: int) -> Column:
        """Return a new column that begins with these rows. They are copied a block at a time, to save memory."""
        selected = Column(self._row_shape, self._dtype, capacity)
        for start in range(0, len(rows), self._block_length):
            some_rows = rows[start : start + self._block_length]
            selected.write(start + np.arange(len(some_rows)), self.read(some_rows))
        return selected

    def _writable_block(self, index: int) -> Array:
        while index >= len(self._blocks):
            self._blocks.append(self._new_block())
        if index in self._shared_blocks:
            shared = self._blocks[index]  # The last block of a loaded state may be short.
            self._blocks[index] = self._new_block()
            self._blocks[index][: len(shared)] = shared
            self._shared_blocks.remove(index)
        return self._blocks[index]

    def _new_block(self) -> Array:
        return np.zeros((self._block_length, *self._row_shape), self._dtype)

    def state_dict(self, num_rows: int) -> ColumnState:
        """The first `num_rows` rows, in memory that the state shares with this column."""
        num_blocks = math.ceil(num_rows / self._block_length)
        blocks = []
        for index, block in enumerate(self._blocks[:num_blocks]):
            used = block[: num_rows - index * self._block_length]
            as_bytes = used.reshape(len(used), -1).view(np.uint8)
            blocks.append(torch.from_numpy(as_bytes))
        self._shared_blocks = set(range(len(blocks)))
        return {"shape": self._row_shape, "dtype": self._dtype.str, "length": self._block_length, "blocks": blocks}

    def load_state_dict(self, state: ColumnState) -> None:
        self._block_length = state["length"]
        self._blocks = []
        for as_bytes in state["blocks"]:
            block = as_bytes.numpy().view(self._dtype)
            self._blocks.append(block.reshape(len(block), *self._row_shape))
        self._shared_blocks = set(range(len(self._blocks)))
