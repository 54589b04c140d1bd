"""The rows of one batch, as a rollout writes them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ...common.keys import Key, Values
from ..batches.joining import stack_steps
from .layout import Arrays


class RolloutBuffer:
    """Copies the envs' `arrays` to `out`, those in `before` ahead of each step, and keeps any other values."""

    def __init__(self, arrays: Arrays, out: Arrays, before: Sequence[Key], after: Sequence[Key]) -> None:
        self.out = out
        self._before, self._after = ([(out[k].swapaxes(0, 1), arrays[k]) for k in keys] for keys in (before, after))
        self._kept: list[Values] = []
        self.ended: list[tuple[int, Any]] = []  # each episode with its last row

    def __len__(self) -> int:
        return len(self._kept)

    def begin(self) -> None:
        row = len(self._kept)
        for target, array in self._before:
            target[row] = array

    def begin_again(self, envs: list[int], groups: Iterable[str]) -> None:
        """These envs have begun new episodes since `begin`."""
        if row := len(self._kept):
            interrupt(self.out, envs, row - 1, groups)
        for target, array in self._before:
            target[row, envs] = array[envs]

    def end(self, values: Values, ended: Sequence[Any]) -> None:
        row = len(self._kept)
        for target, array in self._after:
            target[row] = array
        self._kept.append(values)
        if ended:
            self.ended += [(row, episode) for episode in ended]

    def values(self) -> Values:
        """Each is `[envs, rows, ...]`."""
        rows = len(self._kept)
        out = {key: array if array.shape[1] == rows else array[:, :rows] for key, array in self.out.items()}
        return out | stack_steps(self._kept)


def interrupt(values: Values, envs: Any, row: int, groups: Iterable[str] = ()) -> None:
    """Truncate these envs' episodes at this row, and those of any agents that were still in them."""
    for where in [("next",), *(("next", group) for group in groups)]:
        if not {(*where, "terminated"), (*where, "truncated")} <= values.keys():
            continue
        values[*where, "truncated"][envs, row] |= ~values[*where, "terminated"][envs, row]
        if (*where, "done") in values:
            values[*where, "done"][envs, row] = True
