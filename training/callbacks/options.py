"""Checks on options that come as a mapping: those of `train`'s evaluation and episode replays, and any in a config."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Options = TypeVar("Options")


def options_from(options_class: type[Options], given: Mapping[str, Any] | None, name: str) -> Options:
    """Build a dataclass of options. `name` is what the user knows the mapping as, for errors."""
    if not given:
        return options_class()
    known = list(inspect.signature(options_class).parameters)
    for key in given:
        if key not in known:
            raise ValueError(f"{name} has no option {key!r}; it has {', '.join(known)}")
    check_flags(options_class, given, name)
    return options_class(**given)


def check_flags(function: Callable[..., Any], given: Mapping[str, Any], name: str) -> None:
    """An argument whose default is a boolean must be given one. In a config, `no` and `off` are text, and so true."""
    for key, parameter in inspect.signature(function).parameters.items():
        is_flag = isinstance(parameter.default, bool)
        if is_flag and key in given and given[key] not in (True, False):
            raise ValueError(f"{name}.{key} must be true or false, not {given[key]!r}")
