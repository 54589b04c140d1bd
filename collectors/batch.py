"""From a rollout's values to the batch and its episodes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from ..specs.leaves import Array
from .acting import nest
from .layout import IS_INIT, TERMINATED, TRUNCATED
from .rollout import Piece


@dataclass(slots=True)
class Episode:
    """A finished episode.

    Attributes:
        return_: The sum of its rewards: a float, or an array for vector rewards.
        length: Its number of steps.
        env_index: The env that played it.
        traj_id: Its `("collector", "traj_ids")`; -1 if no batch has a row of it.
        info: The info of its last step.
        seed: The seed of its reset, if that had one.
    """

    return_: Any
    length: int
    env_index: int
    traj_id: int
    info: dict[str, Any]
    seed: int | None


def assemble(piece: Piece, begun: Array, device: torch.device) -> tuple[TensorDict, list[Episode]]:
    """`begun` counts each env's trajectories so far, and is brought up to date."""
    values = dict(piece.values)
    is_init = values[IS_INIT]
    counts = begun[:, None] + is_init[..., 0].cumsum(1)
    begun[:] = counts[:, -1]
    traj_ids = (counts - 1) * len(begun) + np.arange(len(begun))[:, None]
    values["collector", "traj_ids"] = traj_ids
    values["next", "done"] = values[TERMINATED] | values[TRUNCATED]
    for never_set in (("done",), ("terminated",), ("truncated",), ("next", "is_init")):
        values[never_set] = np.zeros_like(is_init)
    for key, value in values.items():
        if isinstance(value, np.ndarray) and value.dtype != object:
            values[key] = torch.from_numpy(value)
    on = None if device.type == "cpu" else device
    batch = TensorDict(nest(values), batch_size=traj_ids.shape, device=on, names=[None, "time"])
    ids = traj_ids.item
    episodes = [
        Episode(return_, length, env, -1 if row < 0 else ids(env, row), info, seed)
        for row, (env, return_, length, info, seed) in sorted(piece.ended, key=_order)
    ]
    return batch, episodes


def _order(item: tuple[int, Any]) -> tuple[bool, int, int]:
    return item[0] < 0, item[0], item[1][0]
