"""Numbering a rollout's trajectories, and putting whole ones together again from a collector's batches."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase, pad

from .progress import Progress

TRAJ_IDS = ("collector", "traj_ids")


class TrajectoryIds:
    """The id of each env's trajectory. Of n workers, worker i uses i, i + n, i + 2n and so on, so ids never clash."""

    def __init__(self, batch_size: torch.Size, worker_index: int, num_workers: int) -> None:
        self.current = torch.zeros(batch_size, dtype=torch.int64)
        self.num_begun = 0
        self._worker_index = worker_index
        self._num_workers = num_workers

    def begin(self, mask: torch.Tensor) -> None:
        """Give new ids to the envs where `mask` is true. `current` is replaced, so a caller may keep the old one."""
        count = int(mask.sum())
        numbers = torch.arange(self.num_begun, self.num_begun + count, device=mask.device)
        self.current = self.current.masked_scatter(mask, numbers * self._num_workers + self._worker_index)
        self.num_begun += count

    def begin_all(self) -> None:
        self.begin(torch.ones(self.current.shape, dtype=torch.bool))

    def restore(self, num_begun: int) -> None:
        """Go on from a saved count, with new ids for all envs."""
        self.num_begun = num_begun
        self.begin_all()


class TrajectoryAssembler:
    """Keeps the steps of each trajectory until it has ended, for `trajs_per_batch` and `replay_write_mode`."""

    def __init__(self, progress: Progress) -> None:
        """It keeps the counts of trajectories in `progress`."""
        self._progress = progress
        self._unfinished: dict[int, list[TensorDictBase]] = {}
        self._finished: list[TensorDictBase] = []

    @property
    def num_finished(self) -> int:
        return len(self._finished)

    def add(self, batch: TensorDictBase, keep_unfinished: bool) -> None:
        """Without `keep_unfinished`, a trajectory that has not ended by the end of the batch is dropped."""
        steps = batch.reshape(-1)
        steps.names = None
        ids = steps[TRAJ_IDS]
        for trajectory_id in ids.unique().tolist():
            new_piece = steps[ids == trajectory_id]
            pieces = [*self._unfinished.pop(trajectory_id, []), new_piece]
            if new_piece["next", "done"][-1].any():
                self._finished.append(torch.cat(pieces))
                self._progress.completed_trajectories += 1
                self._progress.trajectory_completed_frames += len(self._finished[-1])
            elif keep_unfinished:
                self._unfinished[trajectory_id] = pieces
        pending = sum(len(piece) for pieces in self._unfinished.values() for piece in pieces)
        self._progress.trajectory_pending_frames = pending

    def take(self, count: int) -> list[TensorDictBase]:
        """Remove and return the trajectories that finished first."""
        taken = self._finished[:count]
        del self._finished[:count]
        return taken

    def clear(self) -> None:
        self._unfinished.clear()
        self._finished.clear()
        self._progress.trajectory_pending_frames = 0


def pad_and_stack(trajectories: list[TensorDictBase]) -> TensorDictBase:
    """Return a batch with a row for each trajectory, in which `("collector", "mask")` marks the real steps."""
    longest = max(len(trajectory) for trajectory in trajectories)
    rows = []
    for trajectory in trajectories:
        trajectory.set(("collector", "mask"), torch.ones(len(trajectory), dtype=torch.bool))
        rows.append(pad(trajectory, [0, longest - len(trajectory)]))
    return torch.stack(rows)
