"""The worker's side: a rollout that answers requests."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ...common.keys import Values
from ...specs.errors import EnvError
from ..batches.layout import Arrays, Layout, numeric_fields
from ..batches.packing import pack, unpack
from ..batches.rollout_buffer import interrupt
from ..batches.segment import Segment
from ..batches.tensordicts import as_arrays, from_tensordict
from ..env_groups.group import Call, EnvMetadata
from ..env_groups.shard import EnvShard, Seeding
from ..inference.policy_copies import PolicyCopy
from ..parallel.env_workers import ANYONE, Saved
from ..parallel.shared_envs import SharedEnvs
from ..processes.backend import WorkerContext
from ..processes.heartbeat import ROUND
from ..processes.shared_memory import Region, view_arrays
from ..rollout import Rollout
from ..sampler import Sampler

if TYPE_CHECKING:
    from .plan import Plan


class Request(NamedTuple):
    """All that a worker's rollout goes on from, so that any other could take its place."""

    steps: int
    seed: int
    frames: int
    random_frames: int
    exploration: str | None
    policy_number: int  # which changes when the policy is replaced
    begun: Any
    state: Values
    slab: tuple[Region, int] | None = None  # where the rows go, and the first of them


class Reply(NamedTuple):
    segment: Segment  # with None for each value that is in the slab
    begun: Any
    state: Values


class WithChanges(NamedTuple):
    reply: Any
    journals: list[Any]
    saved: Saved  # but for the envs


class RolloutWorker:
    """What a worker or a Ray actor runs. With `reports`, each reply that changes the envs says how."""

    def __init__(
        self, share: EnvShard, rows: slice, size: int, plan: Plan, reports: bool, context: WorkerContext
    ) -> None:
        self._share, self._rows, self._size, self._reports, self._context = share, rows, size, reports, context
        number = len(share) if share.isolated else min(plan.workers.number, len(share))
        self._plan = plan._replace(workers=plan.workers._replace(number=number, progress=context.progress))
        self._copy = PolicyCopy(context.arena, torch.device(plan.device))
        self._sampler: Sampler | None = None
        self._extra_states: list[Any] = []  # loaded before there is a sampler
        self._slabs: dict[Region, Arrays] = {}
        self._envs: Any = None

    def start(self, seeding: Seeding, reset: bool) -> list[EnvMetadata]:
        if self._plan.device.startswith("cuda"):
            torch.cuda.init()  # or the seed would not reach it
        self._envs = self._plan.open_envs(self._share, seeding)
        return self._envs.described()  # type: ignore[no-any-return]

    def _reporting(self, reply: Any) -> Any:
        return WithChanges(reply, *self.changes()) if self._reports else reply

    def changes(self) -> tuple[list[Any], Saved]:
        journals, saved = self._envs.changes()
        return journals, self._with_extra_states(saved)

    def _with_extra_states(self, saved: Saved) -> Saved:
        own = self._extra_states if self._sampler is None else self._sampler._extra_states()
        return saved | {"extra_states": saved.get("extra_states", []) + own}

    def bind(self, layout: Layout) -> Any:
        return self._reporting(self._envs.bind(layout))

    def reseed(self, seeding: Seeding) -> Any:
        return self._reporting(self._envs.reseed(seeding))

    def verify(self, operations: Any) -> None:
        self._envs.verify(operations)

    def perform(self, operations: Any) -> Any:
        return self._reporting(self._envs.perform(operations))

    def follow(self, changes: Any) -> None:
        self._share.follow(changes)

    def info_names(self) -> Any:
        return self._envs.info_names()

    def save(self) -> Saved:
        return self._with_extra_states(self._envs.save())

    def restore(self, saved: Saved, seeding: Seeding) -> Any:
        result = self._envs.restore(saved, seeding)
        if self._sampler is not None:
            self._sampler._load_extra_states(saved["extra_states"])
        elif isinstance(self._envs, SharedEnvs):
            self._extra_states = [state for state in saved["extra_states"] if state[0] == self._share.first]
        return self._reporting(result)

    def collect(self, request: Request, pickled: bytes | None, weights: Any) -> Any:
        progress = self._context.progress
        progress.begin(Call.STARTUP)  # unpickling the policy may import anything
        sampler = self._prepared(request, pickled, weights)
        out = self._slab(request)
        progress.slots[ROUND] = 0
        progress.begin(Call.POLICY)
        if type(sampler).collect is not Sampler.collect:
            values = from_tensordict(sampler.collect(request.steps))
            episodes = [(0, tuple(getattr(e, f.name) for f in dataclasses.fields(e))) for e in sampler.episodes]
            return self._reporting(self._reply(Segment(values, episodes), out))
        try:
            if isinstance(sampler, Rollout):
                sampler._out = out
            return self._reporting(self._reply(sampler._segment(request.steps), out))
        except EnvError as error:
            if self._reports and isinstance(sampler, Rollout) and (rows := sampler._partial_rows()):
                segment = sampler._finish(request.steps)
                interrupt(segment.values, slice(None), -1, sampler.specs.groups)
                error._partial = rows, self._reply(segment, {key: a[:, :rows] for key, a in out.items()})
            raise

    def _prepared(self, request: Request, pickled: bytes | None, weights: Any) -> Sampler:
        if weights is not None:
            self._copy.update(pickled, weights)
        policy, device = None if weights is None else self._copy.policy, self._plan.device
        if (sampler := self._sampler) is None:
            self._envs.driver, self._policy_number = ANYONE, request.policy_number
            options = {"seed": self._envs.seed, "device": device, "exploration_type": request.exploration}
            with self._envs.running():
                sampler = self._sampler = self._plan.open_sampler(self._envs, policy, **options)
            sampler._unseen, sampler._pools_statistics = [], False  # both are the caller's to do
            sampler._load_extra_states(self._extra_states)
        if request.policy_number != self._policy_number:
            self._policy_number = request.policy_number
            sampler._discontinue()
        runner = sampler._runner
        runner._policy, runner._copy = policy, None if policy is None else self._copy.settings
        runner._state = {key: torch.as_tensor(value).to(device) for key, value in request.state.items()}
        sampler._seed, sampler._frames, sampler._random_frames = request.seed, request.frames, request.random_frames
        sampler._begun, runner._exploration = request.begun, request.exploration
        return sampler

    def _slab(self, request: Request) -> Arrays:
        if request.slab is None:
            return {}
        region, start = request.slab
        if region not in self._slabs:
            assert self._context.arena is not None
            memory, fields = region.map_bytes(self._context.arena), numeric_fields(self._envs.layout.row)
            whole = view_arrays(memory, fields, self._size, start + request.steps)
            self._slabs[region] = {key: array[self._rows] for key, array in whole.items()}
        return {key: array[:, start:] for key, array in self._slabs[region].items()}

    def _reply(self, segment: Segment, out: Arrays) -> Reply:
        assert self._sampler is not None
        values = as_arrays(segment.values)
        if out:
            unpack(values, out)
        elif type(self._sampler).collect is Sampler.collect:  # an override may have changed the observations
            values = pack(values, self._envs.layout)
        state = as_arrays(self._sampler._runner._state or {})
        return Reply(Segment(values, segment.episodes), self._sampler._begun, state)

    def close(self) -> None:
        if self._envs is not None:
            self._envs.close()
