"""An algorithm's settings: the numbers, such as `lr`, that can follow a schedule or be tuned while a run goes on."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

# Each maps the share of the run that is done to a factor on the setting's value.
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda fraction_done: 1.0,
    "linear": lambda fraction_done: 1 - fraction_done,
    "cosine": lambda fraction_done: (1 + math.cos(math.pi * fraction_done)) / 2,
}
_FRACTIONS = {"gamma", "lmbda", "tau", "clip_epsilon", "final_epsilon", "exploration_fraction"}


def check_setting(name: str, value: Any) -> float:
    """Return the value as a float. Raises `ValueError` unless it is a finite number in this setting's range."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if name in _FRACTIONS:
        if not (is_number and 0 <= value <= 1):
            raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
    elif not (is_number and 0 <= value < math.inf):
        raise ValueError(f"{name} must be a number of at least 0, not {value!r}")
    return float(value)


def check_schedules(schedules: Mapping[str, str], settings: Mapping[str, float]) -> None:
    for name, schedule in schedules.items():
        if name not in settings or schedule not in _SCHEDULES:
            raise ValueError(
                f"schedules maps one of {list(settings)} to one of {list(_SCHEDULES)}, not {name!r} to {schedule!r}"
            )


def apply_schedules(
    settings: Mapping[str, float], schedules: Mapping[str, str], fraction_done: float
) -> dict[str, float]:
    """Return each setting's value once this share of the run is done."""
    scheduled = {}
    for name, value in settings.items():
        schedule = _SCHEDULES[schedules.get(name, "constant")]
        scheduled[name] = value * schedule(fraction_done)
    return scheduled
