"""Recording a policy's episodes as replay files."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...common.machine import can_fork
from ...specs.registry import EnvLike
from ...specs.versions import versions_of
from ..env_groups.shard import is_list
from ..parallel.worker_options import WorkerOptions
from .episode_recorder import RECORD
from .episodes import plan_episodes, play_episodes
from .replay import write_replay

_AT_ONCE = 8
_versions = functools.cache(versions_of)


def record_replays(
    env: EnvLike | Sequence[EnvLike],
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

    Each gets a fresh env in a process of its own: a used env may not repeat what a fresh one does.
    """
    plan = plan_episodes(
        env, policy, episodes, seed, None if is_list(env) else 1, None, max_steps, env_attrs, reset_options
    )
    # A checkpoint as the opponent brings torch, which is better imported once than in every worker.
    preload = ("torchrl.objectives",) * any(name.endswith(".pt") for name in plan.attrs.get("opponents", ()))
    paths = []
    for start in range(0, len(plan.seeds), _AT_ONCE):
        seeds = plan.seeds[start : start + _AT_ONCE]
        sources = tuple(plan.share.sources[number % len(plan.share)] for number in range(start, start + len(seeds)))
        share, workers = replace(plan.share, sources=sources, total=len(seeds)), len(seeds) * can_fork()
        part = plan._replace(share=share, workers=WorkerOptions(workers, preload=preload), seeds=seeds, record=True)
        played, _, modules = play_episodes(part, policy, greedy)
        for source, (_, _, _, info, _) in zip(sources, played, strict=True):
            versions = _versions(frozenset(modules))
            paths += write_replay(Path(folder), prefix, info[RECORD], source, plan.attrs, reset_options, versions)
    return paths
