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


def closest_name(name: str, known: Iterable[str], min_similarity: float = 0.6) -> str | None:
    """Return the known name that `name` most looks like a mistyping of, or None if none is similar enough."""
    matches = difflib.get_close_matches(name, list(known), n=1, cutoff=min_similarity)
    return matches[0] if matches else None


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence to append to an error about a name that may be mistyped, or "" if no known name is close."""
    closest = closest_name(name, known)
    if closest is None:
        return ""
    return f" Did you mean {closest!r}?"
