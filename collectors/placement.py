"""Where the policy and the envs run: `choose_placement` decides, and `open_envs` and `open_rollout` build it.

There are two mechanisms. Workers may only step envs (`SharedEnvs`), or may run the policy too (`RolloutEnvs`). A worker
of the second kind holds its envs just as a caller would, and that nesting gives all the other placements:

| placement                    | the caller's envs             | inside each of those workers      |
|------------------------------|-------------------------------|-----------------------------------|
| `num_workers=0`              | `SharedEnvs`, in this process |                                   |
| central, or halves           | `SharedEnvs`, in workers      |                                   |
| workers, with any `overlap`  | `RolloutEnvs`                 | as `num_workers=0`                |
| the others with `overlap`    | `RolloutEnvs`, of one worker  | the same, without `overlap`       |
| any of these on Ray          | `RolloutEnvs`, of Ray actors  | the same, without `overlap`       |
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, cast

import torch

from ..specs import SpecRegistry
from .distributed.rollout_envs import RolloutEnvs
from .distributed.rollout_host import WorkerSetup
from .distributed.subclass_rollouts import SubclassRollouts
from .distributed.worker_rollouts import WorkerRollouts
from .env_groups.shard import EnvShard, Seeding
from .parallel.ownership import Ownership
from .parallel.preloads import TORCH_PRELOAD, TORCHRL_PRELOAD
from .parallel.shared_envs import SharedEnvs
from .parallel.worker_options import WorkerOptions
from .processes.backend import Backend
from .processes.heartbeat import Heartbeat, Timeouts
from .rollout import Rollout
from .rollouts.halves import TOO_FEW_WORKERS
from .rollouts.local_rollouts import LocalRollouts
from .rollouts.rollouts import Rollouts
from .vector_env import VectorEnv

InferenceMode = Literal["workers", "central", "halves"]


class Cluster(NamedTuple):
    """Ray's actors: how many, where each runs the policy, and how to reach them."""

    num_actors: int
    device: str
    open_backend: Callable[[EnvShard, int, Timeouts], Backend]


class Wishes(NamedTuple):
    """What the user has asked for. The fields are the collector's arguments, or follow from them."""

    inference: str
    workers: WorkerOptions
    device: str
    rollout: Callable[..., Rollout]
    overlap: bool
    cuda_graph: bool
    cluster: Cluster | None = None


class Placement(NamedTuple):
    """What was chosen, and the `reason`.

    Attributes:
        workers: On Ray, those of each actor.
        device: Where the policy runs.
    """

    inference: InferenceMode
    reason: str
    workers: WorkerOptions
    device: str
    rollout: Callable[..., Rollout]
    overlap: bool = False
    cluster: Cluster | None = None


def choose_placement(wishes: Wishes, all_envs: EnvShard, one_step_batches: bool, needs_torchrl: bool) -> Placement:
    """`needs_torchrl` says whether a process that runs the policy will import that. Raises `ValueError`."""
    device = wishes.device if wishes.cluster is None else wishes.cluster.device
    on_cpu = torch.device(device).type == "cpu"
    _check_wishes(wishes, on_cpu)

    obstacle = None  # To running the policy in the workers.
    if not on_cpu:
        obstacle = f"workers run on the CPU, not on {device}"
    elif all_envs.isolated:
        obstacle = "isolated envs run without torch"
    elif wishes.workers.local_worker:
        obstacle = "local_worker=True steps some envs beside the policy"

    inference: InferenceMode
    if wishes.workers.num_workers == 0:
        inference, reason = "central", "there are no workers"
    elif wishes.inference == "workers" and obstacle is not None:
        raise ValueError(f"inference='workers' is not possible, since {obstacle}. Use 'central'.")
    elif wishes.inference != "auto":
        inference, reason = cast(InferenceMode, wishes.inference), "that was asked for"
    elif obstacle is not None:
        inference, reason = "central", obstacle
    elif one_step_batches and not wishes.overlap:
        inference, reason = "central", "a batch has one step, so sending the policy would save no exchange"
    else:
        inference, reason = "workers", "that takes one exchange with the workers for a whole batch"

    workers = wishes.workers
    if inference == "workers" or wishes.overlap:
        workers = workers._replace(preload=TORCHRL_PRELOAD if needs_torchrl else TORCH_PRELOAD)
    return Placement(inference, reason, workers, device, wishes.rollout, wishes.overlap, wishes.cluster)


def _check_wishes(wishes: Wishes, on_cpu: bool) -> None:
    if wishes.inference not in ("auto", "workers", "central", "halves"):
        raise ValueError(f"inference must be 'auto', 'workers', 'central' or 'halves', not {wishes.inference!r}")
    if wishes.inference == "halves":
        if wishes.workers.num_workers < 2:
            raise ValueError(TOO_FEW_WORKERS)
        if class_of(wishes.rollout).choose_actions is not Rollout.choose_actions:
            raise ValueError("choose_actions takes a row for every env, which inference='halves' lacks. Use 'central'.")
    if wishes.cuda_graph and on_cpu:
        raise ValueError("cudagraph_policy=True needs the policy on a GPU. Pass device='cuda'.")


