"""Whole rows from envs that step only together, and spend some steps on resets."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ...common.keys import Values
from ...specs.leaves import Array
from ..batches.joining import join_times
from .layout import NEEDS_RESET, TERMINATED, TRUNCATED
from .rollout_buffer import interrupt

# Real steps that one env may be ahead of the slowest. The lead wanders, so a bound of n costs an interruption about
# every n squared steps; and carried steps are those of older weights, so it should be no larger than that needs.
MAX_SURPLUS = 32


class CarryOver:
    """Each env's real steps beyond a batch's length begin its rows of the next."""

    def __init__(self, size: int, first: int) -> None:
        self.counts, self._first = np.zeros(size, np.int64), first
        self._values: Values = {}
        self._ended: list[tuple[int, Any]] = []

    def missing(self, resets: Array, steps: int) -> int:
        """The real steps that the slowest env still lacks. `resets` says which of the new steps were spent on one."""
        return steps - int((self.counts + resets.shape[1] - resets.sum(1)).min())

    def take(self, values: Values, ended: list[tuple[int, Any]], steps: int) -> tuple[Values, list[Any], list[int]]:
        """Return the batch's values and episodes, and the envs whose surplus was dropped for being too long."""
        real = ~values.pop(NEEDS_RESET)
        if carried := int(self.counts.max()):
            real = np.concatenate([np.arange(carried) < self.counts[:, None], real], 1)
            values = join_times([self._values, values])
        order, counts = np.argsort(~real, axis=1, kind="stable"), real.cumsum(1)
        batch = _take(values, order[:, :steps])
        self.counts = counts[:, -1] - steps
        cut = np.flatnonzero(self.counts > MAX_SURPLUS).tolist()
        self.counts[cut] = 0
        self._values = _take(values, order[:, steps : steps + self.counts.max()]) if self.counts.any() else {}
        was_over = batch[TERMINATED][:, -1, 0] | batch[TRUNCATED][:, -1, 0]
        earlier, self._ended, finished = self._ended, [], []
        for row, episode in [*earlier, *((carried + row, episode) for row, episode in ended)]:
            index = episode[0] - self._first
            if (row := counts.item(index, row) - 1) < steps:
                finished.append((row, episode))
            elif index in cut:  # it counts all the same, and the first of them has rows in this batch
                finished.append((-1 if was_over[index] else steps - 1, episode))
                was_over[index] = True
            else:
                self._ended.append((row - steps, episode))
        interrupt(batch, cut, steps - 1)
        return batch, finished, cut


def _take(values: Values, rows: Array) -> Values:
    """Each env's own rows. One flat index is several times quicker than two."""
    size, length = next(iter(values.values())).shape[:2]
    places, taken = (rows + np.arange(size)[:, None] * length).ravel(), {}
    for key, value in values.items():
        flat = value.reshape(size * length, *value.shape[2:])
        if isinstance(flat, np.ndarray):
            taken[key] = flat.take(places, 0).reshape(*rows.shape, *flat.shape[1:])
        else:
            taken[key] = flat[sys.modules["torch"].from_numpy(places).to(flat.device)].unflatten(0, rows.shape)
    return taken
