"""Memory that the caller shares with its workers: one growing anonymous file, and regions of it."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...common.keys import Key
from .system import anonymous_file

ALIGNMENT = 64  # Each array starts on a cache line of its own.


class Field(NamedTuple):
    """The shape and dtype of one env's entry in an array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Region(NamedTuple):
    """A range of bytes in an arena. It is small to send, and any process with the arena's descriptor can map it."""

    offset: int
    size: int

    def map(self, arena_descriptor: int) -> mmap.mmap:
        return mmap.mmap(arena_descriptor, self.size, offset=self.offset)

    def map_bytes(self, arena_descriptor: int) -> NDArray[np.uint8]:
        return np.frombuffer(self.map(arena_descriptor), np.uint8)


class Arena:
    """The file, which every worker inherits.

    Its pages cost nothing until they are written, and it lasts for as long as any mapping of it.
    """

    def __init__(self) -> None:
        self.descriptor = anonymous_file()
        self._size = 0

    def allocate(self, size: int) -> Region:
        region = Region(self._size, max(size, 1))
        self._size += round_up(region.size, mmap.ALLOCATIONGRANULARITY)
        os.ftruncate(self.descriptor, self._size)
        return region

    def allocate_arrays(self, fields: Mapping[Key, Field], *leading: int) -> Region:
        """Make room for an array of shape `(*leading, *field.shape)` for each field."""
        count = math.prod(leading)
        return self.allocate(sum(round_up(count * field.nbytes, ALIGNMENT) for field in fields.values()))

    def store(self, data: bytes) -> Region:
        region = self.allocate(len(data))
        with region.map(self.descriptor) as memory:
            memory.write(data)
        return region

    def close(self) -> None:
        os.close(self.descriptor)


def view_arrays(memory: NDArray[np.uint8], fields: Mapping[Key, Field], *leading: int) -> dict[Key, NDArray[Any]]:
    """View the bytes of a region from `allocate_arrays` as those arrays."""
    arrays = {}
    offset = 0
    count = math.prod(leading)
    for key, field in fields.items():
        size = count * field.nbytes
        arrays[key] = memory[offset : offset + size].view(field.dtype).reshape(*leading, *field.shape)
        offset += round_up(size, ALIGNMENT)
    return arrays


def round_up(size: int, unit: int) -> int:
    return math.ceil(size / unit) * unit
