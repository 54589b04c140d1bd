"""Plays the episodes of an `EpisodePlan` on one batched env, in rounds.

A round resets all members, and counts the first episode of each. To take the first episodes that end, or those that end
within some number of steps, would favour short ones.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

from ...common.eval_mode import in_eval_mode
from ...common.seeds import SeedPurpose, derive_seed, distinct_seeds
from ...specs import EnvRecipe, EnvSource
from ...specs.live_envs import unbatch
from ..batches.layout import TRUNCATED
from ..batches.segment import FinishedEpisode
from ..env_groups.infos import batch_infos
from ..env_groups.protocol import SAME_STEP
from ..env_groups.shard import Seeding
from ..env_groups.step_writer import return_so_far
from ..parallel.shared_envs import SharedEnvs, StepResult
from ..parallel.worker_options import WorkerOptions
from .episode_env import CUT_OFF, freeze_statistics, warn_of_misleading_results
from .episode_plan import EpisodePlan
from .held_env import HeldEnv
from .player import OnTrajectory, PlayedEpisodes, Player


def play_in_rounds(
    held: HeldEnv, plan: EpisodePlan, policy: Any, greedy: bool, on_trajectory: OnTrajectory | None
) -> PlayedEpisodes:
    """With n members, episode `i` is played by member `i % n`. The env has been given the plan's attributes."""
    warn_of_misleading_results(held.adapter.env)
    freeze_statistics(held.adapter.env, warn_if_blank=True)
    all_numbers = range(len(plan.episode_seeds))
    # The last round may have spare members, which need seeds too.
    all_seeds = distinct_seeds(plan.seed, len(all_numbers) + held.num_envs)

    episodes = []
    for start in all_numbers[:: held.num_envs]:
        members = slice(start, start + held.num_envs)
        round_plan = plan._replace(
            seed=derive_seed(plan.seed, SeedPurpose.EPISODE, start), episode_seeds=all_seeds[members]
        )
        envs = _reset_for_round(held, round_plan, needs_host_arrays=on_trajectory is not None)
        workers = envs.workers
        try:
            workers.ensure_ready()
            with workers.scope, in_eval_mode(policy):
                player = Player(envs, round_plan, policy, greedy, on_trajectory)
                episodes += _play_round(envs, player, all_numbers[members], plan.max_steps)
        finally:
            workers.close()
    return PlayedEpisodes(episodes, workers.specs, workers.metadata[0].modules)


def _reset_for_round(held: HeldEnv, plan: EpisodePlan, needs_host_arrays: bool) -> SharedEnvs:
    adapter = held.prepare_for(plan.episode_seeds)
    source = EnvSource(EnvRecipe(held.source.label, batched=True), lambda: adapter)
    all_envs = dataclasses.replace(
        plan.all_envs,
        sources=(source,) * held.num_envs,
        total_envs=held.num_envs,
        size_is_default=False,
        borrowed=True,
        stays_on_device=not needs_host_arrays,
    )
    return SharedEnvs(all_envs, WorkerOptions(num_workers=0), Seeding(plan.seed, fixed_env_seeds=plan.episode_seeds))


def _play_round(envs: SharedEnvs, player: Player, numbers: range, max_steps: int | None) -> list[FinishedEpisode]:
    """The first members play the episodes that have these numbers. A member that has finished plays on, unheeded."""
    played: dict[int, FinishedEpisode] = {}
    with player.forward.acting() as policy_fn:
        inference = player.start(policy_fn)
        for length in itertools.count(1):
            is_last_step = length == max_steps
            envs.set_mode(SAME_STEP, with_infos=is_last_step)
            result = player.step(inference)
            finished = {
                episode.env_index: episode
                for episode in result.finished_episodes()
                if episode.env_index < len(numbers) and episode.env_index not in played
            }
            if is_last_step:
                unfinished = [row for row in range(len(numbers)) if row not in played and row not in finished]
                finished |= _cut_off(envs, unfinished, result, length)
            if player.keeper is not None:
                playing = [row for row in range(len(numbers)) if row not in played]
                player.keeper.end_step(list(finished.values()), numbers, playing)
            played |= finished
            if len(played) == len(numbers):
                break
    return [played[row] for row in sorted(played)]


def _cut_off(envs: SharedEnvs, rows: list[int], last_step: StepResult, length: int) -> dict[int, FinishedEpisode]:
    infos = batch_infos(last_step.infos(), len(envs.workers.all_envs))
    envs.arrays[TRUNCATED][rows] = True
    episodes = {}
    for row in rows:
        return_ = return_so_far(envs.workers.layout, envs.arrays, row)
        episodes[row] = FinishedEpisode(row, return_, length, {**unbatch(infos, row), CUT_OFF: True}, seed=None)
    return episodes
