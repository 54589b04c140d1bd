"""Reading `run.json`, which commands do before they import torch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .files import read_json

VERSION = 2
_OUTPUTS = ("metrics.csv", "episodes.csv", "tuning.csv", "summary.json", "checkpoints/best.pt", "checkpoints/0*.pt")


def read_run(folder: Path) -> dict[str, Any]:
    """In the terms of the current version."""
    if not (path := folder / "run.json").exists():
        raise ValueError(f"{folder} is not a run folder: it has no run.json")
    run = read_json(path, "rollspec-run", VERSION)
    if run["version"] == 1:  # whose envs got every list as a tuple
        env = run["config"].get("env") if isinstance(run["config"], dict) else None
        for recipe in [*(run["envs"] or ()), *(env if isinstance(env, list) else [env])]:
            if isinstance(recipe, dict):
                recipe["tuples"] = True
    return run


def run_of(checkpoint: Path) -> Path:
    if not ((folder := checkpoint.resolve().parent.parent) / "run.json").exists():
        raise ValueError(
            f"{checkpoint} is not in a run folder's checkpoints/. It needs the run.json beside that folder."
        )
    return folder


def check_unused(folder: Path) -> None:
    if (folder / "run.json").exists():
        raise ValueError(f"{folder} already holds a run. Resume it, or choose another folder.")
    for path in (path for pattern in _OUTPUTS for path in folder.glob(pattern)):
        raise ValueError(f"{path} is not from a run of rollspec's, and would be written over. Choose another folder.")
