"""The progress bar, which the trainer updates after each batch."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from typing import Any, Self

import rich.progress
from rich.console import Console

_SECONDS_BETWEEN_LINES = 30.0  # In a log file.
_SECONDS_BETWEEN_REDRAWS = 0.5
_NOTEBOOK_WIDTH = 100


class ProgressBar:
    """Shown on stderr inside a `with` block. Into a log file, it prints a line now and then.

    In a notebook it rewrites one line of text, since rich's own live display would need ipywidgets there.
    """

    def __init__(self, frames: int, total_frames: int, visible: bool) -> None:
        self._is_in_notebook = visible and Console().is_jupyter
        self._console = Console(stderr=True, quiet=not visible, force_jupyter=False)
        if self._is_in_notebook:
            self._console = Console(force_jupyter=False, force_terminal=True, width=_NOTEBOOK_WIDTH)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=None),
            rich.progress.TextColumn("{task.completed:,.0f}/{task.total:,.0f} frames"),
            rich.progress.TextColumn("return {task.fields[score]}"),
            rich.progress.TextColumn("{task.fields[rate]:,.0f} frames/s"),
            rich.progress.TimeRemainingColumn(),
            rich.progress.TextColumn("left"),
            console=self._console,
            refresh_per_second=1 / _SECONDS_BETWEEN_REDRAWS,
            disable=not visible,
        )
        self._task = self._bar.add_task("", total=total_frames, completed=frames, score="-", rate=0)
        self._first_frames = frames
        self._start_time = time.monotonic()
        self._last_line_time = self._start_time

    def __enter__(self) -> Self:
        if self._is_in_notebook:
            self._rewrite_line()
        else:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_in_notebook:
            self._rewrite_line(end="\n")
        else:
            self._bar.stop()

    def update(self, metrics: Mapping[str, Any]) -> None:
        now = time.monotonic()
        rate = (metrics["frames"] - self._first_frames) / (now - self._start_time)
        mean_return = metrics.get("return_mean")
        score = "-" if mean_return is None else f"{mean_return:,.1f}"
        self._bar.update(self._task, completed=metrics["frames"], score=score, rate=rate)

        seconds_since_line = now - self._last_line_time
        if self._is_in_notebook and seconds_since_line > _SECONDS_BETWEEN_REDRAWS:
            self._rewrite_line()
            self._last_line_time = now
        elif not self._console.is_terminal and seconds_since_line > _SECONDS_BETWEEN_LINES:
            self._console.print(self._bar.get_renderable())
            self._last_line_time = now

    def print(self, message: str) -> None:
        """Show a line below the bar, unless that is hidden."""
        self._console.print(message, highlight=False)

    def _rewrite_line(self, end: str = "") -> None:
        with self._console.capture() as capture:
            self._console.print(self._bar.get_renderable())
        line = capture.get().rstrip("\n")
        print(f"\r{line}", end=end, file=sys.stderr, flush=True)
