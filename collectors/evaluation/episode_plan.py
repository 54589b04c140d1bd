"""Checks the arguments of `evaluate` and its relatives, and says which env is to play which episode."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...common.arguments import whole_number
from ...common.seeds import distinct_seeds
from ...common.transform_statistics import with_frozen_statistics
from ...specs import SpecRegistry
from ..env_groups.shard import EnvShard
from ..parallel.env_arguments import is_env_list, resolve_envs
from ..parallel.worker_options import WorkerOptions
from .fixed_rows import NUM_ROWS
from .simulator import BatchedSimulator, EnvKeeper, keeper_of


class EpisodePlan(NamedTuple):
    """With n envs, env `i` plays episodes `i`, `i + n`, `i + 2n` and so on.

    Attributes:
        seed: Fixes the policy's samples.
        episode_seeds: One for each episode.
        attrs: Set on each env before its first episode.
        random_groups: The groups of agents that act at random, whatever the policy says.
        record: Put what an episode replay needs into each episode's final info.
        tell_spec: Put gymnasium's spec of each env into the final info of its first episode.
        keeper: Has the batched env to play on, in place of new envs.
    """

    all_envs: EnvShard
    workers: WorkerOptions
    seed: int
    episode_seeds: Sequence[int]
    max_steps: int | None
    attrs: Mapping[str, Any]
    random_groups: Sequence[str]
    record: bool = False
    tell_spec: bool = False
    keeper: EnvKeeper | None = None


def plan_episodes(
    env: Any,
    policy: Any,
    *,
    episodes: int = 100,
    seed: int = 0,
    num_envs: int | None = None,
    num_workers: int | None = None,
    max_steps: int | None = None,
    env_attrs: Mapping[str, Any] | None = None,
    reset_options: Mapping[str, Any] | None = None,
    registry: SpecRegistry | None = None,
    random_groups: Sequence[str] = (),
) -> EpisodePlan:
    """The arguments are those of `evaluate`."""
    episodes = whole_number("episodes", episodes, 1)
    seed = whole_number("seed", seed, 0)
    if max_steps is not None:
        max_steps = whole_number("max_steps", max_steps, 1)
    if isinstance(random_groups, str):
        random_groups = [random_groups]
    if registry is None:
        registry = SpecRegistry()
    keeper = None
    if isinstance(env, BatchedSimulator):
        if num_envs is not None or num_workers:
            raise ValueError("a BatchedSimulator has its own num_envs, and runs in this process, with no workers")
        keeper = keeper_of(env)
        env = keeper.source
    if not is_env_list(env):
        num_envs = NUM_ROWS if num_envs is None else whole_number("num_envs", num_envs, 1)
        num_envs = min(num_envs, episodes)

    all_envs, possible_workers = resolve_envs(env, registry, num_envs, num_workers, (), reset_options)
    # A list may have more envs than there are episodes.
    sources = all_envs.sources[:episodes]
    all_envs = dataclasses.replace(all_envs, sources=sources, total_envs=len(sources))
    # Unlike a collector, an evaluation has no workers by default.
    uses_workers = num_workers is not None or all_envs.isolated
    workers = WorkerOptions(min(possible_workers, len(all_envs)) if uses_workers else 0)

    attrs = with_frozen_statistics(env_attrs or {}, policy)
    episode_seeds = distinct_seeds(seed, episodes)
    return EpisodePlan(all_envs, workers, seed, episode_seeds, max_steps, attrs, random_groups, keeper=keeper)
