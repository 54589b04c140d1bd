"""`BatchedSimulator`: a batched env that is built once, for any number of evaluations."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Self

from ...common.arguments import whole_number
from ...common.seeds import SeedPurpose, derive_seed
from ...specs import EnvSource, EnvSpecs, SpecRegistry
from ...specs.describe import describe
from ...specs.errors import env_error
from ...specs.registry import EnvLike
from ...specs.source import environ_of
from ..parallel.env_scope import EnvScope
from .held_env import HeldEnv


class BatchedSimulator:
    """One instance of a batched env, in this process. It is built when it is first needed, and kept until `close`.

    Give it in place of the env to `evaluate`, `record_replays`, `collect_episodes` or `collect_dataset`. They play in
    rounds: all members are reset together, and each one's first episode counts, however long it takes.

    Args:
        env: A batched recipe, or whatever builds a batched TorchRL env.
        num_envs: How many members a batched recipe is built with.
        seed: Fixes the seed that a batched recipe's builder is given.
        registry: Where names are looked up.
    """

    def __init__(
        self, env: EnvLike, num_envs: int = 16, *, seed: int = 0, registry: SpecRegistry | None = None
    ) -> None:
        if registry is None:
            registry = SpecRegistry()
        self._keeper = EnvKeeper(
            registry.resolve(env), whole_number("num_envs", num_envs, 1), whole_number("seed", seed, 0)
        )

    @property
    def specs(self) -> EnvSpecs:
        """Those of one member."""
        return self._keeper.specs()

    def close(self) -> None:
        """Close the env. A later use builds it again."""
        self._keeper.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def keeper_of(simulator: BatchedSimulator) -> EnvKeeper:
    """This is a function because a member of `BatchedSimulator` would be promised to users."""
    return simulator._keeper  # noqa: SLF001


class EnvKeeper:
    """Builds a `HeldEnv` when it is first needed, and again only after an error has left it in an unknown state."""

    def __init__(self, source: EnvSource, num_envs: int, seed: int) -> None:
        self.source = source
        self._num_envs = num_envs
        self._seed = seed
        self._held: HeldEnv | None = None

    @contextlib.contextmanager
    def using(self, attrs: Mapping[str, Any]) -> Iterator[HeldEnv]:
        """In the block, the env has these attributes, its environment variables, and global generators of its own."""
        scope = EnvScope(environ_of(self.source))
        scope.use_own_rngs(derive_seed(self._seed, SeedPurpose.GLOBALS))
        with scope:
            try:
                yield self._ready(attrs)
            except BaseException:
                self.close()
                raise

    def _ready(self, attrs: Mapping[str, Any]) -> HeldEnv:
        call = "constructor"
        try:
            if self._held is None:
                self._held = HeldEnv(self.source, self._num_envs, derive_seed(self._seed, SeedPurpose.ENV))
            call = "setting its attributes"
            self._held.set_attrs(attrs)
        except Exception as error:
            raise env_error(0, self.source.label, call, error) from None
        return self._held

    def specs(self) -> EnvSpecs:
        with self.using({}) as held:
            _, infos = held.adapter.reset([held.seed] * held.num_envs)  # Only a reset shows an action mask.
            return describe(held.adapter.env, infos)

    def close(self) -> None:
        if self._held is not None:
            self._held.close()
        self._held = None
