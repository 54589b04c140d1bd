"""What it takes to rebuild each env's current episode by replaying it.

Pickling an env silently loses the state of simulators such as MuJoCo and Atari.
"""

from __future__ import annotations

import random
from collections import defaultdict, deque
from typing import Any

import numpy as np

from ...specs.describe import layers
from ..layout import Arrays, Layout, size_in_bytes
from .group import Operation

MAX_STEPS = 30_000  # an Atari episode has at most 27,000
MAX_BYTES = 4 * 2**20  # of one env's actions
MAX_CALLS = 1000  # of each method, so that polling one does not push out another
_BLOCK = 256


class Generators:
    """The random generators that an env and its wrappers hold as attributes after their first reset."""

    def __init__(self, env: Any) -> None:
        self._places = {
            f"{depth} {name}": (vars(layer), name)
            for depth, layer in enumerate(layers(env))
            for name, value in getattr(layer, "__dict__", {}).items()
            if isinstance(value, np.random.Generator | np.random.RandomState) or type(value) is random.Random
        }

    def state(self) -> dict[str, Any]:
        return {key: _state_of(owner[name]) for key, (owner, name) in self._places.items()}

    def restore(self, states: dict[str, Any]) -> None:
        for key, (owner, name) in self._places.items():
            if isinstance(generator := owner[name], np.random.Generator):
                generator.bit_generator.state = states[key]
            else:
                (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(states[key])


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


class Journal:
    """The actions since the oldest episode began, and each env's attribute changes and calls."""

    def __init__(self, layout: Layout, arrays: Arrays, size: int) -> None:
        self._current = {leaf.key: arrays[leaf.key] for leaf in layout.action}
        action_bytes = size_in_bytes(layout.step[key] for key in self._current)
        self.limit = max(1, min(MAX_STEPS, MAX_BYTES // max(action_bytes, 1)))
        self._block = min(_BLOCK, self.limit)
        self._blocks: dict[int, Arrays] = {}  # by clock // block
        self._operations: list[list[tuple[int, Operation]]] = [[] for _ in range(size)]
        self._settled = [0] * size  # how many of them came before the current episode

    def record(self, clock: int, began: list[int]) -> None:
        number, row = divmod(clock, self._block)
        if number not in self._blocks:
            oldest = min((start for start in began if clock - start <= self.limit), default=clock)
            self._blocks = {n: block for n, block in self._blocks.items() if n >= oldest // self._block}
        block = self._block_at(number)
        for key, actions in self._current.items():
            block[key][row] = actions

    def _block_at(self, number: int) -> Arrays:
        if number not in self._blocks:
            self._blocks[number] = {k: np.zeros((self._block, *a.shape), a.dtype) for k, a in self._current.items()}
        return self._blocks[number]

    def actions(self, index: int, began: int, clock: int) -> Arrays:
        size = self._block
        return {
            key: np.concatenate(
                [current[:0]]
                + [
                    self._blocks[n][key][max(began - n * size, 0) : clock - n * size, index]
                    for n in range(began // size, -(-clock // size) if clock > began else 0)
                ]
            )
            for key, current in self._current.items()
        }

    def rewrite(self, index: int, began: int, actions: Arrays) -> None:
        """Put back the actions of a restored episode."""
        for key, values in actions.items():
            for clock, action in enumerate(values, began):
                self._block_at(clock // self._block)[key][clock % self._block, index] = action

    def note(self, index: int, step: int, operation: Operation) -> None:
        """`step` counts from the episode's start."""
        self._operations[index].append((step, operation))
        if step > self.limit:
            self.settle(index)  # the episode cannot be replayed, so when things happened no longer matters
        elif len(self._operations[index]) - self._settled[index] > self.limit:
            del self._operations[index][self._settled[index]]

    def settle(self, index: int) -> None:
        """Begin an episode: keep each attribute's last value and the latest calls, to precede its reset."""
        operations = self._operations[index]
        if len(operations) == self._settled[index]:
            return
        last = {op.name: n for n, (_, op) in enumerate(operations) if op.kwargs is None}
        by_name: dict[str, deque[int]] = defaultdict(lambda: deque(maxlen=MAX_CALLS))
        for n, (_, op) in enumerate(operations):
            if op.kwargs is not None:
                by_name[op.name].append(n)
        calls = [n for latest in by_name.values() for n in latest]
        self.set_operations(index, [(-1, operations[n][1]) for n in sorted([*last.values(), *calls])])

    def operations(self, index: int) -> list[tuple[int, Any]]:
        return [(step, tuple(operation)) for step, operation in self._operations[index]]

    def set_operations(self, index: int, operations: list[tuple[int, Any]]) -> None:
        self._operations[index] = [(step, Operation(*operation)) for step, operation in operations]
        self._settled[index] = sum(step < 0 for step, _ in operations)
