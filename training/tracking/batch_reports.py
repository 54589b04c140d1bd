"""What each rank reports of a batch, and how rank 0 makes one report of them for the `RunLog`."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from .episode_rows import EpisodeRow


class BatchReport(NamedTuple):
    """The episodes that finished in a batch, and the metrics of collecting it and learning from it."""

    episodes: list[EpisodeRow]
    metrics: dict[str, float]


def pool_reports(reports: Sequence[BatchReport]) -> BatchReport:
    if len(reports) == 1:
        return reports[0]
    values_by_name: dict[str, list[float]] = {}
    for report in reports:
        for name, value in report.metrics.items():
            values_by_name.setdefault(name, []).append(value)
    # Unlike a sum and a division, this mean leaves a setting that all ranks have exactly as it is.
    metrics = {name: statistics.mean(values) for name, values in values_by_name.items()}
    return BatchReport(_interleave([report.episodes for report in reports]), metrics)


def _interleave(episodes_by_rank: Sequence[list[EpisodeRow]]) -> list[EpisodeRow]:
    """Spread each rank's evenly, so that a tracker's window of the latest episodes favours no rank."""
    rows = [row for episodes in episodes_by_rank for row in episodes]
    positions = [(index + 0.5) / len(episodes) for episodes in episodes_by_rank for index in range(len(episodes))]
    return [rows[index] for index in sorted(range(len(rows)), key=positions.__getitem__)]
