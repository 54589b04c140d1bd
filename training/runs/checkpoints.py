"""One checkpoint file: what it holds, and how it is written and read. `CheckpointFolder` decides which files exist."""

from __future__ import annotations

import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO, NotRequired, TypedDict, cast

import torch
from torch import Tensor

from ...common.files import check_format, write_tensors
from ...common.migrations.checkpoint import upgrade_checkpoint

_FORMAT = "rollspec-checkpoint"
_VERSION = 1


class SavedEpisodes(TypedDict):
    """Each env's latest training episodes, as the numbers that `TrainingEpisodes` keeps of them."""

    keys: list[str]  # Those of the final info that are among the numbers.
    envs: list[list[list[float]]]


class BestScore(TypedDict):
    """Which checkpoint has had the best evaluation so far."""

    score: float | None
    frames: int | None
    yardstick: str  # The evaluation's settings, as text. Scores under other settings cannot be compared with this.
    superseded: bool  # Whether those settings have just changed, so that `best.pt` is to be set aside.
    training_episodes: NotRequired[SavedEpisodes]  # Only in a run that is judged by those.


class LogState(TypedDict):
    """The part of a checkpoint that is the `RunLog`'s."""

    seconds: float
    trackers: dict[str, Any]
    rows: dict[str, int]  # For each CSV file, how many rows were ever appended.
    tables: dict[str, tuple[int, int | None]]  # For each CSV file, its `TableContents`.
    loggers: dict[str, Any]


class PolicyCheckpoint(TypedDict):
    """The part of a checkpoint that a policy is loaded from. It is all that self-play writes for an opponent."""

    frames: int
    policy: dict[str, Tensor]


class RankState(TypedDict):
    """The part of a checkpoint of which each rank has its own."""

    collector: dict[str, Any]  # The collector's `state_dict`, without the policy.
    algorithm: Any
    callbacks: dict[str, Any]  # The states of the user's callbacks.
    streams: dict[str, Any]  # The global random generators, which the algorithm draws from.


class Checkpoint(PolicyCheckpoint, LogState, RankState):
    """The contents of a run's checkpoint: all that it needs to go on exactly. `Trainer` puts it together."""

    env_attrs: dict[str, Any]  # What has been set on the first env, for evaluating without a collector.
    best: BestScore
    tuning: dict[str, Any]
    other_ranks: NotRequired[list[RankState]]  # From rank 1 on. The first release did not store it.


class DamagedError(ValueError):
    """A file is cut short or corrupt."""


def write_checkpoint(path: Path, checkpoint: PolicyCheckpoint) -> None:
    """Write the whole file or none of it. Raises `OSError`."""
    had_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        write_tensors(path, _FORMAT, _VERSION, dict(checkpoint))
    except (OSError, RuntimeError) as error:
        cause: BaseException = error
        if isinstance(error, RuntimeError) and error.__context__ is not None:
            cause = error.__context__  # When a write fails, torch raises an error of its own that does not say why.
        raise OSError(f"cannot write {path}: {cause}. The earlier checkpoints are intact.") from None
    finally:
        torch.serialization.set_crc32_options(had_checksums)


def read_checkpoint(path: Path, mapped: bool = True) -> Checkpoint:
    """Read a checkpoint onto the CPU, without running any code that it names. Its secrets stay concealed.

    With `mapped`, tensors are read only when they are used, so a replay buffer takes no memory. The file then stays
    open for as long as any of them is held.

    Raises:
        DamagedError: The file is cut short or corrupt.
        ValueError: It holds pickled objects, or is from a newer release.
    """
    with path.open("rb") as file:
        try:
            _verify_checksums(file)
            loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        except pickle.UnpicklingError:
            raise ValueError(f"{path} holds more than plain data and tensors, so it was not loaded") from None
        except (RuntimeError, EOFError, OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            first_sentence = str(error).split(". ")[0]
            raise DamagedError(f"{path} is damaged, or is not a checkpoint: {first_sentence}") from None
    checkpoint = check_format(loaded, str(path), _FORMAT, _VERSION)
    return cast(Checkpoint, upgrade_checkpoint(checkpoint))


def _verify_checksums(file: BinaryIO) -> None:
    """Torch writes a checksum for each entry of its zip file, but does not look at them when it loads."""
    damaged_entry = zipfile.ZipFile(file).testzip()
    if damaged_entry is not None:
        raise zipfile.BadZipFile(f"{damaged_entry} fails its checksum")
