"""`record_replays`: plays a policy's episodes, and writes each as an episode replay."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...common.machine import can_fork
from ...common.opponents import OPPONENTS, checkpoints_in
from ...specs.registry import EnvLike
from ...specs.versions import versions_of
from ..parallel.env_arguments import is_env_list
from ..parallel.worker_options import WorkerOptions
from .episode_env import RECORDING, recording_first_member
from .episode_plan import EpisodePlan, plan_episodes
from .episodes import play_apart, play_episodes
from .replay import stored_settings, write_replay
from .simulator import BatchedSimulator, EnvKeeper

_EPISODES_AT_ONCE = 8
_cached_versions_of = functools.cache(versions_of)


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
    settings = stored_settings(plan.attrs, reset_options)
    if plan.keeper is not None:
        return _record_on(plan.keeper, plan, policy, greedy, Path(folder), prefix, settings)
    paths = []
    for start in range(0, len(plan.episode_seeds), _EPISODES_AT_ONCE):
        part = _one_env_for_each(plan, range(len(plan.episode_seeds))[start : start + _EPISODES_AT_ONCE])
        played = play_episodes(part, policy, greedy)
        versions = _cached_versions_of(frozenset(played.modules))
        for source, episode in zip(part.all_envs.sources, played.episodes, strict=True):
            recording = episode.info[RECORDING]
            paths += write_replay(Path(folder), prefix, recording, source, settings, versions)
    return paths


def _record_on(
    keeper: EnvKeeper,
    plan: EpisodePlan,
    policy: Any,
    greedy: bool,
    folder: Path,
    prefix: str,
    settings: Mapping[str, Any],
) -> list[Path]:
    one_env = dataclasses.replace(plan.all_envs.part(0, 1), total_envs=1, borrowed=True)
    plan = plan._replace(all_envs=one_env, workers=WorkerOptions(num_workers=0))
    with keeper.using(plan.attrs) as held:
        played = play_apart(plan, lambda *_: recording_first_member(held, plan.max_steps), policy, greedy)
        settings = {**settings, "batch": {"num_envs": held.num_envs, "seed": held.seed}}
    versions = _cached_versions_of(frozenset(played.modules))
    paths = []
    for episode in played.episodes:
        paths += write_replay(folder, prefix, episode.info[RECORDING], keeper.source, settings, versions)
    return paths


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
