"""One ordinary env, with a note of how its current episode began."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ...common.seeds import SeedPurpose, derive_seed
from ...specs import EnvSource
from ...specs.live_envs import check_reset
from .env_generators import EnvGenerators
from .shard import BuiltEnv


class SeededEnv:
    """`SerialEnvGroup` has one for each env.

    Attributes:
        seed: The last seed that it was given.
        num_resets: Those since then.
        origin: What the current episode began from: its seed, or else the state of the env's generators.
        episode_seed: That seed, if there was one.
    """

    def __init__(self, source: EnvSource, built: BuiltEnv, seed: int) -> None:
        self.source = source
        self.env = built.env
        self.adapter = built.adapter
        self.seed = seed
        self.num_resets = 0
        self.origin: int | dict[str, Any] = seed
        self.episode_seed: int | None = seed

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Mapping[str, Any]]:
        """Begin the next episode."""
        if seed is not None:
            self.seed = seed
            self.num_resets = 0
        else:
            self.num_resets += 1
            if self.source.recipe.seed_each_episode:
                seed = derive_seed(self.seed, SeedPurpose.EPISODE, self.num_resets)
        return self._reset(seed, options)

    def reset_as_before(
        self, origin: int | dict[str, Any], num_resets: int, options: dict[str, Any] | None
    ) -> tuple[Any, Mapping[str, Any]]:
        """Begin a saved episode again."""
        self.num_resets = num_resets
        if isinstance(origin, int):
            return self._reset(origin, options)
        self.generators.set_state(origin)
        return self._reset(None, options)

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Mapping[str, Any]]:
        keywords: dict[str, Any] = {}
        if options is not None:
            keywords["options"] = options
        self.episode_seed = seed
        if seed is None:
            self.origin = self.generators.get_state()
        else:
            self.origin = seed
            keywords["seed"] = seed
        return check_reset(self.adapter.reset(**keywords))

    @cached_property
    def generators(self) -> EnvGenerators:
        # A gymnasium env that has never been reset makes its generator when this is first read.
        getattr(self.env, "np_random", None)
        return EnvGenerators(self.env)

    def find_generators(self) -> None:
        """Call this after the first reset, which is where many envs make theirs."""
        self.generators = EnvGenerators(self.env)
