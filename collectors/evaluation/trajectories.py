"""Keeping every step of the episodes that an evaluation plays, each until it ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...common.keys import Values
from ...specs.leaves import Array
from ..batches.joining import join_envs
from ..batches.layout import NEEDS_RESET, REWARDS, Arrays, Layout
from ..batches.tensordicts import as_arrays
from ..env_groups.group import Ended
from ..runner import PolicyRunner


class Trajectory(NamedTuple):
    """One episode. Each array has a row for each step."""

    number: int
    layout: Layout
    arrays: Arrays  # what the env gave and took, in its own dtypes
    outputs: Values  # the policy's
    ended: Ended


class Steps:
    def __init__(
        self, layout: Layout, arrays: Arrays, runner: PolicyRunner, keep: Callable[[Trajectory], None]
    ) -> None:
        self._layout, self._arrays, self._runner, self._keep = layout, arrays, runner, keep
        self._before = [*layout.before, *(leaf.key for leaf in layout.action)]
        self._episodes: list[list[tuple[Arrays, Values]]] = [[] for _ in arrays[REWARDS]]

    def begin(self, outputs: Values) -> None:
        self._row = {key: self._arrays[key].copy() for key in self._before}
        self._outputs = as_arrays(outputs)

    def end(self, ended: Sequence[Ended], numbers: Array) -> None:
        """`numbers` are those of each env's episode."""
        row = self._row | {key: self._arrays[key] for key in (*self._layout.after, REWARDS)}
        finished = {episode[0]: episode for episode in ended}
        for env, steps in enumerate(self._episodes):
            if env in finished or not self._arrays[NEEDS_RESET][env]:
                steps.append((_own(row, env), _own(self._outputs, env)))
        for env, episode in finished.items():
            arrays, outputs = (join_envs(part) for part in zip(*self._episodes[env], strict=True))
            self._episodes[env] = []
            self._runner._finish(outputs)
            self._keep(Trajectory(int(numbers[env]), self._layout, arrays, outputs, episode))


def _own(values: Values, env: int) -> Values:
    return {key: _copy(value[env : env + 1]) for key, value in values.items()}


def _copy(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value.clone()
