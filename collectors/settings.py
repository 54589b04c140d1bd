"""What a set of workers is to run, checked and with the defaults filled in."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..specs import SpecRegistry
from ..specs.errors import BadDataError, env_error
from ..specs.registry import EnvLike
from ..specs.source import EnvSource
from .workers.system import require_workers, usable_cores


@dataclass(frozen=True)
class Settings:
    sources: tuple[EnvSource, ...]  # one for each env
    num_workers: int
    seed: int
    in_workers: bool = False  # where the policy runs
    preload: tuple[str, ...] = ()  # modules that the workers share
    step_timeout: float = 300.0
    startup_timeout: float = 600.0
    max_restarts: int = 0
    first: int = 0  # the global index of the first env
    global_seed: int | None = None  # for `random`, `numpy.random` and torch; by default `seed`
    episode_seeds: tuple[int, ...] | None = None  # play just these episodes, env i taking every nth
    max_steps: int | None = None  # of each of those episodes
    record: bool = False  # put a record of each in its final info

    @property
    def num_envs(self) -> int:
        return len(self.sources)

    @property
    def environ(self) -> dict[str, str]:
        return {name: value for source in self.sources for name, value in source.recipe.environ.items()}


def split(count: int, parts: int) -> list[range]:
    """Divide `range(count)` as evenly as it goes, the larger parts first."""
    size, larger = divmod(count, parts)
    edges = [part * size + min(part, larger) for part in range(parts + 1)]
    return [range(edges[part], edges[part + 1]) for part in range(parts)]


def whole_number(name: str, value: Any, least: int) -> int:
    """Accept 1e6, as configs write it, but not 0.5."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0 or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)  # type: ignore[call-overload, no-any-return]


def arrange(
    env: EnvLike | Sequence[EnvLike],
    registry: SpecRegistry,
    num_envs: int | None,
    num_workers: int | None,
    workers_by_default: bool = True,
) -> tuple[tuple[EnvSource, ...], int]:
    """Return a source for each env, and the number of workers."""
    if not isinstance(registry, SpecRegistry):
        raise TypeError(f"registry must be a SpecRegistry(folder), not {registry!r}")
    listed = isinstance(env, Sequence) and not isinstance(env, str)
    given: list[Any] = list(env) if listed else [env]  # type: ignore[arg-type]
    if not given:
        raise ValueError("the list of envs is empty")
    sources = [registry._resolve(item) for item in given]
    if num_workers is not None:
        num_workers = whole_number("num_workers", num_workers, 0)
    if num_envs is None:
        num_envs = len(sources) if listed else usable_cores() if num_workers is None else max(num_workers, 1)
    num_envs = whole_number("num_envs", num_envs, 1)
    if listed and num_envs != len(sources):
        raise ValueError(f"num_envs is {num_envs}, but the list holds {len(sources)} envs, one for each")
    _check_together(sources)
    if any(source.recipe.isolated for source in sources):
        if num_workers == 0:
            raise ValueError("isolated=True gives each env a process, so num_workers cannot be 0")
        num_workers = num_envs
    num_workers = min(usable_cores() * workers_by_default if num_workers is None else num_workers, num_envs)
    if num_workers:
        require_workers()
    return tuple(sources if listed else sources * num_envs), num_workers


def _check_together(sources: Sequence[EnvSource]) -> None:
    environ: dict[str, str] = {}
    for index, source in enumerate(sources):
        if (source.recipe.batched and source != sources[0]) or sources[0].recipe.batched != source.recipe.batched:
            raise ValueError("a batched recipe builds all of a worker's envs, so it cannot be listed with others")
        for name, value in source.recipe.environ.items():
            if environ.setdefault(name, value) != value:
                raise ValueError(f"the recipes set {name} to both {environ[name]!r} and {value!r}")
        try:
            source.check_id()
        except BadDataError as error:
            raise env_error(index, source.label, "constructor", error) from None
