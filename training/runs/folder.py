"""The run folder: what describes a run, and loading its policy."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ...common.files import write_json
from ...common.runs import VERSION, read_run, run_of
from ...common.secrets import conceal
from .checkpoints import Checkpoints

Folder = str | os.PathLike[str]


class RunFolder:
    def __init__(self, path: Folder) -> None:
        self.path = Path(path)
        self.checkpoints = Checkpoints(self.path)

    @property
    def started(self) -> bool:
        return (self.path / "run.json").exists()

    def describe(self, description: dict[str, Any]) -> None:
        specs = {key: value for key, value in description.items() if key.endswith("specs")}  # which stay as they are
        write_json(self.path / "run.json", "rollspec-run", VERSION, conceal(description) | specs)

    def description(self) -> dict[str, Any]:
        return read_run(self.path)

    def summarize(self, summary: dict[str, Any]) -> None:
        write_json(self.path / "summary.json", "rollspec-summary", 1, summary)


def locate(run: Folder, checkpoint: str | int) -> tuple[RunFolder, Path]:
    """`run` is a run folder, or one of its checkpoints."""
    if Path(run).is_file():
        return RunFolder(run_of(Path(run))), Path(run)
    (folder := RunFolder(run)).description()
    return folder, folder.checkpoints.find(checkpoint)
