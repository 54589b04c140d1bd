"""The state that a function has outside its tensors, which neither a trace of a loss nor a CUDA graph can follow.

Both repeat only a function's tensor operations. Any Python value that the function read stays as it was when they were
made, and anything else that the function did is not done again.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable

import numpy as np

from .global_rng import get_global_rng_state

# An attribute of one of these types can be compared with its earlier value, to see whether a trace or graph is stale.
SCALAR_TYPES = (bool, int, float, str, np.generic, type(None))


class SideEffectCheck:
    """Make one before calling a function, and ask it afterwards whether the call did more than tensor operations.

    Args:
        fingerprint: It returns a value that changes when the function's attributes do.
    """

    def __init__(self, fingerprint: Callable[[], object]) -> None:
        self._fingerprint = fingerprint
        self._fingerprint_before = fingerprint()
        self._generators_before = _generators_outside_torch()

    def side_effect(self) -> str | None:
        """Return what the function did, as words for a warning about it, or None if it did nothing that shows."""
        if _generators_outside_torch() != self._generators_before:
            return "it draws random numbers outside torch"
        if self._fingerprint() != self._fingerprint_before:
            return "it changes its own attributes"
        return None


def _generators_outside_torch() -> object:
    state = get_global_rng_state()
    # NumPy's state holds an array, which `!=` cannot compare as a whole.
    return state["random"], pickle.dumps(state["numpy"])
