"""Which envs a worker is to build, and the seeds that they begin from."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...common.captured_tensors import TensorChanges, apply_tensor_changes
from ...common.global_rng import seed_global_rngs
from ...common.keys import Key
from ...common.seeds import SeedPurpose, derive_seed
from ...specs import EnvSource
from ...specs.errors import env_error
from ...specs.source import captured_by, environ_of
from ...specs.transfer import pack_source, unpack_source
from ..adapters.interfaces import EnvAdapter


class BuiltEnv(NamedTuple):
    """An env, which has the attributes and the specs, and what to call `reset` and `step` on."""

    env: Any
    adapter: EnvAdapter


EnvBuilder = Callable[[EnvSource, int], BuiltEnv]  # From a source and the env's first seed.


@dataclasses.dataclass(frozen=True)
class EnvShard:
    """A consecutive run of a batch's envs, which may be all of them.

    An env's *index* always counts from the batch's first env. Its *row* counts from the shard's first.

    Attributes:
        sources: What builds each env.
        total_envs: In the whole batch.
        start_index: Of the shard's first env.
        info_keys: The entries of info to record.
        reset_options: Given to every reset.
        build_env: Builds each env from its source and first seed, in place of the usual way. Evaluations set it.
        size_is_default: The user has not said how many envs there are to be, so the number may still change.
        borrowed: The env is the user's own object, and must never be rebuilt or closed.
        stays_on_device: If the env's tensors are on a GPU, the policy takes them there, and the arrays get no copy.
    """

    sources: tuple[EnvSource, ...]
    total_envs: int
    start_index: int = 0
    info_keys: tuple[Key, ...] = ()
    reset_options: Mapping[str, Any] | None = None
    build_env: EnvBuilder | None = None
    size_is_default: bool = False
    borrowed: bool = False
    stays_on_device: bool = False
    # A source is slow to pickle, so that is done once, for all shards that are split from this one.
    _pickles: dict[int, bytes] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def __len__(self) -> int:
        return len(self.sources)

    @property
    def indices(self) -> range:
        return range(self.start_index, self.start_index + len(self))

    @property
    def distinct_sources(self) -> list[EnvSource]:
        return list({id(source): source for source in self.sources}.values())

    @property
    def environ(self) -> dict[str, str]:
        """The environment variables that the recipes set."""
        variables: dict[str, str] = {}
        for source in self.distinct_sources:
            variables |= environ_of(source)
        return variables

    @property
    def isolated(self) -> bool:
        return any(source.recipe.isolated for source in self.sources)

    def rows_of(self, part: EnvShard) -> slice:
        """Where a part of this shard lies in it."""
        start = part.start_index - self.start_index
        return slice(start, start + len(part.sources))

    def part(self, start: int, stop: int) -> EnvShard:
        """The shard of these rows."""
        sources = self.sources[start:stop]
        return dataclasses.replace(self, sources=sources, start_index=self.start_index + start, size_is_default=False)

    def split(self, num_parts: int, unit: int = 1) -> list[EnvShard]:
        """Divide it as evenly as whole multiples of `unit` go, with the larger parts first."""
        num_units = len(self) // unit
        num_parts = max(1, min(num_parts, num_units))
        units_each, num_larger = divmod(num_units, num_parts)
        parts = []
        start = 0
        for number in range(num_parts):
            units = units_each + 1 if number < num_larger else units_each
            parts.append(self.part(start, start + units * unit))
            start += units * unit
        return parts

    def options_for_reset(self, given: Mapping[str, Any] | None) -> dict[str, Any] | None:
        """`reset_options`, with the given ones on top. It is a copy, since some envs change their options."""
        if given is None and self.reset_options is None:
            return None
        return copy.deepcopy({**(self.reset_options or {}), **(given or {})})

    def apply_tensor_changes(self, changes_by_env: Mapping[int, TensorChanges]) -> None:
        """In a worker, take on the caller's changes to the tensors that each env's function has captured."""
        updated = set()
        for index, source in zip(self.indices, self.sources, strict=True):
            if index in changes_by_env and id(source) not in updated:
                apply_tensor_changes(captured_by(source).tensors, changes_by_env[index])
                updated.add(id(source))

    def forget_pickles(self) -> None:
        """From now on, a worker gets the sources as they are now."""
        self._pickles.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        for source in self.distinct_sources:
            if id(source) not in self._pickles:
                self._pickles[id(source)] = pack_source(source)
        packed = [(source.label, self._pickles[id(source)]) for source in self.sources]
        names = [field.name for field in dataclasses.fields(self) if field.name not in ("sources", "_pickles")]
        return _unpickle_shard, (packed, {name: getattr(self, name) for name in names})


def _unpickle_shard(packed: Sequence[tuple[str, bytes]], fields: dict[str, Any]) -> EnvShard:
    sources: dict[bytes, EnvSource] = {}
    for index, (label, data) in enumerate(packed, fields["start_index"]):
        if data in sources:
            continue
        try:
            sources[data] = unpack_source(data)
        except Exception as error:
            raise env_error(index, label, "constructor", error) from None
    return EnvShard(tuple(sources[data] for _, data in packed), **fields)


class Seeding(NamedTuple):
    """How a shard's envs begin.

    Attributes:
        seed: The collector's. Each env's own follows from it, from the env's index, and from `seed_epoch`.
        seed_epoch: Rises at each restart, reseeding or failed restore, so that no fresh start repeats an earlier one.
        attrs: For each env, the attributes to set before its first reset.
        fixed_env_seeds: A seed for each env, in place of those that would follow from `seed`.
        seeds_global_rngs: False where the global generators are the user's own, and must be left alone.
        global_stream: Not 0 where a worker's global generators would repeat those of the policy or of a dead worker.
    """

    seed: int
    seed_epoch: int = 0
    attrs: Sequence[Mapping[str, Any]] = ()
    fixed_env_seeds: Sequence[int] | None = None
    seeds_global_rngs: bool = True
    global_stream: int = 0

    def env_seeds(self, shard: EnvShard) -> Sequence[int]:
        if self.fixed_env_seeds is not None:
            return self.fixed_env_seeds
        return [derive_seed(self.seed, SeedPurpose.ENV, index, self.seed_epoch) for index in shard.indices]

    def global_seed(self, shard: EnvShard) -> int:
        """For `random`, `numpy.random` and torch, in the process that has this shard."""
        return derive_seed(self.seed, SeedPurpose.GLOBALS, shard.start_index, self.seed_epoch)

    def seed_global_rngs(self, shard: EnvShard) -> None:
        if not self.seeds_global_rngs:
            return
        seed = self.global_seed(shard)
        if self.global_stream:
            seed = derive_seed(seed, SeedPurpose.GLOBALS, self.global_stream)
        seed_global_rngs(seed)
