"""A run's `checkpoints/`: numbered files by frame count, and `best.pt`.

Whenever a process is killed, what it leaves here can be resumed from. So a numbered file is written first, then
`best.pt`, and only then are older files removed. `repair` finishes that sequence for a process that did not.
"""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import NamedTuple

from ..algorithms.off_policy import state_for_best_checkpoint
from .checkpoints import BestScore, Checkpoint, DamagedError, read_checkpoint, write_checkpoint
from .tables import count_rows


class ResumePoint(NamedTuple):
    """Where a run goes on from."""

    checkpoint: Checkpoint | None  # None if the run has written none.
    damaged: list[Path]  # Later files, which could not be read.


class _StoredBest(NamedTuple):
    """What is needed of `best.pt` to judge it. Unlike the whole checkpoint, this does not keep the file open."""

    frames: int
    yardstick: str


class CheckpointFolder:
    """Finds, writes and removes the checkpoints of the run in this folder. It keeps nothing in memory."""

    def __init__(self, run_path: Path) -> None:
        self._run_path = run_path
        self._path = run_path / "checkpoints"
        self._best_path = self._path / "best.pt"

    def numbered(self) -> list[Path]:
        """Oldest first."""
        return sorted(path for path in self._path.glob("*.pt") if path.stem.isdecimal())

    def has_best(self) -> bool:
        return self._best_path.exists()

    def find(self, name: str | int) -> Path:
        """`name` is "best", "latest", a frame count or a file's name. With no `best.pt`, the latest is the best."""
        if name == "best" and self.has_best():
            return self._best_path
        numbered = self.numbered()
        if not numbered:
            raise ValueError(f"{self._run_path} has no checkpoint yet")
        if name in ("best", "latest"):
            return numbered[-1]

        frame_counts = [str(int(path.stem)) for path in numbered]
        for path, frames in zip(numbered, frame_counts, strict=True):
            if str(name) in (frames, path.stem, path.name):
                return path
        choices = ", ".join(["best", "latest", *frame_counts])
        raise ValueError(f"{self._run_path} has no checkpoint {name!r}. It has: {choices}.")

    def find_resume_point(self) -> ResumePoint:
        """Read the latest checkpoint that is whole. This changes no file."""
        candidates = list(reversed(self.numbered()))
        if self.has_best():
            candidates.append(self._best_path)

        damaged: list[Path] = []
        errors: list[DamagedError] = []
        for path in candidates:
            try:
                checkpoint = read_checkpoint(path, mapped=False)
            except DamagedError as error:
                damaged.append(path)
                errors.append(error)
                continue
            if errors:
                frames = checkpoint["frames"]
                warnings.warn(f"{errors[0]}. The run goes on from {path.name}, at {frames:,} frames.", stacklevel=1)
            elif path == self._best_path:
                self._check_no_rows_follow(checkpoint)
            return ResumePoint(checkpoint, damaged)
        if errors:
            raise DamagedError(f"{errors[0]}, and the run has no whole checkpoint to go on from")
        return ResumePoint(None, damaged)

    def _check_no_rows_follow(self, best: Checkpoint) -> None:
        """Someone has removed the numbered files. Going on from `best.pt` must not drop later metrics in silence."""
        if count_rows(self._run_path / "metrics.csv") > best["rows"]["metrics"]:
            raise ValueError(
                f"{self._run_path} has only best.pt left, from {best['frames']:,} frames. To go on from there, and "
                f"drop the later rows of the CSV files, copy it to {self._numbered_path(best['frames'])}."
            )

    def repair(self, resume_point: ResumePoint, keep: int) -> None:
        """Set damaged files aside, and finish whatever a killed process left undone after it wrote this checkpoint."""
        for half_written in self._run_path.rglob(".*.partial"):
            half_written.unlink()
        for path in resume_point.damaged:
            _set_aside(path)

        checkpoint = resume_point.checkpoint
        if checkpoint is None:
            return
        path = self._numbered_path(checkpoint["frames"])
        if not path.exists():
            write_checkpoint(path, checkpoint)
        self.settle_best(checkpoint["best"])
        self._remove_old(keep)

    def save(self, checkpoint: Checkpoint, keep: int) -> Path:
        """Write a numbered file and return its path. Of those, the latest `keep` stay."""
        path = self._numbered_path(checkpoint["frames"])
        write_checkpoint(path, checkpoint)
        best = checkpoint["best"]
        if best["superseded"]:
            self.settle_best(best)
        elif best["frames"] == checkpoint["frames"]:
            self._write_best(checkpoint)
        self._remove_old(keep)
        return path

    def settle_best(self, best: BestScore) -> None:
        """Make `best.pt` the checkpoint that had this score, if that is still at hand."""
        stored = self._stored_best()
        if stored is not None and stored.yardstick != best["yardstick"]:
            self._best_path.replace(self._path / "previous-best.pt")
            stored = None

        frames = best["frames"]
        if frames is None:
            return
        if stored is not None and stored.frames >= frames:
            return
        checkpoint = _read_if_whole(self._numbered_path(frames))
        if checkpoint is not None:
            self._write_best(checkpoint)
        elif stored is None:
            warnings.warn(f"the best checkpoint, at {frames:,} frames, is lost. Another takes its place.", stacklevel=1)

    def _stored_best(self) -> _StoredBest | None:
        checkpoint = _read_if_whole(self._best_path)
        if checkpoint is None:
            return None
        return _StoredBest(checkpoint["frames"], checkpoint["best"]["yardstick"])

    def _write_best(self, checkpoint: Checkpoint) -> None:
        best = checkpoint.copy()
        best["algorithm"] = state_for_best_checkpoint(checkpoint["algorithm"])
        if "other_ranks" in checkpoint:
            best["other_ranks"] = [
                {**state, "algorithm": state_for_best_checkpoint(state["algorithm"])}
                for state in checkpoint["other_ranks"]
            ]
        write_checkpoint(self._best_path, best)

    def _remove_old(self, keep: int) -> None:
        for path in self.numbered()[:-keep]:
            path.unlink()

    def _numbered_path(self, frames: int) -> Path:
        return self._path / f"{padded_frames(frames)}.pt"


def padded_frames(frames: int) -> str:
    """A frame count as a run's file names have it, so that they sort in order."""
    return f"{frames:012d}"


def _read_if_whole(path: Path) -> Checkpoint | None:
    """A damaged file is set aside, with a warning."""
    if not path.exists():
        return None
    try:
        return read_checkpoint(path)
    except DamagedError as error:
        warnings.warn(f"{error}. It has been set aside.", stacklevel=1)
        _set_aside(path)
        return None


def _set_aside(path: Path) -> None:
    path.replace(path.with_suffix(".damaged"))
