"""`Callback`, the hooks that the trainer calls around its loop, and `Progress`, which it shows to each of them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase

from ...collectors import MultiSyncCollector


@dataclass
class Progress:
    """What a callback is shown. The trainer keeps it up to date.

    Attributes:
        folder: The run folder.
        collector: The one that was given to `train`, with the policy.
        algorithm: What `train`'s `algorithm` returned.
        frames: How many have been collected and learned from.
        batch: The last one collected.
    """

    folder: Path
    collector: MultiSyncCollector
    algorithm: Any
    frames: int = 0
    batch: TensorDictBase | None = None


class Callback:
    """The base class of rollspec's own callbacks. Its hooks are in the order of a run, and by default do nothing.

    A user's callback gets only `before_training`, `after_update` and `after_checkpoint`, through `UserCallbacks`.
    """

    def before_training(self, progress: Progress) -> None:
        """Once in each process, after any checkpoint has been loaded."""

    def before_batch(self, progress: Progress) -> None:
        """Before each batch is collected."""

    def after_update(self, progress: Progress, metrics: dict[str, Any]) -> None:
        """After the algorithm has learned from each batch. What is added to `metrics` is logged with them."""

    def before_checkpoint(self, progress: Progress, metrics: dict[str, Any]) -> None:
        """After `after_update`, if a checkpoint is due. One that a signal asks for is written without this."""

    def after_checkpoint(self, progress: Progress, path: Path) -> None:
        """After a numbered checkpoint has been written. A run that is killed here does not repeat it."""

    def after_training(self, progress: Progress, summary: dict[str, Any]) -> None:
        """Once the run has all its frames, but not if it is stopped. What is added to `summary` is written with it."""


def has_passed_multiple(progress: Progress, every: int) -> bool:
    """Whether the last batch took the frame count to a multiple of `every`, or past one."""
    return progress.frames % every < progress.collector.frames_per_batch
