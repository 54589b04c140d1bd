"""A run of seeded random actions in worker processes, and the comparison of two such runs. `check` makes several."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import torch

from ...common.keys import Values
from ..batches.layout import DONE, Layout
from ..env_groups.shard import EnvShard, Seeding
from ..parallel.shared_envs import SharedEnvs
from ..parallel.worker_options import WorkerOptions
from ..rollouts.local_rollouts import LocalRollouts
from ..rollouts.state import RolloutJob, RolloutState

_CHUNK_STEPS = 50  # Few, so that few images are in memory at once.


class RunSetup(NamedTuple):
    all_envs: EnvShard
    num_workers: int
    seeding: Seeding


class Chunk(NamedTuple):
    """What the envs gave in some consecutive steps, as `[envs, steps, ...]`."""

    first_step: int
    values: Values


class RandomRun:
    """Two runs with the same seed take the same actions, for as long as their envs agree.

    Attributes:
        steps: How many each env has taken.
        first_episode_end: The first step at which any episode ended, if one has.
    """

    def __init__(self, setup: RunSetup) -> None:
        self._setup = setup
        self.envs = SharedEnvs(setup.all_envs, WorkerOptions(setup.num_workers), setup.seeding)
        # This waits until the envs are built, but leaves any fault in their first observations to `play`.
        self._rollouts = LocalRollouts(self.envs, torch.device("cpu"))
        self.steps = 0
        self.first_episode_end: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.envs.workers.close()

    @property
    def layout(self) -> Layout:
        return self.envs.workers.layout

    def play(self, num_steps: int) -> Iterator[Chunk]:
        stop = self.steps + num_steps
        while self.steps < stop:
            yield self._play_chunk(min(_CHUNK_STEPS, stop - self.steps))

    def play_until_an_episode_ends(self, max_total_steps: int) -> Iterator[Chunk]:
        while self.first_episode_end is None and self.steps < max_total_steps:
            yield self._play_chunk(min(_CHUNK_STEPS, max_total_steps - self.steps))

    def _play_chunk(self, num_steps: int) -> Chunk:
        self.envs.workers.ensure_ready()
        first_step = self.steps
        # The random actions follow from the seed and from `frames`.
        state = RolloutState.initial(self._setup.seeding.seed, len(self._setup.all_envs))
        state = state._replace(frames=first_step, recurrent={})
        values = self._rollouts.run(RolloutJob(state, num_steps)).segment.values
        self.envs.transforms.pool_statistics()
        self.steps += num_steps

        has_end = values[DONE].any(axis=(0, 2))
        if self.first_episode_end is None and has_end.any():
            self.first_episode_end = first_step + int(has_end.argmax())
        return Chunk(first_step, {key: values[key] for key in (*self.layout.before, *self.layout.after)})

    def go_on_from(self, other: RandomRun) -> str | None:
        """Restore the other run's envs in this one's. Return why that failed, if it did for any."""
        restored = self.envs.restore(other.envs.save(), self._setup.seeding._replace(seed_epoch=1))
        self.steps = other.steps
        return next(iter(restored.lost.values()), None)


def first_difference(one: RandomRun, other: RandomRun, num_steps: int) -> str | None:
    """Play both on, and say where they first differ: at the earliest step, and there in the earliest key."""
    for ours, theirs in zip(one.play(num_steps), other.play(num_steps), strict=True):
        differences: dict[int, str] = {}
        for key, our_values in ours.values.items():
            their_values = theirs.values[key]
            places = np.argwhere((our_values != their_values).swapaxes(0, 1))
            if len(places):
                step, env_index, *position = places[0]
                place = (env_index, step, *position)
                where = f"step {ours.first_step + step} of env {env_index}, in {'.'.join(key)}"
                differences.setdefault(step, f"{where} ({our_values[place]!s} against {their_values[place]!s})")
        if differences:
            return differences[min(differences)]
    return None
