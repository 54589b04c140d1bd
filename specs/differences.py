"""Saying in which fields two specs differ."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from typing import Any

from .env_specs import ROLES, EnvSpecs


def describe_differences(one: EnvSpecs, other: EnvSpecs) -> str:
    """An indented line for each field in which they differ."""
    fields = [specs.to_dict() for specs in (one, other)]
    for data in fields:
        data.pop("counters", None)
        data.pop("groups", None)
    return "\n".join(f"  {line}" for line in _differences(fields[0], fields[1], ""))


def _differences(ours: Any, theirs: Any, where: str) -> Iterator[str]:
    if ours == theirs:
        return
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        for key in ours:
            if key == "spaces" and len(ours[key]) == len(theirs[key]):
                names = ours.get("keys", range(len(ours[key])))
                for name, one, other in zip(names, ours[key], theirs[key], strict=True):
                    yield from _differences(one, other, f"{where}{name}.")
            elif key in ROLES:
                by_key = [{".".join(leaf["key"]): leaf for leaf in side[key]} for side in (ours, theirs)]
                yield from _differences(by_key[0], by_key[1], where)
            else:
                yield from _differences(ours[key], theirs[key], f"{where}{key}.")
    else:
        sides = [side.get("type", list(side)) if isinstance(side, dict) else side for side in (ours, theirs)]
        yield f"{where[:-1] or 'fields'}: {reprlib.repr(sides[0])} against {reprlib.repr(sides[1])}"
