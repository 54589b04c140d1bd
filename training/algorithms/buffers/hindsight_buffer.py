"""Hindsight experience replay (Andrychowicz et al., 2017), with the paper's "future" strategy."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDictBase

from ....common.keys import Array, Key
from ....specs import EnvSpecs
from ..settings import check_setting
from .episode_index import EpisodeIndex
from .goals import GoalEnv, find_goal_keys
from .n_step import Outcomes, join_steps, stored_outcomes
from .replay_buffer import ReplayBuffer

if TYPE_CHECKING:
    from ....collectors import MultiSyncCollector


class HindsightBuffer(ReplayBuffer):
    """Gives a sampled transition, as its `desired_goal`, one that was achieved at or after it in its episode.

    The observation needs an `achieved_goal` and a `desired_goal`, as in Gymnasium-Robotics. The new reward is the env's
    `compute_reward(achieved_goal, desired_goal, info)`, with an empty info. If the env has `compute_terminated`, that
    decides whether the new goal ends the episode.

    Args:
        specs, capacity, n_steps: As for `ReplayBuffer`.
        relabel_fraction: The chance that a sampled transition gets a new goal.
        env: Any object with those methods. By default `attach_collector` builds one more of the collector's envs.

    Raises:
        ValueError: The env does not follow that convention.
    """

    def __init__(
        self, specs: EnvSpecs, capacity: int, *, n_steps: int = 1, relabel_fraction: float = 0.8, env: Any = None
    ) -> None:
        super().__init__(specs, capacity, n_steps=n_steps)
        self._specs = specs
        self._keys = find_goal_keys(specs)
        self._relabel_fraction = check_setting("relabel_fraction", relabel_fraction, is_fraction=True)
        self._episodes = EpisodeIndex(self._storage)
        self._given_or_built_env = None if env is None else GoalEnv(env, specs)
        self._collector: MultiSyncCollector | None = None  # The one whose env was built, if any.

    def attach_collector(self, collector: MultiSyncCollector) -> None:
        if self._given_or_built_env is not None:
            return
        source, *others = collector.sources
        if any(other != source for other in others):
            raise ValueError(
                "hindsight replay needs one compute_reward, and the collector's envs differ. "
                "If one serves them all, give HindsightBuffer that env as env=."
            )
        env = source.build()
        weakref.finalize(self, env.close)
        self._given_or_built_env = GoalEnv(env, self._specs)
        self._collector = collector

    @property
    def _env(self) -> GoalEnv:
        if self._given_or_built_env is None:
            raise ValueError("outside train(), give HindsightBuffer an env=, or first call attach_collector(collector)")
        return self._given_or_built_env

    def add(self, batch: TensorDictBase) -> None:
        if self._collector is not None:
            self._env.set_attrs(self._collector.env_attrs[0])
        self._check_rewards(batch)
        super().add(batch)
        self._episodes.add(self._storage.latest_rows(batch.numel()))

    def _check_rewards(self, batch: TensorDictBase) -> None:
        """New rewards must be on the scale of the stored ones, which a wrapper may have changed."""
        frames = batch.flatten(0, batch.ndim - 1) if batch.ndim > 1 else batch
        paid = frames["next", *self._specs.reward_key].numpy(force=True).ravel()
        achieved = frames["next", *self._keys.achieved].numpy(force=True)
        computed = self._env.reward(achieved, frames[self._keys.desired].numpy(force=True))
        differing = np.flatnonzero(~np.isclose(paid, computed, rtol=1e-3, atol=1e-4))
        if len(differing) == 0:
            return
        problem = "hindsight replay needs rewards that equal the env's compute_reward of a step's goals"
        if self.num_frames == 0:
            row = differing[0]
            raise ValueError(
                f"{problem}, but one is {paid[row]:g} where that gives {computed[row]:g}. "
                "Remove any wrapper that changes rewards or goals, or give it a compute_reward of its own."
            )
        warnings.warn(f"{problem}, and some now differ", stacklevel=1)

    def _transitions_at(self, rows: Array, gamma: float) -> dict[Key, Array]:
        chances, fractions = torch.rand(2, len(rows), dtype=torch.float64).numpy()
        relabeled = np.flatnonzero(chances < self._relabel_fraction)
        if len(relabeled) == 0:
            return super()._transitions_at(rows, gamma)
        later_rows = self._episodes.later_rows(rows[relabeled], fractions[relabeled])
        goals = self._achieved_by(later_rows)

        outcomes_of = functools.partial(self._outcomes, relabeled=relabeled, goals=goals)
        transitions = join_steps(self._storage, rows, self.n_steps, gamma, outcomes_of)
        transitions[self._keys.desired][relabeled] = goals
        transitions["next", *self._keys.desired][relabeled] = goals
        return transitions

    def _achieved_by(self, rows: Array) -> Array:
        return self._storage.read_key(("next", *self._keys.achieved), rows)

    def _outcomes(self, rows: Array, relabeled: Array, goals: Array) -> Outcomes:
        """What the steps at these rows led to, if those at the positions `relabeled` had had these goals."""
        reward, terminated, done = stored_outcomes(self._storage, rows)
        achieved = self._achieved_by(rows[relabeled])
        reward[relabeled] = self._env.reward(achieved, goals)

        # An end that the old goal brought about is no termination now, though nothing was collected after it.
        ended = relabeled[terminated[relabeled]]
        old_goals = self._storage.read_key(self._keys.desired, rows[ended])
        terminated[ended] = ~self._env.terminated(self._achieved_by(rows[ended]), old_goals)
        terminated[relabeled] |= self._env.terminated(achieved, goals)
        return Outcomes(reward, terminated, done | terminated)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._episodes = EpisodeIndex(self._storage)
