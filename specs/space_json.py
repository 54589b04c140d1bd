"""Gymnasium spaces as exact JSON data.

Spaces are compared in this form, since `Box.__eq__` is approximate and `Dict.__eq__` ignores order.
"""

from __future__ import annotations

import math
import string
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from .errors import BadDataError

MAX_ELEMENTS = 2**26
MAX_DEPTH = 24


def encode_array(array: Any) -> Any:
    """A constant array becomes one number, and an infinity a string, since JSON has none."""
    values = np.asarray(array).ravel()
    constant = values.size > 0 and bool((values == values[0]).all())
    items = [v if math.isfinite(v) else str(v) for v in (values[:1] if constant else values).tolist()]
    return items[0] if constant else items


def decode_array(data: Any, shape: Any, dtype: Any) -> NDArray[Any]:
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"shape {tuple(shape)} is past the size limit of {MAX_ELEMENTS} elements")
    if np.dtype(dtype).kind not in "biuf":
        raise ValueError(f"dtype {dtype} is not numeric")
    values = np.array(data, dtype=dtype)
    return values.reshape(shape) if isinstance(data, list) else np.full(shape, values)


def encode_space(space: Space[Any], where: str, depth: int = 0) -> dict[str, Any]:
    """Raises `BadDataError` for a space that has no fixed layout in a batch."""
    if depth > MAX_DEPTH:
        raise BadDataError(f"{where} is past the nesting limit of {MAX_DEPTH} levels")
    if isinstance(space, spaces.Dict):
        items = [encode_space(item, f"{where}.{key}", depth + 1) for key, item in space.items()]
        return {"type": "Dict", "keys": list(space.keys()), "spaces": items}
    if isinstance(space, spaces.Tuple):
        items = [encode_space(item, f"{where}.{i}", depth + 1) for i, item in enumerate(space)]
        return {"type": "Tuple", "spaces": items}
    if isinstance(space, spaces.Text):
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        return {"type": "Text", **lengths, "charset": "".join(sorted(space.character_set))}
    if isinstance(space, spaces.Box):
        bounds = {"low": encode_array(space.low), "high": encode_array(space.high)}
        return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), **bounds}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}
    if isinstance(space, spaces.MultiDiscrete):
        counts = {"nvec": encode_array(space.nvec), "start": encode_array(space.start)}
        return {"type": "MultiDiscrete", "shape": list(space.shape), "dtype": str(space.dtype), **counts}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, Space) and space.dtype is not None and space.dtype.kind == "U":
        # A custom string space, such as MiniGrid's mission, is code; only its being text can be stored.
        return encode_space(spaces.Text(4096, min_length=0, charset=string.printable), where)
    raise BadDataError(
        f"{where} is a {type(space).__name__} space, which has no fixed shape in a batch. Add a wrapper "
        "that pads it to a Box or drops it, such as gymnasium.wrappers.TransformObservation, "
        "FilterObservation or TransformAction."
    )


def decode_space(data: dict[str, Any]) -> Space[Any]:
    match data["type"]:
        case "Dict":
            return spaces.Dict(list(zip(data["keys"], map(decode_space, data["spaces"]), strict=True)))
        case "Tuple":
            return spaces.Tuple(map(decode_space, data["spaces"]))
        case "Text":
            return spaces.Text(data["max_length"], min_length=data["min_length"], charset=data["charset"])
        case "Box":
            low, high = (decode_array(data[key], data["shape"], data["dtype"]) for key in ("low", "high"))
            return spaces.Box(low, high, dtype=data["dtype"])
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"], dtype=data["dtype"])
        case "MultiDiscrete":
            nvec, start = (decode_array(data[key], data["shape"], data["dtype"]) for key in ("nvec", "start"))
            return spaces.MultiDiscrete(nvec, start=start, dtype=data["dtype"])
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
    raise ValueError(f"unknown space type {data['type']!r}")
