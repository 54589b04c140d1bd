"""The progress bar, which the trainer updates after each batch."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any, Self

import rich.progress
from rich.console import Console

_SECONDS_BETWEEN_LINES = 30.0


class ProgressBar:
    """Shown on stderr inside a `with` block. Into a log file, it prints a line now and then."""

    def __init__(self, frames: int, total_frames: int, visible: bool) -> None:
        self._console = Console(stderr=True, quiet=not visible)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=None),
            rich.progress.TextColumn("{task.completed:,.0f}/{task.total:,.0f} frames"),
            rich.progress.TextColumn("return {task.fields[score]}"),
            rich.progress.TextColumn("{task.fields[rate]:,.0f} frames/s"),
            rich.progress.TimeRemainingColumn(),
            rich.progress.TextColumn("left"),
            console=self._console,
            refresh_per_second=2,
            disable=not visible,
        )
        self._task = self._bar.add_task("", total=total_frames, completed=frames, score="-", rate=0)
        self._first_frames = frames
        self._start_time = time.monotonic()
        self._last_line_time = self._start_time

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def update(self, metrics: Mapping[str, Any]) -> None:
        now = time.monotonic()
        rate = (metrics["frames"] - self._first_frames) / (now - self._start_time)
        mean_return = metrics.get("return_mean")
        score = "-" if mean_return is None else f"{mean_return:,.1f}"
        self._bar.update(self._task, completed=metrics["frames"], score=score, rate=rate)
        if not self._console.is_terminal and now - self._last_line_time > _SECONDS_BETWEEN_LINES:
            self._console.print(self._bar.get_renderable())
            self._last_line_time = now
