"""The callback that evaluates the policy before each checkpoint, and the best checkpoint at the end of the run."""

from __future__ import annotations

import copy
import math
import warnings
from pathlib import Path
from typing import Any

from ..runs.checkpoint_folder import CheckpointFolder
from ..runs.checkpoints import BestScore, read_checkpoint
from ..runs.stored_policy import restore_policy
from ..tracking.run_log import RunLog
from .base import BuiltInCallback, Progress
from .evaluator import Evaluator
from .training_episodes import TrainingEpisodes


class EvaluationCallback(BuiltInCallback):
    """The owner of the best score so far. It decides which checkpoint is the best, and writes no file.

    Each checkpoint stores its `state_dict`. `CheckpointFolder` makes `best.pt` follow that, also after a kill.
    """

    def __init__(self, evaluator: Evaluator, checkpoints: CheckpointFolder, log: RunLog) -> None:
        self._evaluator = evaluator
        self._checkpoints = checkpoints
        self._log = log
        self._best_score: float | None = None
        self._best_frames: int | None = None
        self._evaluation_settings = ""  # The settings under which the best score was measured.
        self._best_file_is_outdated = False  # Whether `best.pt` was chosen under settings that have changed since.
        self._training_episodes = evaluator.new_training_episodes()  # None unless the run is judged by those.

    def check_options(self, progress: Progress) -> None:
        """Raise `ValueError` for an option that would otherwise fail only at an evaluation."""
        self._evaluator.check(progress.collector.policy)

    def before_training(self, progress: Progress) -> None:
        if progress.ranks.rank == 0 and not self._checkpoints.has_best():
            self._forget_best()  # Any checkpoint that had the saved score is lost.

    def after_update(self, progress: Progress, metrics: dict[str, Any]) -> None:
        if self._training_episodes is not None:
            self._training_episodes.add(progress.collector.episodes, progress.ranks)

    def evaluate(self, progress: Progress) -> dict[str, float]:
        """Score the policy for the checkpoint that is about to be written. Return its metrics, if there are any."""
        self._forget_best_if_settings_changed()
        if not self._evaluator.options.episodes:
            return {}
        try:
            results = self._checkpoint_metrics(progress)
        except Exception as error:  # The checkpoint that follows matters more.
            warnings.warn(f"evaluating at {progress.frames} frames failed, and training goes on: {error}", stacklevel=1)
            return {}
        if not results:
            return {}

        score = self._evaluator.score(results)
        score_to_beat = -math.inf if self._best_score is None else self._best_score
        if score >= score_to_beat:  # Of equal scores the later wins, having trained for longer. NaN never does.
            self._best_score = score
            self._best_frames = progress.frames
        return results

    def _checkpoint_metrics(self, progress: Progress) -> dict[str, float]:
        if self._training_episodes is None:
            return self._evaluator.checkpoint_metrics(progress.collector.policy)
        latest = self._training_episodes.latest(self._evaluator.options.episodes)
        # Until every env has finished an episode, those that have are the short ones.
        if latest is None or self._training_episodes.num_envs_without_any():
            return {}
        return self._evaluator.metrics_of(latest)

    def _forget_best_if_settings_changed(self) -> None:
        settings = self._evaluator.settings_text()
        if settings == self._evaluation_settings:
            return
        if self._best_frames is not None:
            self._best_file_is_outdated = True
        self._forget_best()
        self._evaluation_settings = settings

    def _forget_best(self) -> None:
        self._best_score = None
        self._best_frames = None

    def after_checkpoint(self, progress: Progress, path: Path) -> None:
        self._best_file_is_outdated = False  # Saving has set it aside.

    def after_training(self, progress: Progress, summary: dict[str, Any]) -> None:
        self._checkpoints.settle_best(self.state_dict())  # The file may have been damaged or removed during the run.
        best = read_checkpoint(self._checkpoints.find("best"))
        summary["best_frames"] = best["frames"]

        env_name = self._evaluator.env_name()
        if env_name is not None:
            summary["eval_env"] = env_name
        results: dict[str, float]
        if not self._evaluator.options.final_episodes:
            results = {}
        elif self._training_episodes is not None:
            results = self._final_training_metrics(self._training_episodes)
        else:
            policy = copy.deepcopy(progress.collector.policy)
            restore_policy(policy, best)
            results = self._evaluator.final_metrics(policy)
        summary.update(results)
        self._log.add_final_evaluation(progress.frames, results)

    def _final_training_metrics(self, episodes: TrainingEpisodes) -> dict[str, float]:
        latest = episodes.latest(self._evaluator.options.final_episodes)
        if latest is None:
            warnings.warn("no training episode has ended, so the summary has no evaluation", stacklevel=1)
            return {}
        if episodes.num_envs_without_any():
            message = f"{episodes.num_envs_without_any()} envs have finished no episode"
            warnings.warn(f"{message}, so the summary's evaluation favours short ones", stacklevel=1)
        return self._evaluator.final_metrics_of(latest)

    def state_dict(self) -> BestScore:
        state: BestScore = {
            "score": self._best_score,
            "frames": self._best_frames,
            "yardstick": self._evaluation_settings,
            "superseded": self._best_file_is_outdated,
        }
        if self._training_episodes is not None:
            state["training_episodes"] = self._training_episodes.state_dict()
        return state

    def load_state_dict(self, state: BestScore) -> None:
        self._best_score = state["score"]
        self._best_frames = state["frames"]
        self._evaluation_settings = state["yardstick"]
        if self._training_episodes is not None and "training_episodes" in state:
            self._training_episodes.load_state_dict(state["training_episodes"])
