"""Envs in any number of workers, seen as one set of flat arrays that a step reads and writes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from gymnasium.vector import AutoresetMode

from ...specs import SpecRegistry
from ..batches.joining import join_envs
from ..batches.layout import IS_INIT, NEEDS_RESET, Arrays, take_rows
from ..batches.segment import FinishedEpisode
from ..env_groups.infos import InfoColumns
from ..env_groups.protocol import Restored
from ..env_groups.report import EnvReport
from ..env_groups.saved_envs import RNG_OUTCOME, SavedEnvs, SavedRngs
from ..env_groups.shard import EnvShard, Seeding
from ..env_groups.step_host import RngStates, StepHost
from ..processes.backend import STEP, Failure, Request, request
from .env_workers import EnvWorkers, Stage
from .interfaces import EnvChanges
from .ownership import Ownership
from .step_arrays import StepArrays
from .transform_sync import TransformSync
from .worker_options import WorkerOptions


class StepResult(NamedTuple):
    """What a step gave beside the arrays.

    Attributes:
        reports: By worker, if it had anything to report.
        lost_envs: Those that began new episodes when their worker was replaced. None of that worker's envs has stepped.
    """

    reports: dict[int, EnvReport]
    lost_envs: list[int]

    def finished_episodes(self) -> list[FinishedEpisode]:
        episodes = []
        for report in self.reports.values():
            episodes += report.finished
        return episodes

    def infos(self) -> list[InfoColumns]:
        return [report.infos for report in self.reports.values()]

    def picked_infos(self) -> Arrays:
        return join_envs([self.reports[index].picked_infos for index in sorted(self.reports)])


class SharedEnvs:
    """The `ParallelEnvs` whose hosts are `StepHost`s, so that the policy runs in this process.

    To step, write the actions to `arrays`, call `submit` and then `finish`, and read the results there.
    The arguments are those of `EnvWorkers`.
    """

    def __init__(
        self,
        all_envs: EnvShard,
        options: WorkerOptions,
        seeding: Seeding,
        registry: SpecRegistry | None = None,
        reset: bool = True,
        ownership: Ownership | None = None,
    ) -> None:
        self._step_arrays = StepArrays(keep_backup=options.max_restarts > 0)
        self.workers = EnvWorkers(all_envs, options, seeding, StepHost, self._step_arrays, registry, reset, ownership)
        self.transforms = TransformSync(self.workers)
        self._unshared_actions: dict[int, Arrays] = {}  # Of each worker's latest step, with a row for every env.

    @property
    def arrays(self) -> Arrays:
        """Those of `layout.step`. They exist once the workers are bound."""
        return self._step_arrays.arrays

    @property
    def arrays_before_step(self) -> Arrays:
        """The observations, returns and `NEEDS_RESET` from before the last step. They are kept only for restarts."""
        return self._step_arrays.backup

    def set_mode(self, autoreset_mode: AutoresetMode, with_infos: bool = False) -> None:
        """Say how the steps go from now on. An env that cannot reset in the same step spends its next on that."""
        self._step_arrays.set_mode(autoreset_mode, with_infos)

    def submit(self, worker_indices: Collection[int], unshared_actions: Arrays | None = None) -> None:
        """Start a step of these workers' envs. `unshared_actions` are those that `arrays` could not hold exactly."""
        unshared = {} if unshared_actions is None else unshared_actions
        for key in self._step_arrays.text_action_keys:
            unshared[key] = self.arrays[key]
        for worker_index in worker_indices:
            self._unshared_actions[worker_index] = unshared
            if self._step_arrays.backup:
                self._step_arrays.back_up(self.workers.shards[worker_index])
            step: Request[Any] = STEP
            if unshared:
                step = request(StepHost.step, take_rows(unshared, self.workers.rows_of(worker_index)))
            self.workers.submit(worker_index, step)

    def finish(self, worker_indices: Collection[int]) -> StepResult:
        """Wait for the step. If a worker has died and its envs can be restored, its replacement takes the step.

        This is not `EnvWorkers.gather`, which always asks again. Actions that were chosen for a lost episode must not
        reach the new one.
        """
        workers = self.workers
        result = StepResult({}, [])
        while worker_indices:
            replies = workers.results(worker_indices)
            worker_indices = []
            for worker_index, reply in replies.items():
                if type(reply) is not Failure:
                    unshared = self._unshared_actions[worker_index]
                    self._step_arrays.end_step(workers.shards[worker_index], unshared, reply)
                    if reply is not None:
                        result.reports[worker_index] = reply
                    continue
                lost_envs = workers.replace(worker_index, reply)
                result.lost_envs.extend(lost_envs)
                if not lost_envs:
                    self.submit([worker_index], self._unshared_actions[worker_index])
                    worker_indices.append(worker_index)
        if workers.options.max_restarts and not result.lost_envs:
            workers.end_retries()
        return result

    def step(self, worker_indices: Collection[int]) -> StepResult:
        """`submit` and `finish`. A worker that runs the policy has its envs beside it, and needs neither."""
        host = self.workers.host_in_reach()
        if host is None:
            self.submit(worker_indices)
            return self.finish(worker_indices)
        try:
            report = host.step()
        except Exception:
            self.workers.close(abort=True)
            raise
        self._step_arrays.end_step(self.workers.shards[0], {}, report)
        return StepResult({} if report is None else {0: report}, [])

    def reset(
        self, seeds: Mapping[int, int | None], options: dict[str, Any] | None = None, seed_global_rngs: bool = False
    ) -> list[InfoColumns]:
        """Reset the envs whose indices are the keys of `seeds`, and return their infos.

        With `seed_global_rngs`, the workers' global generators start again from the envs' starting point.
        """
        workers = self.workers
        workers.ensure_ready()

        def make_request(worker_index: int) -> Request[EnvReport | None]:
            own_seeds = {index: seeds[index] for index in workers.shards[worker_index].indices if index in seeds}
            seeding = workers.seeding_of(worker_index) if seed_global_rngs else None
            return request(StepHost.reset, own_seeds, options, seeding)

        reports = workers.ask(make_request, workers.workers_of(seeds))
        for worker_index, report in reports.items():
            workers.add_report(worker_index, report)
        if workers.stage is not Stage.BOUND:
            workers.finish_first_reset()
        return [report.infos for report in reports.values() if report is not None]

    def begin_new_trajectories(self, rows: list[int]) -> None:
        """These envs go on in mid-episode, but some of their steps will be in no batch."""
        self.arrays[IS_INIT][rows] = True

    def end_where_they_were(self, rows: list[int]) -> None:
        """These envs' worker was replaced in a step. Show their last observations, and have them await a reset."""
        for key, before in self.arrays_before_step.items():
            self.arrays[key][rows] = before[rows]
        self.arrays[NEEDS_RESET][rows] = True

    def save(self) -> SavedEnvs:
        workers = self.workers
        workers.wait_until_bound()
        rng_states = workers.ask(lambda _: request(StepHost.rng_states))
        envs = []
        for worker_index, shard in enumerate(workers.shards):
            own_envs = workers.with_starting_point(worker_index, self._step_arrays.saved_envs(shard))
            for saved, state in zip(own_envs, rng_states[worker_index].of_envs, strict=True):
                if "outcome" in saved:
                    saved["outcome"][RNG_OUTCOME] = state
            envs += own_envs
        return SavedEnvs(envs, [self._saved_rngs(rng_states)], extra_states=[])

    def take_changes(self) -> EnvChanges:
        workers = self.workers
        shards = [self._step_arrays.take_changes(shard) for shard in workers.shards]
        rng_states = workers.ask(lambda _: request(StepHost.rng_states)) if workers.options.num_workers else {}
        return EnvChanges(shards, [self._saved_rngs(rng_states)], extra_states=[])

    def _saved_rngs(self, rng_states: Mapping[int, RngStates]) -> SavedRngs:
        workers = self.workers
        of_workers = [states.of_process for states in rng_states.values()] if workers.options.num_workers else []
        return {
            "first": workers.all_envs.start_index,
            "sizes": [len(shard) for shard in workers.shards],
            "here": workers.rng_state(),
            "workers": of_workers,
        }

    def restore(self, saved: SavedEnvs, seeding: Seeding) -> Restored:
        workers = self.workers
        workers.wait_until_bound()
        sizes = [len(shard) for shard in workers.shards]
        own_rngs = [
            rngs for rngs in saved.rngs if rngs["first"] == workers.all_envs.start_index and rngs["sizes"] == sizes
        ]
        restored = workers.restore(SavedEnvs(saved.envs, own_rngs, extra_states=[]), seeding)
        # This comes last, since playing the episodes again may have drawn from the generators.
        state_here = own_rngs[0]["here"] if own_rngs else None
        workers.use_own_rngs(seeding, state_here)
        return restored
