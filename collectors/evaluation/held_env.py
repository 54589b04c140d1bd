"""One instance of a batched env in this process, which plays one round of episodes after another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ...common.transform_statistics import STATISTICS
from ...specs import EnvSource
from ...specs.errors import BadDataError
from ...specs.live_envs import is_torchrl
from ..adapters.interfaces import VectorAdapter
from ..adapters.selection import adapt_torchrl_envs, build_vector_env
from ..env_groups.attributes import owner_of, set_attrs
from ..env_groups.group import close_all


class HeldEnv:
    """The constructor builds the env.

    Args:
        source: A batched recipe, or whatever builds a TorchRL env.
        num_envs: For a batched recipe. Any other env has the size that it is built with.
        seed: For a batched recipe's builder.
    """

    def __init__(self, source: EnvSource, num_envs: int, seed: int) -> None:
        self.source = source
        self.seed = seed
        self._unused_seeds: list[int] | None = list(range(seed, seed + num_envs))  # Until its first reset.
        self.adapter = _build(source, self._unused_seeds)
        self._attrs: Mapping[str, Any] = {}
        self._original_attrs: dict[str, Any] = {}

    @property
    def num_envs(self) -> int:
        return self.adapter.num_envs

    def prepare_for(self, seeds: Sequence[int]) -> VectorAdapter:
        """Return the env, ready for a reset with these seeds. One that would ignore them there is built again."""
        if self.adapter.seeded_when_built and list(seeds) != self._unused_seeds:
            self.close()
            self.adapter = _build(self.source, seeds)
            self.set_attrs(self._attrs)
        self._unused_seeds = None
        return self.adapter

    def set_attrs(self, attrs: Mapping[str, Any]) -> None:
        """Set these where a collector would. Any that an earlier call set and this one lacks goes back to its value."""
        all_holders = map(self.adapter.attribute_holder, range(self.num_envs))
        holders = list({id(holder): holder for holder in all_holders}.values())
        for name in attrs.keys() - self._original_attrs.keys() - {STATISTICS}:
            owner = owner_of(holders[0], name)
            if owner is not None:
                self._original_attrs[name] = getattr(owner, name)
        for holder in holders:
            set_attrs(holder, {**self._original_attrs, **attrs})
        self._attrs = attrs

    def close(self) -> None:
        close_all([self.adapter])


def _build(source: EnvSource, seeds: Sequence[int]) -> VectorAdapter:
    if not source.recipe.batched:
        env = source.build()
        if not is_torchrl(env):
            close_all([env])
            raise BadDataError("it is neither a TorchRL env, nor a recipe with batched=True")
        return adapt_torchrl_envs([env])
    adapter = build_vector_env(source, seeds)
    if adapter.num_envs != len(seeds):
        close_all([adapter])
        raise BadDataError(f"it was asked for num_envs={len(seeds)}, but has {adapter.num_envs}")
    return adapter
