"""The arrays of a `ReplayBuffer`, which hold each observation once.

A transition's next observation is usually the observation of the same env's following transition, so each row has a
link in place of a copy. A link of 0 or more is the following row. Where no row follows, as at the end of an episode or
of the latest batch, the next observation is a "final" one: it is kept apart, and a negative link gives its place there.
Links lead from older rows to newer ones, so a row is never overwritten before one that leads to it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from ....common.keys import Array, Key
from .column import Column

FORMAT = "rollspec-transitions"
VERSION = 2
_REFILL_ROWS = 256  # Copied at a time, so that a refill needs little extra memory.

Transitions = Mapping[Key, Array]  # Each array has a row for each transition.


class Ring(Protocol):
    """Rows of transitions, of which the oldest is overwritten first."""

    count: int  # The rows in use.
    cursor: int  # The row that is written next.

    def read(self, rows: Array) -> Transitions: ...


class TransitionStorage:
    """A `Ring` of up to `capacity` transitions. Each has the `observation_keys`, and the same keys under `next`."""

    def __init__(self, observation_keys: Sequence[Key], capacity: int) -> None:
        self.capacity = capacity
        self.count = 0
        self.cursor = 0
        self._observation_keys = list(observation_keys)
        self._next_keys = {("next", *key): key for key in observation_keys}
        # The column of one of `_next_keys` has only the final observations, by place. All others go by row.
        self._columns: dict[Key, Column] = {}
        self._links = np.zeros(capacity, np.int64)
        self._place_is_used = np.zeros(0, bool)
        self._last_rows = np.zeros(0, np.int64)  # Each env's latest, which the next batch may go on from.

    def read(self, rows: Array, last_rows: Array | None = None) -> dict[Key, Array]:
        """Return copies of these rows' transitions. With `last_rows`, the next observations are those rows'."""
        links = self._links.take(rows if last_rows is None else last_rows)
        transitions = {}
        for key, column in self._columns.items():
            transitions[key] = self._follow(links, key) if key in self._next_keys else column.read(rows)
        return transitions

    def read_key(self, key: Key, rows: Array) -> Array:
        if key in self._next_keys:
            return self._follow(self._links.take(rows), key)
        return self._columns[key].read(rows)

    def _follow(self, links: Array, next_key: Key) -> Array:
        """Return the next observations that these links lead to."""
        observations = self._columns[self._next_keys[next_key]].read(np.maximum(links, 0))
        is_final = links < 0
        observations[is_final] = self._columns[next_key].read(_places_of(links[is_final]))
        return observations

    def following(self, rows: Array) -> Array:
        """Return the rows that these go on to. A negative number means that none does."""
        return self._links.take(rows)

    def latest_rows(self, count: int) -> Array:
        """Return the last `count` rows that were written, or all if there are fewer, the oldest first."""
        return (self.cursor + np.arange(-min(count, self.count), 0)) % self.capacity

    def oldest_first(self) -> Array:
        return self.latest_rows(self.count)

    def extend(self, transitions: Transitions, num_envs: int, is_first: Array | None = None) -> None:
        """Add an equal number of transitions from each env: all of the first env's, then all of the second's.

        Args:
            is_first: Marks those that do not go on from their env's previous one, whatever the observations suggest.
        """
        num_rows = len(next(iter(transitions.values())))
        if is_first is None:
            is_first = np.zeros(num_rows, bool)
        if num_rows > self.capacity:
            latest = {key: array[-self.capacity :] for key, array in transitions.items()}
            begins_env = np.arange(num_rows) % (num_rows // num_envs) == 0
            self.extend(latest, num_envs=1, is_first=(is_first | begins_env)[-self.capacity :])
            return
        self._ensure_columns(transitions)

        rows = (self.cursor + np.arange(num_rows)) % self.capacity
        num_steps = num_rows // num_envs
        first_steps = slice(0, None, num_steps)
        last_steps = slice(num_steps - 1, None, num_steps)

        if len(self._last_rows) == num_envs:
            self._link_last_rows(rows[first_steps], self._observations(transitions, first_steps), is_first[first_steps])
        self._free_places_of(rows[rows < self.count])

        is_final = np.ones(num_rows, bool)
        is_final[:-1] = is_first[1:] | ~self._leads_to_following_row(transitions)
        is_final[last_steps] = True
        self._write(rows, transitions, is_final)

        self._last_rows = rows[last_steps]
        self.cursor = (self.cursor + num_rows) % self.capacity
        self.count = min(self.count + num_rows, self.capacity)

    def _ensure_columns(self, transitions: Transitions) -> None:
        if not self._columns:
            for key, array in transitions.items():
                self._columns[key] = Column(array.shape[1:], array.dtype, self.capacity)

    def _observations(self, transitions: Transitions, steps: slice) -> list[Array]:
        return [transitions[key][steps] for key in self._observation_keys]

    def _leads_to_following_row(self, transitions: Transitions) -> Array:
        """For each row but the last, whether its next observation is the following row's observation."""
        next_observations = [transitions[key][:-1] for key in self._next_keys]
        return _equal_rows(next_observations, self._observations(transitions, slice(1, None)))

    def _link_last_rows(self, new_rows: Array, new_observations: list[Array], is_first: Array) -> None:
        """Where an env goes on from its last stored row, link that row to the new one, and drop its final copy."""
        places = _places_of(self._links[self._last_rows])
        final_observations = [self._columns[key].read(places) for key in self._next_keys]
        goes_on = _equal_rows(final_observations, new_observations) & ~is_first
        self._place_is_used[places[goes_on]] = False
        self._links[self._last_rows[goes_on]] = new_rows[goes_on]

    def _free_places_of(self, overwritten_rows: Array) -> None:
        links = self._links[overwritten_rows]
        is_final = links < 0
        self._place_is_used[_places_of(links[is_final])] = False

    def _claim_places(self, count: int) -> Array:
        num_lacking = count - np.count_nonzero(~self._place_is_used)
        if num_lacking > 0:
            self._place_is_used = np.append(self._place_is_used, np.zeros(num_lacking, bool))
        places = np.flatnonzero(~self._place_is_used)[:count]
        self._place_is_used[places] = True
        return places

    def _write(self, rows: Array, transitions: Transitions, is_final: Array) -> None:
        places = self._claim_places(int(is_final.sum()))
        self._links[rows] = np.roll(rows, -1)
        self._links[rows[is_final]] = _links_to(places)
        for key, column in self._columns.items():
            if key in self._next_keys:
                column.write(places, transitions[key][is_final])
            else:
                column.write(rows, transitions[key])

    def refill(self, source: Ring) -> None:
        """Copy as many of another ring's latest transitions as fit, the oldest first."""
        oldest_first = np.roll(np.arange(source.count), -source.cursor)
        rows = oldest_first[-self.capacity :]
        for start in range(0, len(rows), _REFILL_ROWS):
            self.extend(source.read(rows[start : start + _REFILL_ROWS]), num_envs=1)

    def append_from(self, source: TransitionStorage, rows: Array) -> None:
        """Copy some rows of another storage, the oldest first, with the links among them. They must fit."""
        new_rows = self.count + np.arange(len(rows))
        new_row_of = np.full(source.capacity, -1)
        new_row_of[rows] = new_rows
        following = source.following(rows)
        links = np.where(following >= 0, new_row_of[np.maximum(following, 0)], -1)
        for start in range(0, len(rows), _REFILL_ROWS):
            part = slice(start, start + _REFILL_ROWS)
            transitions = source.read(rows[part])
            goes_on = links[part] >= 0
            self._ensure_columns(transitions)
            self._write(new_rows[part], transitions, is_final=~goes_on)
            self._links[new_rows[part][goes_on]] = links[part][goes_on]
        self.count += len(rows)
        self.cursor = self.count % self.capacity

    def state_dict(self) -> dict[str, Any]:
        columns = {}
        for key, column in self._columns.items():
            num_rows = len(self._place_is_used) if key in self._next_keys else self.count
            columns[key] = column.state_dict(num_rows)
        return {
            "format": FORMAT,
            "version": VERSION,
            "ring": (self.capacity, self.count, self.cursor),
            "columns": columns,
            "links": torch.tensor(self._links[: self.count]),
            "finals": torch.tensor(self._place_is_used),
            "open": torch.tensor(self._last_rows),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """This storage must be empty. Its capacity may differ from the saved one."""
        wanted_capacity = self.capacity
        self.capacity, self.count, self.cursor = state["ring"]
        for key, column_state in state["columns"].items():
            self._columns[key] = Column(column_state["shape"], column_state["dtype"], self.capacity)
            self._columns[key].load_state_dict(column_state)
        self._links = np.zeros(self.capacity, np.int64)
        self._links[: self.count] = state["links"].numpy()
        self._place_is_used = state["finals"].numpy().copy()
        self._last_rows = state["open"].numpy().copy()
        if self.capacity != wanted_capacity:
            self._resize(wanted_capacity)

    def _resize(self, capacity: int) -> None:
        """Keep as many of the latest transitions as fit, with their links, in the first rows."""
        kept_rows = self.latest_rows(capacity)
        self._free_places_of(self.oldest_first()[:-capacity])
        for key in self._columns.keys() - self._next_keys.keys():
            self._columns[key] = self._columns[key].select(kept_rows, capacity)

        new_row_of = np.full(self.capacity, -1)
        new_row_of[kept_rows] = np.arange(len(kept_rows))
        links = self._links[kept_rows]
        goes_on = links >= 0
        links[goes_on] = new_row_of[links[goes_on]]
        self._links = np.zeros(capacity, np.int64)
        self._links[: len(links)] = links
        self._last_rows = new_row_of[self._last_rows]
        if (self._last_rows < 0).any():  # Less than a batch is left.
            self._last_rows = np.zeros(0, np.int64)

        self.capacity = capacity
        self.count = len(kept_rows)
        self.cursor = self.count % capacity


def share_of_storages(states: Sequence[Mapping[str, Any]], index: int, num_shares: int) -> TransitionStorage:
    """Cut each saved storage into equal runs of rows, and return a storage with each one's run of this index."""
    keys = states[0]["columns"].keys()
    observation_keys = [key for key in keys if ("next", *key) in keys]
    rows_by_source = {}
    for state in states:
        capacity, _, _ = state["ring"]
        source = TransitionStorage(observation_keys, capacity)
        source.load_state_dict(state)
        rows_by_source[source] = np.array_split(source.oldest_first(), num_shares)[index]

    share = TransitionStorage(observation_keys, capacity=max(1, sum(map(len, rows_by_source.values()))))
    for source, rows in rows_by_source.items():
        share.append_from(source, rows)
    return share


def _links_to(places: Array) -> Array:
    """Return the links to these places among the final observations."""
    return -1 - places


def _places_of(links: Array) -> Array:
    """Undo `_links_to`."""
    return -1 - links


def _equal_rows(arrays: Sequence[Array], others: Sequence[Array]) -> Array:
    """For each row, whether every array equals its counterpart there."""
    equal_by_array = []
    for array, other in zip(arrays, others, strict=True):
        within_row = tuple(range(1, array.ndim))
        equal_by_array.append((array == other).all(axis=within_row))
    all_equal: Array = np.all(equal_by_array, axis=0)
    return all_equal
