"""The host of a worker that runs the policy as well as the envs.

It holds its envs just as a caller would, so they may be in this process or in workers of its own. It keeps no
`RolloutState`: each job brings one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ...common.captured_tensors import TensorChanges
from ...common.errors import WorkerCrashError
from ...common.keys import Key
from ...specs.errors import EnvError
from ..batches.layout import Arrays, Layout, numeric_fields
from ..batches.packing import move_into, pack_observations
from ..batches.tensordicts import as_arrays
from ..env_groups.attributes import EnvCommand
from ..env_groups.phases import Phase
from ..env_groups.protocol import Applied, EnvMetadata, InfoNames, Restored
from ..env_groups.saved_envs import SavedEnvs
from ..env_groups.shard import EnvShard, Seeding
from ..inference.policy_copies import PolicyCopy, PolicyUpdate
from ..parallel.env_commands import apply_commands, check_commands, gather_info_names
from ..parallel.interfaces import EnvChanges, ParallelEnvs
from ..processes.backend import Failure, WorkerContext, portable_failure
from ..processes.heartbeat import Heartbeat
from ..processes.shared_memory import Region, view_arrays
from ..rollouts.rollouts import Rollouts
from ..rollouts.state import RolloutJob, RolloutResult


class WorkerSetup(NamedTuple):
    """How a `RolloutHost` is to run. `placement.py` fills this in.

    Attributes:
        open_envs: Called with the worker's shard, seeding and heartbeat.
        open_rollouts: Called with those envs, once they are bound.
        device: Where the policy runs.
        reports_changes: Tell the caller of every change to the envs, so that it can restore them if this process dies.
        has_usual_batches: No subclass of `Rollout` may have changed the observations, so they can be packed.
    """

    open_envs: Callable[[EnvShard, Seeding, Heartbeat], ParallelEnvs]
    open_rollouts: Callable[[Any], Rollouts]
    device: str
    reports_changes: bool
    has_usual_batches: bool


class BatchMemory(NamedTuple):
    """Where in shared memory a worker is to write its rows.

    Attributes:
        shape: `[envs, steps]` of the whole batch.
        rows: The worker's envs.
        first_step: Not 0 for a replacement that goes on from its predecessor's steps.
    """

    region: Region
    shape: tuple[int, int]
    rows: slice
    first_step: int


class CollectReply(NamedTuple):
    """A worker's answer to `collect`. The segment lacks the `keys_in_memory`, which are in the `BatchMemory`."""

    result: RolloutResult
    num_steps: int
    keys_in_memory: list[Key]
    changes: EnvChanges | None


