"""Checks the arguments that say which envs to run, and turns them into one `EnvShard`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ...common.arguments import whole_number
from ...common.copied_generators import warn_of_copied_generators
from ...common.keys import as_key
from ...common.machine import usable_cores
from ...specs import EnvSource, SpecRegistry
from ...specs.errors import BadDataError, env_error
from ...specs.source import check_id
from ..env_groups.shard import EnvShard


class ResolvedEnvs(NamedTuple):
    all_envs: EnvShard
    num_workers: int


def resolve_envs(
    env: Any,
    registry: SpecRegistry,
    num_envs: int | None,
    num_workers: int | None,
    info_keys: Iterable[str | Sequence[str]] = (),
    reset_options: Mapping[str, Any] | None = None,
) -> ResolvedEnvs:
    """The arguments are those of `MultiSyncCollector`. No env is built."""
    if not isinstance(registry, SpecRegistry):
        raise TypeError(f"registry must be a SpecRegistry(folder), not {registry!r}")
    if not isinstance(reset_options, Mapping | None):
        raise TypeError(f"reset_options is a dict such as {{'level': 3}}, not {reset_options!r}")
    if isinstance(info_keys, str):
        info_keys = [info_keys]
    wanted_workers = usable_cores() if num_workers is None else whole_number("num_workers", num_workers, 0)

    if is_env_list(env):
        sources = _resolve_list(env, registry, num_envs)
    else:
        count = max(wanted_workers, 1) if num_envs is None else whole_number("num_envs", num_envs, 1)
        sources = [registry.resolve(env)] * count
    _check_sources(sources)

    all_envs = EnvShard(
        tuple(sources),
        total_envs=len(sources),
        info_keys=tuple(map(as_key, info_keys)),
        reset_options=dict(reset_options) if reset_options else None,
        size_is_default=num_envs is None and not is_env_list(env),
    )
    if wanted_workers > 1 or all_envs.isolated:
        warn_of_copied_generators([source.factory for source in sources])
    if not all_envs.isolated:
        return ResolvedEnvs(all_envs, min(wanted_workers, len(all_envs)))
    if num_workers == 0:
        raise ValueError("isolated=True gives each env a process, so num_workers cannot be 0")
    return ResolvedEnvs(all_envs, len(all_envs))


def is_env_list(env: Any) -> bool:
    return isinstance(env, Sequence) and not isinstance(env, str)


def _resolve_list(envs: Sequence[Any], registry: SpecRegistry, num_envs: int | None) -> list[EnvSource]:
    """An object that is listed several times gets one source, so that it is pickled once."""
    envs = list(envs)
    if not envs:
        raise ValueError("the list of envs is empty")
    if num_envs is not None and whole_number("num_envs", num_envs, 1) != len(envs):
        raise ValueError(f"num_envs is {num_envs}, but the list holds {len(envs)} envs, one for each")
    distinct = {id(env): env for env in envs}
    sources = {key: registry.resolve(env) for key, env in distinct.items()}
    return [sources[id(env)] for env in envs]


def _check_sources(sources: Sequence[EnvSource]) -> None:
    environ: dict[str, Any] = {}
    checked = set()
    for index, source in enumerate(sources):
        if id(source) in checked:
            continue
        checked.add(id(source))
        if (source.recipe.batched or sources[0].recipe.batched) and source != sources[0]:
            raise ValueError("a batched recipe builds all of a worker's envs, so it cannot be listed with others")
        for name, value in source.recipe.environ.items():
            if environ.setdefault(name, value) != value:
                raise ValueError(f"the recipes set {name} to both {environ[name]!r} and {value!r}")
        try:
            check_id(source)
        except BadDataError as error:
            raise env_error(index, source.label, "constructor", error) from None
