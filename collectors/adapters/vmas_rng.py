"""Gives each VMAS env random generators of its own.

VMAS keeps the state of its generators in one list on its `Environment` class. So all instances in a process would draw
from one sequence, and seeding one would seed them all.
"""

from __future__ import annotations

import sys
from typing import Any

from ...specs.live_envs import layers


class VmasRng:
    """Inside `with`, VMAS draws from this env's own generators. For any other env, it does nothing."""

    def __init__(self, env: Any) -> None:
        self._class_state = _class_state_of(env)
        self._own_state = list(self._class_state)
        self._others_state: list[Any] = []

    def __enter__(self) -> None:
        self._others_state = list(self._class_state)
        self._class_state[:] = self._own_state

    def __exit__(self, *_: object) -> None:
        self._own_state = list(self._class_state)
        self._class_state[:] = self._others_state


def _class_state_of(env: Any) -> list[Any]:
    if "vmas" not in sys.modules:
        return []
    *_, simulator = layers(env)
    return getattr(type(simulator), "vmas_random_state", [])
