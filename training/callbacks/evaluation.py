"""Evaluating a policy during its run, and remembering which checkpoint was best."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...collectors import Evaluation, MultiSyncCollector, evaluate
from ...common.arguments import whole_number
from ...common.machine import can_fork
from ...common.secrets import conceal
from ...common.seeds import SeedPurpose, derive_seed
from ...common.serializable import jsonable
from ...common.transform_statistics import STATISTICS


@dataclass(frozen=True)
class EvalOptions:
    episodes: int = 10  # at each checkpoint; 0 makes the last checkpoint the best
    final_episodes: int = 100  # for the summary: the best checkpoint, on seeds that did not choose it
    key: str | None = None  # a final-info key to choose the best by, in place of the return
    greedy: bool = True
    num_envs: int = 16
    max_steps: int | None = 30_000
    env_attrs: Mapping[str, Any] | None = None  # over those in force in training


class Evaluator:
    def __init__(self, collector: MultiSyncCollector, options: EvalOptions) -> None:
        self._collector = collector
        counts = {name: whole_number(name, getattr(options, name), 0) for name in ("episodes", "final_episodes")}
        counts["num_envs"] = whole_number("num_envs", options.num_envs, 1)
        if options.max_steps is not None:
            counts["max_steps"] = whole_number("max_steps", options.max_steps, 1)
        self.options = replace(options, key=None if options.key == "return" else options.key, **counts)  # type: ignore[arg-type]
        self.best: float | None = None
        self.best_frames: int | None = None
        self.superseded = False  # whether the stored best checkpoint was chosen in another way
        self._measured_by = ""

    @property
    def env_attrs(self) -> dict[str, Any]:
        return {**self._collector.env_attrs[0], **(self.options.env_attrs or {})}

    @property
    def envs(self) -> Any:
        """One env, or a list of the distinct ones."""
        distinct = list({id(source): source for source in self._collector.sources}.values())
        return distinct if any(source != distinct[0] for source in distinct) else distinct[0]

    def _play(self, policy: Any, episodes: int, purpose: int) -> Evaluation:
        options, collector, envs = self.options, self._collector, self.envs
        return evaluate(
            envs,
            policy,
            episodes=episodes,
            seed=derive_seed(collector.seed, SeedPurpose.EVALUATION, 0, purpose),
            num_envs=None if isinstance(envs, list) else options.num_envs,
            # In another process, so that these envs cannot disturb the ones that are training.
            num_workers=int(can_fork()),
            greedy=options.greedy,
            max_steps=options.max_steps,
            env_attrs={name: value for name, value in self.env_attrs.items() if name != STATISTICS},  # the policy's own
            reset_options=collector.reset_options,
        )

    def _metrics(self, result: Evaluation, keys: Sequence[str | None]) -> dict[str, float]:
        metrics = {"eval_length_mean": float(result.lengths.mean())}
        for key in [*keys, *(f"return_{group}" for group in result.group_returns)]:
            summary = result.summary(key)
            metrics[f"eval_{key or 'return'}_mean"] = summary["mean"]
            if len(result.seeds) > 1:
                metrics[f"eval_{key or 'return'}_standard_error"] = summary["standard_error"]
        return metrics

    def during(self, frames: int) -> dict[str, float]:
        """Always on the same seeds. Of equal scores the later wins, having trained longer."""
        if (yardstick := self._yardstick()) != self._measured_by:
            self.superseded |= self.best_frames is not None
            self.best, self.best_frames, self._measured_by = None, None, yardstick
        if not self.options.episodes:
            return {}
        try:
            result = self._play(self._collector.policy, self.options.episodes, 0)
            metrics = self._metrics(result, [None, self.options.key])
        except Exception as error:  # the checkpoint that follows matters more
            warnings.warn(f"evaluating at {frames} frames failed, and training goes on: {error}", stacklevel=1)
            return {}
        score = metrics[f"eval_{self.options.key or 'return'}_mean"]
        if score >= (-math.inf if self.best is None else self.best):
            self.best, self.best_frames = score, frames
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {
            "score": self.best,
            "frames": self.best_frames,
            "yardstick": self._measured_by,
            "superseded": self.superseded,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best, self.best_frames, self._measured_by = state["score"], state["frames"], state["yardstick"]

    def _yardstick(self) -> str:
        """All that must be the same for two scores to be compared. Self-play's changing opponents are let pass."""
        options, attrs = self.options, self.env_attrs
        attrs.pop(STATISTICS, None)
        attrs["opponents"] = (options.env_attrs or {}).get("opponents")
        recipes = self.recipes()
        for recipe in recipes or ():
            recipe.pop("tuples", None)
        parts: list[Any] = [options.episodes, options.key, options.greedy, options.max_steps, attrs, recipes]
        parts += [self._collector.reset_options] if self._collector.reset_options else []
        return json.dumps(conceal(jsonable(parts)), sort_keys=True, default=lambda value: type(value).__name__)

    def final(self, policy: Any) -> dict[str, float]:
        if not self.options.final_episodes:
            return {}
        result = self._play(policy, self.options.final_episodes, 1)
        return {"eval_episodes": len(result.seeds)} | self._metrics(result, [None, self.options.key])

    def recipes(self) -> list[dict[str, Any]] | None:
        """The envs as plain data, unless one is a callable."""
        sources = envs if isinstance(envs := self.envs, list) else [envs]
        return None if any(s.factory for s in sources) else [s.recipe.to_dict() for s in sources]
