"""Checks on the arguments of public functions and classes, so that a mistake is worded alike everywhere."""

from __future__ import annotations

import difflib
import numbers
from collections.abc import Iterable
from typing import Any


def whole_number(name: str, value: Any, least: int) -> int:
    """Return the argument as an int. A float such as 1e6 is accepted, since configs write large numbers that way.

    Raises:
        ValueError: It is not a whole number, or is below `least`.
    """
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or value % 1 != 0 or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def positive_seconds(name: str, value: object) -> float:
    """Return the argument as a float, which may be infinite.

    Raises:
        ValueError: It is not a positive number.
    """
    if isinstance(value, int | float) and value > 0:
        return float(value)
    raise ValueError(f"{name} must be a positive number of seconds, not {value!r}")


def check_is_list(name: str, value: object) -> None:
    """Raise `TypeError` for a single item that was given in the place of a list of them."""
    if not isinstance(value, Iterable):
        kind = type(value).__name__
        raise TypeError(f"{name} takes a list, and was given one {kind}. Write {name}=[...].")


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
