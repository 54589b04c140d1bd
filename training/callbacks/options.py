"""Checks on options that come from a config."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any


def check_flags(function: Any, given: Mapping[str, Any], name: str) -> None:
    """In a config, `no` and `off` are text, which would count as true."""
    for key, parameter in inspect.signature(function).parameters.items():
        if isinstance(parameter.default, bool) and given.get(key, True) not in (True, False):
            raise ValueError(f"{name}.{key} must be true or false, not {given[key]!r}")


def options_from(kind: Any, given: Mapping[str, Any] | None, name: str) -> Any:
    known = list(inspect.signature(kind).parameters)
    if unknown := [key for key in given or {} if key not in known]:
        raise ValueError(f"{name} has no option {unknown[0]!r}; it has {', '.join(known)}")
    check_flags(kind, given or {}, name)
    return kind(**(given or {}))
