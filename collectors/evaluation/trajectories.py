"""Keeps every step of the episodes that an evaluation plays, each until that episode ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...common.keys import Values
from ..batches.copying import copy_array_or_tensor
from ..batches.joining import join_envs
from ..batches.layout import REWARDS, Arrays, Layout
from ..batches.segment import FinishedEpisode
from ..batches.tensordicts import as_arrays
from ..inference.forward import Forward


class Trajectory(NamedTuple):
    """One episode. Each array has a row for each step.

    Attributes:
        number: Its place in the plan.
        arrays: What the env gave and took, in its own dtypes.
        outputs: What the policy wrote.
    """

    number: int
    layout: Layout
    arrays: Arrays
    outputs: Values
    episode: FinishedEpisode


class _Step(NamedTuple):
    arrays: Arrays
    outputs: Values


class TrajectoryKeeper:
    """Copies each step out of the envs' `arrays`, and gives each episode to `on_trajectory` as soon as it has ended."""

    def __init__(
        self, layout: Layout, arrays: Arrays, forward: Forward, on_trajectory: Callable[[Trajectory], None]
    ) -> None:
        self._layout = layout
        self._arrays = arrays
        self._forward = forward
        self._on_trajectory = on_trajectory
        self._keys_before = [*layout.before, *(leaf.key for leaf in layout.action)]
        self._keys_after = [*layout.after, REWARDS]
        self._steps_by_env: list[list[_Step]] = [[] for _ in arrays[REWARDS]]
        self._begun = _Step({}, {})  # The current step, for all envs.

    def begin_step(self, outputs: Values) -> None:
        """Call this once the actions are in the arrays."""
        self._begun = _Step({key: self._arrays[key].copy() for key in self._keys_before}, as_arrays(outputs))

    def end_step(self, finished: Sequence[FinishedEpisode], episode_numbers: Sequence[int], playing: list[int]) -> None:
        """Keep the step of the envs that were `playing` when it began."""
        arrays = self._begun.arrays | {key: self._arrays[key] for key in self._keys_after}
        for env_index in playing:
            step = _Step(_copy_row(arrays, env_index), _copy_row(self._begun.outputs, env_index))
            self._steps_by_env[env_index].append(step)
        for episode in finished:
            self._hand_over(episode, episode_numbers[episode.env_index])

    def _hand_over(self, episode: FinishedEpisode, number: int) -> None:
        steps = self._steps_by_env[episode.env_index]
        self._steps_by_env[episode.env_index] = []
        # Each step has one row, so joining along the first dimension puts the steps there.
        arrays = join_envs([step.arrays for step in steps])
        outputs = join_envs([step.outputs for step in steps])
        self._forward.finish(outputs)
        self._on_trajectory(Trajectory(number, self._layout, arrays, outputs, episode))


def _copy_row(values: Values, row: int) -> Values:
    return {key: copy_array_or_tensor(value[row : row + 1]) for key, value in values.items()}
