"""Gathers the rows of one batch, step by step."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from ...common.keys import Key, Values
from ...specs.leaves import Array
from .joining import stack_steps
from .layout import NEEDS_RESET, Arrays, Layout
from .segment import NO_TRAJECTORY, Episode, FinishedEpisode, Segment, truncate_at


class RolloutBuffer:
    """Copies the envs' arrays into `[envs, steps, ...]` arrays, and keeps all other values until the end.

    Args:
        layout: Of the envs.
        env_arrays: Those that each step rewrites.
        max_steps: How many steps there is room for.
        skipped_keys: Observations not to copy, since they are among the values that `end_step` is given.
        out: Arrays to fill. Any that is missing is allocated.
        with_reset_steps: Also note, under `NEEDS_RESET`, which steps an env spends on its reset.
    """

    def __init__(
        self,
        layout: Layout,
        env_arrays: Arrays,
        max_steps: int,
        skipped_keys: Collection[Key],
        out: Arrays,
        with_reset_steps: bool,
    ) -> None:
        before = layout.before
        if with_reset_steps:
            before = {**before, NEEDS_RESET: layout.step[NEEDS_RESET]}
        num_envs = len(env_arrays[NEEDS_RESET])
        self._arrays: Arrays = {}
        # These pair each target with its source. A target has time as its first dimension, which is quicker to index.
        self._copied_before: list[tuple[Array, Array]] = []
        self._copied_after: list[tuple[Array, Array]] = []
        for fields, copied in ((before, self._copied_before), (layout.after, self._copied_after)):
            for key, field in fields.items():
                if key in skipped_keys:
                    continue
                array = out[key] if key in out else np.empty((num_envs, max_steps, *field.shape), field.dtype)
                self._arrays[key] = array
                copied.append((array.swapaxes(0, 1), env_arrays[key]))

        self._groups = layout.groups
        self._max_steps = max_steps
        self._other_values: list[Values] = []
        self._finished: list[FinishedEpisode] = []
        self._end_steps: list[int] = []
        self.num_steps = 0  # Those that have ended.

    def begin_step(self) -> None:
        """Copy what the policy is about to act on."""
        step = self.num_steps
        for target, source in self._copied_before:
            target[step] = source

    def begin_step_again(self, rows: Sequence[int]) -> None:
        """The envs in these rows have begun new episodes since `begin_step`, so their old ones are truncated."""
        step = self.num_steps
        if step > 0:
            truncate_at(self._arrays, rows, step - 1, self._groups)
        for target, source in self._copied_before:
            target[step, rows] = source[rows]

    def end_step(self, other_values: Values, finished: Sequence[FinishedEpisode]) -> None:
        """Copy what the step gave. `other_values` are those that the envs' arrays lack, such as the policy's."""
        step = self.num_steps
        for target, source in self._copied_after:
            target[step] = source
        self._other_values.append(other_values)
        if finished:
            self._finished += finished
            self._end_steps += [step] * len(finished)
        self.num_steps += 1

    def reset_steps(self) -> Array:
        """`[envs, steps]`: whether each step so far was spent on a reset."""
        return self._arrays[NEEDS_RESET][:, : self.num_steps]

    def to_segment(self) -> Segment:
        """The steps so far."""
        arrays = self._arrays
        if self.num_steps < self._max_steps:
            arrays = {key: array[:, : self.num_steps] for key, array in arrays.items()}
        episodes = [
            Episode(return_, length, env_index, NO_TRAJECTORY, info, seed)
            for env_index, return_, length, info, seed in self._finished
        ]
        return Segment(arrays | stack_steps(self._other_values), episodes, self._end_steps)
