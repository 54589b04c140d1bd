"""Evaluation: exactly so many episodes, each on a seed of its own, each played to its end."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...common.keys import info_scalar
from ...specs import SpecRegistry
from ...specs.env_specs import leaves_of
from ...specs.leaves import Array
from ...specs.registry import EnvLike
from .episode_env import CAPPED
from .episodes import plan_episodes, play_episodes


@dataclass(frozen=True)
class Evaluation:
    """Each episode's return, length, seed and final info, in episode order; and any group of agents' returns."""

    returns: Array
    lengths: Array
    seeds: list[int]
    infos: list[dict[str, Any]]
    group_returns: dict[str, Array] = field(default_factory=dict)

    def summary(
        self,
        key: str | None = None,
        *,
        percentiles: Sequence[float] = (5, 25, 50, 75, 95),
        thresholds: Sequence[float] = (),
    ) -> dict[str, float]:
        """Statistics of the return (summed, if a vector), of a group's as `"return_GROUP"`, or of a final-info key.

        Raises:
            ValueError: Some episode's final info has no number under the key.
        """
        if key is None:
            values = self.returns.reshape(len(self.returns), -1).sum(1)
        elif key in (groups := {f"return_{group}": own for group, own in self.group_returns.items()}):
            values = groups[key]
        else:
            values = np.array([_number(info, key) for info in self.infos])
        error = values.std(ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.nan
        statistics = {
            "mean": values.mean(),
            "standard_error": error,
            "min": values.min(),
            "max": values.max(),
        }
        statistics |= {f"p{percent:g}": np.percentile(values, percent) for percent in percentiles}
        statistics |= {f"share_above_{threshold:g}": (values > threshold).mean() for threshold in thresholds}
        return {"episodes": len(values)} | {name: float(value) for name, value in statistics.items()}


def _number(info: dict[str, Any], key: str) -> float:
    if not isinstance(value := info_scalar(info, key), int | float):
        raise ValueError(f"a final info has no number under {key!r}; its keys are {list(info)}")
    return float(value)


def warn_of_capped(infos: Sequence[dict[str, Any]], max_steps: int | None) -> None:
    """And take the marks out of the final infos."""
    if capped := sum(bool(info.pop(CAPPED, False)) for info in infos):
        warnings.warn(f"{capped} of {len(infos)} episodes were cut off at max_steps={max_steps}", stacklevel=3)


def evaluate(
    env: EnvLike | Sequence[EnvLike],
    policy: Any,
    *,
    episodes: int = 100,
    seed: int = 0,
    num_envs: int | None = None,
    num_workers: int | None = None,
    greedy: bool = True,
    max_steps: int | None = None,
    env_attrs: dict[str, Any] | None = None,
    reset_options: Mapping[str, Any] | None = None,
    registry: SpecRegistry | None = None,
    random_groups: Sequence[str] = (),
) -> Evaluation:
    """Play episodes on distinct seeds. The caller's random streams and the policy stay as they were.

    Neither the seeds nor, with a greedy policy, the results depend on `num_envs` or `num_workers`.

    Args:
        env: As for a collector. With a list, episode `i` is played on env `i % len(env)`.
        policy: Runs in this process, on its own device. None plays random legal actions.
        episodes: How many. A longer evaluation starts with a shorter one's seeds.
        seed: Fixes the episodes' seeds, which are not those that a collector derives from it.
        num_envs: How many play at once. By default 16, or a list's length.
        num_workers: Processes for the envs. By default none, unless the recipe is isolated.
        greedy: Take the likeliest action, not a sample.
        max_steps: Cut episodes off here, with a warning. For envs that have no time limit.
        env_attrs: Set on each env before its first episode.
        reset_options: Given to every reset.
        registry: Where names are looked up.
        random_groups: With several agents, the groups that act at random, as opponents for the others.

    Raises:
        EnvError: An env raised, died, hung or returned bad data.
    """
    plan = plan_episodes(
        env, policy, episodes, seed, num_envs, num_workers, max_steps, env_attrs, reset_options, registry, random_groups
    )
    played, specs, _ = play_episodes(plan, policy, greedy)
    _, returns, lengths, infos, _ = zip(*played, strict=True)
    warn_of_capped(infos, max_steps)
    return Evaluation(
        np.array(returns),
        np.array(lengths),
        list(plan.seeds),
        list(infos),
        leaves_of(specs).group_returns(np.array(returns)),
    )
