"""An algorithm's settings: the numbers, such as `lr`, that can follow a schedule or be tuned while a run goes on."""

from __future__ import annotations

import math
from typing import Any

_FRACTIONS = {"gamma", "lmbda", "tau", "clip_epsilon", "final_epsilon", "exploration_fraction"}


def check_setting(name: str, value: Any, *, is_fraction: bool = False) -> float:
    """Return the value as a float. Raises `ValueError` unless it is a finite number in this setting's range."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if is_fraction or name in _FRACTIONS:
        if not (is_number and 0 <= value <= 1):
            raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
    elif not (is_number and 0 <= value < math.inf):
        raise ValueError(f"{name} must be a number of at least 0, not {value!r}")
    return float(value)
