"""Plays the episodes of an `EpisodePlan`, each to its end."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from ...common.eval_mode import in_eval_mode
from ...common.keys import Values
from ...common.seeds import SeedPurpose, seed_sequence
from ...specs import EnvSpecs
from ...specs.env_specs import leaves_of
from ..batches.masks import check_some_action_is_legal, find_masked_actions
from ..batches.segment import FinishedEpisode
from ..env_groups.shard import Seeding
from ..inference.devices import resolve_device
from ..inference.forward import select_forward
from ..inference.inference import Inference
from ..inference.preparing import prepare_policy
from ..inference.random_actions import RandomActions
from ..inference.recurrent_state import initial_state
from ..inference.staging import staging_for
from ..parallel.shared_envs import SharedEnvs
from .episode_env import build_episode_env
from .episode_plan import EpisodePlan
from .fixed_rows import FixedRows
from .trajectories import Trajectory, TrajectoryKeeper


class PlayedEpisodes(NamedTuple):
    episodes: list[FinishedEpisode]  # In the order of the plan's seeds.
    specs: EnvSpecs
    modules: set[str]  # Those that the envs come from.


def play_episodes(
    plan: EpisodePlan, policy: Any, greedy: bool, on_trajectory: Callable[[Trajectory], None] | None = None
) -> PlayedEpisodes:
    """With `on_trajectory`, that gets each episode and all its steps as soon as it ends, and the result has none."""
    num_envs = len(plan.all_envs)
    build_env = functools.partial(
        build_episode_env, max_steps=plan.max_steps, record=plan.record, tell_spec=plan.tell_spec
    )
    all_envs = dataclasses.replace(plan.all_envs, build_env=build_env)
    seeding = Seeding(plan.seed, attrs=[plan.attrs] * num_envs, fixed_env_seeds=plan.episode_seeds[:num_envs])

    envs = SharedEnvs(all_envs, plan.workers, seeding)
    workers = envs.workers
    try:
        workers.ensure_ready()
        with workers.scope, in_eval_mode(policy):
            episodes = _EpisodeLoop(envs, plan, policy, greedy, on_trajectory).run()
    except BaseException:
        workers.close(abort=True)
        raise
    workers.close()
    modules = {module for metadata in workers.metadata for module in metadata.modules}
    return PlayedEpisodes(episodes, workers.specs, modules)


class _EpisodeLoop:
    """Unlike a rollout, it resets each env itself, on the next episode's seed. An env with none left stands still."""

    def __init__(
        self,
        envs: SharedEnvs,
        plan: EpisodePlan,
        policy: Any,
        greedy: bool,
        on_trajectory: Callable[[Trajectory], None] | None,
    ) -> None:
        layout = envs.workers.layout
        device = resolve_device(None, policy)
        if policy is not None:
            prepare_policy(policy, layout, device, plan.seed)
        num_envs = len(plan.all_envs)

        self._envs = envs
        self._plan = plan
        self._policy = policy
        self._episode_numbers = list(range(num_envs))  # The episode that each env is playing.
        self._masks = find_masked_actions(layout)
        self._staging = staging_for(layout, envs.arrays, device)
        self._forward = select_forward(policy, layout, "DETERMINISTIC" if greedy else "RANDOM")
        rng = np.random.default_rng(seed_sequence(plan.seed, SeedPurpose.ACTIONS))
        self._random_actions = RandomActions(layout, rng, slice(0, num_envs), num_envs)
        self._random_keys = [
            (group, *leaf.key)
            for group in plan.random_groups
            for leaf in leaves_of(layout.specs.of_agent(group)).action
        ]
        self._keeper = None
        if on_trajectory is not None:
            self._keeper = TrajectoryKeeper(layout, envs.arrays, self._forward, on_trajectory)

    def run(self) -> list[FinishedEpisode]:
        played: dict[int, FinishedEpisode] = {}
        self._envs.set_mode(AutoresetMode.DISABLED)
        recurrent = initial_state(self._policy, len(self._episode_numbers), self._staging.device)
        random_actions = self._random_actions if self._policy is None else None
        with self._forward.acting() as policy_fn:
            fixed_rows = FixedRows(policy_fn)
            fixed_rows.assign(self._episode_numbers)
            inference = Inference(self._forward, fixed_rows, self._staging, recurrent, random_actions)
            while min(self._episode_numbers) < len(self._plan.episode_seeds):
                finished = self._step(inference)
                if not finished:
                    continue
                if self._keeper is None:
                    played |= {self._episode_numbers[episode.env_index]: episode for episode in finished}
                self._begin_next_episodes([episode.env_index for episode in finished])
                fixed_rows.assign(self._episode_numbers)
        return [played[number] for number in sorted(played)]

    def _step(self, inference: Inference) -> list[FinishedEpisode]:
        self._check_masks()
        decision = inference.decide()
        inference.commit(decision)
        self._forward.check(decision.values)
        values = self._with_random_groups(decision.values)
        self._staging.write_actions(values)

        if self._keeper is not None:
            self._keeper.begin_step(values)
        finished = self._envs.step(self._envs.workers.indices).finished_episodes()
        if self._keeper is not None:
            self._keeper.end_step(finished, self._episode_numbers)
        return finished

    def _check_masks(self) -> None:
        if not self._masks:
            return
        num_episodes = len(self._plan.episode_seeds)
        idle_envs = [index for index, number in enumerate(self._episode_numbers) if number >= num_episodes]
        check_some_action_is_legal(self._masks, self._envs.workers.layout, self._envs.arrays, 0, idle_envs)

    def _with_random_groups(self, values: Values) -> Values:
        if not self._random_keys:
            return values
        actions = self._random_actions.draw(self._envs.arrays).actions
        return values | {key: actions[key] for key in self._random_keys}

    def _begin_next_episodes(self, env_indices: list[int]) -> None:
        seeds = {}
        for index in env_indices:
            self._episode_numbers[index] += len(self._episode_numbers)
            if self._episode_numbers[index] < len(self._plan.episode_seeds):
                seeds[index] = self._plan.episode_seeds[self._episode_numbers[index]]
        self._envs.reset(seeds)
