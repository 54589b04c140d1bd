"""Shared memory: one growing anonymous file, which every worker inherits, and regions of it."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .system import anonymous_file

ALIGNMENT = 64


class Field(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Region(NamedTuple):
    offset: int
    size: int

    def map(self, descriptor: int) -> mmap.mmap:
        return mmap.mmap(descriptor, self.size, offset=self.offset)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Arena:
    """Pages cost nothing until they are written, and the file lasts as long as any mapping of it."""

    def __init__(self) -> None:
        self.descriptor = anonymous_file()
        self._size = 0

    def allocate(self, size: int) -> Region:
        region = Region(self._size, max(size, 1))
        self._size += round_up(region.size, mmap.ALLOCATIONGRANULARITY)
        os.ftruncate(self.descriptor, self._size)
        return region

    def allocate_arrays(self, fields: Mapping[Any, Field], *leading: int) -> Region:
        return self.allocate(sum(round_up(field.nbytes * math.prod(leading), ALIGNMENT) for field in fields.values()))

    def store(self, data: bytes) -> Region:
        region = self.allocate(len(data))
        with region.map(self.descriptor) as memory:
            memory.write(data)
        return region

    def close(self) -> None:
        os.close(self.descriptor)


def as_bytes(memory: mmap.mmap) -> NDArray[Any]:
    return np.frombuffer(memory, np.uint8)


def carve(memory: NDArray[Any], fields: Mapping[Any, Field], *leading: int) -> dict[Any, NDArray[Any]]:
    """View a region from `allocate_arrays` as those arrays."""
    arrays, offset = {}, 0
    for key, field in fields.items():
        size = field.nbytes * math.prod(leading)
        arrays[key] = memory[offset : offset + size].view(field.dtype).reshape(*leading, *field.shape)
        offset += round_up(size, ALIGNMENT)
    return arrays
