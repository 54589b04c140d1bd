"""Trackers: running statistics of finished episodes, such as `return_mean`, for the metrics and the summary."""

from __future__ import annotations

import math
import re
import warnings
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...common.arguments import whole_number
from .episode_rows import EpisodeRow

TrackerOptions = Mapping[str, Any]  # The arguments of a `Tracker`.

_DEFAULT_TRACKERS = {"return_mean": {"key": "return"}, "length_mean": {"key": "length"}}
_STATISTICS = ("mean", "min", "max", "best", "ratio")
_PERCENTILE = re.compile(r"p(100|\d\d?(\.\d+)?)")


class Tracker:
    """One statistic of the latest episodes that have a number under its key.

    Args:
        key: `return`, `length`, or a key of the final info.
        statistic: mean, min, max or a percentile such as p90, over the window; ratio, the sum of `key` over the sum of
            `per` in the window; or best, the highest so far.
        window: A number of episodes.
        per: For a ratio, the key to divide by.
    """

    def __init__(self, key: str = "return", statistic: str = "mean", window: int = 100, per: str | None = None) -> None:
        if statistic not in _STATISTICS and not _PERCENTILE.fullmatch(str(statistic)):
            raise ValueError(f"statistic must be mean, min, max, best, ratio or such as p90, not {statistic!r}")
        if (statistic == "ratio") != (per is not None):
            raise ValueError("the ratio statistic needs `per`, and the others take none")
        self.keys = [key] if per is None else [key, per]
        self._statistic = statistic
        # Each entry is one episode's, with a number for each of the keys.
        self._recent: deque[list[float]] = deque(maxlen=whole_number("window", window, 1))

    def add(self, row: EpisodeRow) -> None:
        numbers = []
        for key in self.keys:
            value = row.get(key)
            if not isinstance(value, int | float) or math.isnan(value):
                return
            numbers.append(float(value))
        if self._statistic == "best":
            # Only the best entry is kept, so that it never leaves the window.
            numbers = max([*self._recent, numbers])
            self._recent.clear()
        self._recent.append(numbers)

    def is_empty(self) -> bool:
        return not self._recent

    @property
    def value(self) -> float | None:
        if self.is_empty():
            return None
        values = np.array(self._recent)
        match self._statistic:
            case "mean":
                return float(values.mean())
            case "min":
                return float(values.min())
            case "max" | "best":
                return float(values.max())
            case "ratio":
                numerators, denominators = values.T
                denominator = denominators.sum()
                return float(numerators.sum() / denominator) if denominator else None
            case percentile:
                return float(np.percentile(values, float(percentile.removeprefix("p"))))

    def state_dict(self) -> list[Any]:
        return [self.keys, list(self._recent)]

    def load_state_dict(self, state: Sequence[Any]) -> None:
        """A tracker that now follows other keys starts empty."""
        keys, recent = state
        if keys == self.keys:
            self._recent.extend(recent)


class Trackers:
    """A run's trackers: the defaults, one for the return of each group of agents, and the user's.

    Args:
        options: The user's, by name. None in place of a tracker's options turns it off.
        groups: The names of any groups of agents.

    Attributes:
        names: Of the trackers.
        keys: All that they read from an episode.
    """

    def __init__(self, options: Mapping[str, TrackerOptions | None] | None, groups: Iterable[str]) -> None:
        all_options: dict[str, TrackerOptions | None] = dict(_DEFAULT_TRACKERS)
        for group in groups:
            all_options[f"return_{group}_mean"] = {"key": f"return_{group}"}
        if options:
            all_options.update(options)

        self._trackers: dict[str, Tracker] = {}
        for name, tracker_options in all_options.items():
            if tracker_options is None:
                continue
            try:
                self._trackers[name] = Tracker(**tracker_options)
            except (TypeError, ValueError) as error:
                raise ValueError(f"tracker {name}: {error}") from None
        self.names = list(self._trackers)
        self.keys = [key for tracker in self._trackers.values() for key in tracker.keys]

    def add(self, rows: Sequence[EpisodeRow]) -> None:
        for name, tracker in self._trackers.items():
            for row in rows:
                tracker.add(row)
            if rows and tracker.is_empty():
                warnings.warn(
                    f"tracker {name} is empty: no final info so far has a number under {tracker.keys}", stacklevel=1
                )

    def values(self) -> dict[str, float]:
        """Of the trackers that have one."""
        values = {name: tracker.value for name, tracker in self._trackers.items()}
        return {name: value for name, value in values.items() if value is not None}

    def state_dict(self) -> dict[str, Any]:
        return {name: tracker.state_dict() for name, tracker in self._trackers.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, tracker in self._trackers.items():
            if name in state:
                tracker.load_state_dict(state[name])
