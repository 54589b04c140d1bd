"""Shared memory for whole batches. Workers fill it, and the caller then hands it to the user without a copy."""

from __future__ import annotations

import functools
import os
import weakref
from typing import NamedTuple

import numpy as np

from ...specs.leaves import Array
from ..processes.shared_memory import Arena, Region, view_arrays
from .layout import Arrays, Fields

# A smaller array is copied and not lent, so that a user who keeps a batch's rewards does not keep its images.
_SMALLEST_LOAN_BYTES = 2**20


class SharedBatch(NamedTuple):
    """One batch's memory: the region to tell the workers of, and the caller's view of it."""

    region: Region
    arrays: Arrays


class SharedBatches:
    """Room for three batches of `[num_envs, num_steps]`.

    Two of them can be lent to the user, since a `for` loop holds one batch while it asks for the next. A lent one is
    filled again only when nothing refers to it. If the user keeps both, the spare one is filled, and then copied.
    """

    def __init__(self, arena: Arena, fields: Fields, num_envs: int, num_steps: int) -> None:
        self._fields = fields
        self.num_steps = num_steps
        self._shape = (num_envs, num_steps)
        regions = [arena.allocate_arrays(fields, *self._shape) for _ in range(3)]
        *self._lendable, self._spare = regions
        self._maps = {region: region.map(arena.descriptor) for region in regions}
        # Every view of a region, and so every tensor, refers to the one array of bytes that is watched here.
        self._loans: dict[Region, weakref.ref[Array]] = {}
        self._held_loans: list[Array | None] = []
        _instances().add(self)

    def take_free(self) -> SharedBatch:
        region = next((region for region in self._lendable if not self._is_lent(region)), self._spare)
        memory = np.frombuffer(self._maps[region], np.uint8)
        if region != self._spare:
            self._loans[region] = weakref.ref(memory)
        return SharedBatch(region, view_arrays(memory, self._fields, *self._shape))

    def _is_lent(self, region: Region) -> bool:
        loan = self._loans.get(region)
        return loan is not None and loan() is not None

    def hand_over(self, region: Region, arrays: Arrays) -> Arrays:
        """Return arrays of that region in a form that the user may keep."""
        owned = {}
        for key, array in arrays.items():
            can_lend = region != self._spare and array.nbytes >= _SMALLEST_LOAN_BYTES
            owned[key] = array if can_lend else array.copy()
        return owned

    def hold_loans(self) -> None:
        """Never fill those batches again that are lent now."""
        self._held_loans = [loan() for loan in self._loans.values()]


@functools.cache
def _instances() -> weakref.WeakSet[SharedBatches]:
    """All of them in this process. A child that the user forks shares their lent batches, and may read them later."""
    instances: weakref.WeakSet[SharedBatches] = weakref.WeakSet()

    def before_fork() -> None:
        for batches in instances:
            batches.hold_loans()

    os.register_at_fork(before=before_fork)
    return instances
