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
from ..batches.rollout_buffer import interrupt
from ..batches.segment import complete
from ..batches.tensordicts import to_tensordict
from .dataset import DatasetWriter
from .episode_env import CAPPED
from .episodes import plan_episodes, play_episodes
from .evaluate import warn_of_capped
from .trajectories import Trajectory

if TYPE_CHECKING:
    from tensordict import TensorDict

_MASK = ("collector", "mask")


def collect_episodes(
    env: EnvLike | Sequence[EnvLike], policy: Any, *, greedy: bool = True, **options: Any
) -> TensorDict:
    """Return the episodes that `evaluate` plays with these arguments, as an `[episodes, longest]` batch on the CPU.

    It has a collector's keys. `("collector", "mask")` is True for real steps, and all after those is zero.
    """
    plan = plan_episodes(env, policy, **options)
    found: dict[int, Values] = {}
    infos, groups = [], dict[str, list[str]]()

    def keep(episode: Trajectory) -> None:
        layout = episode.layout
        values = {
            key: episode.arrays[key].astype(field.dtype)
            for key, field in (*layout.before.items(), *layout.after.items())
        }
        values = {key: value[None] for key, value in (episode.outputs | values).items()}
        if episode.ended[3].get(CAPPED):
            interrupt(values, 0, -1, layout.specs.groups)
        groups.update(layout.specs.groups)
        found[episode.number] = values = complete(values, (), np.zeros(1, np.int64), episode.number, 1).values
        values[_MASK] = np.ones((1, episode.ended[2]), bool)
        infos.append(episode.ended[3])

    play_episodes(plan, policy, greedy, keep)
    warn_of_capped(infos, plan.max_steps)
    shape = len(found), max(values[_MASK].size for values in found.values())
    batch = {key: _blank(value, shape) for key, value in found[0].items()}
    while found:
        number, values = found.popitem()
        for key, value in values.items():
            batch[key][number, : value.shape[1]] = value[0]
    return to_tensordict(batch, shape, groups)


def _blank(like: Any, shape: tuple[int, int]) -> Any:
    if isinstance(like, torch.Tensor):
        return torch.zeros((*shape, *like.shape[2:]), dtype=like.dtype)
    return np.full(shape, "", object) if like.dtype == object else np.zeros((*shape, *like.shape[2:]), like.dtype)


def collect_dataset(
    env: EnvLike | Sequence[EnvLike],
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
    plan = plan_episodes(env, policy, **options)
    with new_output(Path(folder)) as partial:
        writer = DatasetWriter(partial, plan, "random" if policy is None else type(policy).__name__, progress)
        play_episodes(plan, policy, greedy, writer.add)
    warn_of_capped(writer.infos, plan.max_steps)
