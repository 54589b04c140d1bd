"""Sends an actor any checkpoint that its envs are told of, since its node may not share the caller's disk.

Self-play does that: it sets an env's opponents to the paths of checkpoints.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ...common.opponents import COPIES_VARIABLE, checkpoints_in, copy_of


class CheckpointFiles(NamedTuple):
    """A checkpoint's path in the caller, its contents, and those of its run's `run.json`."""

    name: str
    checkpoint: bytes
    run_description: bytes


class CheckpointSender:
    """The caller's side, for one actor. It sends each version of a checkpoint once."""

    def __init__(self, send: Callable[[CheckpointFiles], Any]) -> None:
        self._send = send
        self._sent: set[tuple[str, float]] = set()

    def send_those_in(self, value: Any) -> None:
        for name in checkpoints_in(value):
            if not os.path.isfile(name):
                continue
            version = (name, os.path.getmtime(name))
            run_description = Path(name).resolve().parent.parent / "run.json"
            if version not in self._sent and run_description.is_file():
                self._sent.add(version)
                self._send(CheckpointFiles(name, Path(name).read_bytes(), run_description.read_bytes()))


class CheckpointCopies:
    """The actor's side. Its envs find each copy through `copy_of`."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="rollspec-")
        os.environ[COPIES_VARIABLE] = self._folder.name

    def add(self, files: CheckpointFiles) -> None:
        path = copy_of(files.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files.checkpoint)
        (path.parent.parent / "run.json").write_bytes(files.run_description)

    def remove_all(self) -> None:
        self._folder.cleanup()
