"""An algorithm's `state_dict` in the form that a checkpoint holds, which must load without pickle.

The trainer converts in both directions. Tensors are never copied, since a replay buffer's may fill the memory.
"""

from __future__ import annotations

import copy
import io
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...common.serializable import from_serializable, is_marked, to_serializable

_PLAIN_TYPES = (type(None), bool, int, float, str, bytes, Tensor, nn.Parameter)


def to_stored_state(state: Any) -> Any:
    """Mark NumPy's arrays and numbers, and paths. Raises `TypeError` for an object that only pickle could load."""
    return _convert(state, "state_dict()", _to_stored_leaf)


def from_stored_state(stored: Any) -> Any:
    """Undo `to_stored_state`."""
    return _convert(stored, "state_dict()", _from_stored_leaf)


def _convert(value: Any, where: str, convert_leaf: Callable[[Any, str], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_convert(item, f"{where}[{index}]", convert_leaf) for index, item in enumerate(value))
    if not isinstance(value, dict) or is_marked(value):
        return convert_leaf(value, where)
    # Torch loads these two types. A module's `state_dict` is one, and has an attribute that a copy keeps.
    converted: dict[Any, Any] = copy.copy(value) if type(value) in (OrderedDict, Counter) else {}
    for key, item in value.items():
        _check_loads(key, f"a key of {where}")
        converted[key] = _convert(item, f"{where}[{key!r}]", convert_leaf)
    return converted


def _to_stored_leaf(value: Any, where: str) -> Any:
    if type(value) in _PLAIN_TYPES:
        return value
    return to_serializable(value, instead=lambda other: _check_loads(other, where))


def _from_stored_leaf(value: Any, where: str) -> Any:
    return from_serializable(value) if isinstance(value, dict) else value


def _check_loads(value: Any, where: str) -> Any:
    """Return the value, if a checkpoint that holds it will open."""
    if type(value) in _PLAIN_TYPES:
        return value
    file = io.BytesIO()
    try:
        torch.save(value, file)
        file.seek(0)
        torch.load(file, weights_only=True)
    except Exception:
        raise TypeError(
            f"the algorithm's {where} is a {type(value).__name__}, which a checkpoint cannot hold. "
            "Use tensors, NumPy arrays, numbers, strings, lists, tuples and dicts."
        ) from None
    return value
