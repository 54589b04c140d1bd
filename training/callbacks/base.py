"""`Callback`, the hooks that the trainer calls around its loop, and `Progress`, which it shows to each of them."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase

from ...collectors import MultiSyncCollector
from ..ranks.ranks import ALONE, Ranks


@dataclass
class Progress:
    """What a callback is shown. The trainer keeps it up to date.

    Attributes:
        folder: The run folder.
        collector: The one that was given to `train`, with the policy.
        algorithm: What `train`'s `algorithm` returned.
        frames: How many have been collected and learned from.
        batch: The last one collected.
        ranks: Under `torchrun`, the processes of the run. `ranks.rank` is 0 in the one that may write to the folder.
        stop_requested: Whether a callback has called `stop`.
    """

    folder: Path
    collector: MultiSyncCollector
    algorithm: Any
    frames: int = 0
    batch: TensorDictBase | None = None
    ranks: Ranks = ALONE
    stop_requested: bool = field(default=False, init=False)

    def stop(self) -> None:
        """End the run after this batch, as if it had all its frames: with a checkpoint, an evaluation and a summary."""
        self.stop_requested = True


class Callback:
    """What `train` calls around its loop. A callback needs no base class, and may have any few of these hooks.

    They are listed in the order of a run, and by default do nothing. Any of them may call `progress.stop()`. A callback
    that has `state_dict()` and `load_state_dict(state)` is saved with each checkpoint.

    Under `torchrun`, every rank calls the hooks, with the same metrics. Only rank 0 calls `after_checkpoint`.
    """

    def before_training(self, progress: Progress) -> None:
        """Once in each process, after any checkpoint has been loaded."""

    def after_update(self, progress: Progress, metrics: dict[str, Any]) -> None:
        """After the algorithm has learned from each batch. What is added to `metrics` is logged with them."""

    def after_evaluation(self, progress: Progress, metrics: dict[str, Any]) -> None:
        """After the evaluation that precedes each checkpoint. `metrics` now has `eval_return_mean` and the like too."""

    def after_checkpoint(self, progress: Progress, path: Path) -> None:
        """After a numbered checkpoint has been written. A run that is killed here does not repeat it."""


class BuiltInCallback(Callback):
    """The base class of the callbacks that every run has. They get two more hooks than a user's."""

    def before_batch(self, progress: Progress) -> None:
        """Before each batch is collected."""

    def after_training(self, progress: Progress, summary: dict[str, Any]) -> None:
        """Once the run is over, but not after a signal. What is added to `summary` is written with it."""


def has_passed_multiple(progress: Progress, every: int) -> bool:
    """Whether the last batch took the frame count to a multiple of `every`, or past one."""
    return progress.frames % every < progress.collector.frames_per_batch
