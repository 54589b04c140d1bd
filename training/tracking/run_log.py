"""`RunLog`, the one way out for all that a run reports. Only checkpoints go another way."""

from __future__ import annotations

import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...collectors import Episode
from ...common.runs import RunDescription
from ...common.secrets import mask
from ..runs.checkpoints import Checkpoint, LogState
from ..runs.folder import RunFolder
from ..runs.stages import earlier_stages
from ..runs.tables import Table, TableContents
from .episode_rows import EpisodeRow, episode_row
from .loggers import Loggers
from .trackers import Trackers


class RunLog:
    """Writes `run.json`, the CSV files and the summary, feeds the trackers and the loggers, and keeps the run's clock.

    Args:
        run: Nothing is written to it before `open`.
        trackers: They are shown every episode.
        loggers: Not yet open.
        episode_keys: Final-info keys to record for each episode.
    """

    def __init__(self, run: RunFolder, trackers: Trackers, loggers: Loggers, episode_keys: Sequence[str]) -> None:
        self._run = run
        self._trackers = trackers
        self._loggers = loggers
        self._episode_keys = [episode_keys] if isinstance(episode_keys, str) else list(episode_keys)
        self._unseen_episode_keys = list(self._episode_keys)
        first_columns = {
            "metrics": ["frames", "seconds", "episodes", *trackers.names],
            "episodes": ["frames"],
            "tuning": ["frames", "name", "value"],
        }
        self._tables = {name: Table(run.table_path(name), columns) for name, columns in first_columns.items()}
        self._start_time = time.monotonic()
        self._summary: dict[str, Any] | None = None

    def open(self, description: RunDescription, checkpoint: Checkpoint | None) -> None:
        """Begin the run's files, or take them back to the checkpoint that it resumes from. Call `close` afterwards."""
        self._loggers.open(self._earlier_logger_state(checkpoint))
        # This file comes first, since a folder that has tables and no run.json is taken for someone else's.
        stages = [] if checkpoint is None else earlier_stages(self._run, description, checkpoint["frames"])
        self._run.write_description({**description, "earlier_stages": stages, "loggers": self._loggers.state_dict()})
        self._run.remove_summary()
        if checkpoint is None:
            for table in self._tables.values():
                table.create()
        else:
            self._resume(checkpoint)
        config = description["config"]
        self._loggers.log_config({} if config is None else config)

    def _earlier_logger_state(self, checkpoint: Checkpoint | None) -> Mapping[str, Any]:
        """`run.json` has it even if the run was killed before its first checkpoint."""
        state: Mapping[str, Any] = {}
        if self._run.has_description():
            state = self._run.description().get("loggers", {})
        if not state and checkpoint is not None:
            state = checkpoint["loggers"]
        return state

    def _resume(self, checkpoint: Checkpoint) -> None:
        self._start_time -= checkpoint["seconds"]
        self._trackers.load_state_dict(checkpoint["trackers"])
        for name, table in self._tables.items():
            contents = TableContents(*checkpoint["tables"][name])
            table.resume(checkpoint["rows"][name], contents, checkpoint["frames"])

    @property
    def seconds(self) -> float:
        """How long the run has taken, in all its processes."""
        return time.monotonic() - self._start_time

    def episode_metrics(self) -> dict[str, float]:
        """The number of episodes so far, and the trackers' values."""
        return {"episodes": self._tables["episodes"].num_appended, **self._trackers.values()}

    def rows_of(self, episodes: Sequence[Episode]) -> list[EpisodeRow]:
        """Return all that is recorded of these episodes. This writes nothing, so any rank may call it."""
        info_keys = [*self._episode_keys, *self._trackers.keys]
        return [episode_row(episode, info_keys) for episode in episodes]

    def add_episodes(self, frames: int, rows: Sequence[EpisodeRow]) -> None:
        """Record the episodes that finished in the batch that ends at these frames."""
        self._tables["episodes"].append([_with_frames(frames, row) for row in rows])
        self._trackers.add(rows)
        if not self._episode_keys:
            return
        self._warn_of_unseen_keys(rows)
        for row in rows:
            self._loggers.log_metrics(frames, {f"episode/{key}": row.get(key) for key in self._episode_keys})

    def _warn_of_unseen_keys(self, rows: Sequence[EpisodeRow]) -> None:
        for row in rows:
            self._unseen_episode_keys = [key for key in self._unseen_episode_keys if key not in row]
        if rows and self._unseen_episode_keys:
            warnings.warn(f"no final info so far has the episode_keys {self._unseen_episode_keys}", stacklevel=1)

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Record one batch's metrics, which include its `frames`."""
        self._tables["metrics"].append([metrics])
        self._loggers.log_metrics(metrics["frames"], metrics)

    def add_tuning(self, frames: int, changes: Mapping[str, Any]) -> None:
        rows = [{"frames": frames, "name": name, "value": value} for name, value in mask(dict(changes)).items()]
        self._tables["tuning"].append(rows)

    def add_file(self, frames: int, path: Path) -> None:
        """Offer the loggers a checkpoint or a video."""
        self._loggers.log_file(frames, path)

    def add_final_evaluation(self, frames: int, metrics: Mapping[str, float]) -> None:
        """Give these to the loggers, under names that set them apart from the evaluations during the run."""
        self._loggers.log_metrics(frames, {f"final_{name}": value for name, value in metrics.items()})

    def add_summary(self, summary: dict[str, Any]) -> None:
        """Mark the run as finished."""
        self._run.write_summary(summary)
        self._summary = summary

    def state_dict(self) -> LogState:
        """For a checkpoint. This first puts on disk the rows that it counts."""
        tables = {}
        for name, table in self._tables.items():
            num_rows, checksum = table.sync()
            tables[name] = (num_rows, checksum)  # A checkpoint can hold a plain tuple, but not a named one.
        return {
            "seconds": self.seconds,
            "trackers": self._trackers.state_dict(),
            "rows": {name: table.num_appended for name, table in self._tables.items()},
            "tables": tables,
            "loggers": self._loggers.state_dict(),
        }

    def close(self) -> None:
        self._loggers.close(self._summary)


def _with_frames(frames: int, row: EpisodeRow) -> EpisodeRow:
    """Put the run's frame count first. An info's own `frames` becomes `info.frames`."""
    result: EpisodeRow = {"frames": frames}
    for key, value in row.items():
        result["info.frames" if key == "frames" else key] = value
    return result
