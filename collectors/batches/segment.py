"""A batch before it becomes a TensorDict: flat values, and the episodes that ended in it."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...common.keys import Values
from ...specs import EnvSpecs
from ...specs.env_specs import leaves_of
from ...specs.leaves import Array
from .flags import any_true
from .layout import DONE, IS_INIT, NEXT_IS_INIT, ROOT_FLAGS, TERMINATED, TRAJ_IDS, TRUNCATED

NO_STEP = -1  # For an episode of which no batch has a row.
NO_TRAJECTORY = -1  # Its `traj_id`.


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


class Segment(NamedTuple):
    """Some envs' part of a batch.

    Attributes:
        values: Each is an array or a tensor of shape `[envs, steps, ...]`.
        episodes: Those that ended in it. `complete_segment` sets their `traj_id`, in place.
        end_steps: The step at which each of them ended. Pairs would double the garbage collector's work.
    """

    values: Values
    episodes: Sequence[Episode] = ()
    end_steps: Sequence[int] = ()

    @property
    def num_steps(self) -> int:
        return int(self.values[IS_INIT].shape[1])

    def episodes_in_order(self, specs: EnvSpecs) -> list[Episode]:
        """In the order in which they ended, and by env within a step. Those with no row in any batch come last."""
        if not self.episodes:
            return []
        steps = np.array(self.end_steps)
        env_indices = np.array([episode.env_index for episode in self.episodes])
        order = np.lexsort((env_indices, steps, steps == NO_STEP))
        episodes = [self.episodes[position] for position in order.tolist()]

        leaves = leaves_of(specs)
        if leaves.groups:
            for episode in episodes:
                totals = leaves.group_returns(episode.return_)
                episode.group_returns = {group: float(total) for group, total in totals.items()}
        return episodes

    def episode_tuples(self) -> list[tuple[int, tuple[Any, ...]]]:
        """The episodes as they are stored: each one's step, and then its fields in `Episode`'s order."""
        return list(zip(self.end_steps, map(_stored_fields, self.episodes), strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        # A batch may hold thousands of episodes, and a tuple for each field pickles many times more quickly than they.
        columns = list(zip(*map(_stored_fields, self.episodes), strict=True))
        return _unpickle_segment, (self.values, columns, self.end_steps)


_stored_fields = operator.attrgetter("return_", "length", "env_index", "traj_id", "info", "seed")


def _unpickle_segment(values: Values, columns: list[Any], end_steps: Sequence[int]) -> Segment:
    episodes = list(map(Episode, *columns)) if columns else []
    return Segment(values, episodes, end_steps)


def segment_from_tuples(values: Values, episode_tuples: Iterable[tuple[int, Sequence[Any]]]) -> Segment:
    episodes = []
    end_steps = []
    for step, (return_, length, env_index, traj_id, info, seed, *_) in episode_tuples:
        episodes.append(Episode(return_, length, env_index, traj_id, info, seed))
        end_steps.append(step)
    return Segment(values, episodes, end_steps)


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
    num_envs, num_steps, _ = is_init.shape
    # An id is (count - 1) * total_envs + env index.
    first_offset = start_index - total_envs
    latest_ids = trajectory_counts * total_envs + np.arange(first_offset, first_offset + num_envs)
    traj_ids = latest_ids.repeat(num_steps).reshape(num_envs, num_steps)
    # In most short batches no trajectory begins, and these sums are slow beside all else that such a batch takes.
    if any_true(is_init):
        begun = is_init[..., 0].cumsum(1)
        traj_ids += begun * total_envs
        trajectory_counts = trajectory_counts + begun[:, -1]

    values = dict(segment.values)
    values[TRAJ_IDS] = traj_ids
    values[DONE] = values[TERMINATED] | values[TRUNCATED]
    for key in (*ROOT_FLAGS, NEXT_IS_INIT):
        values[key] = np.zeros(is_init.shape, bool)

    for episode, step in zip(segment.episodes, segment.end_steps, strict=True):
        if step != NO_STEP:
            episode.traj_id = traj_ids.item(episode.env_index - start_index, step)
    return Segment(values, segment.episodes, segment.end_steps), trajectory_counts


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
