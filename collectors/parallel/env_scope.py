"""Gives what runs in the caller's process the surroundings that a worker process would have had."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...common.global_rng import RngScope


class _Outside(NamedTuple):
    """What leaving one `with` block has to undo."""

    rng: RngScope | None
    variables: dict[str, str | None]


class EnvScope:
    """A context manager for the envs' and the policy's code. It may be entered again inside itself.

    Inside it, the recipes' environment variables are set, and the global random generators are the collector's.
    """

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._rng: RngScope | None = None
        self._entered: list[_Outside] = []

    @property
    def has_own_rngs(self) -> bool:
        return self._rng is not None

    @property
    def is_entered(self) -> bool:
        return bool(self._entered) and self._entered[-1].rng is self._rng

    def use_own_rngs(self, seed: int, state: dict[str, Any] | None = None) -> None:
        """They begin from the saved `state` if there is one, and otherwise from the seed."""
        self._rng = RngScope(seed, state)

    def use_callers_rngs(self) -> None:
        self._rng = None

    def rng_state(self) -> dict[str, Any] | None:
        return None if self._rng is None else self._rng.state()

    def __enter__(self) -> None:
        variables = {}
        for name, value in self._environ.items():
            variables[name] = os.environ.get(name)
            os.environ[name] = value
        if self._rng is not None:
            self._rng.__enter__()
        self._entered.append(_Outside(self._rng, variables))

    def __exit__(self, *_: object) -> None:
        rng, variables = self._entered.pop()
        if rng is not None:
            rng.__exit__()
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
