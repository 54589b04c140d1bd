"""Checks on arguments that several packages take."""

from __future__ import annotations

import difflib
import numbers
from collections.abc import Iterable
from typing import Any


def whole_number(name: str, value: Any, least: int) -> int:
    """Accept 1e6, as configs write it, but not 0.5."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0 or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)  # type: ignore[call-overload, no-any-return]


def positive_seconds(name: str, value: Any) -> float:
    if not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"{name} must be a positive number of seconds, not {value!r}")
    return float(value)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to add to an error about a name that may be mistyped; empty if no known one is close."""
    return "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, list(known), 1))
