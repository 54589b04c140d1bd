"""A rollout in each worker, and the caller's side of that."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import torch

from ..common.graphs import GraphedModule
from ..common.keys import Values
from ..specs import SpecRegistry
from ..specs.errors import EnvError
from .acting.calling import CopySettings, plain_module
from .acting.weights import PolicyCopy, PolicySender, snapshot
from .batches.assembly import Segment, as_array, from_tensordict
from .batches.joining import join
from .batches.layout import Arrays, Layout, numeric
from .batches.packing import pack, unpack
from .batches.rows import interrupt
from .batches.slabs import Slabs
from .processes.backend import Builder, Context, Failure, Message
from .processes.memory import Arena, Region, as_bytes, carve
from .processes.progress import ROUND, Timeouts
from .rollout import Rollout
from .sampler import Sampler
from .stepping.arrays import ArrayEnvs
from .stepping.group import Call, Description
from .stepping.journal import Journal
from .stepping.shards import ANYONE, Saved, Shards
from .stepping.share import Seeding, Share
from .stepping.workers import Workers
from .vector_env import VectorEnv


class Plan(NamedTuple):
    """How some envs and their policy are run."""

    workers: Workers
    in_workers: bool = False  # whether the policy is
    device: str = "cpu"
    rollout: Callable[..., Rollout] = Rollout
    overlap: bool = False
    halves: bool = False
    graphs: bool = False

    def acts_in_workers(self, inference: str, share: Share, steps: int) -> bool:
        """Also refuse what cannot be arranged."""
        if inference not in ("auto", "workers", "central", "halves"):
            raise ValueError(f"inference must be 'auto', 'workers', 'central' or 'halves', not {inference!r}")
        if self.halves and self.workers.number < 2:
            raise ValueError("inference='halves' needs envs in at least 2 workers. Use 'central'.")
        kind: Any = getattr(self.rollout, "func", self.rollout)
        if self.halves and kind.choose_actions is not Rollout.choose_actions:
            raise ValueError("choose_actions takes a row for every env, which inference='halves' lacks. Use 'central'.")
        on_cpu = self.device.startswith("cpu")
        if self.graphs and on_cpu:
            raise ValueError("cudagraph_policy=True needs the policy on a GPU. Pass device='cuda'.")
        possible = on_cpu and not share.isolated
        if inference == "workers" and self.workers.number and not possible:
            why = "isolated envs run without torch" if on_cpu else f"workers run on the CPU, not on {self.device}"
            raise ValueError(f"inference='workers' is not possible, since {why}. Use 'central'.")
        wanted = inference == "workers" or (inference == "auto" and (steps > 1 or self.overlap))
        return possible and self.workers.number > 0 and wanted

    def open_envs(self, share: Share, seeding: Seeding, registry: SpecRegistry | None = None) -> Shards:
        if self.in_workers:
            return RolloutWorkers(share, self.workers, seeding, registry, Plan(Workers(0), rollout=self.rollout))
        if self.overlap:  # the whole of central inference moves to one process beside the caller
            inner = self._replace(workers=self.workers._replace(max_restarts=0, preload=()), overlap=False)
            timeouts = (
                Timeouts(math.inf, math.inf) if self.workers.number else self.workers.timeouts
            )  # it keeps those itself
            return RolloutWorkers(share, self.workers._replace(number=1, timeouts=timeouts), seeding, registry, inner)
        return ArrayEnvs(share, self.workers, seeding, registry)

    def open_sampler(self, envs: Shards, policy: Any, **options: Any) -> Sampler:
        if isinstance(envs, RolloutWorkers):
            return WorkerSampler(envs, policy, **options)
        assert isinstance(envs, ArrayEnvs)
        rollout = self.rollout(VectorEnv._of(envs), policy, **options)
        rollout._runner._graphs = GraphedModule() if self.graphs else None
        if self.halves:
            rollout._halve()
        return rollout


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


class _Reply(NamedTuple):
    segment: Segment  # with None for each value that is in the slab
    begun: Any
    state: Values


class _WithChanges(NamedTuple):
    reply: Any
    journals: list[Any]
    saved: Saved  # but for the envs


class RolloutHost:
    """What a worker or a Ray actor runs. With `reports`, each reply that changes the envs says how."""

    def __init__(self, share: Share, rows: slice, size: int, plan: Plan, reports: bool, context: Context) -> None:
        self._share, self._rows, self._size, self._reports, self._context = share, rows, size, reports, context
        number = len(share) if share.isolated else min(plan.workers.number, len(share))
        self._plan = plan._replace(workers=plan.workers._replace(number=number, progress=context.progress))
        self._copy = PolicyCopy(context.arena, torch.device(plan.device))
        self._sampler: Sampler | None = None
        self._extra_states: list[Any] = []  # loaded before there is a sampler
        self._slabs: dict[Region, Arrays] = {}
        self._envs: Any = None

    def start(self, seeding: Seeding, reset: bool) -> list[Description]:
        if self._plan.device.startswith("cuda"):
            torch.cuda.init()  # or the seed would not reach it
        self._envs = self._plan.open_envs(self._share, seeding)
        return self._envs.described()  # type: ignore[no-any-return]

    def _reporting(self, reply: Any) -> Any:
        return _WithChanges(reply, *self.changes()) if self._reports else reply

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
        elif isinstance(self._envs, ArrayEnvs):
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
            memory, fields = as_bytes(region.map(self._context.arena)), numeric(self._envs.layout.row)
            whole = carve(memory, fields, self._size, start + request.steps)
            self._slabs[region] = {key: array[self._rows] for key, array in whole.items()}
        return {key: array[:, start:] for key, array in self._slabs[region].items()}

    def _reply(self, segment: Segment, out: Arrays) -> _Reply:
        assert self._sampler is not None
        values = {key: as_array(value) for key, value in segment.values.items()}
        if out:
            unpack(values, out)
        elif type(self._sampler).collect is Sampler.collect:  # an override may have changed the observations
            values = pack(values, self._envs.layout)
        state = {key: as_array(value) for key, value in (self._sampler._runner._state or {}).items()}
        return _Reply(Segment(values, segment.episodes), self._sampler._begun, state)

    def close(self) -> None:
        if self._envs is not None:
            self._envs.close()


class RolloutWorkers(Shards):
    """Envs whose workers run the policy too, each as `plan` says."""

    def __init__(
        self, share: Share, workers: Workers, seeding: Seeding, registry: SpecRegistry | None, plan: Plan
    ) -> None:
        self.plan = plan
        self.collecting: Callable[[], None] | None = None  # waits for a batch that was begun ahead
        self._known: dict[int, tuple[dict[int, Any], Saved]] = {}  # by slot: its groups' journals, and the rest
        self._sender: PolicySender | None = None
        self._slabs: Slabs | None = None
        super().__init__(share, workers, seeding, registry)

    def _builder(self, share: Share) -> Builder:
        rows, reports = self.share.rows(share), self.workers.max_restarts > 0
        return functools.partial(RolloutHost, share, rows, len(self.share), self.plan, reports)

    def _broadcast(self, weights: Any) -> Any:
        return weights

    def _launch(self, slot: int, seeding: Seeding) -> None:
        self._known[slot] = {}, {}
        if self._sender is not None:
            self._sender.holders.discard(slot)
        super()._launch(slot, seeding)

    def _results(self, slots: Collection[int]) -> dict[int, Any]:
        replies = super()._results(slots)
        for slot, reply in replies.items():
            if type(reply) is _WithChanges:
                replies[slot], groups = reply.reply, self._known[slot][0]
                for first, size, changes, arrays in reply.journals:
                    groups[first] = (journal := groups[first][0] if first in groups else Journal(size)), arrays
                    journal.update(*changes)
                self._known[slot] = groups, reply.saved
        return replies

    def ask(self, message: Callable[[int], Message], slots: Collection[int] | None = None) -> dict[int, Any]:
        if self.collecting is not None:
            self.collecting()
        return super().ask(message, slots)

    def _settle(self) -> None:
        self._slabs = self._sender = None  # a worker may not have got as far as either
        super()._settle()

    def submit(self, request: Request, policy: Any, settings: CopySettings) -> None:
        """Start on a batch. The workers act with the policy as it is now."""
        arena, self._request, self._weights = self.pool.backend.arena, request, None
        if policy is not None:
            self._sender = self._sender or PolicySender(arena)
            self._sender.update(snapshot(policy, settings, self._sender.sent))
            self._weights = self._broadcast(self._sender.memory)
        if self._slabs is None:  # also if the workers cannot reach them: new memory is several times slower to fill
            with contextlib.nullcontext(arena) if arena else contextlib.closing(Arena()) as memory:
                self._slabs = Slabs(memory, numeric(self.layout.row), len(self.share), request.steps)
        self._region, self._out = self._slabs.open()
        self._parts: list[list[tuple[int, _Reply]]] = [[] for _ in self.slots]  # each with its number of rows
        self.pool.submit({slot: self._collecting(slot) for slot in self.slots})

    def _collecting(self, slot: int) -> Message:
        request, rows, parts = self._request, self.rows(slot), self._parts[slot]
        start = sum(count for count, _ in parts)
        request = request._replace(
            steps=request.steps - start,
            begun=parts[-1][1].begun if parts else request.begun[rows].copy(),
            state={key: as_array(value[rows].clone()) for key, value in request.state.items()},
            slab=None if self.pool.backend.arena is None else (self._region, start),
        )
        pickled = self._sender.pickle_for(slot) if self._sender and self._weights is not None else None
        return "collect", request, pickled, self._weights

    def result(self) -> _Reply:
        waiting = list(self.slots)
        while waiting:
            replies, waiting = self._results(waiting), []
            for slot, reply in replies.items():
                if type(reply) is Failure:
                    # If an env raised, its worker lived to hand over the rows before that.
                    self._parts[slot] += [reply.error._partial] if reply.error._partial else []
                    self.revive(slot, reply.error)
                    self.pool.submit({slot: self._collecting(slot)})
                    waiting.append(slot)
                else:
                    self._parts[slot].append((0, reply))
        self.pool.retrying.clear()
        return self._joined()

    def _joined(self) -> _Reply:
        last, episodes, values = [parts[-1][1] for parts in self._parts], [], []
        for slot, parts in enumerate(self._parts):
            start = 0
            for count, (segment, _, _) in parts:
                if self.pool.backend.arena is None:
                    rows = self.rows(slot), slice(start, start + count if count else None)
                    unpack(segment.values, {key: array[rows] for key, array in self._out.items()})
                episodes += [(row + start * (row >= 0), fields) for row, fields in segment.episodes]
                start += count
            values.append(
                join([{k: v for k, v in part.segment.values.items() if v is not None} for _, part in parts], 1)
            )
        shared = {key: self._out[key] for key, value in last[0].segment.values.items() if value is None}
        assert self._slabs is not None
        shared = self._slabs.hand_over(self._region, shared)
        self._parts, self._out = [], {}
        begun, state = np.concatenate([reply.begun for reply in last]), join([reply.state for reply in last], 0)
        return _Reply(Segment(shared | join(values, 0), episodes), begun, state)

    def _last_known(self, slot: int) -> Saved:
        groups, saved = self._known[slot]
        entries = [entry for _, (j, arrays) in sorted(groups.items()) for entry in j.entries(self.layout, arrays)]
        return saved | {"envs": self._with_attrs(slot, entries)}

    def changes(self) -> tuple[list[Any], Saved]:
        journals, parts = zip(*self.ask(lambda _: ("changes",)).values(), strict=True)
        return [journal for own in journals for journal in own], _merged(parts)

    def save(self) -> Saved:
        self.wait()
        return _merged(list(self.ask(lambda _: ("save",)).values()))

    def _restoring(self, slot: int, saved: Saved, seeding: Seeding) -> Message:
        return "restore", saved, seeding

    def _restored(self, slot: int, saved: Saved, reply: Any) -> tuple[dict[int, str], bool]:
        return reply  # type: ignore[no-any-return]

    def close(self, abort: bool = False) -> None:
        if self.collecting is not None and not (abort or self.pool.closed):
            self.pool.backend.cancel()  # so that the envs are closed, and not killed
        self._slabs = self._sender = self.collecting = None
        self._out = {}
        super().close(abort)


def _merged(parts: Any) -> Saved:
    return {name: [item for part in parts for item in part[name]] for name in parts[0]}


class WorkerSampler(Sampler):
    """With `begin`, the workers collect a batch ahead. Whatever else is asked of them comes after that batch."""

    _envs: RolloutWorkers
    _policy_number = 0

    def _discontinue(self) -> None:
        self._policy_number += 1

    def _submit(self, steps: int) -> None:
        runner, policy = self._runner, self.policy
        if self._envs.plan.rollout is Rollout:  # a subclass may read the policy, and so gets all of it
            policy = plain_module(policy) or policy
        state = runner._current_state(len(self._begun))
        counters = self._seed, self._frames, self._random_frames, runner._exploration, self._policy_number
        self._envs.submit(Request(steps, *counters, self._begun, state), policy, runner._copy or CopySettings.current())

    def _result(self) -> Segment:
        segment, self._begun, state = self._envs.result()
        if state:
            self._runner._state = {key: torch.as_tensor(value).clone() for key, value in state.items()}
        return segment

    def _fill(self, steps: int) -> Segment:
        self._submit(steps)
        return self._result()

    def begin(self, steps: int) -> None:
        with self._interrupting_on_error():
            self._envs.follow_caller()
            self._submit(steps)
            self._envs.collecting = self._await_ahead

    def _await_ahead(self) -> None:
        if self._envs.collecting is not None:
            self._envs.collecting = None
            with self._interrupting_on_error():
                self._ahead = self._result()
                self._share_statistics()
