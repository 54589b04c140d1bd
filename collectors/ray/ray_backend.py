"""Ray actors as a back end."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from ...common.opponents import COPIES_VARIABLE, copy_of
from ..processes.backend import Builder, Lost, Message, WorkerContext, portable
from ..processes.heartbeat import Heartbeat
from ..processes.pool import ABORT_TIME
from .cluster import connected, import_ray


class Remote:
    """What runs in an actor."""

    def build(self, path: list[str], environ: dict[str, str], builder: bytes) -> None:
        sys.path += [entry for entry in path if entry not in sys.path]  # for nodes that share its disk
        os.environ.update(environ)
        self._builder, self._hosted = builder, None
        self._copies = tempfile.TemporaryDirectory(prefix="rollspec-")
        os.environ[COPIES_VARIABLE] = self._copies.name

    def keep(self, name: str, checkpoint: bytes, description: bytes) -> None:
        (path := copy_of(name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(checkpoint)
        (path.parent.parent / "run.json").write_bytes(description)

    def call(self, message: bytes, *shared: Any) -> Any:
        """Errors are returned, or Ray would change their type."""
        try:
            method, *args = pickle.loads(message)
            if method == "close":
                self._copies.cleanup()
            self._hosted = self._hosted or pickle.loads(self._builder)(WorkerContext(Heartbeat()))
            return getattr(self._hosted, method)(*args, *shared)
        except Exception as error:
            return portable(error)


class RayBackend:
    """A `Backend`. A message may end with a reference into the object store, which the actor gets the value of."""

    arena: Any = None

    def __init__(
        self, address: str | None, count: int, cpus: int, gpus: float, startup_timeout: float, arguments: Any
    ) -> None:
        """`arguments` are those that the envs are built with."""
        self.ray, self._startup_timeout, self._arguments = import_ray(), startup_timeout, arguments
        self._sent: dict[int, set[tuple[str, float]]] = {}
        self._options = {"num_cpus": cpus, "num_gpus": gpus, "scheduling_strategy": "SPREAD"}
        self._connection = contextlib.ExitStack()
        environ = self._connection.enter_context(connected(address, cpus * count))
        self._surroundings = [os.path.abspath(entry) for entry in sys.path], environ
        self._actors: dict[int, Any] = {}
        self._pending: dict[int, Any] = {}
        self._dead_before: dict[int, int] = {}  # how many nodes were, when each actor was asked for
        self._starting: dict[int, tuple[Builder, Message]] = {}  # with the first message, until it is answered

    def start(self, slot: int, builder: Builder) -> None:
        if slot in self._actors:
            self.ray.kill(self._actors[slot])
        self._dead_before[slot] = self._dead_nodes()
        actor = self._actors[slot] = self.ray.remote(Remote).options(**self._options).remote()
        actor.build.remote(*self._surroundings, cloudpickle.dumps(builder))
        self._starting[slot], self._sent[slot] = (builder, None), set()

    def _send_checkpoints(self, slot: int, value: Any) -> None:
        """An env may be told of a checkpoint by its path, as self-play's is, and the node may not share our disk."""
        if isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                self._send_checkpoints(slot, item)
        elif isinstance(value, str) and value.endswith(".pt") and os.path.isfile(value):
            files, version = [Path(value), Path(value).resolve().parent.parent / "run.json"], os.path.getmtime(value)
            if files[1].is_file() and (value, version) not in self._sent[slot]:
                self._sent[slot].add((value, version))
                self._actors[slot].keep.remote(value, *(file.read_bytes() for file in files))

    def submit(self, slot: int, message: Message) -> None:
        if slot in self._starting:
            self._starting[slot] = self._starting[slot][0], message
        message = message or ("step",)
        if message[0] != "collect":
            self._send_checkpoints(slot, [message, self._arguments])
        count = len(message) - isinstance(message[-1], self.ray.ObjectRef)
        # Pickled here, since arrays that Ray passes arrive read-only.
        self._pending[slot] = self._actors[slot].call.remote(cloudpickle.dumps(message[:count]), *message[count:])

    def results(self, slots: Collection[int]) -> Iterator[tuple[int, Any]]:
        while waiting := {self._pending[slot]: slot for slot in slots if slot in self._pending}:
            timeout = self._startup_timeout if self._starting.keys() & waiting.values() else None
            ready, others = self.ray.wait(list(waiting), timeout=timeout)
            slot = waiting[ready[0]] if ready else next(waiting[r] for r in others if waiting[r] in self._starting)
            try:
                reply = self.ray.get(ready[0]) if ready else self._late()
            except self.ray.exceptions.RayError as error:
                if slot in self._starting and self._met_a_dead_node(slot, error):
                    builder, message = self._starting[slot]
                    self.start(slot, builder)
                    self.submit(slot, message)
                    continue
                reply = Lost(str(error), None, died=True)
            del self._pending[slot]
            self._starting.pop(slot, None)
            slots = [other for other in slots if other != slot]
            yield slot, reply

    def _dead_nodes(self) -> int:
        return sum(not node["Alive"] for node in self.ray.nodes())

    def _met_a_dead_node(self, slot: int, error: BaseException) -> bool:
        """Ray may place a replacement on a node that it has yet to find dead. That is no second failure."""
        return isinstance(error, self.ray.exceptions.ActorDiedError) and self._dead_nodes() > self._dead_before[slot]

    def _late(self) -> Lost:
        cause = (
            f"it was not ready after {self._startup_timeout:g} s. Does the cluster have free CPUs and GPUs? If it is "
            "only slow, raise startup_timeout."
        )
        return Lost(cause, None, died=False)

    def cancel(self) -> list[int]:
        pending, self._pending = self._pending, {}
        done = self.ray.wait(list(pending.values()), num_returns=len(pending), timeout=1.0)[0] if pending else []
        return [slot for slot, reference in pending.items() if reference not in done]

    def close(self, seconds: float) -> None:
        with self._connection:
            if not self.ray.is_initialized():
                return
            if seconds > ABORT_TIME:
                closing = [actor.call.remote(pickle.dumps(("close",))) for actor in self._actors.values()]
                self.ray.wait(closing, num_returns=len(closing), timeout=seconds)
            for actor in self._actors.values():
                self.ray.kill(actor)
