"""A run's `run.json`: its keys, and finding and reading it. Commands do that before they import torch."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from .files import read_json
from .migrations.run_description import upgrade_run_description
from .origins import FactoryDescription

FORMAT = "rollspec-run"
VERSION = 3
# What a new run would write over, in a folder that has no run.json.
_OUTPUTS = ("metrics.csv", "episodes.csv", "tuning.csv", "summary.json", "checkpoints/best.pt", "checkpoints/0*.pt")


class Stage(TypedDict):
    """How a run was trained up to some frame count."""

    frames: int
    description: dict[str, Any]  # Its `run.json` of that time, without the specs.


class RunDescription(TypedDict):
    """The keys of `run.json`. A file from an earlier release may lack some of them."""

    envs: list[dict[str, Any]] | None  # Recipes. None if a function builds any env.
    specs: dict[str, Any]
    policy: FactoryDescription | None
    policy_specs: NotRequired[dict[str, Any]]  # Those that the policy was built from, if they are not `specs`.
    algorithm: FactoryDescription | None
    init_from: str | None
    total_frames: int
    batch: list[int]  # Its shape.
    seed: int
    reset_options: dict[str, Any] | None
    evaluation: dict[str, Any]
    config: Mapping[str, Any] | None
    sketches: NotRequired[dict[str, Any]]  # The settings that the other keys leave out, under a config's names.
    earlier_stages: NotRequired[list[Stage]]  # `RunLog` adds one when the run is resumed with other settings.
    loggers: NotRequired[dict[str, Any]]  # `RunLog` adds their state, once they are open.


def is_run(folder: Path) -> bool:
    return (folder / "run.json").exists()


def check_is_run(folder: Path) -> None:
    if not is_run(folder):
        raise ValueError(f"{folder} is not a run folder: it has no run.json")


def read_run(folder: Path) -> RunDescription:
    """Return the folder's `run.json`, in the terms of the current version."""
    check_is_run(folder)
    stored = read_json(folder / "run.json", FORMAT, VERSION)
    return cast(RunDescription, upgrade_run_description(stored))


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
        raise ValueError(f"{folder} already holds a run. To go on with it, set resume. Or choose another folder.")
    for pattern in _OUTPUTS:
        path = next(folder.glob(pattern), None)
        if path is not None:
            raise ValueError(
                f"{path} is not from a run of rollspec's, and would be written over. Choose another folder."
            )
