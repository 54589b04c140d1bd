"""Giving a value from `tuning.yaml` the type of the env's attribute that it replaces.

A value that cannot have that type is refused. The env would otherwise fail on it later, and end the run.
"""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

# A value may replace only one of its own kind. Booleans come first, since Python counts them as numbers too.
_KINDS: dict[str, tuple[type, ...]] = {
    "boolean": (bool, np.bool_),
    "number": (numbers.Real,),
    "text": (str,),
    "list": (list,),
    "dict": (dict,),
}


def convert_like(current: Any, value: Any, name: str) -> Any:
    """Return `value` in the type of `current`, the attribute's present value. Raises `ValueError`."""
    if isinstance(current, np.ndarray) and current.ndim == 0:
        return np.array(convert_like(current[()], value, name))
    if isinstance(current, np.ndarray | tuple):
        return _convert_fixed_length(current, value, name)

    kind = _kind_of(value)
    if kind is None or (current is not None and kind != _kind_of(current)):
        raise _refusal(current, value, name)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"env.{name} cannot be {value}")
    if current is None:
        return value
    if isinstance(current, list):
        return _convert_list(current, value, name)
    if isinstance(current, dict):
        return _convert_dict(current, value, name)
    return _convert_scalar(current, value, name)


def _convert_fixed_length(current: Any, value: Any, name: str) -> Any:
    """For an array or a tuple, which YAML gives as a list."""
    if not isinstance(value, list) or len(value) != len(current):
        raise _refusal(current, value, name)
    items = [convert_like(old, new, name) for old, new in zip(current, value, strict=True)]
    if isinstance(current, np.ndarray):
        return np.array(items, current.dtype)
    is_named_tuple = hasattr(current, "_fields")
    return type(current)(*items) if is_named_tuple else tuple(items)


def _convert_list(current: list[Any], value: list[Any], name: str) -> list[Any]:
    """A list may change its length. All its items then take the type of the present first one."""
    if len(current) == len(value):
        return [convert_like(old, new, name) for old, new in zip(current, value, strict=True)]
    if not current:
        return value
    return [convert_like(current[0], new, name) for new in value]


def _convert_dict(current: dict[Any, Any], value: dict[Any, Any], name: str) -> dict[Any, Any]:
    """A dict keeps its keys, unless it has none yet."""
    if current and value.keys() != current.keys():
        raise _refusal(current, value, name)
    return {key: convert_like(current.get(key), new, name) for key, new in value.items()}


def _convert_scalar(current: Any, value: Any, name: str) -> Any:
    if isinstance(current, numbers.Integral) and value != int(value):
        raise _refusal(current, value, name)
    scalar_type: Any = type(current)
    try:
        return scalar_type(value)
    except (OverflowError, TypeError, ValueError):
        raise _refusal(current, value, name) from None


def _kind_of(value: Any) -> str | None:
    for kind, types in _KINDS.items():
        if isinstance(value, types):
            return kind
    return None


def _refusal(current: Any, value: Any, name: str) -> ValueError:
    return ValueError(f"env.{name} is {current!r} now, so it cannot be {value!r}")
