"""The form of data inside rollspec: one flat dict, whose keys are paths such as `("next", "observation")`.

These are the keys of a TensorDict, except that one of a single name is a tuple too. A path can also be looked up in an
env's nested `info`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Key = tuple[str, ...]
Values = dict[Key, Any]  # Each value is a tensor or an array. Text is in arrays of objects.


def as_key(key: str | Iterable[str]) -> Key:
    """Turn a TensorDict's key, which is a name or a sequence of names, into a tuple."""
    if isinstance(key, str):
        return (key,)
    return tuple(key)


def nest(values: Mapping[Key, Any]) -> dict[str, Any]:
    """Turn a flat dict into nested ones: `{("a", "b"): 1}` becomes `{"a": {"b": 1}}`."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        parent = nested
        for name in key[:-1]:
            parent = parent.setdefault(name, {})
        parent[key[-1]] = value
    return nested


def info_at(info: Mapping[str, Any], key: Key) -> Any:
    """Return the entry of an env's info at this path, or None if there is none.

    The first name may have dots. `"game.score"` means `info["game"]["score"]`, unless the info has that very name.
    """
    first_name = key[0]
    if first_name not in info:
        key = (*first_name.split("."), *key[1:])
    value: Any = info
    for name in key:
        if not isinstance(value, Mapping):
            return None
        value = value.get(name)
    return value


def info_scalar(info: Mapping[str, Any], name: str) -> Any:
    """Return the entry under a name such as `"game.score"`. An array of one element becomes a Python scalar."""
    value = info_at(info, (name,))
    if getattr(value, "size", None) == 1:
        return value.item()
    return value
