"""What the env groups need of an env, whichever library it comes from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.vector import AutoresetMode

Info = Mapping[Any, Any]
Seeds = Sequence[int | None]


class EnvAdapter(Protocol):
    """One env, with gymnasium's `reset` and `step`. A gymnasium env is its own adapter.

    The results are not trusted: the caller checks them.
    """

    def reset(self, **keywords: Any) -> Any: ...

    def step(self, action: Any) -> Any: ...


class VectorReset(NamedTuple):
    """What a reset of some of a vector env's members gave.

    Attributes:
        rows: For each member that was reset, its row in the observations and the infos.
        num_rows: How many rows those have.
    """

    observations: Any
    infos: Info
    rows: dict[int, int]
    num_rows: int


class VectorAdapter(ABC):
    """A batched env. The defaults here assume as little of it as they can.

    Its actions, its observations and the `"final_obs"` of its infos may be arrays or tensors. All else is on the host.

    Attributes:
        env: The library's own object, from which the specs are read.
        num_envs: How many members it has.
        autoreset_mode: What it does by itself when a member's episode ends.
    """

    def __init__(self, env: Any, num_envs: int, autoreset_mode: AutoresetMode) -> None:
        self.env = env
        self.num_envs = num_envs
        self.autoreset_mode = autoreset_mode

    @abstractmethod
    def reset(self, seeds: Seeds, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        """Return the observations and infos. There is a seed, or None, for each member."""

    @abstractmethod
    def step(self, actions: Any) -> Any:
        """As a gymnasium vector env's."""

    @abstractmethod
    def attribute_holder(self, index: int) -> Any:
        """The object that has a member's attributes: the member where it can be reached, or else the whole env."""

    @abstractmethod
    def close(self) -> None: ...

    def reset_members(self, seeds: Mapping[int, int | None], options: dict[str, Any] | None) -> VectorReset:
        """Reset the members whose indices are the keys of `seeds`."""
        rows = {index: index for index in seeds}
        if len(seeds) < self.num_envs:
            mask = np.zeros(self.num_envs, bool)
            mask[list(seeds)] = True
            options = {**(options or {}), "reset_mask": mask}
        all_seeds: list[int | None] = [None] * self.num_envs
        for index, seed in seeds.items():
            all_seeds[index] = seed
        observations, infos = self.reset(all_seeds, options)
        return VectorReset(observations, infos, rows, self.num_envs)

    @property
    def takes_reset_mask(self) -> bool:
        """Whether it is known to obey `options["reset_mask"]`. One that is not may ignore it, and reset everything."""
        return self.autoreset_mode is AutoresetMode.DISABLED

    @property
    def can_reset_finished_members(self) -> bool:
        """Whether rollspec may reset a member as soon as its episode ends, in place of the env's own autoreset."""
        return self.takes_reset_mask

    @property
    def seeded_when_built(self) -> bool:
        """Whether it ignores the seed of a reset, and so has to be built again for other seeds."""
        return False

    @property
    def warning(self) -> str | None:
        """Something that the user should be told about it."""
        return None
