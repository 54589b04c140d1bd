"""Copies of what envs and policies return, since both may write to the same objects again."""

from __future__ import annotations

import pickle
from typing import Any

import cloudpickle
import numpy as np


def snapshot(value: Any) -> Any:
    """A deep copy that can leave the process. What cannot be pickled becomes its `repr`."""
    if isinstance(value, dict):
        return {key: snapshot(item) for key, item in value.items()}
    if value is None or isinstance(value, int | float | str | np.generic):
        return value
    if type(value) is np.ndarray and value.dtype != object:
        return value.copy()
    try:
        return pickle.loads(cloudpickle.dumps(value))
    except Exception:
        return repr(value)


def copy_array_or_tensor(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value.clone()
