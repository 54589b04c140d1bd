"""The files of one run, for the trainer that writes them and for the commands that read them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from ...common import runs
from ...common.files import read_json, write_json
from .checkpoint_folder import CheckpointFolder

Folder = str | os.PathLike[str]
_SUMMARY_FORMAT = "rollspec-summary"
_SUMMARY_VERSION = 1


class RunFolder:
    """The paths of a run's files, and the reading and writing of its two JSON files. The folder need not exist yet.

    Attributes:
        checkpoints: `checkpoints/`.
        tuning_path: The file that a user edits to tune the run.
        replays_path: The folder of episode replays.
        opponents_path: The folder of self-play's opponents.
    """

    def __init__(self, path: Folder) -> None:
        self.path = Path(path)
        self.checkpoints = CheckpointFolder(self.path)
        self.tuning_path = self.path / "tuning.yaml"
        self.replays_path = self.path / "replays"
        self.opponents_path = self.path / "opponents"
        self._summary_path = self.path / "summary.json"

    def table_path(self, name: str) -> Path:
        return self.path / f"{name}.csv"

    def has_description(self) -> bool:
        return runs.is_run(self.path)

    def description(self) -> runs.RunDescription:
        """Read `run.json`. Raises `ValueError` if there is none."""
        return runs.read_run(self.path)

    def write_description(self, description: Mapping[str, Any]) -> None:
        write_json(self.path / "run.json", runs.FORMAT, runs.VERSION, dict(description))

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self._summary_path, _SUMMARY_FORMAT, _SUMMARY_VERSION, summary)

    def summary(self) -> dict[str, Any] | None:
        """None if the run has not finished."""
        if not self._summary_path.exists():
            return None
        stored = read_json(self._summary_path, _SUMMARY_FORMAT, _SUMMARY_VERSION)
        return {name: value for name, value in stored.items() if name not in ("format", "version")}

    def remove_summary(self) -> None:
        self._summary_path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder, and be the only process that trains in it."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(f"another process is training in {self.path}") from None
        try:
            yield
        finally:
            lock.release()


class CheckpointLocation(NamedTuple):
    """A checkpoint's file, and the run that it belongs to."""

    run: RunFolder
    path: Path


def locate(run: Folder, checkpoint: str | int) -> CheckpointLocation:
    """Find a checkpoint by its name in a run folder. If `run` is itself a checkpoint, the name is ignored."""
    path = Path(run)
    if path.is_file():
        return CheckpointLocation(RunFolder(runs.run_of(path)), path)
    runs.check_is_run(path)
    folder = RunFolder(path)
    return CheckpointLocation(folder, folder.checkpoints.find(checkpoint))