def class_of(rollout: Callable[..., Rollout]) -> Any:
    """The collector's `rollout` may be a partial of a class."""
    return getattr(rollout, "func", rollout)


def open_envs(
    placement: Placement,
    all_envs: EnvShard,
    seeding: Seeding,
    registry: SpecRegistry | None = None,
    ownership: Ownership | None = None,
) -> SharedEnvs | RolloutEnvs:
    """Start the envs, without waiting for them."""
    if placement.cluster is not None:
        nesting = _nest_in_actors(placement, placement.cluster)
    elif placement.inference == "workers":
        nesting = _nest_in_each_worker(placement)
    elif placement.overlap:
        nesting = _nest_in_one_worker(placement)
    else:
        all_envs = dataclasses.replace(all_envs, stays_on_device=_policy_is_beside_envs_on_a_device(placement))
        return SharedEnvs(all_envs, placement.workers, seeding, registry, ownership=ownership)

    setup = WorkerSetup(
        open_envs=functools.partial(_open_envs_in_worker, nesting.inside),
        open_rollouts=functools.partial(_open_rollouts_in_worker, nesting.inside),
        device=placement.device,
        reports_changes=nesting.workers.max_restarts > 0,
        has_usual_batches=class_of(placement.rollout).collect is Rollout.collect,
    )
    return RolloutEnvs(setup, all_envs, nesting.workers, seeding, registry, ownership)


def _policy_is_beside_envs_on_a_device(placement: Placement) -> bool:
    """A subclass of `Rollout` may read the envs' arrays, and a worker sends what its envs say of themselves."""
    is_in_caller = placement.workers.num_workers == 0 and placement.workers.heartbeat is None
    return is_in_caller and placement.rollout is Rollout and torch.device(placement.device).type != "cpu"


class _Nesting(NamedTuple):
    """A row of the table above: the caller's workers, which run the policy, and the placement inside each."""

    workers: WorkerOptions
    inside: Placement


def _nest_in_actors(placement: Placement, cluster: Cluster) -> _Nesting:
    actors = placement.workers._replace(num_workers=cluster.num_actors, open_backend=cluster.open_backend)
    return _Nesting(actors, _inside(placement, placement.inference, placement.workers))


def _nest_in_each_worker(placement: Placement) -> _Nesting:
    return _Nesting(placement.workers, _inside(placement, "central", WorkerOptions(num_workers=0)))


def _nest_in_one_worker(placement: Placement) -> _Nesting:
    """That worker does what the caller would have done, so the caller is free meanwhile."""
    the_one = placement.workers._replace(num_workers=1, local_worker=False)
    if placement.workers.num_workers:
        # It watches the timeouts of its own workers.
        the_one = the_one._replace(timeouts=Timeouts(math.inf, math.inf))
    # Its own workers only step envs, and so need no torch.
    own_workers = placement.workers._replace(preload=())
    return _Nesting(the_one, _inside(placement, placement.inference, own_workers))


def _inside(placement: Placement, inference: InferenceMode, workers: WorkerOptions) -> Placement:
    # Whatever fails inside a worker that runs the policy, all of it is replaced, so it replaces none of its own.
    workers = workers._replace(max_restarts=0)
    return placement._replace(inference=inference, workers=workers, overlap=False, cluster=None)


def open_rollout(placement: Placement, envs: SharedEnvs | RolloutEnvs, policy: Any, **options: Any) -> Rollout:
    """The collector's own rollout, over bound envs. The user's subclass is built only where the policy runs."""
    if isinstance(envs, RolloutEnvs):
        return Rollout(_worker_rollouts(placement, envs), policy, **options)
    return placement.rollout(VectorEnv(envs), policy, **options)


def _worker_rollouts(placement: Placement, envs: RolloutEnvs) -> WorkerRollouts:
    # A subclass may use any part of the policy.
    return WorkerRollouts(envs, send_whole_policy=placement.rollout is not Rollout)


def _open_envs_in_worker(
    placement: Placement, shard: EnvShard, seeding: Seeding, heartbeat: Heartbeat
) -> SharedEnvs | RolloutEnvs:
    num_workers = len(shard) if shard.isolated else min(placement.workers.num_workers, len(shard))
    workers = placement.workers._replace(num_workers=num_workers, heartbeat=heartbeat)
    return open_envs(placement._replace(workers=workers), shard, seeding)


def _open_rollouts_in_worker(placement: Placement, envs: SharedEnvs | RolloutEnvs) -> Rollouts:
    if isinstance(envs, RolloutEnvs):
        return _worker_rollouts(placement, envs)
    if placement.rollout is Rollout:
        return LocalRollouts(envs, torch.device(placement.device))
    return SubclassRollouts(envs, placement.rollout, torch.device(placement.device))
