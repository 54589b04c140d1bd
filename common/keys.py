"""Nested data as flat dicts, keyed by tuples."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

Key = tuple[str, ...]
Values = dict[Key, Any]  # tensors or arrays; text is in object arrays


def as_key(key: str | Iterable[str]) -> Key:
    return (key,) if isinstance(key, str) else tuple(key)


def nest(values: Mapping[Key, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        parent = nested
        for part in key[:-1]:
            parent = parent.setdefault(part, {})
        parent[key[-1]] = value
    return nested


def info_at(info: Mapping[str, Any], key: Key) -> Any:
    """An entry of an env's info, or None. A name with dots that the info lacks stands for a nested one."""
    value: Any = info
    for part in key if key[0] in info else (*key[0].split("."), *key[1:]):
        value = value.get(part) if isinstance(value, Mapping) else None
    return value


def info_scalar(info: Mapping[str, Any], name: str) -> Any:
    """The entry under a name such as `"game.score"`, as a Python scalar if it is one."""
    value = info_at(info, (name,))
    return value.item() if getattr(value, "size", None) == 1 else value
