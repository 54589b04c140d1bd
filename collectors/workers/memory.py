"""Shared memory: one growing anonymous file, which every worker inherits, and regions of it."""

from __future__ import annotations

import mmap
import os
from typing import NamedTuple

import numpy as np

from ...specs.leaves import Array
from ..layout import Arrays, Fields, size_in_bytes
from .system import anonymous_file

ALIGNMENT = 64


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

    def allocate_arrays(self, fields: Fields, *leading: int) -> Region:
        return self.allocate(sum(round_up(size_in_bytes([field], *leading), ALIGNMENT) for field in fields.values()))

    def store(self, data: bytes) -> Region:
        region = self.allocate(len(data))
        with region.map(self.descriptor) as memory:
            memory.write(data)
        return region

    def close(self) -> None:
        os.close(self.descriptor)


def as_bytes(memory: mmap.mmap) -> Array:
    return np.frombuffer(memory, np.uint8)


def carve(memory: Array, fields: Fields, *leading: int) -> Arrays:
    """View a region from `allocate_arrays` as those arrays."""
    arrays, offset = {}, 0
    for key, field in fields.items():
        size = size_in_bytes([field], *leading)
        arrays[key] = memory[offset : offset + size].view(field.dtype).reshape(*leading, *field.shape)
        offset += round_up(size, ALIGNMENT)
    return arrays
