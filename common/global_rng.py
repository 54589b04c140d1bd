"""The global random generators of Python, NumPy and torch."""

from __future__ import annotations

import random
import sys
from typing import Any

import numpy as np

from .internals import numpy_restore, numpy_snapshot


def seed_global_rngs(seed: int) -> None:
    # Each gets another seed: all three are Mersenne Twisters.
    random.seed(seed)
    np.random.seed(seed + 1)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed + 2)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed + 2)


def get_global_rng_state() -> dict[str, Any]:
    state = {"random": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state().numpy()
        if torch.cuda.is_initialized():
            state["cuda"] = [device.numpy() for device in torch.cuda.get_rng_state_all()]
    return state


def set_global_rng_state(state: dict[str, Any]) -> None:
    random.setstate(state["random"])
    np.random.set_state(state["numpy"])
    if "torch" in state and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.tensor(state["torch"]))
        for index, device in enumerate(state.get("cuda", ())[: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(torch.tensor(device), index)


def _snapshot() -> tuple[Any, ...]:
    """As `get_global_rng_state`, in a tenth of the time, for this process alone."""
    torch = sys.modules.get("torch")
    cuda = torch.cuda.get_rng_state_all() if torch and torch.cuda.is_initialized() else ()
    return random.getstate(), numpy_snapshot(), torch.default_generator.get_state() if torch else None, cuda


def _restore(snapshot: tuple[Any, ...]) -> None:
    python, numpy, cpu, cuda = snapshot
    random.setstate(python)
    numpy_restore(numpy)
    if cpu is not None:
        sys.modules["torch"].default_generator.set_state(cpu)
    if cuda:
        sys.modules["torch"].cuda.set_rng_state_all(cuda)


class RngScope:
    """Global random streams of our own, in force inside `with`. It may be entered again inside itself."""

    def __init__(self, seed: int, state: dict[str, Any] | None = None) -> None:
        self._seed, self._first = seed, state
        self._ours: tuple[Any, ...] = ()
        self._depth = 0

    def __enter__(self) -> None:
        if not self._depth:
            self._theirs = _snapshot()
            if self._ours:
                _restore(self._ours)
            elif self._first is None:
                seed_global_rngs(self._seed)
            else:
                set_global_rng_state(self._first)
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._ours = _snapshot()
            _restore(self._theirs)

    def state(self) -> dict[str, Any]:
        with self:
            return get_global_rng_state()
