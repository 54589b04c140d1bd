"""The progress bar."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rich import progress
from rich.console import Console

_LINE_SECONDS = 30.0


@contextlib.contextmanager
def progress_bar(frames: int, total: int, shown: bool) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Give a function that takes each batch's metrics. Into a log file, it prints a line now and then."""
    console = Console(stderr=True, quiet=not shown)
    columns = [
        progress.BarColumn(bar_width=None),
        progress.TextColumn("{task.completed:,.0f}/{task.total:,.0f} frames"),
        progress.TextColumn("return {task.fields[score]}"),
        progress.TextColumn("{task.fields[rate]:,.0f} frames/s"),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
    ]
    with progress.Progress(*columns, console=console, refresh_per_second=2, disable=not shown) as bar:
        task = bar.add_task("", total=total, completed=frames, score="-", rate=0)
        started = printed = time.monotonic()

        def show(metrics: Mapping[str, Any]) -> None:
            nonlocal printed
            now, score = time.monotonic(), metrics.get("return_mean")
            rate = (metrics["frames"] - frames) / (now - started)
            bar.update(task, completed=metrics["frames"], score="-" if score is None else f"{score:,.1f}", rate=rate)
            if not console.is_terminal and now - printed > _LINE_SECONDS:
                console.print(bar.get_renderable())
                printed = now

        yield show
