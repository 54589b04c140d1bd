"""Writes what a group's envs return into the step's arrays, checks it, and keeps the episodes' totals."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...specs.env_specs import leaves_of
from ...specs.errors import BadDataError
from ...specs.leaves import MASK, Array, Leaf
from ..batches.flags import all_true, true_rows
from ..batches.layout import IS_INIT, NEEDS_RESET, RETURNS, REWARDS, TERMINATED, TRUNCATED, Arrays, Layout
from ..batches.masks import MaskWriter
from ..batches.observations import as_numbers, not_finite_error, observation_writer, vector_rows
from ..batches.segment import FinishedEpisode
from ..processes.heartbeat import Heartbeat

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_MAX_DOT_SIZE = 4096  # For a much larger array, NumPy would start threads.
_FEW_ROWS = 6  # These are quicker to write one by one than through an array of indices.


class StepWriter:
    """After a step, `("next", key)` holds its true result, and `key` holds what the policy is to act on now.

    The two differ for an env that has been reset.

    Args:
        arrays: The group's rows of `layout.step`.
        leaves: Those of the observation to write. The others stay on a device.
        start_index: Of the group's first env.
        heartbeat: In which to note the env that a failed check is about.

    Attributes:
        write_current, write_next: Check one env's observation, and write it to its row, at the root or under `next`.
        next_arrays: Each leaf with its array under `next`, for a group that writes all rows at once.
        next_vectors: The `vector_rows` under `next`, if there are any. They save the call of `write_next`.
        rewards: `[envs, components]`, for the group to fill at each step.
        reward_scalars: The same as a memoryview, if there is one component. That is the quickest to write a number to.
    """

    def __init__(
        self, layout: Layout, arrays: Arrays, leaves: Sequence[Leaf], start_index: int, heartbeat: Heartbeat
    ) -> None:
        self.layout = layout
        self.arrays = arrays
        self.leaves = leaves
        self._start_index = start_index
        self._heartbeat = heartbeat

        self.masks = MaskWriter(layout, arrays)
        self.write_current = observation_writer(leaves, [arrays[leaf.key] for leaf in leaves])
        self.next_arrays = [(leaf, arrays["next", *leaf.key]) for leaf in leaves]
        self.write_next = observation_writer(leaves, [array for _, array in self.next_arrays])
        self.next_vectors = vector_rows(leaves, [array for _, array in self.next_arrays])
        observed_keys = [leaf.key for leaf in leaves]
        if self.masks.has_mask:
            observed_keys.append(MASK)
        self._current_and_next = [(arrays[key], arrays["next", *key]) for key in observed_keys]
        float_leaves = [leaf for leaf in leaves if leaf.dtype.kind == "f"]
        self._current_floats = [(leaf, arrays[leaf.key]) for leaf in float_leaves]
        self._next_floats = [(leaf, arrays["next", *leaf.key]) for leaf in float_leaves]

        self.rewards = arrays[REWARDS]
        self.reward_scalars: Any = self.rewards[:, 0].data if self.rewards.shape[1] == 1 else None
        self._returns = arrays[RETURNS]
        # A row of this is a single number where it can be, which is several times quicker to set.
        self._return_rows = self._returns[:, 0] if self._returns.shape[1] == 1 else self._returns
        self._reward_copies, self._returned_columns = _split_rewards(layout, arrays)

        self._terminated = arrays[TERMINATED][:, 0]
        self._truncated = arrays[TRUNCATED][:, 0]
        self._is_init = arrays[IS_INIT][:, 0]
        self._needs_reset = arrays[NEEDS_RESET]
        self._steps_taken = 0
        self._episode_starts = np.zeros(len(self.rewards), np.int64)  # `_steps_taken` at each env's last reset.

    def rows_needing_reset(self) -> list[int]:
        return true_rows(self._needs_reset)

    def write_any_reward(self, row: int, result: Any) -> Sequence[Any]:
        """Check the form of what one env's `step` has returned, write its reward, and return it again."""
        if not isinstance(result, Sequence) or len(result) != 5:
            returned = f"{len(result)} values" if isinstance(result, Sequence) else f"a {type(result).__name__}"
            raise BadDataError(
                f"it returned {returned}, but gymnasium's step returns 5: observation, reward, terminated, "
                "truncated and info"
            )
        _, given_reward, *_ = result
        reward = as_numbers("reward", given_reward)
        if reward.size != self.rewards.shape[1]:
            advice = "a vector reward needs a reward_space of its shape"
            if reward.size == 1:
                advice = "a wrapper that makes it one number must set its own reward_space to None"
            raise BadDataError(
                f"reward has shape {reward.shape}, but the specs say {self.rewards.shape[1:]} ({advice})"
            )
        self.rewards[row] = reward.ravel()
        return result

    def end_step(self) -> None:
        """Check what has been written under `next`, add up the rewards, and show the new observations to the policy."""
        self._check_finite(self._next_floats)
        if not _is_clearly_finite(self.rewards):
            self._check_rewards()
        for target, components in self._reward_copies:
            target[...] = components
        self._returns += self.rewards
        self._steps_taken += 1
        self._terminated.fill(False)
        self._truncated.fill(False)
        self._is_init.fill(False)
        for current, following in self._current_and_next:
            current[...] = following

    def end_episode(
        self, row: int, terminated: bool, truncated: bool, info: dict[str, Any], seed: int | None
    ) -> FinishedEpisode:
        if terminated:
            self._terminated[row] = True
        if truncated:
            self._truncated[row] = True
        return_ = _return_in(self._returns, row, self._returned_columns)
        length = self._steps_taken - self._episode_starts.item(row)
        return FinishedEpisode(self._start_index + row, return_, length, info, seed)

    def end_episodes(
        self, rows: Array, terminated: Array, truncated: Array, infos: Sequence[dict[str, Any]]
    ) -> list[FinishedEpisode]:
        """As `end_episode`, for many members of a vector env at once. The flags are those of all members."""
        if len(rows) <= _FEW_ROWS:
            return [
                self.end_episode(row, terminated.item(row), truncated.item(row), info, None)
                for row, info in zip(rows.tolist(), infos, strict=True)
            ]
        self._terminated[...] = terminated
        self._truncated[...] = truncated
        returns = self._returns[rows][:, self._returned_columns]
        each_return = returns[:, 0].tolist() if returns.shape[1] == 1 else list(returns)
        lengths = self._steps_taken - self._episode_starts[rows]
        indices = rows + self._start_index
        seeds = itertools.repeat(None)
        return list(map(FinishedEpisode, indices.tolist(), each_return, lengths.tolist(), infos, seeds))

    def await_reset(self, rows: list[int]) -> None:
        for index in _quickest_indices(rows):
            self._needs_reset[index] = True
            self.masks.allow_all(index)

    def write_reset(self, row: int, observation: Any, info: Mapping[str, Any]) -> None:
        self.write_current(row, observation)
        if self.masks.has_mask:
            self.masks.write_current(row, observation, info)
        self.begin_episode(row)

    def begin_episodes(self, rows: list[int]) -> None:
        for index in _quickest_indices(rows):
            self.begin_episode(index)

    def begin_episode(self, row: int | Array) -> None:
        """`row` may be an array of several."""
        self._return_rows[row] = 0
        self._episode_starts[row] = self._steps_taken
        self._is_init[row] = True
        self._needs_reset[row] = False

    def add_replayed_step(self, row: int) -> None:
        """Count a step that one env has taken alone, to be restored. Its reward is in `rewards`."""
        self._returns[row] += self.rewards[row]
        self._episode_starts[row] -= 1
        self._is_init[row] = False

    def check_resets(self) -> None:
        self._check_finite(self._current_floats)

    def _check_finite(self, arrays: Sequence[tuple[Leaf, Array]]) -> None:
        for leaf, array in arrays:
            if _is_clearly_finite(array):
                continue
            # A float64 value must also fit the batch's float32.
            finite = np.isfinite(array) if array.dtype == leaf.dtype else np.abs(array) <= _LARGEST_FLOAT32
            if all_true(finite):
                continue
            row, *position = np.argwhere(~finite)[0]
            self._heartbeat.item = int(row)
            error = not_finite_error(leaf, array[~finite][0])
            agents = self.layout.groups.get(leaf.key[0])
            if agents:
                raise BadDataError(f"agent {agents[position[0]]!r}: {error}")
            raise error

    def _check_rewards(self) -> None:
        finite = np.abs(self.rewards) <= _LARGEST_FLOAT32
        if not all_true(finite):
            self._heartbeat.item = int(np.argwhere(~finite)[0, 0])
            raise BadDataError(
                f"reward is {self.rewards[~finite][0]}, but it should be a finite number that fits float32"
            )


