"""Saved state as data that needs no pickle: for `torch.load(weights_only=True)`, or for JSON."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .secrets import TEMPLATE, reveal

ARRAY, _PATH = "rollspec.array", "rollspec.path"
_TENSOR_TYPES = {np.dtype(name) for name in ("bool", "uint8", "int32", "int64", "float32", "float64")}


def to_serializable(value: Any, instead: Callable[[Any], Any] | None = None) -> Any:
    """An object that only pickle could store goes through `instead`, or is a `TypeError`."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Path):
        return {_PATH: str(value)}
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufUO":
        array = np.asarray(value)
        if torch and array.dtype in _TENSOR_TYPES:  # which loads far more quickly than a list
            data = torch.tensor(array.copy())
        else:
            data = (
                to_serializable(array.ravel().tolist(), instead) if array.dtype.kind == "O" else array.ravel().tolist()
            )
        return {ARRAY: data, "dtype": array.dtype.str, "shape": array.shape, "scalar": isinstance(value, np.generic)}
    if isinstance(value, dict):
        return {to_serializable(key, instead): to_serializable(item, instead) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(to_serializable(item, instead) for item in value)
    if instead is not None:
        return instead(value)
    raise TypeError(f"a {type(value).__name__} is not plain data")


def from_serializable(value: Any) -> Any:
    if isinstance(value, dict) and ARRAY in value:
        data = value[ARRAY]
        if hasattr(data, "numpy"):
            array = data.numpy(force=True).copy()
        elif "shape" in value:
            array = np.fromiter(from_serializable(data), value["dtype"], len(data)).reshape(value["shape"])
        else:
            array = np.array(data, value.get("dtype"))
        return array[()] if value.get("scalar") else array
    if isinstance(value, dict) and TEMPLATE in value:
        return reveal(value[TEMPLATE])
    if isinstance(value, dict) and _PATH in value:
        return Path(value[_PATH])
    if isinstance(value, dict):
        return {key: from_serializable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(from_serializable, value))
    return value


def jsonable(value: Any, keep_arrays: bool = False) -> Any:
    """Arrays become lists, unless `from_serializable` is to bring them back."""
    if isinstance(value, Mapping):
        return {
            key if isinstance(key, str) else ".".join(map(str, np.ravel(key))): jsonable(item, keep_arrays)
            for key, item in value.items()
        }
    if isinstance(value, tuple | list):
        return [jsonable(item, keep_arrays) for item in value]
    if keep_arrays and isinstance(value, np.ndarray):
        return {ARRAY: value.tolist(), "dtype": str(value.dtype)}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
