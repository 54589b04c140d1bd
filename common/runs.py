"""Finding and reading a run's `run.json`. It is here because commands do that before they import torch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .files import read_json
from .migrations.run_description import upgrade_run_description

FORMAT = "rollspec-run"
VERSION = 2
# What a new run would write over, in a folder that has no run.json.
_OUTPUTS = ("metrics.csv", "episodes.csv", "tuning.csv", "summary.json", "checkpoints/best.pt", "checkpoints/0*.pt")


def is_run(folder: Path) -> bool:
    return (folder / "run.json").exists()


def read_run(folder: Path) -> dict[str, Any]:
    """Return the folder's `run.json`, in the terms of the current version."""
    if not is_run(folder):
        raise ValueError(f"{folder} is not a run folder: it has no run.json")
    return upgrade_run_description(read_json(folder / "run.json", FORMAT, VERSION))


def run_of(checkpoint: Path) -> Path:
    """Return the folder of the run that this checkpoint belongs to."""
    folder = checkpoint.resolve().parent.parent
    if not is_run(folder):
        raise ValueError(
            f"{checkpoint} is not in a run folder's checkpoints/. It needs the run.json beside that folder."
        )
    return folder


def check_unused(folder: Path) -> None:
    """Raise `ValueError` if a new run in this folder would write over anything."""
    if is_run(folder):
        raise ValueError(f"{folder} already holds a run. Resume it, or choose another folder.")
    for pattern in _OUTPUTS:
        path = next(folder.glob(pattern), None)
        if path is not None:
            raise ValueError(
                f"{path} is not from a run of rollspec's, and would be written over. Choose another folder."
            )
