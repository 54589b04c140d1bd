"""Saved state as data that `torch.load(weights_only=True)` accepts."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch

_ARRAY, _PATH = "rollspec.array", "rollspec.path"


def to_plain(value: Any) -> Any:
    """Raises `TypeError` for an object that only pickle could store."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Path):
        return {_PATH: str(value)}
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufUO":
        array = np.asarray(value)
        data = torch.tensor(array.copy()) if array.dtype.kind in "biuf" else to_plain(array.ravel().tolist())
        return {
            _ARRAY: data,
            "dtype": array.dtype.str,
            "shape": array.shape,
            "scalar": isinstance(value, np.generic),
        }
    if isinstance(value, dict):
        return {to_plain(key): to_plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(to_plain, value))
    raise TypeError(f"a {type(value).__name__} is not plain data")


def from_plain(value: Any) -> Any:
    if isinstance(value, dict) and _ARRAY in value:
        data = value[_ARRAY]
        if isinstance(data, torch.Tensor):
            array = data.numpy(force=True).copy()
        else:
            array = np.fromiter(from_plain(data), value["dtype"], len(data)).reshape(value["shape"])
        return array[()] if value["scalar"] else array
    if isinstance(value, dict) and _PATH in value:
        return Path(value[_PATH])
    if isinstance(value, dict):
        return {key: from_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(from_plain, value))
    return value


def plain_env(env: dict[str, Any]) -> dict[str, Any]:
    """An env's saved state. If part of it is not plain, the rest is kept and the reason given."""
    try:
        return dict(to_plain(env))
    except TypeError as error:
        attrs, dropped = {}, []
        for name, value in env["attrs"].items():
            try:
                attrs[name] = to_plain(value)
            except TypeError:
                dropped.append(name)
        reason = f"it was given a value that cannot be saved ({error})"
        reason += f"; set {', '.join(dropped)} again" if dropped else ""
        return {"lost": reason, "attrs": attrs, "epoch": env["epoch"]}
