"""An engine made of Ray actors, each of which runs a whole local engine over its share of the envs."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..specs.errors import EnvError, env_error
from ..specs.source import EnvSource
from .acting import Actor
from .engine import Engine
from .groups.group import Description, Operation, snapshot
from .layout import Layout
from .ray_cluster import connected, import_ray
from .rollout import Piece, Request, join
from .settings import Settings, split
from .weights import pack, unpack
from .workers.pool import CLOSE_TIME, check_agreement, count_failure
from .workers.serve import Failure, portable


@dataclass(frozen=True)
class Placement:
    address: str | None
    num_actors: int
    cpus: int
    gpus: float


class Remote:
    """What runs in an actor."""

    def call(self, method: str, *args: Any) -> Any:
        """Errors are returned, or Ray would change their type."""
        try:
            return getattr(self if hasattr(self, method) else self._engine, method)(*args)
        except Exception as error:
            return Failure(portable(error), self._engine.closed if hasattr(self, "_engine") else True)

    def start(
        self,
        context: tuple[list[str], dict[str, str]],
        packed: Sequence[bytes],
        settings: Settings,
        gpu: bool,
        attrs: Any,
        epoch: int,
    ) -> list[Description]:
        sys.path += [entry for entry in context[0] if entry not in sys.path]  # for nodes that share its disk
        os.environ.update(context[1])
        sources = {data: EnvSource.unpack(data) for data in set(packed)}
        self._device = torch.device("cuda" if gpu else "cpu")
        self._engine = Engine(
            replace(settings, sources=tuple(sources[data] for data in packed)), self._device, attrs, epoch
        )
        return self._engine.describe()

    def collect(self, policy: Any, request: Request) -> tuple[Any, ...]:
        """Arrays pass through Ray's object store without being pickled."""
        actor = policy and unpack(policy[0], torch.tensor(policy[1]))[0]
        if actor and isinstance(actor.module, torch.nn.Module):
            actor.module.to(self._device)
        piece = self._engine.collect(
            actor, request._replace(state={k: v.to(self._device) for k, v in request.state.items()})
        )
        values = {
            key: value.numpy(force=True)
            if isinstance(value, torch.Tensor) and value.dtype is not torch.bfloat16
            else value
            for key, value in piece.values.items()
        }
        return (
            values,
            [(row, tuple(episode)) for row, episode in piece.ended],
            {k: v.cpu() for k, v in piece.state.items()},
        )