def return_so_far(layout: Layout, arrays: Arrays, row: int) -> float | Array:
    """That of an episode which has not ended."""
    _, returned_columns = _split_rewards(layout, arrays)
    return _return_in(arrays[RETURNS], row, returned_columns)


def _return_in(returns: Array, row: int, columns: list[int]) -> float | Array:
    return_: float | Array = returns.item(row, columns[0]) if len(columns) == 1 else returns[row, columns]
    return return_


def _quickest_indices(rows: list[int]) -> Sequence[int | Array]:
    """Indices that together cover the rows."""
    return rows if len(rows) <= _FEW_ROWS else [np.array(rows)]


def _is_clearly_finite(array: Array) -> bool:
    """One call shows it for nearly every small array: any NaN or huge value would be in the sum of the squares."""
    return array.size <= _MAX_DOT_SIZE and float(np.vdot(array, array)) <= _LARGEST_FLOAT32


def _split_rewards(layout: Layout, arrays: Arrays) -> tuple[list[tuple[Array, Array]], list[int]]:
    """Return each reward's array with its columns of `REWARDS`, and the columns that make up a return."""
    returned_keys = {leaf.key for leaf in leaves_of(layout.specs).returned_rewards}
    copies = []
    returned_columns: list[int] = []
    start = 0
    for leaf in layout.reward:
        stop = start + leaf.size
        target = arrays["next", *leaf.key].reshape(-1, leaf.size)
        copies.append((target, arrays[REWARDS][:, start:stop]))
        if leaf.key in returned_keys:
            returned_columns += range(start, stop)
        start = stop
    return copies, returned_columns