class RolloutHost:
    """The `EnvHost` that also runs the policy, and so answers `collect`. Its report is an `EnvChanges`."""

    def __init__(self, setup: WorkerSetup, shard: EnvShard, context: WorkerContext) -> None:
        self._setup = setup
        self._shard = shard
        self._context = context
        self._policy_copy = PolicyCopy(context.arena_descriptor, torch.device(setup.device))
        self._opened_envs: ParallelEnvs | None = None
        self._opened_rollouts: Rollouts | None = None
        self._mapped_batches: dict[Region, Arrays] = {}

    @property
    def _envs(self) -> ParallelEnvs:
        assert self._opened_envs is not None
        return self._opened_envs

    @property
    def _rollouts(self) -> Rollouts:
        assert self._opened_rollouts is not None
        return self._opened_rollouts

    def collect(
        self, job: RolloutJob, memory: BatchMemory | None, pickled_policy: bytes | None, policy_tensors: Any
    ) -> CollectReply | Failure:
        """The job comes without its policy, which is in the last two arguments. Both are None if there is none."""
        heartbeat = self._context.heartbeat
        heartbeat.begin(Phase.STARTUP)  # Unpickling the policy may import anything.
        if policy_tensors is not None:
            self._policy_copy.update(PolicyUpdate(pickled_policy, policy_tensors))
            job = job._replace(policy=self._policy_copy.policy, copy_settings=self._policy_copy.settings)
        if memory is not None:
            job = job._replace(out=self._own_part_of(memory))

        heartbeat.begin_batch()
        heartbeat.begin(Phase.POLICY)
        try:
            with self._envs.workers.interruptible():
                result = self._rollouts.run(job)
        except EnvError as error:
            return self._failure(error, job)
        return self._reply(result, job, self._changes())

    def _failure(self, error: EnvError, job: RolloutJob) -> Failure:
        """It has the steps so far, unless a process has crashed: then the caller restores the batch's start."""
        failure = portable_failure(error)
        if isinstance(error, WorkerCrashError) or not self._setup.reports_changes:
            return failure
        result = self._rollouts.partial_result()
        if result is None:
            return failure
        return failure._replace(partial_reply=self._reply(result, job, changes=None))

    def _own_part_of(self, memory: BatchMemory) -> Arrays:
        if memory.region not in self._mapped_batches:
            assert self._context.arena_descriptor is not None
            data = memory.region.map_bytes(self._context.arena_descriptor)
            fields = numeric_fields(self._envs.workers.layout.row)
            self._mapped_batches[memory.region] = view_arrays(data, fields, *memory.shape)
        whole = self._mapped_batches[memory.region]
        return {key: array[memory.rows, memory.first_step :] for key, array in whole.items()}

    def _reply(self, result: RolloutResult, job: RolloutJob, changes: EnvChanges | None) -> CollectReply:
        num_steps = result.segment.num_steps
        values = as_arrays(result.segment.values)
        keys_in_memory = []
        if job.out is not None:
            others = move_into({key: array[:, :num_steps] for key, array in job.out.items()}, values)
            keys_in_memory = [key for key in values if key not in others]
            values = others
        elif self._setup.has_usual_batches:
            values = pack_observations(values, self._envs.workers.layout)
        result = result._replace(state=result.state.to_send(), segment=result.segment._replace(values=values))
        return CollectReply(result, num_steps, keys_in_memory, changes)

    def _changes(self) -> EnvChanges | None:
        return self.take_changes() if self._setup.reports_changes else None

    def take_changes(self) -> EnvChanges:
        changes = self._envs.take_changes()
        return changes._replace(extra_states=changes.extra_states + self._rollouts.extra_states())

    def save(self) -> SavedEnvs:
        saved = self._envs.save()
        return saved._replace(extra_states=saved.extra_states + self._rollouts.extra_states())

    # The methods of `EnvHost` pass each request on to the envs.

    def start(self, seeding: Seeding, reset: bool) -> list[EnvMetadata]:
        if torch.device(self._setup.device).type == "cuda":
            torch.cuda.init()  # Otherwise the seed would not reach its generator.
        self._opened_envs = self._setup.open_envs(self._shard, seeding, self._context.heartbeat)
        return self.describe()

    def describe(self) -> list[EnvMetadata]:
        return self._envs.workers.wait_until_built()

    def bind(self, layout: Layout) -> EnvChanges | None:
        self._envs.workers.bind(layout)
        self._opened_rollouts = self._setup.open_rollouts(self._envs)
        return self._changes()

    def reseed(self, seeding: Seeding) -> EnvChanges | None:
        self._envs.workers.reseed(seeding)
        return self._changes()

    def check_commands(self, commands: Mapping[int, EnvCommand]) -> None:
        self._envs.workers.ensure_ready()
        check_commands(self._envs.workers, commands)

    def apply_commands(self, commands: Mapping[int, EnvCommand]) -> tuple[Applied, EnvChanges | None]:
        self._envs.workers.ensure_ready()
        return apply_commands(self._envs.workers, commands), self._changes()

    def apply_tensor_changes(self, changes_by_env: Mapping[int, TensorChanges]) -> None:
        self._shard.apply_tensor_changes(changes_by_env)
        self._envs.transforms.send_tensor_changes()

    def info_names(self) -> list[InfoNames]:
        self._envs.workers.ensure_ready()
        return gather_info_names(self._envs.workers)

    def restore(self, saved: SavedEnvs, seeding: Seeding) -> tuple[Restored, EnvChanges | None]:
        restored = self._envs.restore(saved, seeding)
        self._rollouts.load_extra_states(saved.extra_states)
        return restored, self._changes()

    def close(self) -> None:
        if self._opened_envs is not None:
            self._opened_envs.workers.close()
