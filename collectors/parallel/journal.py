"""What it takes to rebuild each env's current episode by replaying it.

Pickling an env silently loses the state of simulators such as MuJoCo and Atari. The journal is kept outside the
process that steps the envs wherever that may be replaced.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..batches.layout import NEEDS_RESET, RETURNS, Arrays, Layout
from ..env_groups.attributes import EnvCommand
from ..env_groups.serial import outcome

MAX_STEPS = 30_000  # an Atari episode has at most 27,000
MAX_BYTES = 4 * 2**20  # of one env's actions
MAX_CALLS = 1000  # of each method, so that polling one does not push out another
_TRIM_EVERY = 256


@dataclass(slots=True)
class _Episode:
    began: int = 0  # by the journal's clock
    start: tuple[Any, ...] | None = None  # the env's first seed, resets since then, origin and options
    earlier: Arrays | None = None  # its actions from before it was restored
    operations: list[tuple[int, EnvCommand]] = field(default_factory=list)  # each with its step; -1 precedes the reset
    settled: int = 0  # how many of them do


class Journal:
    """For a group: the actions since its oldest episode began, and each env's attribute changes and calls."""

    def __init__(self, size: int) -> None:
        self.clock, self.limit = 0, MAX_STEPS
        self._episodes = [_Episode() for _ in range(size)]
        self._actions: deque[tuple[int, Arrays]] = deque()  # runs of steps, each with the clock at its start
        self._reported, self._changed = 0, set(range(size))

    def fit(self, layout: Layout) -> None:
        action_bytes = sum(layout.step[leaf.key].nbytes for leaf in layout.action)
        self.limit = max(1, min(MAX_STEPS, MAX_BYTES // max(action_bytes, 1)))

    def record(self, actions: Arrays) -> None:
        if self._episodes[0].start is None:  # a batched env, whose episodes cannot be replayed
            return
        self._actions.append((self.clock, {key: value[None].copy() for key, value in actions.items()}))
        self.clock += 1
        if self.clock % _TRIM_EVERY == 0 or self.limit < _TRIM_EVERY:
            self._trim()

    def _trim(self) -> None:
        needed = min((e.began for e in self._episodes if self._length(e) <= self.limit), default=self.clock)
        needed = min(needed, self._reported or needed)
        while len(self._actions) > 1 and self._actions[1][0] <= needed:
            self._actions.popleft()

    def _length(self, episode: _Episode) -> int:
        return self.clock - episode.began + (len(next(iter(episode.earlier.values()))) if episode.earlier else 0)

    def begin(self, index: int, start: tuple[Any, ...]) -> None:
        episode = self._episodes[index]
        episode.began, episode.start, episode.earlier = self.clock, start, None
        self._changed.add(index)
        if len(episode.operations) > episode.settled:
            self._settle(episode)

    def note(self, index: int, operation: EnvCommand) -> None:
        episode = self._episodes[index]
        episode.operations.append((step := self._length(episode), operation))
        self._changed.add(index)
        if step > self.limit:
            self._settle(episode)  # it cannot be replayed, so when things happened no longer matters
        elif len(episode.operations) - episode.settled > self.limit:
            del episode.operations[episode.settled]

    def _settle(self, episode: _Episode) -> None:
        """Keep each attribute's last value and the latest calls, to precede the reset."""
        latest: dict[tuple[str, bool], deque[int]] = defaultdict(lambda: deque(maxlen=MAX_CALLS))
        for number, (_, operation) in enumerate(episode.operations):
            numbers = latest[operation.name, operation.sets]
            if operation.sets:
                numbers.clear()
            numbers.append(number)
        kept = sorted(number for numbers in latest.values() for number in numbers)
        episode.operations, episode.settled = [(-1, episode.operations[number][1]) for number in kept], len(kept)

    def _since(self, clock: int) -> tuple[int, Arrays]:
        """The recorded actions from about then on, and the clock at their start."""
        runs = []
        for run in reversed(self._actions):
            runs.append(run)
            if run[0] <= clock:
                break
        runs.reverse()
        keys = runs[0][1] if runs else {}
        return runs[0][0] if runs else self.clock, {key: np.concatenate([run[key] for _, run in runs]) for key in keys}

    def entries(self, layout: Layout, arrays: Arrays) -> list[dict[str, Any]]:
        """What `Group.restore` takes. `arrays` holds `outcome_keys`, which a replay must arrive at."""
        oldest, actions = self._since(0)
        entries: list[dict[str, Any]] = []
        for index, episode in enumerate(self._episodes):
            operations = [(step, tuple(operation)) for step, operation in episode.operations]
            if episode.start is None:
                entries.append({"lost": "a batched env cannot replay one episode"})
                continue
            if (steps := self._length(episode)) > self.limit:
                entries.append({"lost": f"its episode had passed the limit of {self.limit} steps"})
                continue
            own = {leaf.key: np.zeros((0, *leaf.shape), leaf.env_dtype) for leaf in layout.action}
            own |= episode.earlier or {}
            own |= {k: np.concatenate([own[k], a[episode.began - oldest :, index]]) for k, a in actions.items()}
            entry = dict(zip(("seed", "episodes", "origin", "options"), episode.start, strict=True))
            entry |= {
                "steps": steps,
                "actions": own,
                "operations": operations,
                "over": bool(arrays[NEEDS_RESET][index]),
            }
            entries.append(entry | {"outcome": outcome(layout, arrays, index)})
        return entries

    def load(self, index: int, entry: Mapping[str, Any], restored: bool) -> None:
        """Go on from an entry. If its env began a new episode instead, `begin` is to follow."""
        episode = self._episodes[index] = _Episode(self.clock)
        changes = [(-1, (name, (value,))) for name, value in entry["attrs"].items()]
        episode.operations = [(step, EnvCommand(*operation)) for step, operation in entry.get("operations", changes)]
        episode.settled = sum(step < 0 for step, _ in episode.operations)
        self._changed.add(index)
        if restored:
            episode.start = entry["seed"], entry["episodes"], entry["origin"], entry.get("options")
            episode.earlier = entry["actions"]

    def changes(self) -> tuple[Any, ...]:
        """What a copy in another process lacks, for its `update`."""
        actions = self._since(self._reported) if self.clock > self._reported else None
        changed = {index: _fields(self._episodes[index]) for index in self._changed}
        self._reported, self._changed = self.clock, set()
        return self.clock, self.limit, actions, changed

    def update(self, clock: int, limit: int, actions: Any, changed: Mapping[int, Sequence[Any]]) -> None:
        self.clock, self.limit = clock, limit
        self._actions += [actions] if actions else []
        for index, fields in changed.items():
            self._episodes[index] = _Episode(*fields)
        self._trim()


def _fields(episode: _Episode) -> tuple[Any, ...]:
    return episode.began, episode.start, episode.earlier, episode.operations, episode.settled


def outcome_keys(layout: Layout) -> list[Any]:
    return [*(leaf.key for leaf in layout.observation), RETURNS, NEEDS_RESET]
