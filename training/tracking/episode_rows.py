"""A finished episode as a flat row of numbers and text, for `episodes.csv`, the trackers and the loggers."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ...collectors import Episode
from ...common.keys import info_scalar

EpisodeRow = dict[str, int | float | str]


def episode_row(episode: Episode, info_keys: Iterable[str]) -> EpisodeRow:
    """The row has those of the `info_keys` that are in the final info, unless it has such a name of its own."""
    row: EpisodeRow = {"env": episode.env_index, "traj_id": episode.traj_id, "length": episode.length}
    row.update(_returns(episode))
    if episode.seed is not None:
        row["seed"] = episode.seed
    for key in info_keys:
        if key in row:
            continue
        value = info_scalar(episode.info, key)
        if isinstance(value, int | float):
            row[key] = value
        elif value is not None:
            row[key] = str(value)
    return row


def _returns(episode: Episode) -> dict[str, float]:
    """A vector is given as its sum, and by group of agents or else as `return_0`, `return_1` and so on."""
    if episode.group_returns:
        by_group = {f"return_{group}": value for group, value in episode.group_returns.items()}
        return {"return": float(np.sum(episode.return_)), **by_group}
    if isinstance(episode.return_, np.ndarray):
        components = episode.return_.tolist()
        by_index = {f"return_{index}": value for index, value in enumerate(components)}
        return {"return": sum(components), **by_index}
    return {"return": episode.return_}
