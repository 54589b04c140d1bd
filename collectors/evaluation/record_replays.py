"""`record_replays`: plays a policy's episodes, and writes each as an episode replay."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...common.machine import can_fork
from ...common.opponents import OPPONENTS, checkpoints_in
from ...specs import EnvSource
from ...specs.registry import EnvLike
from ...specs.versions import versions_of
from ..parallel.env_arguments import is_env_list
from ..parallel.worker_options import WorkerOptions
from .episode_env import RECORDING, recording_first_member
from .episode_plan import EpisodePlan, plan_episodes
from .episodes import play_apart, play_episodes
from .player import PlayedEpisodes
from .replay import stored_settings, write_replay
from .simulator import BatchedSimulator, EnvKeeper

_EPISODES_AT_ONCE = 8
_cached_versions_of = functools.cache(versions_of)


class ReplayJob(NamedTuple):
    """What is to be played, and where it is to be written. `settings` go into each file."""

    plan: EpisodePlan
    greedy: bool
    folder: Path
    prefix: str
    settings: Mapping[str, Any]


def record_replays(
    env: EnvLike | Sequence[EnvLike] | BatchedSimulator,
    policy: Any,
    folder: str | os.PathLike[str],
    *,
    episodes: int = 5,
    seed: int = 0,
    greedy: bool = True,
    max_steps: int | None = None,
    env_attrs: Mapping[str, Any] | None = None,
    reset_options: Mapping[str, Any] | None = None,
    prefix: str = "",
) -> list[Path]:
    """Play episodes on `evaluate`'s seeds, and write each as `{prefix}seed{seed}.json`. Return the files' paths.

    Each gets a fresh env in a process of its own: a used env may not repeat what a fresh one does. Only a
    `BatchedSimulator` plays them all itself, one at a time, with every member taking the actions of the first.

    Raises:
        TypeError: A value in `env_attrs` or `reset_options` cannot be stored.
    """
    job = plan_replays(
        env,
        policy,
        folder,
        episodes=episodes,
        seed=seed,
        greedy=greedy,
        max_steps=max_steps,
        env_attrs=env_attrs,
        reset_options=reset_options,
        prefix=prefix,
    )
    return record_here(job, policy)


def plan_replays(
    env: Any,
    policy: Any,
    folder: str | os.PathLike[str],
    *,
    episodes: int = 5,
    seed: int = 0,
    greedy: bool = True,
    max_steps: int | None = None,
    env_attrs: Mapping[str, Any] | None = None,
    reset_options: Mapping[str, Any] | None = None,
    prefix: str = "",
) -> ReplayJob:
    """The arguments are those of `record_replays`."""
    plan = plan_episodes(
        env,
        policy,
        episodes=episodes,
        seed=seed,
        num_envs=None if is_env_list(env) or isinstance(env, BatchedSimulator) else 1,
        max_steps=max_steps,
        env_attrs=env_attrs,
        reset_options=reset_options,
    )
    return ReplayJob(plan, greedy, Path(folder), prefix, stored_settings(plan.attrs, reset_options))


def record_here(job: ReplayJob, policy: Any) -> list[Path]:
    if job.plan.keeper is not None:
        return _record_on(job.plan.keeper, job, policy)
    paths = []
    for part in parts_of(job.plan):
        paths += write_replays(job, part.all_envs.sources, play_episodes(part, policy, job.greedy))
    return paths


def write_replays(job: ReplayJob, sources: Sequence[EnvSource], played: PlayedEpisodes) -> list[Path]:
    """`sources` has the env of each episode."""
    versions = _cached_versions_of(frozenset(played.modules))
    paths = []
    for source, episode in zip(sources, played.episodes, strict=True):
        paths += write_replay(job.folder, job.prefix, episode.info[RECORDING], source, job.settings, versions)
    return paths


def _record_on(keeper: EnvKeeper, job: ReplayJob, policy: Any) -> list[Path]:
    one_env = dataclasses.replace(job.plan.all_envs.part(0, 1), total_envs=1, borrowed=True)
    plan = job.plan._replace(all_envs=one_env, workers=WorkerOptions(num_workers=0))
    with keeper.using(plan.attrs) as held:
        played = play_apart(plan, lambda *_: recording_first_member(held, plan.max_steps), policy, job.greedy)
        settings = {**job.settings, "batch": {"num_envs": held.num_envs, "seed": held.seed}}
    return write_replays(job._replace(settings=settings), [keeper.source] * len(played.episodes), played)


def parts_of(plan: EpisodePlan) -> list[EpisodePlan]:
    """Divide the episodes into those that are played at once."""
    numbers = range(len(plan.episode_seeds))
    starts = numbers[::_EPISODES_AT_ONCE]
    return [_one_env_for_each(plan, numbers[start : start + _EPISODES_AT_ONCE]) for start in starts]


def _one_env_for_each(plan: EpisodePlan, episode_numbers: range) -> EpisodePlan:
    """The plan for recording these episodes, each in a worker of its own."""
    listed_sources = plan.all_envs.sources
    sources = tuple(listed_sources[number % len(listed_sources)] for number in episode_numbers)
    # A checkpoint as the opponent brings torch, which is better imported once than in every worker.
    has_checkpoint = any(checkpoints_in(plan.attrs.get(OPPONENTS)))
    workers = WorkerOptions(
        len(sources) if can_fork() else 0, preload=("torchrl.objectives",) if has_checkpoint else ()
    )
    return plan._replace(
        all_envs=dataclasses.replace(plan.all_envs, sources=sources, total_envs=len(sources)),
        workers=workers,
        episode_seeds=[plan.episode_seeds[number] for number in episode_numbers],
        record=True,
    )
