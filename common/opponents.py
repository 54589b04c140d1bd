"""What the rest of rollspec knows of two-player games, whose opponents may be checkpoints.

An env such as `TwoPlayer` takes part through three attributes. Episode replays, evaluation and Ray use them from here.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

OPPONENTS = "opponents"  # Set on the env: the names from which it draws each game's opponent.
OPPONENT_ACTIONS = "opponent_actions"  # Read from the env: what the opponent has played in this game.
SCRIPTED_ACTIONS = "scripted_actions"  # Set on the env: what the opponent is to play, in an episode replay.

COPIES_VARIABLE = "ROLLSPEC_COPIES"  # In a Ray actor, this environment variable names the folder of `copy_of`.


def is_checkpoint(name: str) -> bool:
    return name.endswith(".pt")


def checkpoints_in(value: Any) -> Iterator[str]:
    """Yield each string that names a checkpoint, at any depth of lists, tuples and dicts."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from checkpoints_in(item)
    elif isinstance(value, str) and is_checkpoint(value):
        yield value


def copy_of(name: str) -> Path:
    """In a Ray actor, return the path at which it keeps its copy of the caller's checkpoint of this name.

    An actor may be on a machine that cannot read the caller's files. Each copy is inside a run folder of its own.
    """
    run_folder = hashlib.sha256(name.encode()).hexdigest()
    return Path(os.environ[COPIES_VARIABLE], run_folder, "checkpoints", "copy.pt")


def find_checkpoint(name: str) -> str | None:
    """Return the path at which this process can read an opponent's checkpoint, or None if there is no such file."""
    if COPIES_VARIABLE in os.environ and copy_of(name).is_file():
        return str(copy_of(name))
    return name if Path(name).is_file() else None
