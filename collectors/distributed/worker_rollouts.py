"""The caller's side: asking each worker for its rows, and joining them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...specs import SpecRegistry
from ..batches.joining import join_envs, join_times
from ..batches.layout import numeric_fields
from ..batches.packing import unpack
from ..batches.segment import Segment
from ..batches.shared_batches import SharedBatches
from ..batches.tensordicts import as_arrays
from ..env_groups.shard import EnvShard, Seeding
from ..inference.forward import CopySettings, plain_module
from ..inference.policy_copies import PolicySender, snapshot
from ..parallel.env_workers import EnvWorkers, Saved
from ..parallel.journal import Journal
from ..parallel.worker_options import WorkerOptions
from ..processes.backend import Builder, Failure, Message
from ..processes.shared_memory import Arena
from ..rollout import Rollout
from ..sampler import Sampler
from .rollout_worker import Reply, Request, RolloutWorker, WithChanges

if TYPE_CHECKING:
    from .plan import Plan


class RolloutWorkers(EnvWorkers):
    """Envs whose workers run the policy too, each as `plan` says."""

    def __init__(
        self, share: EnvShard, workers: WorkerOptions, seeding: Seeding, registry: SpecRegistry | None, plan: Plan
    ) -> None:
        self.plan = plan
        self.collecting: Callable[[], None] | None = None  # waits for a batch that was begun ahead
        self._known: dict[int, tuple[dict[int, Any], Saved]] = {}  # by slot: its groups' journals, and the rest
        self._sender: PolicySender | None = None
        self._slabs: SharedBatches | None = None
        super().__init__(share, workers, seeding, registry)

    def _builder(self, share: EnvShard) -> Builder:
        rows, reports = self.share.rows(share), self.workers.max_restarts > 0
        return functools.partial(RolloutWorker, share, rows, len(self.share), self.plan, reports)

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
            if type(reply) is WithChanges:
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
                self._slabs = SharedBatches(memory, numeric_fields(self.layout.row), len(self.share), request.steps)
        self._region, self._out = self._slabs.take_free()
        self._parts: list[list[tuple[int, Reply]]] = [[] for _ in self.slots]  # each with its number of rows
        self.pool.submit({slot: self._collecting(slot) for slot in self.slots})

    def _collecting(self, slot: int) -> Message:
        request, rows, parts = self._request, self.rows(slot), self._parts[slot]
        start = sum(count for count, _ in parts)
        request = request._replace(
            steps=request.steps - start,
            begun=parts[-1][1].begun if parts else request.begun[rows].copy(),
            state=as_arrays({key: value[rows].clone() for key, value in request.state.items()}),
            slab=None if self.pool.backend.arena is None else (self._region, start),
        )
        pickled = self._sender.pickle_for(slot) if self._sender and self._weights is not None else None
        return "collect", request, pickled, self._weights

    def result(self) -> Reply:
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

    def _joined(self) -> Reply:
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
                join_times([{k: v for k, v in part.segment.values.items() if v is not None} for _, part in parts])
            )
        shared = {key: self._out[key] for key, value in last[0].segment.values.items() if value is None}
        assert self._slabs is not None
        shared = self._slabs.hand_over(self._region, shared)
        self._parts, self._out = [], {}
        begun, state = np.concatenate([reply.begun for reply in last]), join_envs([reply.state for reply in last])
        return Reply(Segment(shared | join_envs(values), episodes), begun, state)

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