class RayEngine:
    """As `Engine`. Whatever fails in an actor, the whole actor is replaced."""

    def __init__(self, settings: Settings, placement: Placement) -> None:
        self.settings, self._placement, self._ray = settings, placement, import_ray()
        self._shares = split(settings.num_envs, min(placement.num_actors, settings.num_envs))
        self._slots = range(len(self._shares))
        self._seed, self._epochs, self.restarts = settings.seed, [0] * len(self._shares), 0
        self._attrs: list[dict[str, Any]] = [{} for _ in settings.sources]
        self._packed = {id(source): source.pack() for source in {id(s): s for s in settings.sources}.values()}
        self._actors: dict[int, Any] = {}
        stack = contextlib.ExitStack()
        self._finalizer = weakref.finalize(self, stack.close)
        environ = stack.enter_context(connected(placement.address, placement.cpus * len(self._shares)))
        stack.callback(_kill, self._ray, self._actors)
        self._context = ([os.path.abspath(entry) for entry in sys.path], environ)
        self._starting = {slot: self._launch(slot) for slot in self._slots}

    def _launch(self, slot: int) -> Any:
        placement, envs, settings = self._placement, self._shares[slot], self.settings
        options = {"num_cpus": placement.cpus, "num_gpus": placement.gpus, "scheduling_strategy": "SPREAD"}
        self._actors[slot] = self._ray.remote(Remote).options(**options).remote()
        sources = settings.sources[envs.start : envs.stop]
        workers = len(envs) if any(s.recipe.isolated for s in sources) else min(settings.num_workers, len(envs))
        own = replace(settings, sources=(), num_workers=workers, first=envs.start, seed=self._seed, max_restarts=0)
        packed, attrs = [self._packed[id(source)] for source in sources], self._attrs[envs.start : envs.stop]
        return self._send(slot, "start", self._context, packed, own, placement.gpus > 0, attrs, self._epochs[slot])

    def _send(self, slot: int, *message: Any) -> Any:
        return self._actors[slot].call.remote(*message)

    def _await(self, pending: Mapping[int, Any], starting: bool = False) -> dict[int, Any]:
        """Return the replies, less those of actors that failed within `max_restarts`."""
        slot_of, replies, mistake, restarts = (
            {ref: slot for slot, ref in pending.items()},
            {},
            None,
            self.restarts,
        )
        try:
            while slot_of:
                ready, waiting = self._ray.wait(
                    list(slot_of), timeout=self.settings.startup_timeout if starting else None
                )
                slot = slot_of.pop((ready or waiting)[0])
                if not isinstance(reply := self._reply(slot, ready), Failure):
                    replies[slot] = reply
                elif starting and _met_a_dead_node(reply.error):
                    slot_of[self._launch(slot)] = slot
                elif isinstance(reply.error, EnvError) and reply.fatal:
                    self.restarts = count_failure(reply.error, self.restarts, self.settings.max_restarts)
                elif reply.fatal:
                    raise reply.error
                else:
                    mistake = mistake or reply.error
        except BaseException:
            self.close(hasty=True)
            raise
        if mistake is not None:
            if self.restarts > restarts:  # an actor was lost as well, and is not replaced now
                self.close(hasty=True)
            raise mistake
        return replies

    def _reply(self, slot: int, ready: Sequence[Any]) -> Any:
        first = self._shares[slot].start
        if not ready:
            cause = (
                f"its Ray actor was not ready after {self.settings.startup_timeout:g} s. Does the cluster have free "
                "CPUs and GPUs? If it is only slow, raise startup_timeout."
            )
            return Failure(env_error(first, self.settings.sources[first].label, "start-up", cause))
        try:
            return self._ray.get(ready[0])
        except self._ray.exceptions.RayError as error:
            return Failure(env_error(first, self.settings.sources[first].label, "its Ray actor", str(error)))

    def _relaunch(self, slot: int) -> Any:
        self._ray.kill(self._actors[slot])
        self._epochs[slot] += 1
        return self._launch(slot)

    def _ask(self, message: Callable[[int], tuple[Any, ...]], slots: Iterable[int] | None = None) -> dict[int, Any]:
        """Return each slot's reply, asking a replacement if its actor fails."""
        wanted, replies = list(self._slots if slots is None else slots), dict[int, Any]()
        while waiting := [slot for slot in wanted if slot not in replies]:
            replies |= self._await({slot: self._send(slot, *message(slot)) for slot in waiting})
            while lost := [slot for slot in waiting if slot not in replies]:
                started = self._await({slot: self._relaunch(slot) for slot in lost}, starting=True)
                for slot, descriptions in started.items():
                    check_agreement(self._layout.specs, "the other envs", descriptions, self._shares[slot].start)
                bound = self._await({slot: self._send(slot, "bind", self._layout) for slot in started})
                waiting = [slot for slot in lost if slot not in bound]
        return {slot: replies[slot] for slot in wanted}

    def describe(self) -> list[Description]:
        found = self._await(self._starting, starting=True)
        while lost := [slot for slot in self._slots if slot not in found]:
            found |= self._await({slot: self._relaunch(slot) for slot in lost}, starting=True)
        return [description for slot in self._slots for description in found[slot]]

    def bind(self, layout: Layout) -> None:
        self._layout = layout
        self._ask(lambda _: ("bind", layout))

    def _rows(self, slot: int) -> slice:
        return slice(self._shares[slot].start, self._shares[slot].stop)

    def collect(self, actor: Actor | None, request: Request) -> Piece:
        policy = actor and self._ray.put(pack(actor))

        def message(slot: int) -> tuple[Any, ...]:
            state = {key: value[self._rows(slot)].to("cpu", copy=True) for key, value in request.state.items()}
            return "collect", policy, request._replace(state=state)

        values, ended, states = zip(*self._ask(message).values(), strict=True)
        # Joining also copies the arrays out of the object store, where they are read-only.
        joined, state = (
            {key: join([part[key] for part in parts], "concatenate", 0) for key in parts[0]}
            for parts in (values, states)
        )
        return Piece(request.steps, joined, [item for part in ended for item in part], state)

    def operate(self, indices: Sequence[int], operation: Operation) -> list[Any]:
        own = {slot: [i - envs.start for i in indices if i in envs] for slot, envs in enumerate(self._shares)}
        slots = [slot for slot in own if own[slot]]
        self._ask(lambda slot: ("operate", own[slot], operation, True), slots)
        results: dict[int, Any] = {}
        for slot, reply in self._ask(lambda slot: ("operate", own[slot], operation), slots).items():
            results |= {
                self._shares[slot].start + index: result for index, result in zip(own[slot], reply, strict=True)
            }
        for index in indices if operation.kwargs is None and operation.args else ():
            self._attrs[index][operation.name] = snapshot(operation.args[0])
        return [results[index] for index in indices]

    def reseed(self, seed: int) -> None:
        self._seed, self._epochs = seed, [0] * len(self._shares)
        self._ask(lambda _: ("reseed", seed))

    def save(self) -> dict[str, Any]:
        parts = self._ask(lambda _: ("save",)).values()
        return {key: [item for part in parts for item in part[key]] for key in ("envs", "streams")}

    def restore(self, state: Mapping[str, Any], seed: int, fresh_epoch: int) -> tuple[dict[int, str], bool]:
        self._seed, self._attrs = seed, [dict(env["attrs"]) for env in state["envs"]]
        self._epochs = [fresh_epoch] * len(self._shares)
        parts = self._ask(
            lambda slot: ("restore", {**state, "envs": state["envs"][self._rows(slot)]}, seed, fresh_epoch)
        ).values()
        return {index: why for lost, _ in parts for index, why in lost.items()}, all(same for _, same in parts)

    @property
    def attrs(self) -> dict[str, Any]:
        return dict(self._attrs[0])

    def shield(self) -> None:
        """Signals to actors are Ray's business."""

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    def close(self, hasty: bool = False) -> None:
        if not self.closed and not hasty and self._ray.is_initialized():
            closing = [self._send(slot, "close") for slot in self._actors]
            self._ray.wait(closing, num_returns=len(closing), timeout=CLOSE_TIME)
        self._finalizer()


def _met_a_dead_node(error: BaseException) -> bool:
    """Ray may place a replacement on the node that it has yet to find dead. That is no second failure."""
    return "its node has died" in str(error) and "The actor never ran" in str(error)  # it says so only in words


def _kill(ray: Any, actors: Mapping[int, Any]) -> None:
    for actor in actors.values() if ray.is_initialized() else ():
        ray.kill(actor)
