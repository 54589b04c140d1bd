"""Playing a list of seeded episodes, each to its end."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ...common.arguments import whole_number
from ...common.keys import Values
from ...common.seeds import distinct_seeds
from ...common.transform_statistics import with_frozen_statistics
from ...specs import EnvSpecs, SpecRegistry
from ...specs.env_specs import leaves_of
from ...specs.leaves import Array
from ..batches.joining import join_envs
from ..env_groups.group import DISABLED, Ended
from ..env_groups.shard import EnvShard, Seeding, arrange, is_list
from ..inference.forward import Call, in_eval_mode
from ..inference.random_actions import RandomActions
from ..inference.staging import staging_for
from ..parallel.shared_envs import SharedEnvs
from ..parallel.worker_options import WorkerOptions
from ..runner import PolicyRunner
from .episode_env import EpisodeGroup
from .trajectories import Steps, Trajectory

_ROWS = 16


class EpisodePlan(NamedTuple):
    """Env `i` plays every nth of the seeds, from the ith on."""

    share: EnvShard
    workers: WorkerOptions
    seed: int
    seeds: Sequence[int]
    max_steps: int | None
    attrs: Mapping[str, Any]
    record: bool = False  # put a record of each episode in its final info
    random_groups: Sequence[str] = ()  # of agents, which act at random whatever the policy says


class Played(NamedTuple):
    episodes: list[Ended]  # in order
    specs: EnvSpecs
    modules: set[str]  # that the envs come from


def plan_episodes(
    env: Any,
    policy: Any,
    episodes: int = 100,
    seed: int = 0,
    num_envs: int | None = None,
    num_workers: int | None = None,
    max_steps: int | None = None,
    env_attrs: Mapping[str, Any] | None = None,
    reset_options: Mapping[str, Any] | None = None,
    registry: SpecRegistry | None = None,
    random_groups: Sequence[str] = (),
) -> EpisodePlan:
    episodes, seed = whole_number("episodes", episodes, 1), whole_number("seed", seed, 0)
    if not is_list(env):
        num_envs = min(whole_number("num_envs", _ROWS if num_envs is None else num_envs, 1), episodes)
    share, workers = arrange(env, registry or SpecRegistry(), num_envs, num_workers, (), reset_options)
    share = replace(share, sources=share.sources[:episodes], total=min(episodes, len(share)))
    workers = min(workers, len(share)) if num_workers is not None or share.isolated else 0
    limit = None if max_steps is None else whole_number("max_steps", max_steps, 1)
    attrs = with_frozen_statistics(env_attrs or {}, policy)
    groups = [random_groups] if isinstance(random_groups, str) else random_groups
    return EpisodePlan(share, WorkerOptions(workers), seed, distinct_seeds(seed, episodes), limit, attrs, False, groups)


def play_episodes(
    plan: EpisodePlan, policy: Any, greedy: bool, keep: Callable[[Trajectory], None] | None = None
) -> Played:
    """With `keep`, that gets the episodes, and the result has none."""
    size = len(plan.share)
    seeding = Seeding(plan.seed, 0, [plan.attrs] * size, plan.seeds[:size])
    envs = SharedEnvs(
        plan.share, plan.workers, seeding, kind=functools.partial(EpisodeGroup, plan.max_steps, plan.record)
    )
    try:
        envs.wait()
        with envs.running(), in_eval_mode(policy):
            exploration = "deterministic" if greedy else "random"
            runner = PolicyRunner(policy, envs.specs, seed=plan.seed, exploration_type=exploration)
            played = _play(envs, runner, plan, keep and Steps(envs.layout, envs.arrays, runner, keep))
    except BaseException:
        envs.close(abort=True)
        raise
    envs.close()
    return Played(played, envs.specs, {name for description in envs.descriptions for name in description.modules})


def _play(envs: SharedEnvs, runner: PolicyRunner, plan: EpisodePlan, steps: Steps | None) -> list[Ended]:
    arrays, size, played = envs.arrays, len(envs.share), dict[int, Ended]()
    staging, writers = staging_for(envs.layout, arrays, runner._device), runner._writers(arrays)
    seeds, random = plan.seeds, RandomActions(envs.layout, runner._rng, slice(0, size), size)
    overruled = [
        (group, *leaf.key) for group in plan.random_groups for leaf in leaves_of(envs.specs.of_agent(group)).action
    ]
    current = np.arange(size)  # each env's episode
    rows = _FixedRows(current)
    envs.set_mode(DISABLED)  # so an env with no episode left stands still
    with runner._acting(size, random if runner.policy is None else None, wrap=rows.around):
        while current.min() < len(seeds):
            runner._carry(values := runner._decide(staging.inputs(), arrays))
            runner._check(values)
            if overruled:
                values = values | {key: action for key, action in random(arrays)[0].items() if key in overruled}
            runner._send(values, writers, staging.fetch)
            if steps is None:
                ended = envs.step()[0]
                played |= {int(current[episode[0]]): episode for episode in ended}
            else:
                steps.begin(values)
                steps.end(ended := envs.step()[0], current)
            if ended:
                current[indices := [episode[0] for episode in ended]] += size
                envs.reset({index: seeds[current[index]] for index in indices if current[index] < len(seeds)})
                rows.seat(current)
    return [played[number] for number in sorted(played)]


class _FixedRows:
    """Calls the policy on `_ROWS` rows at a time, with episode k always in row `k % _ROWS`.

    A matrix product rounds differently for another number of rows, or in another row, and a chaotic env
    would turn that into another return.
    """

    def __init__(self, episodes: Array) -> None:
        self.seat(episodes)

    def seat(self, episodes: Array) -> None:
        rows = episodes % _ROWS
        calls = np.array([np.count_nonzero(rows[:env] == row) for env, row in enumerate(rows)])
        self._envs = np.zeros((calls.max() + 1, _ROWS), np.int64)  # spare rows repeat the first env
        self._envs[calls, rows] = np.arange(len(episodes))
        self._seats = calls * _ROWS + rows
        self._in_order = len(rows) == _ROWS and bool((self._seats == np.arange(_ROWS)).all())

    def around(self, call: Call) -> Call:
        def in_fixed_rows(inputs: Values) -> Values:
            if self._in_order:
                return call(inputs)
            parts = [call({key: _rows(value, envs) for key, value in inputs.items()}) for envs in self._envs]
            return {
                key: _rows(value, self._seats) for key, value in (join_envs(parts) if parts[1:] else parts[0]).items()
            }

        return in_fixed_rows


def _rows(value: Any, rows: Array) -> Any:
    if isinstance(value, np.ndarray):
        return value.take(rows, 0)
    return value.index_select(0, torch.from_numpy(rows).to(value.device))
