"""The run folder: what describes a run, its checkpoints, and loading its policy."""

from __future__ import annotations

import functools
import os
import pickle
import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..collectors import PolicyRunner
from ..common.files import atomic_write, check_format, read_json, write_json
from ..common.weights import load_weights
from ..specs import EnvRecipe, EnvSpecs

VERSION = 1
Folder = str | os.PathLike[str]


class RunFolder:
    def __init__(self, path: Folder) -> None:
        self.path = Path(path)
        self._description = self.path / "run.json"
        self._best = self.path / "checkpoints" / "best.pt"

    @property
    def started(self) -> bool:
        return self._description.exists()

    def describe(self, description: dict[str, Any]) -> None:
        write_json(self._description, "rollspec-run", VERSION, description)

    def description(self) -> dict[str, Any]:
        if not self.started:
            raise ValueError(f"{self.path} is not a run folder: it has no run.json")
        return read_json(self._description, "rollspec-run", VERSION)

    def summarize(self, summary: dict[str, Any]) -> None:
        write_json(self.path / "summary.json", "rollspec-summary", VERSION, summary)

    def checkpoints(self) -> list[Path]:
        """The numbered ones, oldest first."""
        return sorted(path for path in self.path.glob("checkpoints/*.pt") if path.stem.isdecimal())

    def resume_point(self) -> dict[str, Any]:
        """The latest checkpoint's state; empty if the run has none."""
        if numbered := self.checkpoints():
            return read_checkpoint(numbered[-1])
        if not self._best.exists():
            return {}
        state, metrics = read_checkpoint(self._best), self.path / "metrics.csv"
        if metrics.exists() and len(metrics.read_bytes().splitlines()) - 1 > state["rows"]["metrics"]:
            raise ValueError(
                f"{self.path} has only best.pt left, from {state['frames']:,} frames. To go on from there, and drop "
                f"the later rows of the CSV files, copy it to {self._best.with_stem(format(state['frames'], '012d'))}."
            )
        return state

    def retire_best(self) -> None:
        if self._best.exists():
            self._best.replace(self._best.with_stem("previous-best"))

    def save(self, frames: int, state: dict[str, Any], best: bool, keep: int) -> Path:
        """Earlier checkpoints are touched only once this one is whole on disk."""
        folder = self.path / "checkpoints"
        for leftover in folder.glob(".*.partial"):  # of a process that was killed
            leftover.unlink()
        if best:  # first: a run that is killed between the two resumes from earlier, and writes it again
            self.write(self._best, frames, state)
        self.write(path := folder / f"{frames:012d}.pt", frames, state)
        for old in self.checkpoints()[:-keep]:
            old.unlink()
        return path

    def write(self, path: Path, frames: int, state: dict[str, Any]) -> None:
        try:
            with atomic_write(path) as file:
                torch.save({"format": "rollspec-checkpoint", "version": VERSION, "frames": frames, **state}, file)
        except (OSError, RuntimeError) as error:  # torch reports a failed write as the latter
            cause = error if isinstance(error, OSError) else error.__context__ or error
            raise OSError(f"cannot write {path}: {cause}. The earlier checkpoints are intact.") from None

    def find(self, checkpoint: str | int) -> Path:
        numbered = self.checkpoints()
        if checkpoint == "best" and self._best.exists():
            return self._best
        if checkpoint in ("best", "latest") and numbered:
            return numbered[-1]
        for path in numbered:
            if str(checkpoint) in (str(int(path.stem)), path.stem, path.name):
                return path
        if not numbered:
            raise ValueError(f"{self.path} has no checkpoint yet")
        choices = ", ".join(["best", "latest", *(str(int(path.stem)) for path in numbered)])
        raise ValueError(f"{self.path} has no checkpoint {checkpoint!r}. It has: {choices}.")


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        # Mapped, so that reading a policy does not read the replay buffer.
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise ValueError(f"{path} holds more than plain data and tensors, so it was not loaded") from None
    except (RuntimeError, EOFError, OSError) as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint: {str(error).split('.')[0]}") from None
    return check_format(state, str(path), "rollspec-checkpoint", VERSION)


def locate(run: Folder, checkpoint: str | int) -> tuple[RunFolder, Path]:
    """`run` is a run folder, or one of its checkpoints."""
    if Path(run).is_file():
        return RunFolder(Path(run).resolve().parent.parent), Path(run)
    (folder := RunFolder(run)).description()
    return folder, folder.find(checkpoint)


def describe_factory(factory: Callable[..., Any] | None) -> dict[str, Any] | None:
    """A factory as plain data, if it is an importable function, or a partial of one with plain keywords."""
    if factory is None or getattr(factory, "args", None):
        return None
    try:
        recipe = EnvRecipe(getattr(factory, "func", factory), kwargs=getattr(factory, "keywords", {}))
    except TypeError:
        return None
    return {key: recipe.to_dict()[key] for key in ("id", "kwargs")}


def load_policy(
    run: Folder, checkpoint: str | int = "best", *, factory: Callable[[EnvSpecs], Any] | None = None
) -> Any:
    """Build a run's policy from its stored specs, with no env, and load a checkpoint's weights.

    This imports and calls the factory that the run names, so load only runs that you trust, or pass `factory`.

    Args:
        run: A run folder, or the path of one of its checkpoints.
        checkpoint: `"best"`, `"latest"`, or a frame count.
        factory: In place of the stored one. Needed if that was a closure, or if there was none.

    Raises:
        ValueError: There is no such run or checkpoint, or it does not fit the factory's policy.
    """
    folder, path = locate(run, checkpoint)
    return policy_from(folder.description(), read_checkpoint(path), factory)


def policy_from(
    description: Mapping[str, Any], state: Mapping[str, Any], factory: Callable[[EnvSpecs], Any] | None = None
) -> Any:
    if factory is None:
        if (stored := description["policy"]) is None:
            raise ValueError("this run's policy did not come from an importable factory. Pass factory= to build it.")
        try:
            factory = functools.partial(pkgutil.resolve_name(stored["id"]), **stored["kwargs"])
        except (ImportError, AttributeError) as error:
            raise ValueError(f"cannot import this run's policy factory {stored['id']}: {error}") from None
    specs = EnvSpecs.from_dict(description["specs"])
    with torch.random.fork_rng(devices=[]):  # the first weights are about to be replaced
        PolicyRunner(policy := factory(specs), specs)  # which gives lazy layers their shapes
    load_weights(policy, state["policy"])
    return policy
