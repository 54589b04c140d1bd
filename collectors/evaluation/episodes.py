"""Plays the episodes of an `EpisodePlan`, each to its end: on envs that stand apart, or else in `rounds.py`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any

from gymnasium.vector import AutoresetMode

from ...common.eval_mode import in_eval_mode
from ..batches.segment import FinishedEpisode
from ..env_groups.protocol import UnexpectedBatchError
from ..env_groups.shard import EnvBuilder, Seeding
from ..parallel.shared_envs import SharedEnvs
from .episode_env import build_episode_env
from .episode_plan import EpisodePlan
from .fixed_rows import FixedRows
from .player import OnTrajectory, PlayedEpisodes, Player
from .rounds import play_in_rounds
from .simulator import EnvKeeper


def play_episodes(
    plan: EpisodePlan, policy: Any, greedy: bool, on_trajectory: OnTrajectory | None = None
) -> PlayedEpisodes:
    """With `on_trajectory`, that gets each episode and all its steps as soon as it ends."""
    if plan.keeper is not None:
        with plan.keeper.using(plan.attrs) as held:
            return play_in_rounds(held, plan, policy, greedy, on_trajectory)

    build_env = functools.partial(
        build_episode_env, max_steps=plan.max_steps, record=plan.record, tell_spec=plan.tell_spec
    )
    try:
        return play_apart(plan, build_env, policy, greedy, on_trajectory)
    except UnexpectedBatchError:
        source, *others = plan.all_envs.sources
        if any(other != source for other in others):
            raise ValueError("a batched TorchRL env cannot be listed with others. Evaluate each alone.") from None
    with contextlib.closing(EnvKeeper(source, len(plan.all_envs), plan.seed)) as keeper:
        return play_episodes(plan._replace(keeper=keeper), policy, greedy, on_trajectory)


def play_apart(
    plan: EpisodePlan, build_env: EnvBuilder, policy: Any, greedy: bool, on_trajectory: OnTrajectory | None = None
) -> PlayedEpisodes:
    """Play on envs that each have one member."""
    num_envs = len(plan.all_envs)
    all_envs = dataclasses.replace(plan.all_envs, build_env=build_env)
    seeding = Seeding(plan.seed, attrs=[plan.attrs] * num_envs, fixed_env_seeds=plan.episode_seeds[:num_envs])

    envs = SharedEnvs(all_envs, plan.workers, seeding)
    workers = envs.workers
    try:
        workers.ensure_ready()
        with workers.scope, in_eval_mode(policy):
            episodes = _EpisodeLoop(envs, plan, Player(envs, plan, policy, greedy, on_trajectory)).run()
    except BaseException:
        workers.close(abort=True)
        raise
    workers.close()
    modules = {module for metadata in workers.metadata for module in metadata.modules}
    return PlayedEpisodes(episodes, workers.specs, modules)


class _EpisodeLoop:
    """Unlike a rollout, it resets each env itself, on the next episode's seed. An env with none left stands still."""

    def __init__(self, envs: SharedEnvs, plan: EpisodePlan, player: Player) -> None:
        self._envs = envs
        self._seeds = plan.episode_seeds
        self._player = player
        self._episode_numbers = list(range(len(plan.all_envs)))  # The episode that each env is playing.
        self._idle_envs: list[int] = []

    def run(self) -> list[FinishedEpisode]:
        player = self._player
        played: dict[int, FinishedEpisode] = {}
        self._envs.set_mode(AutoresetMode.DISABLED)
        with player.forward.acting() as policy_fn:
            fixed_rows = FixedRows(policy_fn)
            fixed_rows.assign(self._episode_numbers)
            inference = player.start(fixed_rows)
            while len(self._idle_envs) < len(self._episode_numbers):
                finished = player.step(inference, self._idle_envs).finished_episodes()
                if player.keeper is None:
                    played |= {self._episode_numbers[episode.env_index]: episode for episode in finished}
                else:
                    player.keeper.end_step(finished, self._episode_numbers, self._playing_envs())
                if finished:
                    self._begin_next_episodes([episode.env_index for episode in finished])
                    fixed_rows.assign(self._episode_numbers)
        return [played[number] for number in sorted(played)]

    def _playing_envs(self) -> list[int]:
        return [index for index, number in enumerate(self._episode_numbers) if number < len(self._seeds)]

    def _begin_next_episodes(self, env_indices: list[int]) -> None:
        seeds = {}
        for index in env_indices:
            self._episode_numbers[index] += len(self._episode_numbers)
            if self._episode_numbers[index] < len(self._seeds):
                seeds[index] = self._seeds[self._episode_numbers[index]]
            else:
                self._idle_envs.append(index)
        self._envs.reset(seeds)
