"""The callback that writes episode replays of the policy at each checkpoint."""

from __future__ import annotations

import contextlib
import os
import subprocess
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...collectors import ReplayRecorder, record_replays
from ...common.arguments import whole_number
from ...common.imports import python_command
from ...common.opponents import OPPONENTS
from ...common.secrets import typed_variables
from ..runs.checkpoint_folder import padded_frames
from ..runs.folder import RunFolder
from ..tracking.run_log import RunLog
from .base import BuiltInCallback, Progress
from .evaluator import Evaluator

SELF = "self"  # As an opponent, this names the checkpoint that is playing.
_RENDER_TIMEOUT = 600.0


@dataclass
class EpisodeReplayOptions:
    """`train`'s `replays`."""

    count: int = 5
    seed: int = 0  # It is fixed, so that checkpoints and runs can be compared.
    video: bool = False  # Also render the first episode as a GIF, and give that to the loggers.
    opponent: str | None = None  # For a two-player game: "self", or anything that its `opponents` may hold.

    def __post_init__(self) -> None:
        self.count = whole_number("count", self.count, 0)
        self.seed = whole_number("seed", self.seed, 0)


class EpisodeReplayCallback(BuiltInCallback):
    """The episodes are played under the evaluator's conditions. Whatever fails is a warning.

    They may be played in the background, and the trainer calls `finish` before it writes the next checkpoint. So a kill
    can cost only the latest checkpoint's episodes, which a resumed run plays again.
    """

    def __init__(self, options: EpisodeReplayOptions, evaluator: Evaluator, run: RunFolder, log: RunLog) -> None:
        if evaluator.options.uses_training_episodes:
            if options.count and options != EpisodeReplayOptions():
                warnings.warn("no episode replays are written, since eval.env=training builds no env", stacklevel=1)
            options = EpisodeReplayOptions(count=0)
        self._options = options
        self._evaluator = evaluator
        self._run = run
        self._log = log
        self._recorder = ReplayRecorder()
        self._frames = 0  # Of the checkpoint whose episodes were begun last.

    def before_training(self, progress: Progress) -> None:
        """Make up for a process that was killed between its last checkpoint and that checkpoint's episodes."""
        files = self._run.replays_path.glob(f"{replay_prefix(progress.frames)}*")
        episodes = {path.name.split(".")[0] for path in files}  # One episode may have several files.
        if self._run.checkpoints.numbered() and len(episodes) < self._options.count:
            self.after_checkpoint(progress, self._run.checkpoints.find("latest"))

    def after_checkpoint(self, progress: Progress, path: Path) -> None:
        if not self._options.count:
            return
        self._frames = progress.frames
        with self._warning_of_failure():
            replay_paths = self._record(progress, path)
            if self._options.video:
                self._log.add_file(progress.frames, _render_gif(replay_paths[0]))

    def before_batch(self, progress: Progress) -> None:
        if not self._recorder.busy:
            self.finish()

    def after_training(self, progress: Progress, summary: dict[str, Any]) -> None:
        self.finish()

    def finish(self) -> None:
        """Wait for any episodes that are being played in the background, and write them."""
        with self._warning_of_failure():
            self._recorder.finish()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Put this around the run. An error waits for the episodes too, but Ctrl-C does not."""
        with contextlib.closing(self._recorder):
            try:
                yield
            except (Exception, SystemExit):
                self.finish()
                raise

    @contextlib.contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            warnings.warn(
                f"recording replays at {self._frames} frames failed, and training goes on: {error}", stacklevel=1
            )

    def _record(self, progress: Progress, checkpoint_path: Path) -> list[Path]:
        """Return the files that have been written by now."""
        collector = progress.collector
        # A collector that acts in its workers has shown that the policy can be sent to one. A video is due at once.
        in_background = collector.inference == "workers" and not self._options.video
        paths = []
        for index, part in enumerate(self._evaluator.plan(self._options.count)):
            options: dict[str, Any] = {
                "prefix": replay_prefix(progress.frames),
                "episodes": part.num_episodes,
                "seed": self._options.seed + index,
                "greedy": self._evaluator.options.greedy,
                "max_steps": self._evaluator.options.max_steps,
                "env_attrs": part.env_attrs | self._opponent_attrs(checkpoint_path),
                "reset_options": self._evaluator.reset_options,
            }
            if in_background:
                self._recorder.start(part.envs, collector.policy, self._run.replays_path, **options)
            else:
                paths += record_replays(part.envs, collector.policy, self._run.replays_path, **options)
        return paths

    def _opponent_attrs(self, checkpoint_path: Path) -> dict[str, list[str]]:
        if self._options.opponent is None:
            return {}
        if self._options.opponent == SELF:
            return {OPPONENTS: [str(checkpoint_path.resolve())]}
        return {OPPONENTS: [self._options.opponent]}


def replay_prefix(frames: int) -> str:
    """Return what the file names of the episode replays at this frame count begin with."""
    return f"{padded_frames(frames)}-"


def _render_gif(replay_path: Path) -> Path:
    """Render in a new process, where an env that crashes or hangs cannot end the run."""
    video_path = replay_path.with_suffix(".gif")
    code = "from rollspec.collectors import Replay; Replay.read(argument[0]).write_video(argument[1])"
    command = python_command(code, [str(replay_path), str(video_path)])
    environ = {**os.environ, **typed_variables()}
    result = subprocess.run(
        command, env=environ, capture_output=True, text=True, timeout=_RENDER_TIMEOUT, start_new_session=True
    )
    if result.returncode:
        error_lines = result.stderr.strip().splitlines()
        reason = error_lines[-1] if error_lines else result.returncode
        raise RuntimeError(f"rendering {replay_path.name}: {reason}")
    return video_path
