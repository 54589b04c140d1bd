"""The training loop that every algorithm shares. `building.py` makes its parts."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..common.global_rng import RngScope, get_global_rng_state, set_global_rng_state
from ..common.secrets import reveal, reveal_own
from ..common.seeds import SeedPurpose, derive_seed
from ..common.serializable import from_serializable, to_serializable
from .algorithms.adapter import AnyAlgorithm
from .algorithms.stored_state import from_stored_state, to_stored_state
from .callbacks.base import BuiltInCallback, Progress, has_passed_multiple
from .callbacks.episode_replays import EpisodeReplayCallback
from .callbacks.evaluation import EvaluationCallback
from .callbacks.tuning import TuningCallback
from .callbacks.user_callbacks import UserCallbacks
from .ranks.replicas import Replicas
from .runs.checkpoint_folder import ResumePoint
from .runs.checkpoints import Checkpoint, RankState
from .runs.description import RunInputs, describe_run
from .runs.folder import RunFolder
from .runs.rank_states import RankResume, resumes_by_rank, without_shared_parts
from .signals import DeferredSignals
from .tracking.batch_reports import BatchReport, pool_reports
from .tracking.progress_bar import ProgressBar
from .tracking.run_log import RunLog


class Callbacks(NamedTuple):
    """Every `BuiltInCallback` of a run, in the order in which each hook is called on them."""

    tuning: TuningCallback
    user: UserCallbacks
    evaluation: EvaluationCallback
    episode_replays: EpisodeReplayCallback

    @property
    def of_every_rank(self) -> list[BuiltInCallback]:
        """The others are rank 0's alone, as are all hooks that follow a checkpoint or the end of training."""
        return [self.tuning, self.user, self.evaluation]


class CheckpointSchedule(NamedTuple):
    every: int  # In frames.
    keep: int  # Besides the best.


