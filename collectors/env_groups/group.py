"""What a `StepHost` needs of its envs, whether they are many ordinary ones or one vector env."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from gymnasium.vector import AutoresetMode

from ..batches.layout import Arrays, Layout
from .protocol import EnvMetadata
from .saved_envs import SavedEnv

AttrsByEnv = Sequence[Mapping[str, Any]]


class EnvGroup(Protocol):
    """A shard's live envs. Each is known by its row, and the group notes in the heartbeat which it is calling.

    Only a reset shows the final specs, and the arrays follow from those. So the order is `build`, `reset`, `describe`
    and `bind`, and then any number of the others.
    """

    def build(self, seeds: Sequence[int], attrs: AttrsByEnv) -> None:
        """Build the envs, in place of any earlier ones, and set their attributes."""

    def reset(self, seeds: Mapping[int, int | None], options: Mapping[str, Any] | None = None) -> None:
        """Reset the envs whose rows are the keys of `seeds`. Before `bind`, their observations are kept for it."""

    def describe(self) -> list[EnvMetadata]: ...

    def bind(self, layout: Layout, arrays: Arrays) -> None:
        """Take the arrays to write to, and write the first observations."""

    def step(self, mode: AutoresetMode, actions: Arrays) -> None: ...

    def reseed(self, seeds: Sequence[int], attrs: AttrsByEnv) -> None:
        """Begin new episodes in all envs."""

    def attribute_holders(self, rows: Sequence[int]) -> list[Any]:
        """The objects that have these envs' attributes. One object may stand for several envs."""

    def generator_states(self) -> list[Any]:
        """The state of each env's own random generators, or None where they cannot be reached."""

    def restore(self, saved: list[SavedEnv], seeds: Sequence[int], attrs: AttrsByEnv) -> dict[int, str]:
        """Bring the envs back. Return the reason, by row, for each that had to begin a new episode from its seed."""

    def close(self) -> None: ...


def close_all(envs: Iterable[Any]) -> None:
    for env in envs:
        # The others still need closing.
        with contextlib.suppress(Exception):
            env.close()
