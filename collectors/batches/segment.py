"""From a rollout's values to the batch and its episodes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...common.keys import Values
from ...common.serializable import to_serializable
from ...specs import EnvSpecs
from ...specs.env_specs import leaves_of
from ...specs.leaves import Array
from .layout import DONE, IS_INIT, ROOT_FLAGS, TERMINATED, TRAJ_IDS, TRUNCATED

_NEVER_SET = (*ROOT_FLAGS, ("next", *IS_INIT))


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


class Segment(NamedTuple):
    """Some envs' rows of a batch."""

    values: Values
    episodes: list[tuple[int, tuple[Any, ...]]]  # the fields of each `Episode`, after its last row or -1


def complete(values: Values, ended: Iterable[tuple[int, Any]], begun: Array, first: int, total: int) -> Segment:
    """Add the keys that follow from the others. `begun` counts each env's trajectories, and is brought up to date."""
    is_init = values[IS_INIT]
    counts = begun[:, None] + (is_init[..., 0] if is_init.shape[1] == 1 else is_init[..., 0].cumsum(1))
    begun[:] = counts[:, -1]
    values[TRAJ_IDS] = ids = counts * total + np.arange(first - total, first - total + len(begun))[:, None]
    values[DONE] = values[TERMINATED] | values[TRUNCATED]
    for key in _NEVER_SET:
        values[key] = np.zeros(is_init.shape, bool)
    episodes = [
        (row, (return_, length, env, -1 if row < 0 else ids.item(env - first, row), info, seed))
        for row, (env, return_, length, info, seed) in ended
    ]
    return Segment(values, episodes)


def plain_segment(segment: Segment) -> list[Any]:
    """For a `state_dict`. An object in a final info that only pickle could store becomes its `repr`."""
    return [to_serializable(segment.values), to_serializable(segment.episodes, repr)]


def episodes_of(segment: Segment, specs: EnvSpecs) -> list[Episode]:
    ordered = segment.episodes and sorted(segment.episodes, key=lambda item: (item[0] < 0, item[0], item[1][2]))
    episodes = [Episode(*fields) for _, fields in ordered]
    for episode in episodes if leaves_of(specs).groups else ():
        episode.group_returns = {
            g: float(total) for g, total in leaves_of(specs).group_returns(episode.return_).items()
        }
    return episodes
