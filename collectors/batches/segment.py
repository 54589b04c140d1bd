"""A batch before it becomes a TensorDict: flat values, and the episodes that ended in it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...common.keys import Values
from ...specs import EnvSpecs
from ...specs.env_specs import leaves_of
from ...specs.leaves import Array
from .layout import DONE, IS_INIT, NEXT_IS_INIT, ROOT_FLAGS, TERMINATED, TRAJ_IDS, TRUNCATED

NO_STEP = -1  # For an episode of which no batch has a row.


@dataclass(slots=True)
class Episode:
    """A finished episode.

    Attributes:
        return_: The sum of its rewards: a float, or an array for vector rewards or several agents.
        length: Its number of steps.
        env_index: The env that played it.
        traj_id: Its `("collector", "traj_ids")`; -1 if no batch has a row of it.
        info: The info of its last step.
        seed: The seed of its reset, if that had one.
        group_returns: With several agents, the sum of each group's returns.
    """

    return_: Any
    length: int
    env_index: int
    traj_id: int
    info: dict[str, Any]
    seed: int | None
    group_returns: dict[str, float] = field(default_factory=dict)


class FinishedEpisode(NamedTuple):
    """What the envs know of an `Episode`."""

    env_index: int
    return_: Any
    length: int
    info: dict[str, Any]
    seed: int | None


@dataclass(slots=True)
class EpisodeEnd:
    """A finished episode, and the step of a batch at which it ended. `complete_segment` sets `traj_id`.

    It belongs to one segment at a time, and is changed in place, since a batch may hold thousands.
    """

    step: int
    episode: FinishedEpisode
    traj_id: int = -1


class Segment(NamedTuple):
    """Some envs' part of a batch. Each value is an array or a tensor of shape `[envs, steps, ...]`."""

    values: Values
    episode_ends: list[EpisodeEnd]

    @property
    def num_steps(self) -> int:
        return int(self.values[IS_INIT].shape[1])

    def episodes(self, specs: EnvSpecs) -> list[Episode]:
        """In the order in which they ended, and by env within a step. Those with no row in any batch come last."""
        if not self.episode_ends:
            return []
        ends = sorted(self.episode_ends, key=lambda end: (end.step == NO_STEP, end.step, end.episode.env_index))
        leaves = leaves_of(specs)
        episodes = []
        for end in ends:
            env_index, return_, length, info, seed = end.episode
            episode = Episode(return_, length, env_index, end.traj_id, info, seed)
            if leaves.groups:
                episode.group_returns = {group: float(total) for group, total in leaves.group_returns(return_).items()}
            episodes.append(episode)
        return episodes

    def episode_tuples(self) -> list[tuple[int, tuple[Any, ...]]]:
        """The episodes as they are stored and sent: each one's step, and then its fields in `Episode`'s order."""
        tuples: list[tuple[int, tuple[Any, ...]]] = []
        for end in self.episode_ends:
            env_index, return_, length, info, seed = end.episode
            tuples.append((end.step, (return_, length, env_index, end.traj_id, info, seed)))
        return tuples

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain tuples pickle several times more quickly than named ones, and a batch may hold thousands of episodes.
        return segment_from_tuples, (self.values, self.episode_tuples())


def segment_from_tuples(values: Values, episode_tuples: Iterable[tuple[int, Sequence[Any]]]) -> Segment:
    ends = []
    for step, (return_, length, env_index, traj_id, info, seed, *_) in episode_tuples:
        ends.append(EpisodeEnd(step, FinishedEpisode(env_index, return_, length, info, seed), traj_id))
    return Segment(values, ends)


def complete_segment(
    segment: Segment, trajectory_counts: Array, start_index: int, total_envs: int
) -> tuple[Segment, Array]:
    """Add what follows from the rows: trajectory ids, `done`, and the flags that are always False.

    Args:
        trajectory_counts: How many trajectories each env had begun before this segment.
        start_index: The index of its first env, among the batch's `total_envs`.

    Returns:
        The whole segment, and the counts after it.
    """
    is_init = segment.values[IS_INIT]
    begun = is_init[..., 0]
    # A sum over one step would change nothing, and it is slow beside all else that such a batch takes.
    if begun.shape[1] > 1:
        begun = begun.cumsum(1)
    counts = trajectory_counts[:, None] + begun
    # An id is (count - 1) * total_envs + env index.
    first_offset = start_index - total_envs
    traj_ids = counts * total_envs + np.arange(first_offset, first_offset + len(counts))[:, None]

    values = dict(segment.values)
    values[TRAJ_IDS] = traj_ids
    values[DONE] = values[TERMINATED] | values[TRUNCATED]
    for key in (*ROOT_FLAGS, NEXT_IS_INIT):
        values[key] = np.zeros(is_init.shape, bool)

    for end in segment.episode_ends:
        if end.step != NO_STEP:
            end.traj_id = traj_ids.item(end.episode.env_index - start_index, end.step)
    return Segment(values, segment.episode_ends), counts[:, -1].copy()


def truncate_at(values: Values, rows: Any, step: int, groups: Iterable[str] = ()) -> None:
    """Mark the episodes of the envs in `rows` as cut off at this step, and those of any agents still in them."""
    for prefix in [("next",), *(("next", group) for group in groups)]:
        terminated = values.get((*prefix, "terminated"))
        truncated = values.get((*prefix, "truncated"))
        if terminated is None or truncated is None:
            continue
        truncated[rows, step] |= ~terminated[rows, step]
        if (*prefix, "done") in values:
            values[*prefix, "done"][rows, step] = True
