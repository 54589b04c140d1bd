"""Shared memory for whole batches, which workers fill and the caller then owns."""

from __future__ import annotations

import functools
import os
import weakref
from typing import Any

import numpy as np

from ..processes.shared_memory import Arena, Region, view_arrays
from .layout import Arrays, Fields

# A smaller array is copied, so that keeping a batch's rewards does not keep its images.
LEND_FROM = 2**20


class SharedBatches:
    """Large arrays are lent without a copy, and a slab is filled again only when nothing refers to it.

    Two can be out at once, as a `for` loop holds one batch while it asks for the next. If the caller
    keeps both, a third is filled and copied. One that is out when the caller forks is never filled again, since
    the child shares it.
    """

    def __init__(self, arena: Arena, fields: Fields, *leading: int) -> None:
        self._fields, self._leading = fields, leading
        self._regions = [arena.allocate_arrays(fields, *leading) for _ in range(3)]
        self._maps = {region: region.map(arena.descriptor) for region in self._regions}
        self._loans: dict[Region, weakref.ref[Any]] = {}
        self._forked: list[Any] = []  # loans that a child process may be reading, held so that none is filled again
        _open_slabs().add(self)

    def open(self) -> tuple[Region, Arrays]:
        region = next(r for r in self._regions if r not in self._loans or self._loans[r]() is None)
        memory = np.frombuffer(self._maps[region], np.uint8)  # every view of it, and so every tensor, refers to this
        if region != self._regions[-1]:
            self._loans[region] = weakref.ref(memory)
        return region, view_arrays(memory, self._fields, *self._leading)

    def hand_over(self, region: Region, arrays: Arrays) -> Arrays:
        lendable = region != self._regions[-1]
        return {key: a if lendable and a.nbytes >= LEND_FROM else a.copy() for key, a in arrays.items()}

    def keep_loans(self) -> None:
        self._forked = [loan() for loan in self._loans.values()]


@functools.cache
def _open_slabs() -> weakref.WeakSet[SharedBatches]:
    def before_fork() -> None:
        for slabs in every:
            slabs.keep_loans()

    every: weakref.WeakSet[SharedBatches] = weakref.WeakSet()
    os.register_at_fork(before=before_fork)
    return every
