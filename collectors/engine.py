"""The engine: one machine's envs and rollouts, in whichever mode. It holds no policy and makes no TensorDict."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..specs.errors import EnvError
from .acting import Actor, Values
from .feed import Feed, StagedFeed
from .groups.group import Description, Operation, snapshot
from .layout import Layout, numeric
from .rollout import Piece, Request, Rollout, interrupt, join
from .seeds import Streams, get_globals, seed_globals, set_globals
from .settings import Settings
from .slabs import Slabs
from .weights import Publisher
from .workers.host import global_seed
from .workers.pool import Pool, Replaced


class Engine:
    """Indices count from this engine's first env, except in `Ended` and in errors."""

    def __init__(
        self,
        settings: Settings,
        device: torch.device,
        attrs: Sequence[Mapping[str, Any]] = (),
        epoch: int = 0,
    ) -> None:
        self.settings, self._device = settings, device
        self.pool = Pool(settings, attrs, epoch)
        self._streams = Streams(global_seed(settings, settings.seed, settings.first, epoch))
        self._slabs: Slabs | None = None
        self._publisher: Publisher | None = None

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """What runs in this process gets random streams of its own, and local envs their variables."""
        if self.settings.in_workers:
            yield
            return
        environ = {} if self.settings.num_workers else self.settings.environ
        before = {name: os.environ.get(name) for name in environ}
        os.environ.update(environ)
        try:
            with self._streams:
                yield
        finally:
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value

    @property
    def closed(self) -> bool:
        return self.pool.closed

    @property
    def restarts(self) -> int:
        return self.pool.restarts

    @property
    def attrs(self) -> dict[str, Any]:
        """What `set_env_attr` has set on the first env."""
        return dict(self.pool.attrs[0])

    def shield(self) -> None:
        self.pool.shield()

    def describe(self) -> list[Description]:
        with self.context():
            return self.pool.describe()

    def bind(self, layout: Layout) -> None:
        with self.context():
            self.pool.bind(layout)
        if not self.settings.in_workers:
            on_cpu = self._device.type == "cpu"
            self.feed = Feed(self.pool.arrays) if on_cpu else StagedFeed(self.pool.arrays, self._device)

    def collect(self, actor: Actor | None, request: Request) -> Piece:
        """Return every key of the batch that envs or the policy write, as arrays or tensors."""
        with self.context():
            return self._in_workers(actor, request) if self.settings.in_workers else self._here(actor, request)

    def _here(self, actor: Actor | None, request: Request) -> Piece:
        layout = self.pool.layout
        fields = dict(numeric(layout.row))
        if isinstance(self.feed, StagedFeed):  # observations are on the device already, and stay there
            for leaf in layout.observation:
                fields.pop(leaf.key, None)
                fields.pop(("next", *leaf.key), None)
        leading = (self.settings.num_envs, request.steps)
        out = {key: np.empty((*leading, *field.shape), field.dtype) for key, field in fields.items()}
        piece = Rollout(self.pool, actor, request, out, self.feed).run()
        piece.values = out | piece.values
        return piece

    def _in_workers(self, actor: Actor | None, request: Request) -> Piece:
        pool = self.pool
        if self._slabs is None or self._publisher is None:
            self._slabs = Slabs(pool.arena, numeric(pool.layout.row), self.settings.num_envs, request.steps)
            self._publisher = Publisher(pool.arena)
        if actor is not None:
            self._publisher.publish(actor)
        region, out = self._slabs.open()
        pieces: list[list[Piece]] = [[] for _ in pool.shares]
        filled = dict.fromkeys(range(len(pool.shares)), 0)
        while filled:
            messages = {}
            for slot, start in filled.items():
                state = {key: value[pool.rows(slot)].clone() for key, value in request.state.items()}
                shipment = actor and self._publisher.shipment(pool.identity(slot))
                messages[slot] = ("collect", request._replace(state=state, start=start), region, shipment)
            for slot, reply in pool.exchange(messages).items():
                if not isinstance(reply, Replaced):
                    pieces[slot].append(reply)
                    del filled[slot]
                elif (piece := vars(reply.error).get("piece")) and piece.rows:
                    # An env raised, and its worker lived to hand over the rows before that.
                    pieces[slot].append(piece)
                    filled[slot] += piece.rows
                    interrupt(out, pool.shares[slot], filled[slot] - 1)
        whole = combine([combine(parts, axis=1) for parts in pieces], axis=0)
        whole.values = self._slabs.hand_over(region, out) | whole.values
        return whole

    def operate(self, indices: Sequence[int], operation: Operation, verify_only: bool = False) -> list[Any]:
        """Set an attribute or call a method. If any of the envs lacks the name, none is touched."""
        pool = self.pool
        local = {slot: [i - envs.start for i in indices if i in envs] for slot, envs in enumerate(pool.shares)}
        slots = [slot for slot in local if local[slot]]
        with self.context():
            pool.ask(lambda slot: ("verify", local[slot], operation), slots)
            if verify_only:
                return []
            answers = pool.ask(lambda slot: ("operate", local[slot], operation), slots)
        results: dict[int, Any] = {}
        for slot, answer in answers.items():
            if not isinstance(answer, EnvError):
                results |= {pool.shares[slot].start + i: result for i, result in zip(local[slot], answer, strict=True)}
        if operation.kwargs is None and operation.args:
            for index in results:
                pool.attrs[index][operation.name] = snapshot(operation.args[0])
        if error := next((answer for answer in answers.values() if isinstance(answer, EnvError)), None):
            raise error
        return [results[index] for index in indices]

    def reseed(self, seed: int) -> None:
        pool = self.pool
        pool.seed, pool.epochs = seed, [0] * len(pool.shares)
        with self.context():
            if not self.settings.in_workers:
                seed_globals(global_seed(self.settings, seed, self.settings.first, 0))
            pool.ask(lambda slot: ("reseed", pool.seeding(slot)))
            pool.fetch_texts()

    def save(self) -> dict[str, Any]:
        pool = self.pool
        with self.context():
            answers = pool.ask(lambda _: ("save",))
            streams = None if self.settings.in_workers else get_globals()
        envs = [
            {**env, "attrs": dict(pool.attrs[index]), "epoch": pool.epochs[slot]}
            for slot, (saved, _) in answers.items()
            for index, env in zip(pool.shares[slot], saved, strict=True)
        ]
        return {
            "envs": envs,
            "streams": [{**self._arrangement(), "here": streams, "workers": [a[1] for a in answers.values()]}],
        }

    def _arrangement(self) -> dict[str, Any]:
        return {
            "first": self.settings.first,
            "sizes": list(map(len, self.pool.shares)),
            "in_workers": self.settings.in_workers,
        }

    def restore(self, state: Mapping[str, Any], seed: int, fresh_epoch: int) -> tuple[dict[int, str], bool]:
        """Return why, for each env that began a new episode, and whether the random streams fitted.

        `fresh_epoch` seeds whatever cannot be restored, and differs from every epoch so far.
        """
        pool, envs = self.pool, state["envs"]
        streams = next((s for s in state["streams"] if self._arrangement().items() <= s.items()), None)
        pool.seed, pool.attrs = seed, [dict(env["attrs"]) for env in envs]

        def message(slot: int) -> tuple[Any, ...]:
            seeding = pool.seeding(slot)._replace(epoch=fresh_epoch)
            return "restore", envs[pool.rows(slot)], streams and streams["workers"][slot], seeding

        with self.context():
            answers = pool.ask(message)
            pool.fetch_texts()
            if streams is not None and streams["here"] is not None:
                set_globals(streams["here"])
            elif not self.settings.in_workers:
                seed_globals(global_seed(self.settings, seed, self.settings.first, fresh_epoch))
        for slot, lost in answers.items():
            pool.epochs[slot] = fresh_epoch if lost else max(env["epoch"] for env in envs[pool.rows(slot)])
        return {index: why for lost in answers.values() for index, why in lost.items()}, streams is not None

    def close(self, hasty: bool = False) -> None:
        self._slabs = self._publisher = None
        vars(self).pop("feed", None)
        self.pool.close(hasty)


def combine(pieces: Sequence[Piece], axis: int) -> Piece:
    """Join pieces of different envs (axis 0), or of different rows (axis 1)."""
    if len(pieces) == 1:
        return pieces[0]

    def together(parts: Sequence[Values]) -> Values:
        if odd := {key for part in parts for key in part.keys() ^ parts[0].keys()}:
            raise ValueError(f"the policy wrote {sorted('.'.join(key) for key in odd)} for some envs but not for all")
        return {key: join([part[key] for part in parts], "concatenate", axis) for key in parts[0]}

    values = together([piece.values for piece in pieces])
    ended = [item for piece in pieces for item in piece.ended]
    if axis == 0:
        return Piece(pieces[0].rows, values, ended, together([piece.state for piece in pieces]))
    return Piece(sum(piece.rows for piece in pieces), values, ended, pieces[-1].state)
