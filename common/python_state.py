"""The state that a function has outside its tensors, which neither a trace of a loss nor a CUDA graph can follow.

Both repeat only a function's tensor operations. Anything else that the function did is not done again.
"""

from __future__ import annotations

import pickle

from .fingerprint import Fingerprint
from .global_rng import get_global_rng_state


class SideEffectCheck:
    """Make one before calling a function, and ask it afterwards whether the call did more than tensor operations.

    Args:
        owner: The object whose attributes the function might change.
    """

    def __init__(self, owner: object) -> None:
        self.fingerprint = Fingerprint(owner)
        self._generators_before = _generators_outside_torch()

    def side_effect(self) -> str | None:
        """Return what the function did, as words for a warning about it, or None if it did nothing that shows."""
        if _generators_outside_torch() != self._generators_before:
            return "it draws random numbers outside torch"
        if not self.fingerprint.is_untouched() and Fingerprint(self.fingerprint.root) != self.fingerprint:
            return "it changes its own attributes"
        return None


def _generators_outside_torch() -> object:
    state = get_global_rng_state()
    # NumPy's state holds an array, which `!=` cannot compare as a whole.
    return state["random"], pickle.dumps(state["numpy"])
