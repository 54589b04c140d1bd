"""Saying in which fields two specs differ, for the message of a `SpecMismatchError`."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from typing import Any

from .env_specs import EnvSpecs, compared_fields
from .spec_leaves import ROLES


def describe_differences(one: EnvSpecs, other: EnvSpecs) -> str:
    """Return an indented line for each field in which they differ."""
    lines = _differences(compared_fields(one), compared_fields(other), prefix="")
    return "\n".join(f"  {line}" for line in lines)


def _differences(one: Any, other: Any, prefix: str) -> Iterator[str]:
    """Compare two parts of `EnvSpecs.to_dict`'s data. `prefix` names them, and is empty or ends in a dot."""
    if one == other:
        return
    have_same_keys = isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys()
    if not have_same_keys:
        name = prefix.removesuffix(".") if prefix else "fields"
        yield f"{name}: {_summary(one)} against {_summary(other)}"
        return
    for key in one:
        if key == "spaces" and len(one[key]) == len(other[key]):
            yield from _subspace_differences(one, other, prefix)
        elif key in ROLES:
            yield from _differences(_leaves_by_name(one[key]), _leaves_by_name(other[key]), prefix)
        else:
            yield from _differences(one[key], other[key], f"{prefix}{key}.")


def _subspace_differences(one: dict[str, Any], other: dict[str, Any], prefix: str) -> Iterator[str]:
    """The parts of a `Dict` space are named by their keys, and those of a `Tuple` by their indices."""
    names = one.get("keys", range(len(one["spaces"])))
    for name, one_space, other_space in zip(names, one["spaces"], other["spaces"], strict=True):
        yield from _differences(one_space, other_space, f"{prefix}{name}.")


def _leaves_by_name(leaves: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {".".join(leaf["key"]): leaf for leaf in leaves}


def _summary(value: object) -> str:
    """A space is shown as its type, and any other dict as its keys."""
    if isinstance(value, dict):
        value = value.get("type", list(value))
    return reprlib.repr(value)
