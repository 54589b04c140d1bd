"""Recording replays with each checkpoint."""

from __future__ import annotations

import subprocess
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...collectors import record_replays
from ...common.arguments import whole_number
from ...common.imports import python_command
from ..runs.folder import RunFolder
from .evaluation import Evaluator

SELF = "self"  # as an opponent: the checkpoint that is playing
_RENDER_TIMEOUT = 600.0


@dataclass(frozen=True)
class ReplayOptions:
    count: int = 5
    seed: int = 0  # fixed, so that checkpoints and runs can be compared
    video: bool = False  # also render the first as a GIF, and give that to the loggers
    opponent: str | None = None  # for a two-player game: "self", or anything in its `opponents`


class Replays:
    """The callback that records them. Whatever fails is a warning."""

    def __init__(
        self, run: RunFolder, evaluator: Evaluator, options: ReplayOptions, log: Callable[[Path], None]
    ) -> None:
        self._run, self._evaluator, self._options, self._log = run, evaluator, options, log
        self._count, self._seed = (
            whole_number("count", options.count, 0),
            whole_number("seed", options.seed, 0),
        )

    def before_training(self, progress: Any) -> None:
        written = {path.name.split(".")[0] for path in self._run.path.glob(f"replays/{progress.frames:012d}-*")}
        if self._run.checkpoints.numbered() and len(written) < self._count:  # the run was killed in between
            self.after_checkpoint(progress, self._run.checkpoints.find("latest"))

    def after_checkpoint(self, progress: Any, path: Path) -> None:
        if not self._count:
            return
        evaluator, attrs = self._evaluator, self._evaluator.env_attrs
        if (opponent := self._options.opponent) is not None:
            attrs["opponents"] = [str(path.resolve()) if opponent == SELF else opponent]
        try:
            paths = record_replays(
                evaluator.envs,
                progress.collector.policy,
                self._run.path / "replays",
                prefix=f"{progress.frames:012d}-",
                episodes=self._count,
                seed=self._seed,
                greedy=evaluator.options.greedy,
                max_steps=evaluator.options.max_steps,
                env_attrs=attrs,
                reset_options=progress.collector.reset_options,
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
    code = "from rollspec.collectors import Replay; Replay.read(argument[0]).write_video(argument[1])"
    command = python_command(code, [str(path), str(video)])
    result = subprocess.run(command, capture_output=True, text=True, timeout=_RENDER_TIMEOUT, start_new_session=True)
    if result.returncode:
        raise RuntimeError(
            f"rendering {path.name}: {(result.stderr.strip().splitlines() or [str(result.returncode)])[-1]}"
        )
    return video
