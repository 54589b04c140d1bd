"""One step of some of a rollout's envs: of all, or of a half that takes turns with the other."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ..common.keys import Values
from .batches.layout import NEEDS_RESET, Arrays
from .batches.masks import check_some_action_is_legal, find_masked_actions
from .batches.rollout_buffer import RolloutBuffer
from .inference.staging import staging_for
from .parallel.shared_envs import SharedEnvs
from .runner import PolicyRunner


class Lane:
    """The envs of some workers. `open` it for each batch, and then call `step`, or `submit` and `finish`, by turns."""

    runner: PolicyRunner
    rows: RolloutBuffer

    def __init__(self, envs: SharedEnvs, slots: range, runner: PolicyRunner) -> None:
        self._envs, self._slots, share = envs, slots, envs.share
        self.span = slice(envs.rows(slots[0]).start, envs.rows(slots[-1]).stop)
        self.first, self.size = share.first + self.span.start, self.span.stop - self.span.start
        arrays = self._arrays = {key: array[self.span] for key, array in envs.arrays.items()}
        resident = envs.local_group.resident if share.borrowed and share.sources[0].recipe.batched else None
        self._staging = staging_for(envs.layout, arrays, runner._device, resident)
        self._writers = runner._writers(arrays, self.first)
        self._masks = find_masked_actions(envs.layout)

    def open(self, runner: PolicyRunner, steps: int, ragged: bool, given: Arrays) -> None:
        """`given` is where a worker wants the rows of all lanes, if it does."""
        layout, kept = self._envs.layout, self._staging.kept
        before, after = ([key for key in fields if key not in kept] for fields in (layout.before, layout.after))
        # Ragged envs spend at worst every other step on a reset.
        given, shape = ({}, (self.size, 2 * steps)) if ragged else (given, (self.size, steps))
        out = {
            key: given[key][self.span] if given else np.empty((*shape, *layout.row[key].shape), layout.row[key].dtype)
            for key in (*before, *after)
        }
        if ragged:
            out[NEEDS_RESET] = np.empty(shape, bool)
        self.runner, self.rows = (
            runner,
            RolloutBuffer(self._arrays, out, [*before, NEEDS_RESET] if ragged else before, after),
        )
        self._staging.forget()

    def step(self) -> None:
        self._act()
        self._end(*self._envs.step())

    def submit(self) -> None:
        self._act()
        self._envs.submit(self._slots)

    def finish(self) -> None:
        self._end(*self._envs.finish(self._slots))

    def _act(self) -> None:
        self.rows.begin()
        self._decided = self._decide()
        self.runner._send(self._decided[1], self._writers, self._staging.fetch)

    def _decide(self) -> tuple[Values, Values]:
        check_some_action_is_legal(self._masks, self._envs.layout, self._arrays, self.first)
        inputs = self._staging.inputs()
        return inputs, self.runner._decide(inputs, self._arrays)

    def _end(self, ended: list[Any], lost: list[int]) -> None:
        envs, staging, (inputs, values) = self._envs, self._staging, self._decided
        while lost:  # their worker was replaced: begin this row again, for them alone
            self.rows.begin_again(own := [index - self.first for index in lost], envs.specs.groups)
            inputs, values = (
                _patched(old, new, own) for old, new in zip((inputs, values), self._decide(), strict=True)
            )
            self.runner._send(values, self._writers, staging.fetch)
            more, lost = envs.step(envs.slots_of(lost))
            ended += more
        self.runner._carry(values)
        if staging.kept:
            values = {key: inputs[key] for key in staging.kept if key in inputs} | staging.following() | values
        self.rows.end(values | envs.picked(self._slots) if envs.share.info_keys else values, ended)


def advance(lanes: list[Lane], steps: int) -> None:
    """With several, the policy acts for one while the others step."""
    if len(lanes) == 1:
        for _ in range(steps):
            lanes[0].step()
        return
    for turn in range(steps + 1):
        for lane in lanes:
            if turn > 0:
                lane.finish()
            if turn < steps:
                lane.submit()


def _patched(values: Values, others: Values, rows: list[int]) -> Values:
    patched = {key: value.clone() if isinstance(value, torch.Tensor) else value.copy() for key, value in values.items()}
    for key, value in patched.items():
        value[rows] = others[key][rows]
    return patched
