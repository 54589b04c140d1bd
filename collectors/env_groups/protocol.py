"""What the caller may ask of any worker that has envs, and the types of the answers.

Two kinds of host answer: `StepHost`, which only steps envs, and `RolloutHost`, which also runs a policy.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from gymnasium.vector import AutoresetMode

from ...common.captured_tensors import TensorChanges
from ...common.keys import Key, Values
from ...specs import EnvSpecs
from ...specs.errors import EnvError
from .attributes import CommandResult, EnvCommand
from .saved_envs import SavedEnvs
from .shard import Seeding
from .space_generators import SpaceGenerators

# Each step compares with these several times, and in Python 3.11 a member of an enum is slow to look up.
SAME_STEP = AutoresetMode.SAME_STEP
NEXT_STEP = AutoresetMode.NEXT_STEP
DISABLED = AutoresetMode.DISABLED
AUTORESET_MODES = (SAME_STEP, NEXT_STEP, DISABLED)


class EnvMetadata(NamedTuple):
    """What a worker says of each env. Only a reset shows an action mask, so the specs are final after the first.

    Attributes:
        modules: Those that the env comes from.
        autoreset_modes: In which it can be stepped.
        gym_metadata: Its own `metadata`.
        space_generators: Those that its spaces had when it was built.
        warning: For the caller to give.
        has_statistics: A transform of it keeps running statistics.
        shares_nothing: It declares that it shares no state with other envs in its process.
        on_device: If the env is in the caller's process and runs on a GPU, the dict that holds its observations and
            takes its actions.
        libraries: Which of `torch` and `torchrl` its process had, once its code was imported.
    """

    specs: EnvSpecs
    modules: set[str]
    autoreset_modes: tuple[AutoresetMode, ...] = AUTORESET_MODES
    render_mode: str | None = None
    gym_metadata: Mapping[str, Any] = {}
    warning: str | None = None
    has_statistics: bool = False
    shares_nothing: bool = False
    on_device: Values | None = None
    space_generators: SpaceGenerators = {}  # noqa: RUF012 (it is never written to)
    libraries: frozenset[str] = frozenset()


class Applied(NamedTuple):
    """The results of some commands by env index. They stop at the first that raised, whose `error` is given."""

    results: dict[int, CommandResult]
    error: EnvError | None


class Restored(NamedTuple):
    """How a restore went.

    Attributes:
        lost: By env index, why an env had to begin a new episode.
        rngs_fit: Whether the saved global generators were those of the same arrangement of workers.
    """

    lost: dict[int, str]
    rngs_fit: bool


class InfoNames(NamedTuple):
    """Those of `info_keys` that no step's info has had, and the names that the infos did have."""

    missing: set[Key]
    seen: set[str]


class EnvHost(Protocol):
    """A method that changes the envs also returns a *report* of that, for the caller's `EnvMirror`.

    Each kind of host has its own kind of report. Each also has a `bind` method, whose request the mirror makes.
    """

    def start(self, seeding: Seeding, reset: bool) -> list[EnvMetadata]:
        """Build the envs, and perhaps reset them."""

    def describe(self) -> list[EnvMetadata]: ...

    def reseed(self, seeding: Seeding) -> object:
        """Begin new episodes. Return a report."""

    def check_commands(self, commands: Mapping[int, EnvCommand]) -> None:
        """Raise `AttributeError` unless each of these envs has the name that its command needs."""

    def apply_commands(self, commands: Mapping[int, EnvCommand]) -> tuple[Applied, object]: ...

    def apply_tensor_changes(self, changes_by_env: Mapping[int, TensorChanges]) -> None: ...

    def info_names(self) -> list[InfoNames]: ...

    def restore(self, saved: SavedEnvs, seeding: Seeding) -> tuple[Restored, object]:
        """Bring the envs back to where they were saved. One for which that fails begins from the seeding."""

    def close(self) -> None: ...


class UnexpectedBatchError(Exception):
    """An evaluation has built what it took for one env, and found a batched TorchRL env."""


class BatchSizeError(ValueError):
    """An env's function builds `size` envs at a time, and a worker's share is not a multiple of that."""

    def __init__(self, message: str, size: int = 1) -> None:
        super().__init__(message)
        self.size = size
