"""How a run's policy is evaluated: on which envs and seeds, and with which options.

The evaluation callback decides when. Episode replays are played under the same conditions.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...collectors import Evaluation, MultiSyncCollector, evaluate
from ...common.arguments import whole_number
from ...common.machine import can_fork
from ...common.opponents import OPPONENTS
from ...common.secrets import conceal
from ...common.seeds import SeedPurpose, derive_seed
from ...common.serializable import jsonable
from ...common.transform_statistics import without_statistics
from ...specs import EnvSource
from ..runs.description import distinct_envs, env_recipes

# Each stands for a set of seeds. The final evaluation has its own, so that choosing the best cannot flatter it.
_CHECKPOINT_SEEDS = 0
_FINAL_SEEDS = 1


@dataclass
class EvalOptions:
    """`train`'s `evaluation`."""

    episodes: int = 10  # At each checkpoint. With 0, the last checkpoint is the best.
    final_episodes: int = 100  # Of the best checkpoint, for the summary.
    key: str | None = None  # A final-info key to choose the best by, in place of the return.
    greedy: bool = True
    num_envs: int = 16
    max_steps: int | None = 30_000
    env_attrs: Mapping[str, Any] | None = None  # These go over the attributes that are in force in training.

    def __post_init__(self) -> None:
        self.episodes = whole_number("episodes", self.episodes, 0)
        self.final_episodes = whole_number("final_episodes", self.final_episodes, 0)
        self.num_envs = whole_number("num_envs", self.num_envs, 1)
        if self.max_steps is not None:
            self.max_steps = whole_number("max_steps", self.max_steps, 1)
        if self.key == "return":
            self.key = None


class Evaluator:
    """Plays episodes on new envs that are built and set as the collector's are. It keeps no state."""

    def __init__(self, collector: MultiSyncCollector, options: EvalOptions) -> None:
        self.options = options
        self._collector = collector
        self._own_env_attrs = dict(options.env_attrs) if options.env_attrs else {}

    def check_env_attrs(self) -> None:
        """Raise `ValueError` now for an attribute that the envs lack, and not at the first evaluation."""
        for name in self._own_env_attrs:
            try:
                self._collector.get_env_attr(name)
            except AttributeError as error:
                raise ValueError(f"in the evaluation's env_attrs: {error}") from None

    def env_attrs(self) -> dict[str, Any]:
        """What to set on the new envs."""
        return {**self._collector.env_attrs[0], **self._own_env_attrs}

    def envs(self) -> EnvSource | list[EnvSource]:
        """One source if the collector's envs are all alike, and otherwise a list of the distinct ones."""
        sources = distinct_envs(self._collector)
        return sources[0] if len(sources) == 1 else sources

    def checkpoint_metrics(self, policy: Any) -> dict[str, float]:
        """Evaluate on seeds that are the same at every checkpoint."""
        result = self._play(policy, self.options.episodes, _CHECKPOINT_SEEDS)
        return self._metrics(result)

    def final_metrics(self, policy: Any) -> dict[str, float]:
        result = self._play(policy, self.options.final_episodes, _FINAL_SEEDS)
        return {"eval_episodes": len(result.seeds), **self._metrics(result)}

    def score(self, metrics: Mapping[str, float]) -> float:
        """The one metric by which checkpoints are ranked."""
        return metrics[_metric_name(self.options.key, "mean")]

    def _play(self, policy: Any, num_episodes: int, seeds: int) -> Evaluation:
        envs = self.envs()
        return evaluate(
            envs,
            policy,
            episodes=num_episodes,
            seed=derive_seed(self._collector.seed, SeedPurpose.EVALUATION, 0, seeds),
            num_envs=None if isinstance(envs, list) else self.options.num_envs,
            # In another process, these envs cannot disturb the ones that are training.
            num_workers=1 if can_fork() else 0,
            greedy=self.options.greedy,
            max_steps=self.options.max_steps,
            # The policy brings the statistics that it was trained under, which may be older than the collector's.
            env_attrs=without_statistics(self.env_attrs()),
            reset_options=self._collector.reset_options,
        )

    def _metrics(self, result: Evaluation) -> dict[str, float]:
        keys: list[str | None] = [None]  # None stands for the return.
        if self.options.key is not None:
            keys.append(self.options.key)
        keys += [f"return_{group}" for group in result.group_returns]

        metrics = {"eval_length_mean": float(result.lengths.mean())}
        for key in keys:
            summary = result.summary(key)
            metrics[_metric_name(key, "mean")] = summary["mean"]
            if len(result.seeds) > 1:
                metrics[_metric_name(key, "standard_error")] = summary["standard_error"]
        return metrics

    def settings_text(self) -> str:
        """All that must be the same for two scores to be compared.

        Checkpoints store this text. Any change to its form would make every resumed run forget its best score.
        """
        env_attrs = without_statistics(self.env_attrs())
        # Self-play changes the training envs' opponents all the time, so only the evaluation's own count.
        env_attrs[OPPONENTS] = self._own_env_attrs.get(OPPONENTS)

        recipes = env_recipes(self._collector)
        if recipes is not None:
            for recipe in recipes:
                recipe.pop("tuples", None)

        options = self.options
        settings: list[Any] = [options.episodes, options.key, options.greedy, options.max_steps, env_attrs, recipes]
        if self._collector.reset_options:
            settings.append(self._collector.reset_options)
        return json.dumps(conceal(jsonable(settings)), sort_keys=True, default=lambda value: type(value).__name__)


def final_metric_names(options: EvalOptions) -> list[str]:
    """Name what `Evaluator.final_metrics` will add to a run's summary, apart from the metrics of groups of agents."""
    if options.final_episodes == 0:
        return []
    keys = [None, options.key] if options.key else [None]
    names = ["eval_episodes", "eval_length_mean"]
    for key in keys:
        names.append(_metric_name(key, "mean"))
        if options.final_episodes > 1:
            names.append(_metric_name(key, "standard_error"))
    return names


def _metric_name(key: str | None, statistic: str) -> str:
    if not key:
        key = "return"
    return f"eval_{key}_{statistic}"
