"""Trackers: running statistics of finished episodes."""

from __future__ import annotations

import re
import warnings
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...collectors import Episode
from ...common.arguments import whole_number
from ...common.keys import info_scalar

DEFAULT_TRACKERS = {"return_mean": {"key": "return"}, "length_mean": {"key": "length"}}
_WINDOWED = {"mean": np.mean, "min": np.min, "max": np.max}


def episode_row(episode: Episode, info_keys: Iterable[str]) -> dict[str, Any]:
    """A vector return is given as its sum, and as `return_0`, `return_1` and so on, or by group of agents."""
    row: dict[str, Any] = {"env": episode.env_index, "traj_id": episode.traj_id, "length": episode.length}
    if episode.group_returns:
        row |= {"return": float(np.sum(episode.return_))} | {f"return_{g}": r for g, r in episode.group_returns.items()}
    elif isinstance(episode.return_, np.ndarray):
        parts = episode.return_.tolist()
        row |= {"return": sum(parts)} | {f"return_{index}": part for index, part in enumerate(parts)}
    else:
        row["return"] = episode.return_
    if episode.seed is not None:
        row["seed"] = episode.seed
    for key in info_keys:
        if key not in row and (value := info_scalar(episode.info, key)) is not None:
            row[key] = value if isinstance(value, int | float) else str(value)
    return row


class Tracker:
    """`statistic` is mean, min, max or a percentile such as p90, over the last `window` episodes; ratio,
    the sum of `key` over the sum of `per` in that window; or best, the highest so far.
    """

    def __init__(self, key: str = "return", statistic: str = "mean", window: int = 100, per: str | None = None) -> None:
        percentile = re.fullmatch(r"p(100|\d\d?(\.\d+)?)", str(statistic))
        if not percentile and statistic not in (*_WINDOWED, "best", "ratio"):
            raise ValueError(f"statistic must be mean, min, max, best, ratio or such as p90, not {statistic!r}")
        if (statistic == "ratio") != (per is not None):
            raise ValueError("the ratio statistic needs `per`, and the others take none")
        self.keys, self._statistic = [key] if per is None else [key, per], statistic
        self.recent: deque[list[float]] = deque(maxlen=whole_number("window", window, 1))

    def add(self, row: Mapping[str, Any]) -> None:
        values = [row.get(key) for key in self.keys]
        if all(isinstance(value, int | float) and value == value for value in values):
            self.recent.append([float(value) for value in values])  # type: ignore[arg-type]
            if self._statistic == "best":
                self.recent = deque([max(self.recent)])

    @property
    def value(self) -> float | None:
        if not self.recent:
            return None
        values = np.array(self.recent)
        if self._statistic == "ratio":
            return float(values[:, 0].sum() / total) if (total := values[:, 1].sum()) else None
        if self._statistic.startswith("p"):
            return float(np.percentile(values, float(self._statistic[1:])))
        return float(_WINDOWED.get(self._statistic, np.max)(values))  # type: ignore[operator]


class Trackers:
    def __init__(self, options: Mapping[str, Mapping[str, Any] | None], groups: Iterable[str] = ()) -> None:
        self._trackers, own = {}, {f"return_{group}_mean": {"key": f"return_{group}"} for group in groups}
        for name, given in (DEFAULT_TRACKERS | own | dict(options)).items():
            try:
                if given is not None:
                    self._trackers[name] = Tracker(**given)
            except (TypeError, ValueError) as error:
                raise ValueError(f"tracker {name}: {error}") from None
        self.names = list(self._trackers)
        self.keys = [key for tracker in self._trackers.values() for key in tracker.keys]

    def add(self, rows: Sequence[Mapping[str, Any]]) -> None:
        for name, tracker in self._trackers.items():
            for row in rows:
                tracker.add(row)
            if rows and not tracker.recent:
                warnings.warn(
                    f"tracker {name} is empty: no final info so far has a number under {tracker.keys}",
                    stacklevel=1,
                )

    def values(self) -> dict[str, float]:
        return {name: value for name, tracker in self._trackers.items() if (value := tracker.value) is not None}

    def state_dict(self) -> dict[str, Any]:
        return {name: [tracker.keys, list(tracker.recent)] for name, tracker in self._trackers.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, tracker in self._trackers.items():
            if name in state and state[name][0] == tracker.keys:
                tracker.recent.extend(state[name][1])
