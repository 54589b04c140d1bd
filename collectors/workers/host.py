"""What can be asked of a worker. With `num_workers=0` the caller holds a host itself."""

from __future__ import annotations

import signal
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ...specs.errors import EnvError
from ..groups.group import Description, Group, Operation
from ..groups.planned import PlannedEnvs
from ..groups.progress import Call, Progress
from ..groups.single import SingleEnvs
from ..groups.vector import VectorEnvs
from ..layout import Arrays, Ended, Layout, allocate, numeric
from ..seeds import Use, derive, get_globals, seed_globals, set_globals
from ..settings import Settings
from .memory import Region, as_bytes, carve

if TYPE_CHECKING:
    from ..rollout import Piece, Request
    from ..weights import Shipment


class Seeding(NamedTuple):
    """How a worker's envs begin. The epoch counts fresh starts, so that none repeats an earlier one."""

    seed: int
    epoch: int
    attrs: Sequence[Mapping[str, Any]]


def global_seed(settings: Settings, seed: int, first: int, epoch: int) -> int:
    return derive(seed if settings.global_seed is None else settings.global_seed, Use.GLOBALS, first, epoch)


class Host:
    """`settings.sources` holds only this host's envs, which are `envs` of the pool's `total`."""

    def __init__(self, settings: Settings, envs: range, total: int, progress: Progress, arena: int = -1) -> None:
        self._settings, self._total, self._progress, self._arena = settings, total, progress, arena
        self._rows = slice(envs.start, envs.stop)
        self._first = settings.first + envs.start
        self._slabs: dict[Region, Arrays] = {}
        self._mirror: Any = None
        self.group: Group
        if (seeds := settings.episode_seeds) is not None:
            plans = [seeds[index::total] for index in envs]
            self.group = PlannedEnvs(
                settings.sources, self._first, progress, plans, settings.max_steps, settings.record
            )
        else:
            kind = VectorEnvs if settings.sources[0].recipe.batched else SingleEnvs
            self.group = kind(settings.sources, self._first, progress)

    def _seed(self, seeding: Seeding) -> list[int]:
        """Seed the global generators, and return each env's seed."""
        seed_globals(global_seed(self._settings, seeding.seed, self._first, seeding.epoch))
        return [derive(seeding.seed, Use.ENV, self._first + i, seeding.epoch) for i in range(self.group.size)]

    def start(self, seeding: Seeding) -> tuple[list[Description], bool]:
        for source in {id(source): source for source in self._settings.sources}.values():
            source.import_code()  # first: torch's generator can be seeded only once torch is there
        had_torch = "torch" in sys.modules
        descriptions = self.group.start(self._seed(seeding), seeding.attrs)
        if "torch" in sys.modules and not had_torch:
            self._seed(seeding._replace(epoch=seeding.epoch + 2**32))
        # Equal ones become one object, which is pickled and parsed once.
        distinct: dict[Any, Any] = {}
        return [d._replace(specs=distinct.setdefault(d.specs, d.specs)) for d in descriptions], self.group.ragged

    def bind(self, layout: Layout, shared: Region | Arrays | None) -> None:
        """Write to the caller's arrays if it runs the policy, and otherwise to our own."""
        self._texts = [key for key in layout.step if key not in numeric(layout.step)]
        if isinstance(shared, Region):
            arrays = allocate({key: layout.step[key] for key in self._texts}, self.group.size)
            whole = carve(as_bytes(shared.map(self._arena)), numeric(layout.step), self._total)
            arrays |= {key: array[self._rows] for key, array in whole.items()}
        else:
            arrays = shared or allocate(layout.step, self.group.size)
        self.group.bind(layout, arrays)

    def texts(self) -> Arrays:
        return {key: self.group.arrays[key] for key in self._texts}

    def step(self, text_actions: Arrays | None = None) -> tuple[list[Ended], Arrays] | None:
        for key, values in (text_actions or {}).items():
            self.group.arrays[key][:] = values
        ended = self.group.step()
        return (ended, self.texts()) if ended or self._texts else None

    def collect(self, request: Request, slab: Region, shipment: Shipment | None) -> Piece:
        """Run the policy here, and write this group's rows of the batch."""
        self._progress.begin(Call.STARTUP)
        from ..rollout import Rollout
        from ..weights import Mirror

        self._mirror = self._mirror or Mirror(self._arena)
        policy = shipment and self._mirror.update(shipment)
        group = self.group
        if slab not in self._slabs:
            whole = carve(as_bytes(slab.map(self._arena)), numeric(group.layout.row), self._total, request.steps)
            self._slabs[slab] = {key: array[self._rows] for key, array in whole.items()}
        rollout = Rollout(_Stepper(group, self._progress), policy, request, self._slabs[slab])
        self._progress.begin(Call.POLICY)
        try:
            return rollout.run()
        except EnvError as error:
            if self._settings.max_restarts:
                vars(error)["piece"] = rollout.so_far()
            raise

    def reseed(self, seeding: Seeding) -> None:
        self.group.reseed(self._seed(seeding), seeding.attrs)

    def verify(self, indices: Sequence[int], operation: Operation) -> None:
        self._progress.begin(Call.METHOD)
        self.group.verify(indices, operation)

    def operate(self, indices: Sequence[int], operation: Operation) -> list[Any] | EnvError:
        try:
            return self.group.operate(indices, operation)
        except EnvError as error:
            return error  # the caller's mistake as likely as the env's, and no reason to replace the worker

    def save(self) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        self._progress.begin(Call.METHOD)
        return self.group.save(), get_globals()

    def restore(self, saved: Sequence[dict[str, Any]], streams: Any, seeding: Seeding) -> dict[int, str]:
        lost = self.group.restore(saved, self._seed(seeding), seeding.attrs)
        if streams is not None:
            set_globals(streams)
        return lost

    def shield(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)  # not SIG_IGN, which an env's own processes would inherit

    def close(self) -> None:
        self.group.close()


class _Stepper:
    """A group, as a rollout wants it."""

    def __init__(self, group: Group, progress: Progress) -> None:
        self.layout, self.arrays, self.ragged, self.first = (
            group.layout,
            group.arrays,
            group.ragged,
            group.first,
        )
        self._step, self._progress = group.step, progress

    def step(self, only: Sequence[int] | None = None) -> tuple[list[Ended], list[int]]:
        ended = self._step()
        self._progress.begin(Call.POLICY)
        return ended, []
