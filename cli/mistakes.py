"""Which errors the command reports with a short message, and which with a traceback."""

from __future__ import annotations

import os
import traceback

from gymnasium.error import DependencyNotInstalled

from ..collectors import EnvError
from ..specs import SpecMismatchError

# The message of one of these is enough, wherever it was raised.
_SELF_EXPLANATORY = (EnvError, SpecMismatchError, OSError, DependencyNotInstalled)
# Rollspec raises these for bad input. From the user's own code or a library, they need their traceback.
_REFUSALS = (ValueError, TypeError, ImportError, MemoryError, FloatingPointError)


def is_mistake(error: BaseException) -> bool:
    """Whether the error's message alone tells the user what to mend. With `HYDRA_FULL_ERROR=1`, none does."""
    if os.environ.get("HYDRA_FULL_ERROR") == "1":
        return False
    if isinstance(error, _SELF_EXPLANATORY):
        return True
    return isinstance(error, _REFUSALS) and _was_raised_by_rollspec(error)


def _was_raised_by_rollspec(error: BaseException) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames:
        return False
    innermost_module = str(frames[-1].f_globals.get("__name__"))
    return innermost_module.startswith("rollspec.")
