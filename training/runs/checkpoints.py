"""A run's checkpoint files. Whenever a process is killed, what it leaves can be resumed from."""

from __future__ import annotations

import pickle
import warnings
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ...common.files import atomic_write, check_format
from ..algorithms.off_policy import state_for_best_checkpoint
from .tables import reading

VERSION = 1


class DamagedError(ValueError):
    """A file is cut short or corrupt."""


class Checkpoints:
    """A numbered one is written first, then `best.pt` from it, and only then are older ones removed."""

    def __init__(self, run: Path) -> None:
        self._run, self._best = run, run / "checkpoints" / "best.pt"
        self._damaged: list[Path] = []

    def numbered(self) -> list[Path]:
        """Oldest first."""
        return sorted(path for path in self._run.glob("checkpoints/*.pt") if path.stem.isdecimal())

    def _path(self, frames: int) -> Path:
        return self._best.with_stem(f"{frames:012d}")

    def find(self, checkpoint: str | int) -> Path:
        numbered = self.numbered()
        if checkpoint == "best" and self._best.exists():
            return self._best
        if checkpoint in ("best", "latest") and numbered:
            return numbered[-1]
        for path in numbered:
            if str(checkpoint) in (str(int(path.stem)), path.stem, path.name):
                return path
        if not numbered:
            raise ValueError(f"{self._run} has no checkpoint yet")
        choices = ", ".join(["best", "latest", *(str(int(path.stem)) for path in numbered)])
        raise ValueError(f"{self._run} has no checkpoint {checkpoint!r}. It has: {choices}.")

    def resume_point(self) -> dict[str, Any]:
        """The state of the last whole checkpoint; empty if the run has none. Changes no file."""
        errors: list[DamagedError] = []
        for path in [*self.numbered()[::-1], *[self._best] * self._best.exists()]:
            try:
                state = read_checkpoint(path, mapped=False)
            except DamagedError as error:
                errors.append(error)
                self._damaged.append(path)
                continue
            if errors:
                warnings.warn(
                    f"{errors[0]}. The run goes on from {path.name}, at {state['frames']:,} frames.", stacklevel=1
                )
            elif path == self._best:
                self._check_nothing_follows(state)
            return state
        if errors:
            raise DamagedError(f"{errors[0]}, and the run has no whole checkpoint to go on from")
        return {}

    def _check_nothing_follows(self, best: Mapping[str, Any]) -> None:
        if (metrics := self._run / "metrics.csv").exists():
            with reading(metrics) as rows:
                if sum(1 for _ in rows) - 1 > best["rows"]["metrics"]:
                    raise ValueError(
                        f"{self._run} has only best.pt left, from {best['frames']:,} frames. To go on from there, and "
                        f"drop the later rows of the CSV files, copy it to {self._path(best['frames'])}."
                    )

    def repair(self, state: Mapping[str, Any], keep: int) -> None:
        """Finish what a process left undone after it wrote this state."""
        for leftover in self._run.rglob(".*.partial"):
            leftover.unlink()
        for path in self._damaged:
            path.replace(path.with_suffix(".damaged"))
        self._damaged = []
        if state and not self._path(state["frames"]).exists():
            write_checkpoint(self._path(state["frames"]), state)
        if state:
            self.settle_best(state)
            self._prune(keep)

    def save(self, state: Mapping[str, Any], keep: int) -> Path:
        write_checkpoint(path := self._path(state["frames"]), state)
        if state["best"]["superseded"]:
            self.settle_best(state)
        elif state["best"]["frames"] == state["frames"]:
            write_checkpoint(self._best, _without_buffer(state))
        self._prune(keep)
        return path

    def _prune(self, keep: int) -> None:
        for old in self.numbered()[:-keep]:
            old.unlink()

    def settle_best(self, state: Mapping[str, Any]) -> None:
        """Make `best.pt` the checkpoint that this state names as its best, if that is still at hand."""
        wanted, found = state["best"]["frames"], _whole(self._best)
        if found is not None and found["best"]["yardstick"] != state["best"]["yardstick"]:
            found = None  # which releases the file
            self._best.replace(self._best.with_stem("previous-best"))
        if wanted is None or (found is not None and found["frames"] >= wanted):
            return
        if (source := _whole(self._path(wanted))) is not None:
            found = None
            write_checkpoint(self._best, _without_buffer(source))
        elif found is None:
            warnings.warn(f"the best checkpoint, at {wanted:,} frames, is lost. Another takes its place.", stacklevel=1)


def _whole(path: Path) -> dict[str, Any] | None:
    try:
        return read_checkpoint(path) if path.exists() else None
    except DamagedError as error:
        warnings.warn(f"{error}. It has been set aside.", stacklevel=1)
        path.replace(path.with_suffix(".damaged"))
        return None


def _without_buffer(state: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**state, "algorithm": state_for_best_checkpoint(state["algorithm"])}


def write_checkpoint(path: Path, state: Mapping[str, Any]) -> None:
    checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with atomic_write(path) as file:
            torch.save({"format": "rollspec-checkpoint", "version": VERSION, **state}, file)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as the latter
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise OSError(f"cannot write {path}: {cause}. The earlier checkpoints are intact.") from None
    finally:
        torch.serialization.set_crc32_options(checksums)


def read_checkpoint(path: Path, mapped: bool = True) -> dict[str, Any]:
    """With `mapped`, a replay buffer is not loaded, but the file stays open while any of the state is held."""
    with path.open("rb") as file:
        try:
            if (entry := zipfile.ZipFile(file).testzip()) is not None:  # torch does not look at the checksums
                raise zipfile.BadZipFile(f"{entry} fails its checksum")
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        except pickle.UnpicklingError:
            raise ValueError(f"{path} holds more than plain data and tensors, so it was not loaded") from None
        except (RuntimeError, EOFError, OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise DamagedError(f"{path} is damaged, or is not a checkpoint: {str(error).split('. ')[0]}") from None
    return check_format(state, str(path), "rollspec-checkpoint", VERSION)
