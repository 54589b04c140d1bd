"""`inference="halves"`: the policy acts for one half of the envs while the other half steps."""

from __future__ import annotations

import numpy as np

from ...common.keys import Values
from ...specs.leaves import Array
from ..batches.joining import join_envs
from ..batches.segment import Segment
from .loop import StepLoop

TOO_FEW_WORKERS = "inference='halves' needs envs in at least 2 workers. Use 'central'."


def split_in_halves(worker_indices: range) -> list[range]:
    middle = len(worker_indices) // 2
    if middle == 0:
        raise ValueError(TOO_FEW_WORKERS)
    return [worker_indices[:middle], worker_indices[middle:]]


class Halves:
    """A `Loop` that gives two others turns."""

    def __init__(self, first: StepLoop, second: StepLoop) -> None:
        self._first = first
        self._second = second

    def run(self, num_steps: int) -> None:
        first_decision = self._first.start_step()
        second_decision = self._second.start_step()
        for _ in range(num_steps - 1):
            self._first.finish_step(first_decision)
            first_decision = self._first.start_step()
            self._second.finish_step(second_decision)
            second_decision = self._second.start_step()
        self._first.finish_step(first_decision)
        self._second.finish_step(second_decision)

    def reset_steps(self) -> Array:
        return np.concatenate([self._first.reset_steps(), self._second.reset_steps()])

    def finish(self) -> tuple[Segment, Values]:
        first, first_state = self._first.finish()
        second, second_state = self._second.finish()
        values = join_envs([first.values, second.values])
        segment = Segment(values, [*first.episodes, *second.episodes], [*first.end_steps, *second.end_steps])
        return segment, join_envs([first_state, second_state])
