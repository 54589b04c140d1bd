"""`evaluate`: exactly so many episodes, each on a seed of its own, each played to its end."""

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
from .episode_env import CUT_OFF
from .episode_plan import plan_episodes
from .episodes import play_episodes
from .simulator import BatchedSimulator


@dataclass(frozen=True)
class Evaluation:
    """The episodes that `evaluate` played, in the order of their seeds.

    Attributes:
        returns: Each episode's sum of rewards. It has a column for each component of a vector reward.
        lengths: Each episode's number of steps.
        seeds: The seed of each episode's reset.
        infos: The info of each episode's last step.
        group_returns: With several agents, each group's returns by its name.
    """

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
        values = self._values_of(key)
        standard_error = values.std(ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.nan
        statistics = {"mean": values.mean(), "standard_error": standard_error, "min": values.min(), "max": values.max()}
        for percent in percentiles:
            statistics[f"p{percent:g}"] = np.percentile(values, percent)
        for threshold in thresholds:
            statistics[f"share_above_{threshold:g}"] = (values > threshold).mean()
        return {"episodes": len(values)} | {name: float(value) for name, value in statistics.items()}

    def _values_of(self, key: str | None) -> Array:
        """One number for each episode."""
        if key is None:
            totals: Array = self.returns.reshape(len(self.returns), -1).sum(1)
            return totals
        for group, returns in self.group_returns.items():
            if key == f"return_{group}":
                return returns
        return np.array([_number_in(info, key) for info in self.infos])


def _number_in(info: dict[str, Any], key: str) -> float:
    value = info_scalar(info, key)
    if not isinstance(value, int | float):
        raise ValueError(f"a final info has no number under {key!r}; its keys are {list(info)}")
    return float(value)


def warn_of_cut_episodes(was_cut_off: Sequence[bool], max_steps: int | None) -> None:
    if any(was_cut_off):
        message = f"{sum(was_cut_off)} of {len(was_cut_off)} episodes were cut off at max_steps={max_steps}"
        warnings.warn(message, stacklevel=3)


def evaluate(
    env: EnvLike | Sequence[EnvLike] | BatchedSimulator,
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

    Neither the seeds nor, with a greedy policy, the results depend on `num_envs` or `num_workers`. That does not
    hold for a `BatchedSimulator` or a batched TorchRL env, whose members may all draw from the seed of the first.

    Args:
        env: As for a collector, or a `BatchedSimulator`. With a list, episode `i` is played on env `i % len(env)`.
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
        env,
        policy,
        episodes=episodes,
        seed=seed,
        num_envs=num_envs,
        num_workers=num_workers,
        max_steps=max_steps,
        env_attrs=env_attrs,
        reset_options=reset_options,
        registry=registry,
        random_groups=random_groups,
    )
    played = play_episodes(plan, policy, greedy)
    infos = [episode.info for episode in played.episodes]
    was_cut_off = [info.pop(CUT_OFF, False) for info in infos]
    warn_of_cut_episodes(was_cut_off, max_steps)

    returns = np.array([episode.return_ for episode in played.episodes])
    lengths = np.array([episode.length for episode in played.episodes])
    return Evaluation(returns, lengths, list(plan.episode_seeds), infos, leaves_of(played.specs).group_returns(returns))
