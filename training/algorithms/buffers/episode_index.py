"""Which rows of a replay buffer belong to one episode, so that `HindsightBuffer` finds a later step at once.

It follows from the storage's links, and so is not saved.
"""

from __future__ import annotations

import array

import numpy as np

from ....common.keys import Array
from .n_step import DONE
from .transition_storage import TransitionStorage

_NO_EPISODE = array.array("q")


class EpisodeIndex:
    """Begins with the rows that the storage has, and must be told of each batch that is added after that."""

    def __init__(self, storage: TransitionStorage) -> None:
        self._storage = storage
        # An episode is a list of its rows in order, which all those rows share. Its first rows may be overwritten by
        # now, but none that comes after a row in use is.
        self._episode_of = [_NO_EPISODE] * storage.capacity
        self._position_of = np.zeros(storage.capacity, np.int64)
        self._loose_ends: Array = np.zeros(0, np.int64)  # The rows from which the next batch may go on.
        self.add(storage.oldest_first())

    def add(self, new_rows: Array) -> None:
        """Note the rows that the storage has just written, the oldest first."""
        if len(new_rows) == 0:
            return
        for row in new_rows.tolist():
            self._episode_of[row] = _NO_EPISODE
        rows = np.concatenate([np.setdiff1d(self._loose_ends, new_rows), new_rows])
        for row, following_row in zip(rows.tolist(), self._following(rows).tolist(), strict=True):
            if self._episode_of[row] is _NO_EPISODE:
                self._append(row, episode=array.array("q"))
            if following_row >= 0:
                self._append(following_row, episode=self._episode_of[row])
        self._loose_ends = new_rows[self._following(new_rows) < 0]

    def _following(self, rows: Array) -> Array:
        is_done = self._storage.read_key(DONE, rows).ravel()
        return np.where(is_done, -1, self._storage.following(rows))

    def _append(self, row: int, episode: array.array[int]) -> None:
        self._episode_of[row] = episode
        self._position_of[row] = len(episode)
        episode.append(row)

    def later_rows(self, rows: Array, fractions: Array) -> Array:
        """For each row, go this fraction of the way through the rest of its episode, which begins with the row."""
        episodes = [self._episode_of[row] for row in rows.tolist()]
        positions = self._position_of[rows]
        num_left = np.array([len(episode) for episode in episodes], np.int64) - positions
        later_positions = positions + (fractions * num_left).astype(np.int64)
        later = [episode[position] for episode, position in zip(episodes, later_positions.tolist(), strict=True)]
        return np.array(later, np.int64)
