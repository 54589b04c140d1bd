"""Envs divided among workers: starting them, their attributes, their saved state, and replacing a worker."""

from __future__ import annotations

import contextlib
import functools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...common.captured_tensors import TensorWatcher
from ...common.machine import usable_cores
from ...common.transform_statistics import STATISTICS, Statistics, merge_statistics
from ...specs import EnvSpecs, SpecRegistry
from ...specs.errors import EnvError, env_error
from ...specs.source import captured_by
from ..batches.copying import snapshot
from ..batches.layout import Layout
from ..env_groups.attributes import EnvCommand
from ..env_groups.group import BatchSizeError, Call, EnvMetadata
from ..env_groups.shard import EnvShard, Seeding
from ..processes.backend import Backend, Builder, Failure, InProcessBackend, Lost, Message
from ..processes.pool import Pool
from ..processes.process_backend import ProcessBackend
from .cached_specs import CachedSpecs, check_agreement
from .worker_options import TORCHRL, WorkerOptions

ANYONE = object()  # as the driver: the envs have just been seeded or restored, and any rollout may go on from there
Saved = dict[str, list[Any]]  # "envs" has an entry for each env, and "streams" one for each process


class EnvWorkers(ABC):
    """Each worker hosts a share of the envs. Construction does not wait for any.

    With `reset`, the envs are reset as soon as they are built, on the seeding's seeds.
    """

    layout: Layout  # once `bound`

    def __init__(
        self,
        share: EnvShard,
        workers: WorkerOptions,
        seeding: Seeding,
        registry: SpecRegistry | None,
        reset: bool = True,
    ) -> None:
        self.share, self.workers, self._was_reset = share, workers, reset
        self.seed, self._env_seeds = seeding.seed, seeding.env_seeds
        self.attrs = [dict(own) for own in seeding.attrs or [{}] * len(share)]  # as last set, for replacements
        self.cached = CachedSpecs(registry, share.sources)
        self.driver: object = ANYONE if reset else None  # who knows the envs' episodes so far
        self.descriptions: list[EnvMetadata] = []
        self.bound = self._interrupted = False
        self._watchers = {
            id(s): TensorWatcher(captured_by(s).tensors)
            for s in share.distinct
            if workers.number and captured_by(s).tensors
        }
        self._open(1, seeding.epoch)

    def _backend(self) -> Backend:
        if not self.workers.number:
            return InProcessBackend(self.workers.progress)
        preload = (
            TORCHRL if any(captured_by(source).uses_torchrl for source in self.share.distinct) else self.workers.preload
        )
        return ProcessBackend(len(self.shares), self.workers.timeouts, preload, self.share.environ)

    @abstractmethod
    def _builder(self, share: EnvShard) -> Builder:
        """Of the object that hosts a share."""

    def _open(self, unit: int, epoch: int) -> None:
        self.shares = self.share.split(self.workers.number, unit)
        self.slots, self.epochs = range(len(self.shares)), [epoch] * len(self.shares)
        self._builders = [self._builder(share) for share in self.shares]
        self.pool = Pool(self._backend(), self.workers.max_restarts, functools.partial(_explain, self.shares))
        with self._closing_on_error():
            launched = self._share_if_safe() if self.workers.cautious else 0
            for slot in self.slots[launched:]:
                self._launch(slot, self.seeding(slot))

    def _share_if_safe(self) -> int:
        """Build the first env alone. If it says that it shares nothing, the others need only a worker for each core."""
        if len(self.share) <= usable_cores() + 1 or len(self.share.distinct) > 1:
            return 0
        self._launch(0, self.seeding(0))
        if type(reply := self._results([0])[0]) is Failure:
            return 0
        if reply[0].shares_nothing:
            rest = replace(self.share, sources=self.share.sources[1:], first=self.share.first + 1)
            self.shares[1:] = rest.split(usable_cores())
            self.slots, self.epochs = range(len(self.shares)), self.epochs[: len(self.shares)]
            self._builders[1:] = map(self._builder, self.shares[1:])
        self.pool.submit({0: ("describe",)})
        return 1

    def rows(self, slot: int) -> slice:
        return self.share.rows(self.shares[slot])

    def seeding(self, slot: int) -> Seeding:
        rows = self.rows(slot)
        return Seeding(self.seed, self.epochs[slot], self.attrs[rows], self._env_seeds and self._env_seeds[rows])

    def _launch(self, slot: int, seeding: Seeding) -> None:
        self.pool.backend.start(slot, self._builders[slot])
        self.pool.submit({slot: ("start", seeding, self._was_reset)})

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.close(abort=True)
            raise

    def running(self) -> contextlib.AbstractContextManager[Any]:
        """Around all that may run the envs' code in this process."""
        return contextlib.nullcontext()

    def interrupt(self) -> None:
        """Something stopped part-way, so every episode ends where it is."""
        self._interrupted, self.driver = True, None

    def _results(self, slots: Collection[int]) -> dict[int, Any]:
        try:
            with self.running():
                return self.pool.results(slots)
        except (KeyboardInterrupt, SystemExit):
            self.interrupt()
            raise

    def _exchange(self, messages: Mapping[int, Message]) -> dict[int, Any]:
        self.pool.submit(messages)
        return self._results(messages)

    def ask(self, message: Callable[[int], Message], slots: Collection[int] | None = None) -> dict[int, Any]:
        """Return each slot's reply, asking a replacement if its worker fails."""
        replies: dict[int, Any] = dict.fromkeys(self.slots if slots is None else slots)
        waiting = list(replies)
        while waiting:
            replies |= self._exchange({slot: message(slot) for slot in waiting})
            for slot in (waiting := [slot for slot in waiting if type(replies[slot]) is Failure]):
                self.revive(slot, replies[slot].error)
        self.pool.retrying.clear()
        return replies

    # Starting

    def wait(self, reset: bool = False) -> None:
        """Until the envs are built; and, if they have been reset or `reset` says so, until they can be stepped."""
        if self.pool.closed:
            raise RuntimeError("these envs are closed, by close() or by an earlier error")
        if self._interrupted:
            self._settle()
        if self.bound:
            return
        with self._closing_on_error():
            self.descriptions = self.descriptions or self._started()
            if reset and not self._was_reset:
                self.ask(lambda slot: ("reseed", self.seeding(slot)))
                self._describe_again()
            if self._was_reset:
                check_agreement(
                    self.descriptions[0].specs, f"env {self.share.first}", self.descriptions, self.share.first
                )
                self.bind(Layout(self.cached.confirm(self.share.sources, self.descriptions)))
                for warning in {description.warning for description in self.descriptions} - {None}:
                    warnings.warn(str(warning), stacklevel=4)

    def _describe_again(self) -> None:
        """After the first reset."""
        self._was_reset = True
        self.descriptions = [each for reply in self.ask(lambda _: ("describe",)).values() for each in reply]

    def described(self) -> list[EnvMetadata]:
        """For a caller that checks the specs itself, and then calls `bind`."""
        self.descriptions = self.descriptions or self._started()
        return self.descriptions

    def _started(self) -> list[EnvMetadata]:
        replies: dict[int, Any] = {}
        while waiting := [slot for slot in self.slots if slot not in replies]:
            try:
                found = self._results(waiting)
            except BatchSizeError as error:
                self._regroup(error)
                replies = {}
                continue
            for slot, reply in found.items():
                if type(reply) is Failure:
                    self.epochs[slot] += reply.error._death is None
                    self._launch(slot, self.seeding(slot))
                else:
                    replies[slot] = reply
        return [description for slot in self.slots for description in replies[slot]]

    def _regroup(self, error: BatchSizeError) -> None:
        """Start again, with shares that are whole batched envs."""
        share = self.share
        if not share.counted:
            self.share = replace(share, sources=share.sources * error.size, total=len(share) * error.size, counted=True)
            self.attrs = [dict(own) for own in self.attrs * error.size]
        elif len(share) % error.size:
            raise error
        self.close()
        self._open(error.size, self.epochs[0])

    def bind(self, layout: Layout) -> None:
        self.layout, self.cached.specs = layout, layout.specs
        for slot, reply in self.ask(self._binding).items():
            self._received(slot, reply)
        self.bound = True

    def _binding(self, slot: int) -> Message:
        return "bind", self.layout

    def _received(self, slot: int, report: Any) -> None:  # noqa: B027
        """Told of what a host says of its envs, after anything that resets them."""

    @property
    def specs(self) -> EnvSpecs:
        if self.cached.specs is None:
            self.wait(reset=True)
        assert self.cached.specs is not None
        self.cached.used = True
        return self.cached.specs

    # Failures

    def _settle(self) -> None:
        unsettled, self._interrupted = self.pool.backend.cancel(), False
        if self.bound:
            for slot in unsettled:
                self.revive(slot, None)
        else:
            self.descriptions = []
            for slot in self.slots:
                self._launch(slot, self.seeding(slot))

    @abstractmethod
    def _last_known(self, slot: int) -> Saved | None:
        """The state of a worker's envs before the message that it died of."""

    def revive(self, slot: int, error: Any) -> list[int]:
        """Put another worker in the slot. Return the envs that it could not bring back, which begin new episodes."""
        saved = self._last_known(slot) if self.bound and error is not None and error._death else None
        with self._closing_on_error():
            while type(lost := self._replace(slot, saved)) is Failure:
                saved = saved if lost.error._death else None
        if error is not None and self.bound:
            warn_of_lost(lost, "after replacing a worker, envs", RuntimeWarning)
        return sorted(lost)

    def _replace(self, slot: int, saved: Saved | None) -> Any:
        share, seeding = self.shares[slot], self.seeding(slot)
        if saved is None:
            self.epochs[slot] += 1
            self._launch(slot, self.seeding(slot))
        else:
            seeds = [entry.get("seed", seed) for entry, seed in zip(saved["envs"], seeding.seeds(share), strict=True)]
            self._launch(slot, seeding._replace(attrs=[{}] * len(share), env_seeds=seeds))
        if type(reply := self._results([slot])[slot]) is Failure:
            return reply
        if self.bound:
            check_agreement(self.layout.specs, "the other envs", reply, share.first)
            if type(reply := self._exchange({slot: self._binding(slot)})[slot]) is Failure:
                return reply
            self._received(slot, reply)
        if saved is None:
            return dict.fromkeys(share.indices, "the failure may come again")
        message = self._restoring(slot, saved, seeding._replace(epoch=seeding.epoch + 1))
        if type(reply := self._exchange({slot: message})[slot]) is Failure:
            return reply
        lost, _ = self._restored(slot, saved, reply)
        self.epochs[slot] += bool(lost)
        return lost

    # Attributes and methods

    def operate(self, operations: Mapping[int, EnvCommand], verify: bool = True) -> list[Any]:
        """Set attributes or call methods, by env. If any of the envs lacks its name, none is touched."""
        self.wait()
        operations = {index: operation.copy() for index, operation in operations.items()}
        if verify:
            self.verify(operations)
        results = self.perform(operations)
        if error := next((result for result in results.values() if isinstance(result, EnvError)), None):
            raise error  # the caller's mistake as likely as the env's, and no reason to replace the worker
        return [results[index][0] for index in operations]

    def _ask_of(self, method: str, by_env: Mapping[int, Any]) -> dict[int, Any]:
        own = [{index: by_env[index] for index in share.indices if index in by_env} for share in self.shares]
        return self.ask(lambda slot: (method, own[slot]), [slot for slot in self.slots if own[slot]])

    def verify(self, operations: Mapping[int, EnvCommand]) -> None:
        self._ask_of("verify", operations)

    def perform(self, operations: Mapping[int, EnvCommand]) -> dict[int, Any]:
        results = {index: r for reply in self._ask_of("perform", operations).values() for index, r in reply.items()}
        for index, result in results.items():
            if not isinstance(result, EnvError) and result[1]:
                self._note(index, operations[index])
        return results

    def _note(self, index: int, operation: EnvCommand) -> None:
        if operation.sets:
            self.attrs[index - self.share.first][operation.name] = snapshot(operation.args[0])

    def info_names(self) -> list[Any]:
        """For each group: those of `info_keys` that no step has had, and the names that steps did have."""
        return [each for reply in self.ask(lambda _: ("info_names",)).values() for each in reply]

    # Transforms

    def follow_caller(self) -> None:
        """Send what has changed in the tensors that the envs' functions have captured."""
        if not self._watchers:
            return
        changes = {source: changed for source, watcher in self._watchers.items() if (changed := watcher.changes())}
        if by_env := {
            i: changes[id(s)] for i, s in enumerate(self.share.sources, self.share.first) if id(s) in changes
        }:
            for share in self.shares:  # a replacement is to be built from the new values
                share._packed.clear()
            self._builders = [self._builder(share) for share in self.shares]
            self._ask_of("follow", by_env)

    def pool_statistics(self) -> Statistics | None:
        """Give every env's transforms the statistics of all, and return those."""
        if not self.descriptions[0].has_statistics:
            return None
        readings = self.operate(dict.fromkeys(self.share.indices, EnvCommand(STATISTICS)), verify=False)
        merged = merge_statistics(readings, captured_by(self.share.sources[0]).tensors if self.workers.number else ())
        self.operate(dict.fromkeys(self.share.indices, EnvCommand(STATISTICS, (merged,))), verify=False)
        return merged

    # Seeds and saved state

    def reseed(self, seeding: Seeding) -> None:
        """Begin new episodes."""
        self.wait()
        self.seed, self.epochs, self._env_seeds = seeding.seed, [seeding.epoch] * len(self.shares), None
        if self.bound:
            for slot, reply in self.ask(lambda slot: ("reseed", self.seeding(slot))).items():
                self._received(slot, reply)
        self.wait(reset=True)
        self.driver = ANYONE

    @abstractmethod
    def save(self) -> Saved: ...

    def _with_attrs(self, slot: int, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
        pairs = zip(entries, self.attrs[self.rows(slot)], strict=True)
        return [entry | {"attrs": dict(attrs), "epoch": self.epochs[slot]} for entry, attrs in pairs]

    @abstractmethod
    def _restoring(self, slot: int, saved: Saved, seeding: Seeding) -> Message: ...

    @abstractmethod
    def _restored(self, slot: int, saved: Saved, reply: Any) -> tuple[dict[int, str], bool]: ...

    def restore(self, saved: Saved, seeding: Seeding) -> tuple[dict[int, str], bool]:
        """Return why, for each env that began a new episode from the seeding, and whether the random streams fitted."""
        self.wait(reset=True)
        self.seed, self.attrs, self._env_seeds = seeding.seed, [dict(entry["attrs"]) for entry in saved["envs"]], None
        own = [saved | {"envs": saved["envs"][self.rows(slot)]} for slot in self.slots]
        replies = self.ask(lambda s: self._restoring(s, own[s], self.seeding(s)._replace(epoch=seeding.epoch)))
        found = [self._restored(slot, own[slot], reply) for slot, reply in replies.items()]
        for slot, (lost, _) in enumerate(found):
            self.epochs[slot] = seeding.epoch if lost else max(entry["epoch"] for entry in own[slot]["envs"])
        self.driver = ANYONE
        return {index: why for lost, _ in found for index, why in lost.items()}, all(fitted for _, fitted in found)

    def close(self, abort: bool = False) -> None:
        self.pool.close(abort)


def _explain(shares: Sequence[EnvShard], slot: int, lost: Lost) -> EnvError:
    call, index = ("its Ray actor", 0) if lost.place is None else (Call(lost.place[0]).text, lost.place[1])
    return env_error(shares[slot].first + index, shares[slot].sources[index].label, call, lost.cause)


def warn_of_lost(lost: Mapping[int, str], subject: str = "envs", kind: type[Warning] = UserWarning) -> None:
    for reason in dict.fromkeys(lost.values()):
        envs = sorted(index for index in lost if lost[index] == reason)
        warnings.warn(f"{subject} {envs} could not be restored, and each begins a new episode: {reason}", kind, 3)
