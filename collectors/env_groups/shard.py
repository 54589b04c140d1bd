"""Which envs a worker is to build, and how they begin."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...common.arguments import whole_number
from ...common.captured_tensors import apply_tensor_changes
from ...common.global_rng import seed_global_rngs
from ...common.keys import Key, as_key
from ...common.machine import usable_cores
from ...common.seeds import SeedPurpose, derive_seed
from ...specs import EnvSource, SpecRegistry
from ...specs.errors import BadDataError, env_error
from ...specs.source import captured_by, check_id, environ_of
from ...specs.transfer import pack_source, unpack_source


@dataclass(frozen=True)
class EnvShard:
    """Some of a batch's envs. An env's index always counts from the batch's first."""

    sources: tuple[EnvSource, ...]  # one for each env
    total: int
    first: int = 0
    info_keys: tuple[Key, ...] = ()
    reset_options: Mapping[str, Any] | None = None
    counted: bool = True  # whether the user said how many envs there are
    borrowed: bool = False  # the env is the user's own object, never to be rebuilt or closed
    _packed: dict[int, bytes] = field(default_factory=dict, compare=False, repr=False)

    def __len__(self) -> int:
        return len(self.sources)

    @property
    def indices(self) -> range:
        return range(self.first, self.first + len(self))

    @property
    def environ(self) -> dict[str, str]:
        return {
            name: value
            for source in self.sources
            if source.recipe.environ
            for name, value in environ_of(source).items()
        }

    @property
    def isolated(self) -> bool:
        return any(source.recipe.isolated for source in self.sources)

    @property
    def distinct(self) -> list[EnvSource]:
        return list({id(source): source for source in self.sources}.values())

    def follow(self, changes: Mapping[int, Mapping[int, Any]]) -> None:
        """Take on the caller's changes to the tensors that each env's function has captured."""
        own = {
            id(source): (source, changes[index])
            for index, source in enumerate(self.sources, self.first)
            if index in changes
        }
        for source, changed in own.values():
            apply_tensor_changes(captured_by(source).tensors, changed)

    def rows(self, part: EnvShard) -> slice:
        return slice(part.first - self.first, part.first - self.first + len(part))

    def split(self, parts: int, unit: int = 1) -> list[EnvShard]:
        """Divide it as evenly as whole units go, the larger parts first."""
        parts = max(1, min(parts, len(self) // unit))
        size, larger = divmod(len(self) // unit, parts)
        edges = [unit * (part * size + min(part, larger)) for part in range(parts + 1)]
        return [
            replace(
                self, sources=self.sources[edges[part] : edges[part + 1]], first=self.first + edges[part], counted=True
            )
            for part in range(parts)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        for source in self.sources:
            if id(source) not in self._packed:
                self._packed[id(source)] = pack_source(source)
        packed = [(source.label, self._packed[id(source)]) for source in self.sources]
        return _unpack, (packed, self.total, self.first, self.info_keys, self.reset_options)


def _unpack(packed: Sequence[tuple[str, bytes]], total: int, first: int, *rest: Any) -> EnvShard:
    sources: dict[bytes, EnvSource] = {}
    for index, (label, data) in enumerate(packed, first):
        try:
            sources[data] = sources.get(data) or unpack_source(data)
        except Exception as error:
            raise env_error(index, label, "constructor", error) from None
    return EnvShard(tuple(sources[data] for _, data in packed), total, first, *rest)


class Seeding(NamedTuple):
    """How a share's envs begin. The epoch counts fresh starts, so that none repeats an earlier one."""

    seed: int
    epoch: int = 0
    attrs: Sequence[Mapping[str, Any]] = ()  # to set on each env first
    env_seeds: Sequence[int] | None = None  # in place of those that follow from `seed`
    own_globals: bool = True  # False where the global generators are the user's

    def seeds(self, share: EnvShard) -> Sequence[int]:
        return self.env_seeds or [derive_seed(self.seed, SeedPurpose.ENV, index, self.epoch) for index in share.indices]

    def global_seed(self, share: EnvShard) -> int:
        """For `random`, `numpy.random` and torch."""
        return derive_seed(self.seed, SeedPurpose.GLOBALS, share.first, self.epoch)

    def seed_global_rngs(self, share: EnvShard) -> None:
        if self.own_globals:
            seed_global_rngs(self.global_seed(share))


def arrange(
    env: Any,
    registry: SpecRegistry,
    num_envs: int | None,
    num_workers: int | None,
    info_keys: Iterable[str | Sequence[str]] = (),
    reset_options: Mapping[str, Any] | None = None,
) -> tuple[EnvShard, int]:
    """Check the arguments that name envs, and return all of the envs and the number of workers."""
    if not isinstance(registry, SpecRegistry):
        raise TypeError(f"registry must be a SpecRegistry(folder), not {registry!r}")
    if not isinstance(reset_options, Mapping | None):
        raise TypeError(f"reset_options is a dict such as {{'level': 3}}, not {reset_options!r}")
    listed = is_list(env)
    items = list(env) if listed else [env]
    resolved = {key: registry.resolve(item) for key, item in {id(item): item for item in items}.items()}
    if not (sources := [resolved[id(item)] for item in items]):
        raise ValueError("the list of envs is empty")
    workers = usable_cores() if num_workers is None else whole_number("num_workers", num_workers, 0)
    counted = listed or num_envs is not None
    if num_envs is None:
        num_envs = len(sources) if listed else max(workers, 1)
    num_envs = whole_number("num_envs", num_envs, 1)
    if listed and num_envs != len(sources):
        raise ValueError(f"num_envs is {num_envs}, but the list holds {len(sources)} envs, one for each")
    _check_together(sources)
    keys = tuple(map(as_key, [info_keys] if isinstance(info_keys, str) else info_keys))
    options = dict(reset_options) if reset_options else None
    share = EnvShard(tuple(sources if listed else sources * num_envs), num_envs, 0, keys, options, counted)
    if share.isolated and num_workers == 0:
        raise ValueError("isolated=True gives each env a process, so num_workers cannot be 0")
    return share, num_envs if share.isolated else min(workers, num_envs)


def is_list(env: Any) -> bool:
    return isinstance(env, Sequence) and not isinstance(env, str)


def _check_together(sources: Sequence[EnvSource]) -> None:
    environ: dict[str, Any] = {}
    for index, source in enumerate(sources):
        if (source.recipe.batched and source != sources[0]) or sources[0].recipe.batched != source.recipe.batched:
            raise ValueError("a batched recipe builds all of a worker's envs, so it cannot be listed with others")
        for name, value in source.recipe.environ.items():
            if environ.setdefault(name, value) != value:
                raise ValueError(f"the recipes set {name} to both {environ[name]!r} and {value!r}")
        try:
            check_id(source)
        except BadDataError as error:
            raise env_error(index, source.label, "constructor", error) from None
