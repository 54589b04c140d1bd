"""Which errors get a short message, and which a stack trace."""

from __future__ import annotations

import os
import traceback

from gymnasium.error import DependencyNotInstalled

from ..collectors import EnvError
from ..specs import SpecMismatchError


def is_mistake(error: BaseException) -> bool:
    """Whether the message says it all. An error from the user's own code needs its trace."""
    if os.environ.get("HYDRA_FULL_ERROR") == "1":
        return False
    if isinstance(error, EnvError | SpecMismatchError | OSError | DependencyNotInstalled):
        return True
    frames = list(traceback.walk_tb(error.__traceback__))
    ours = bool(frames) and str(frames[-1][0].f_globals.get("__name__")).startswith("rollspec.")
    return ours and isinstance(error, ValueError | TypeError | ImportError | MemoryError | FloatingPointError)
