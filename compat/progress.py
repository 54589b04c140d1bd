"""The counts that a collector's `stats` reports beside its frames and batches."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TypeAlias

Stats: TypeAlias = dict[str, int | float | bool]


@dataclasses.dataclass
class Progress:
    """Each field has the name and the meaning of TorchRL's key."""

    stepped_frames: int = 0
    replay_written_frames: int = 0
    trajectory_completed_frames: int = 0
    trajectory_pending_frames: int = 0
    completed_trajectories: int = 0

    def load(self, counts: Mapping[str, int]) -> None:
        for field in dataclasses.fields(self):
            setattr(self, field.name, counts.get(field.name, 0))
