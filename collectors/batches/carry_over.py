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
from .segment import NO_STEP, Segment, truncate_at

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
        self._carried = Segment({})  # Each env's steps come first in its row, and padding follows.

    def rows_with_steps(self) -> list[int]:
        return list(np.flatnonzero(self._counts).tolist())

    def missing_steps(self, reset_steps: Array, num_steps: int) -> int:
        """How many real steps the slowest env still lacks. `reset_steps` marks the new steps that are not real."""
        real_steps = self._counts + np.count_nonzero(~reset_steps, axis=1)
        return num_steps - int(real_steps.min())

    def take(self, new: Segment, num_steps: int) -> RealSteps:
        """Return each env's first `num_steps` real steps, out of the carried and the new ones, and keep the rest."""
        joined, is_real = self._after_carried(new)
        # For each env, the positions of its real steps come first in `order`.
        order = np.argsort(~is_real, axis=1, kind="stable")
        batch_values = _gather_steps(joined.values, order[:, :num_steps])

        self._counts = is_real.sum(1) - num_steps
        dropped_rows = np.flatnonzero(self._counts > MAX_CARRIED_STEPS).tolist()
        self._counts[dropped_rows] = 0
        carried_values = _gather_steps(joined.values, order[:, num_steps : num_steps + self._counts.max()])

        batch, self._carried = self._split_episodes(joined, batch_values, carried_values, dropped_rows)
        if dropped_rows:
            truncate_at(batch.values, dropped_rows, num_steps - 1)
        return RealSteps(batch, dropped_rows)

    def _after_carried(self, new: Segment) -> tuple[Segment, Array]:
        """Return the carried and new steps together, and which of them are real.

        An episode's end step then counts only its env's real steps.
        """
        values = dict(new.values)
        is_real = ~values.pop(NEEDS_RESET)
        real_so_far = self._counts[:, None] + is_real.cumsum(1)
        rows = [episode.env_index - self._start_index for episode in new.episodes]
        end_steps = (real_so_far[rows, list(new.end_steps)] - 1).tolist()

        carried = self._carried
        longest = int(self._counts.max())
        if longest:
            is_real = np.concatenate([np.arange(longest) < self._counts[:, None], is_real], 1)
            values = join_times([carried.values, values])
        return Segment(values, [*carried.episodes, *new.episodes], [*carried.end_steps, *end_steps]), is_real

    def _split_episodes(
        self, joined: Segment, batch: Values, carried: Values, dropped_rows: list[int]
    ) -> tuple[Segment, Segment]:
        """Return the batch's values with the episodes that count for it, and the carried values with the others."""
        num_steps = batch[IS_INIT].shape[1]
        in_mid_episode = ~(batch[TERMINATED][:, -1, 0] | batch[TRUNCATED][:, -1, 0])
        batch_episodes = []
        batch_steps = []
        carried_episodes = []
        carried_steps = []
        for episode, step in zip(joined.episodes, joined.end_steps, strict=True):
            row = episode.env_index - self._start_index
            if step < num_steps:
                batch_episodes.append(episode)
                batch_steps.append(step)
            elif row not in dropped_rows:
                carried_episodes.append(episode)
                carried_steps.append(step - num_steps)
            else:
                # It ended among the dropped steps, but counts all the same. Only the first such can have rows here.
                batch_episodes.append(episode)
                batch_steps.append(num_steps - 1 if in_mid_episode[row] else NO_STEP)
                in_mid_episode[row] = False
        return Segment(batch, batch_episodes, batch_steps), Segment(carried, carried_episodes, carried_steps)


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