class Trainer:
    """Runs one process's part of a run. It owns `Progress`, and gathers the other parts' states into checkpoints.

    Every rank has one, and all take the same path through it. Only rank 0 touches the folder and the log.
    """

    def __init__(
        self,
        progress: Progress,
        algorithm: AnyAlgorithm,
        run: RunFolder,
        log: RunLog,
        callbacks: Callbacks,
        checkpoints: CheckpointSchedule,
    ) -> None:
        self._progress = progress
        self._collector = progress.collector
        self._algorithm = algorithm
        self._run = run
        self._log = log
        self._callbacks = callbacks
        self._ranks = progress.ranks
        self._own_callbacks = list(callbacks) if self._ranks.rank == 0 else callbacks.of_every_rank
        self._replicas = Replicas(self._ranks, self._collector, algorithm)
        self._signals = DeferredSignals()
        self._is_signaled = False  # Unlike a signal, this comes to all ranks at the same point.
        self._checkpoints = checkpoints
        self._batches = iter(progress.collector)
        self._has_unsaved_updates = False
        self._stop_is_saved = False

    def train(self, inputs: RunInputs, show_progress: bool) -> dict[str, Any]:
        """Train until the run is over, and return the summary. A signal ends this with an exception."""
        summary: dict[str, Any] = {}
        with contextlib.closing(self._log), self._callbacks.episode_replays.recording():
            self._start(inputs)
            with self._signals:
                if inputs.start.is_warm_start:
                    self._write_checkpoint()  # From here on, the run that it started from is not needed.
                self._loop(show_progress)
                if self._progress.stop_requested and not self._stop_is_saved:
                    self._write_checkpoint()  # A callback has asked before the first batch, or after a checkpoint.
                if not self._is_signaled:
                    summary = self._ranks.from_rank_0(self._finish)
                elif self._has_unsaved_updates:
                    self._save()
                self._callbacks.episode_replays.finish()  # The signal's exception comes next.
        return summary

    def _start(self, inputs: RunInputs) -> None:
        """Resume from the folder's latest checkpoint, if it has one. No file changes until all has been checked."""
        if isinstance(inputs.start.inherited_state, Mapping):
            self._algorithm.inherit(from_stored_state(inputs.start.inherited_state))
        resume_point = self._ranks.on_rank_0(self._run.checkpoints.find_resume_point)
        resume = self._own_part_of(resume_point)
        checkpoint = None
        if resume is not None:
            self._load_checkpoint(resume)
            checkpoint = resume.checkpoint
        self._ranks.on_rank_0(lambda: self._open_folder(inputs, resume_point, checkpoint))

        for callback in self._callbacks.of_every_rank:
            callback.before_training(self._progress)
        self._ranks.on_rank_0(lambda: self._callbacks.episode_replays.before_training(self._progress))
        self._replicas.start()
        if checkpoint is not None:
            # This comes last, since anything above may draw random numbers that an unbroken run would not.
            set_global_rng_state(from_serializable(checkpoint["streams"]))

    def _own_part_of(self, resume_point: ResumePoint | None) -> RankResume | None:
        """Rank 0, which alone has the resume point, gives each rank its part. None means that the run is new."""

        def divide() -> Sequence[RankResume | None]:
            if resume_point is None or resume_point.checkpoint is None:
                return [None] * self._ranks.world_size
            checkpoint = reveal(resume_point.checkpoint, given=self._collector.env_attrs)
            return resumes_by_rank(checkpoint, self._ranks.world_size)

        parts = self._ranks.on_rank_0(divide)
        return self._ranks.scatter([] if parts is None else parts)

    def _open_folder(self, inputs: RunInputs, resume_point: ResumePoint | None, checkpoint: Checkpoint | None) -> None:
        assert resume_point is not None
        self._callbacks.evaluation.check_options(self._progress)
        self._run.checkpoints.repair(resume_point, self._checkpoints.keep)
        self._log.open(describe_run(self._collector, inputs), checkpoint)

    def _loop(self, show_progress: bool) -> None:
        progress = self._progress
        total_frames = self._collector.total_frames
        with ProgressBar(progress.frames, total_frames, visible=show_progress) as progress_bar:
            while self._goes_on():
                for callback in self._own_callbacks:
                    callback.before_batch(progress)
                metrics = self._collect_and_learn()
                for callback in self._own_callbacks:
                    callback.after_update(progress, metrics)
                self._agree_on_stopping()
                is_checkpoint_due = self._is_checkpoint_due()
                if is_checkpoint_due:
                    self._evaluate(metrics)

                metrics["seconds"] = self._log.seconds
                if self._ranks.rank == 0:
                    self._log.add_metrics(metrics)
                if is_checkpoint_due:
                    self._save()
                progress_bar.update(metrics)
        if progress.stop_requested and progress.frames < total_frames:
            progress_bar.print(f"A callback has ended the training at {progress.frames:,} frames.")

    def _goes_on(self) -> bool:
        self._agree_on_stopping()
        return not self._is_over() and not self._is_signaled

    def _agree_on_stopping(self) -> None:
        """A signal to any rank, or `stop` from a callback on any, holds for all."""
        own_reasons = (self._signals.first_signal, self._progress.stop_requested)
        for signal_number, stop_requested in self._ranks.broadcast(self._ranks.gather(own_reasons)):
            if signal_number is not None:
                self._signals.adopt(signal_number)
                self._is_signaled = True
            if stop_requested:
                self._progress.stop()

    def _is_over(self) -> bool:
        return self._progress.stop_requested or self._progress.frames >= self._collector.total_frames

    def _is_checkpoint_due(self) -> bool:
        return self._is_over() or has_passed_multiple(self._progress, self._checkpoints.every)

    def _evaluate(self, metrics: dict[str, Any]) -> None:
        """Add an evaluation to the batch's metrics, and show them to the callbacks."""
        results = self._ranks.from_rank_0(lambda: self._callbacks.evaluation.evaluate(self._progress))
        if not results:
            return
        metrics.update(results)
        for callback in self._own_callbacks:
            callback.after_evaluation(self._progress, metrics)
        self._agree_on_stopping()

    def _collect_and_learn(self) -> dict[str, Any]:
        """Take one batch, and return its metrics."""
        progress = self._progress
        start_time = time.perf_counter()
        progress.batch = next(self._batches)
        collected_time = time.perf_counter()
        fraction_done = progress.frames / self._collector.total_frames
        with self._replicas.updating():
            learned = self._algorithm.update(progress.batch, fraction_done)
        learned_time = time.perf_counter()

        progress.frames += self._collector.frames_per_batch
        self._has_unsaved_updates = True
        own_metrics = {
            **{name: float(value) for name, value in learned.items()},
            "collect_seconds": collected_time - start_time,
            "learn_seconds": learned_time - collected_time,
        }
        reports = self._ranks.gather(BatchReport(self._log.rows_of(self._collector.episodes), own_metrics))
        return self._ranks.broadcast(self._record(pool_reports(reports)) if reports else {})

    def _record(self, report: BatchReport) -> dict[str, Any]:
        """Log a batch's episodes, and return all its metrics."""
        self._log.add_episodes(self._progress.frames, report.episodes)
        return {"frames": self._progress.frames, **self._log.episode_metrics(), **report.metrics}

    def _finish(self) -> dict[str, Any]:
        """Write the summary, and return it."""
        summary = {
            "frames": self._progress.frames,
            "seconds": self._log.seconds,
            "seed": self._collector.seed,
            **self._log.episode_metrics(),
        }
        if self._progress.frames < self._collector.total_frames:
            summary["stopped_early"] = True
        for callback in self._callbacks:
            callback.after_training(self._progress, summary)
        self._log.add_summary(summary)
        return summary

    def _save(self) -> None:
        """Write a checkpoint, and tell the loggers and the callbacks."""
        path = self._write_checkpoint()
        self._ranks.on_rank_0(lambda: self._announce_checkpoint(path))

    def _announce_checkpoint(self, path: Path) -> None:
        # A resumed run does not repeat what follows, so that must not draw from the algorithm's random generators.
        with RngScope(derive_seed(self._collector.seed, SeedPurpose.LEARNER, self._progress.frames)):
            self._log.add_file(self._progress.frames, path)
            for callback in self._callbacks:
                callback.after_checkpoint(self._progress, path)

    def _write_checkpoint(self) -> Path:
        self._replicas.check()
        collector_state = self._collector.state_dict()
        policy_weights = collector_state.pop("policy")
        rank_states = self._ranks.gather(self._rank_state(collector_state))
        path = self._ranks.from_rank_0(lambda: self._write_file(policy_weights, rank_states))
        self._has_unsaved_updates = False
        self._stop_is_saved = self._progress.stop_requested
        return path

    def _rank_state(self, collector_state: dict[str, Any]) -> RankState:
        state: RankState = {
            "collector": collector_state,
            "algorithm": to_stored_state(self._algorithm.state_dict()),
            "callbacks": self._callbacks.user.state_dict(self._progress),
            "streams": to_serializable(get_global_rng_state()),
        }
        if self._ranks.rank > 0:
            state["algorithm"] = without_shared_parts(state["algorithm"])
            # Rank 0 conceals it again, under its names for the secrets.
            state["collector"] = reveal_own(collector_state)
        return state

    def _write_file(self, policy_weights: dict[str, Any], rank_states: Sequence[RankState]) -> Path:
        self._callbacks.episode_replays.finish()
        own_state, *other_states = rank_states
        checkpoint: Checkpoint = {
            "frames": self._progress.frames,
            "policy": policy_weights,
            "collector": own_state["collector"],
            "algorithm": own_state["algorithm"],
            "callbacks": own_state["callbacks"],
            "streams": own_state["streams"],
            "env_attrs": _storable_attrs(self._collector.env_attrs[0]),
            **self._log.state_dict(),
            "best": self._callbacks.evaluation.state_dict(),
            "tuning": self._callbacks.tuning.state_dict(),
            "other_ranks": other_states,
        }
        return self._run.checkpoints.save(checkpoint, self._checkpoints.keep)

    def _load_checkpoint(self, resume: RankResume) -> None:
        """Load all but the log's state and the random generators, which `_start` sees to."""
        checkpoint = resume.checkpoint
        self._progress.frames = checkpoint["frames"]
        self._collector.load_state_dict(resume.collector)
        self._algorithm.load_state_dict(from_stored_state(checkpoint["algorithm"]))
        self._callbacks.evaluation.load_state_dict(checkpoint["best"])
        self._callbacks.tuning.load_state_dict(checkpoint["tuning"])
        self._callbacks.user.load_state_dict(checkpoint["callbacks"], self._progress)
        self._stop_is_saved = self._progress.stop_requested


def _storable_attrs(env_attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out any value that only pickle could store. The collector warns of those when the run is resumed."""
    storable = {}
    for name, value in env_attrs.items():
        with contextlib.suppress(TypeError):
            storable[name] = to_serializable(value)
    return storable
