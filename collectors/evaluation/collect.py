"""The episodes that `evaluate` plays, with all their steps: as one batch, or as a Minari dataset."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...common.files import new_output
from ...common.keys import Values
from ...specs.registry import EnvLike
from ..batches.segment import Segment, complete_segment, truncate_at
from ..batches.tensordicts import to_tensordict
from .dataset import DatasetWriter, dataset_id
from .episode_env import CUT_OFF
from .episode_plan import plan_episodes
from .episodes import play_episodes
from .evaluate import warn_of_cut_episodes
from .simulator import BatchedSimulator
from .trajectories import Trajectory

if TYPE_CHECKING:
    from tensordict import TensorDict

_IS_REAL_STEP = ("collector", "mask")


def collect_episodes(
    env: EnvLike | Sequence[EnvLike] | BatchedSimulator, policy: Any, *, greedy: bool = True, **options: Any
) -> TensorDict:
    """Return the episodes that `evaluate` plays with these arguments, as an `[episodes, longest]` batch on the CPU.

    It has a collector's keys. `("collector", "mask")` is True for real steps, and all after those is zero.
    """
    plan = plan_episodes(env, policy, **options)
    rows: dict[int, Values] = {}
    was_cut_off = []

    def keep(trajectory: Trajectory) -> None:
        rows[trajectory.number] = _as_batch_row(trajectory)
        was_cut_off.append(CUT_OFF in trajectory.episode.info)

    played = play_episodes(plan, policy, greedy, keep)
    warn_of_cut_episodes(was_cut_off, plan.max_steps)

    longest = max(row[_IS_REAL_STEP].size for row in rows.values())
    shape = (len(rows), longest)
    batch = {key: _padding_like(value, shape) for key, value in rows[0].items()}
    # Each episode is let go once it has been copied, so that they are not all in memory twice.
    while rows:
        number, row = rows.popitem()
        for key, value in row.items():
            batch[key][number, : value.shape[1]] = value[0]
    return to_tensordict(batch, shape, played.specs.groups)


def _as_batch_row(trajectory: Trajectory) -> Values:
    """The episode as a batch of `[1, steps]`, whose trajectory id is the episode's number."""
    layout = trajectory.layout
    values = dict(trajectory.outputs)
    for key, field in {**layout.before, **layout.after}.items():
        values[key] = trajectory.arrays[key].astype(field.dtype)
    values = {key: value[None] for key, value in values.items()}
    if CUT_OFF in trajectory.episode.info:
        truncate_at(values, 0, -1, layout.groups)

    no_trajectories = np.zeros(1, np.int64)
    segment, _ = complete_segment(Segment(values, []), no_trajectories, trajectory.number, total_envs=1)
    return segment.values | {_IS_REAL_STEP: np.ones((1, trajectory.episode.length), bool)}


def _padding_like(value: Any, shape: tuple[int, int]) -> Any:
    full_shape = (*shape, *value.shape[2:])
    if isinstance(value, torch.Tensor):
        return torch.zeros(full_shape, dtype=value.dtype)
    if value.dtype == object:
        return np.full(full_shape, "", object)
    return np.zeros(full_shape, value.dtype)


def collect_dataset(
    env: EnvLike | Sequence[EnvLike] | BatchedSimulator,
    policy: Any,
    folder: str | os.PathLike[str],
    *,
    greedy: bool = True,
    progress: Callable[[], None] | None = None,
    **options: Any,
) -> None:
    """Write the episodes that `evaluate` plays with these arguments as a Minari dataset, in bounded memory.

    Observations are as the env gave them, and actions as it took them. `progress` is called as each episode ends.

    Raises:
        FileExistsError: The folder is there already. It appears only once it is whole.
    """
    plan = plan_episodes(env, policy, **options)._replace(tell_spec=True)
    algorithm_name = "random" if policy is None else type(policy).__name__
    was_cut_off = []
    with new_output(Path(folder)) as unfinished_folder:
        writer = DatasetWriter(unfinished_folder, dataset_id(Path(folder)), plan, algorithm_name)

        def write(trajectory: Trajectory) -> None:
            writer.add(trajectory)
            was_cut_off.append(CUT_OFF in trajectory.episode.info)
            if progress is not None:
                progress()

        play_episodes(plan, policy, greedy, write)
        writer.flush()
    warn_of_cut_episodes(was_cut_off, plan.max_steps)
