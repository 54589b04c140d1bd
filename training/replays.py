"""Recording replays of a policy: with each checkpoint, or when asked."""

from __future__ import annotations

import functools
import json
import subprocess
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..collectors import replay
from ..collectors.evaluation import plan_episodes, play_episodes
from ..collectors.groups.recording import RECORD
from ..collectors.settings import whole_number
from ..collectors.workers.system import can_fork
from ..specs.describe import versions_of
from ..specs.probe import TIMEOUT, python_command
from .judging import Judge
from .run import RunFolder

SELF = "self"  # as an opponent: the checkpoint that is playing
_AT_ONCE = 8


@dataclass(frozen=True)
class ReplayOptions:
    count: int = 5
    seed: int = 0  # fixed, so that checkpoints and runs can be compared
    video: bool = False  # also render the first as a GIF, and give that to the loggers
    opponent: str | None = None  # for a two-player game: "self", or anything in its `opponents`


def record_replays(
    envs: Any,
    policy: Any,
    folder: Path,
    frames: int,
    *,
    count: int,
    seed: int,
    greedy: bool,
    max_steps: int | None,
    attrs: Mapping[str, Any],
) -> list[Path]:
    """Each episode gets a fresh env in a process of its own: a used env may not repeat what a fresh one does."""
    plan = plan_episodes(envs, count, seed, None if isinstance(envs, list) else 1, None, max_steps, None)
    assert plan.episode_seeds is not None
    # A checkpoint as the opponent brings torch, which is better imported once than in every worker.
    preload = (f"{__package__}.self_play",) * any(name.endswith(".pt") for name in attrs.get("opponents", ()))
    paths = []
    for start in range(0, count, _AT_ONCE):
        seeds = plan.episode_seeds[start : start + _AT_ONCE]
        sources = tuple(plan.sources[number % plan.num_envs] for number in range(start, start + len(seeds)))
        workers = len(seeds) * can_fork()
        settings = replace(
            plan, sources=sources, num_workers=workers, episode_seeds=seeds, record=True, preload=preload
        )
        episodes, modules = play_episodes(settings, policy, greedy, attrs)
        versions = _versions(frozenset(modules))
        for source, episode in zip(sources, episodes, strict=True):
            paths += replay.write_replay(folder, frames, episode.info[RECORD], source, attrs, versions)
    return paths


_versions = functools.cache(versions_of)


class Replays:
    """The callback that records them. Whatever fails is a warning."""

    def __init__(self, run: RunFolder, judge: Judge, options: ReplayOptions, log: Callable[[Path], None]) -> None:
        self._run, self._judge, self._options, self._log = run, judge, options, log
        self._count, self._seed = (
            whole_number("count", options.count, 0),
            whole_number("seed", options.seed, 0),
        )

    def before_training(self, progress: Any) -> None:
        if self._run.checkpoints() and not any(self._run.path.glob(f"replays/{progress.frames:012d}-*")):
            self.after_checkpoint(progress, self._run.find("latest"))  # the run was killed in between

    def after_checkpoint(self, progress: Any, path: Path) -> None:
        if not self._count:
            return
        judge, attrs = self._judge, self._judge.env_attrs
        if (opponent := self._options.opponent) is not None:
            attrs["opponents"] = [str(path.resolve()) if opponent == SELF else opponent]
        try:
            paths = record_replays(
                judge.envs,
                progress.collector.policy,
                self._run.path / "replays",
                progress.frames,
                count=self._count,
                seed=self._seed,
                greedy=judge.options.greedy,
                max_steps=judge.options.max_steps,
                attrs=attrs,
            )
            if self._options.video:
                self._log(_render(paths[0]))
        except Exception as error:
            warnings.warn(
                f"recording replays at {progress.frames} frames failed, and training goes on: {error}",
                stacklevel=1,
            )


def _render(path: Path) -> Path:
    video = path.with_suffix(".gif")
    command = python_command(replay.__name__, json.dumps([str(path), str(video)]))
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, start_new_session=True)
    if result.returncode:
        raise RuntimeError(
            f"rendering {path.name}: {(result.stderr.strip().splitlines() or [str(result.returncode)])[-1]}"
        )
    return video
