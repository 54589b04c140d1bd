"""Makes batches of real transitions from a vector env that spends a step on each reset.

Such an env can only step all of its members together. So it is stepped until the slowest member has enough real steps,
and the extra steps of the others are carried over to the next batch.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ...common.keys import Values
from ...specs.leaves import Array
from .joining import join_times
from .layout import IS_INIT, NEEDS_RESET, TERMINATED, TRUNCATED
from .segment import NO_STEP, EpisodeEnd, Segment, truncate_at

# An env that gets further ahead than this drops its extra steps. Its lead wanders, so a bound of n costs an interrupted
# episode about every n squared steps. Carried steps were taken with older weights, so the bound should be small.
MAX_CARRIED_STEPS = 32


class RealSteps(NamedTuple):
    """A batch's segment, and the rows of the envs that had to drop their extra steps."""

    segment: Segment
    dropped_rows: list[int]


class CarryOver:
    """The steps that some envs have taken ahead of the next batch. The first of the envs has `start_index`."""

    def __init__(self, num_envs: int, start_index: int) -> None:
        self._start_index = start_index
        self._counts = np.zeros(num_envs, np.int64)
        self._carried = Segment({}, [])  # Each env's steps come first in its row, and padding follows.

    def rows_with_steps(self) -> list[int]:
        return list(np.flatnonzero(self._counts).tolist())

    def missing_steps(self, reset_steps: Array, num_steps: int) -> int:
        """How many real steps the slowest env still lacks. `reset_steps` marks the new steps that are not real."""
        real_steps = self._counts + np.count_nonzero(~reset_steps, axis=1)
        return num_steps - int(real_steps.min())

    def take(self, new: Segment, num_steps: int) -> RealSteps:
        """Return each env's first `num_steps` real steps, out of the carried and the new ones, and keep the rest."""
        values, is_real, episode_ends = self._after_carried(new)
        # For each env, the positions of its real steps come first in `order`.
        order = np.argsort(~is_real, axis=1, kind="stable")
        batch = _gather_steps(values, order[:, :num_steps])

        self._counts = is_real.sum(1) - num_steps
        dropped_rows = np.flatnonzero(self._counts > MAX_CARRIED_STEPS).tolist()
        self._counts[dropped_rows] = 0
        carried_values = _gather_steps(values, order[:, num_steps : num_steps + self._counts.max()])

        batch_ends, carried_ends = self._split_episodes(episode_ends, batch, dropped_rows)
        self._carried = Segment(carried_values, carried_ends)
        truncate_at(batch, dropped_rows, num_steps - 1)
        return RealSteps(Segment(batch, batch_ends), dropped_rows)

    def _after_carried(self, new: Segment) -> tuple[Values, Array, list[EpisodeEnd]]:
        """Return the carried and new values together, which of their steps are real, and all episodes.

        An episode's `step` then counts only its env's real steps.
        """
        values = dict(new.values)
        is_real = ~values.pop(NEEDS_RESET)
        real_so_far = self._counts[:, None] + is_real.cumsum(1)
        for end in new.episode_ends:
            end.step = real_so_far.item(end.episode.env_index - self._start_index, end.step) - 1
        episode_ends = self._carried.episode_ends + new.episode_ends

        longest = int(self._counts.max())
        if longest:
            is_real = np.concatenate([np.arange(longest) < self._counts[:, None], is_real], 1)
            values = join_times([self._carried.values, values])
        return values, is_real, episode_ends

    def _split_episodes(
        self, episode_ends: list[EpisodeEnd], batch: Values, dropped_rows: list[int]
    ) -> tuple[list[EpisodeEnd], list[EpisodeEnd]]:
        """Return those that count for this batch, and those that are carried over."""
        num_steps = batch[IS_INIT].shape[1]
        in_mid_episode = ~(batch[TERMINATED][:, -1, 0] | batch[TRUNCATED][:, -1, 0])
        batch_ends = []
        carried_ends = []
        for end in episode_ends:
            if end.step < num_steps:
                batch_ends.append(end)
                continue
            row = end.episode.env_index - self._start_index
            if row not in dropped_rows:
                carried_ends.append(EpisodeEnd(end.step - num_steps, end.episode))
            else:
                # It ended among the dropped steps, but counts all the same. Only the first such can have rows here.
                step = num_steps - 1 if in_mid_episode[row] else NO_STEP
                batch_ends.append(EpisodeEnd(step, end.episode))
                in_mid_episode[row] = False
        return batch_ends, carried_ends


def _gather_steps(values: Values, steps: Array) -> Values:
    """Take each env's own steps, which `steps` lists in that env's row."""
    if steps.size == 0:
        return {}
    num_envs, num_steps = values[IS_INIT].shape[:2]
    # One flat index is several times quicker than two.
    flat_steps = (steps + np.arange(num_envs)[:, None] * num_steps).ravel()
    gathered = {}
    for key, value in values.items():
        flat = value.reshape(num_envs * num_steps, *value.shape[2:])
        if isinstance(flat, np.ndarray):
            taken = flat.take(flat_steps, 0)
        else:
            taken = flat[torch.from_numpy(flat_steps).to(flat.device)]
        gathered[key] = taken.reshape(*steps.shape, *value.shape[2:])
    return gathered
