"""Gymnasium's spaces as exact JSON data, for `EnvSpecs.to_dict` and `from_dict`.

Spaces are also compared in this form, since `Box.__eq__` is approximate and `Dict.__eq__` ignores order.
"""

from __future__ import annotations

import math
import string
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .errors import BadDataError

MAX_ELEMENTS = 2**26
MAX_DEPTH = 24

EncodedArray = float | str | list[float | str]


def encode_array(array: ArrayLike) -> EncodedArray:
    """Return a flat list of the elements, or just one of them if all are equal."""
    values = np.asarray(array).ravel()
    is_constant = values.size > 0 and (values == values[0]).all()
    if is_constant:
        return _encode_number(values[0].item())
    return [_encode_number(value) for value in values.tolist()]


def _encode_number(value: float) -> float | str:
    """JSON has no infinity or NaN, so these become text, which NumPy reads back."""
    return value if math.isfinite(value) else str(value)


def decode_array(data: EncodedArray, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    """Undo `encode_array`. Raises `ValueError` for an array that is too large, or is not of numbers."""
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"shape {tuple(shape)} is past the size limit of {MAX_ELEMENTS} elements")
    if np.dtype(dtype).kind not in "biuf":
        raise ValueError(f"dtype {dtype} is not numeric")
    values = np.array(data, dtype=dtype)
    if isinstance(data, list):
        return values.reshape(shape)
    return np.full(shape, values)


def encode_space(space: Space[Any], where: str, depth: int = 0) -> dict[str, Any]:
    """Return the space as JSON data. `where` names it in errors.

    Raises:
        BadDataError: The space has no fixed shape in a batch, or is nested too deeply.
    """
    if depth > MAX_DEPTH:
        raise BadDataError(f"{where} is past the nesting limit of {MAX_DEPTH} levels")
    if isinstance(space, spaces.Dict):
        items = [encode_space(item, f"{where}.{key}", depth + 1) for key, item in space.items()]
        return {"type": "Dict", "keys": list(space.keys()), "spaces": items}
    if isinstance(space, spaces.Tuple):
        items = [encode_space(item, f"{where}.{index}", depth + 1) for index, item in enumerate(space)]
        return {"type": "Tuple", "spaces": items}
    if isinstance(space, spaces.Text):
        return {
            "type": "Text",
            "min_length": space.min_length,
            "max_length": space.max_length,
            "charset": "".join(sorted(space.character_set)),
        }
    if isinstance(space, spaces.Box):
        return {
            "type": "Box",
            "shape": list(space.shape),
            "dtype": str(space.dtype),
            "low": encode_array(space.low),
            "high": encode_array(space.high),
        }
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}
    if isinstance(space, spaces.MultiDiscrete):
        return {
            "type": "MultiDiscrete",
            "shape": list(space.shape),
            "dtype": str(space.dtype),
            "nvec": encode_array(space.nvec),
            "start": encode_array(space.start),
        }
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, Space) and space.dtype is not None and space.dtype.kind == "U":
        # A custom string space, such as MiniGrid's mission, is code. All that can be stored is that it is text.
        return encode_space(spaces.Text(4096, min_length=0, charset=string.printable), where)
    raise BadDataError(
        f"{where} is a {type(space).__name__} space, which has no fixed shape in a batch. Add a wrapper "
        "that pads it to a Box or drops it, such as gymnasium.wrappers.TransformObservation, "
        "FilterObservation or TransformAction."
    )


def decode_space(data: Mapping[str, Any]) -> Space[Any]:
    """Undo `encode_space`."""
    match data["type"]:
        case "Dict":
            items = [decode_space(item) for item in data["spaces"]]
            # Gymnasium keeps the order of a list of pairs, and would sort the keys of a dict.
            return spaces.Dict(list(zip(data["keys"], items, strict=True)))
        case "Tuple":
            return spaces.Tuple([decode_space(item) for item in data["spaces"]])
        case "Text":
            return spaces.Text(data["max_length"], min_length=data["min_length"], charset=data["charset"])
        case "Box":
            low = decode_array(data["low"], data["shape"], data["dtype"])
            high = decode_array(data["high"], data["shape"], data["dtype"])
            return spaces.Box(low, high, dtype=data["dtype"])
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"], dtype=data["dtype"])
        case "MultiDiscrete":
            nvec = decode_array(data["nvec"], data["shape"], data["dtype"])
            start = decode_array(data["start"], data["shape"], data["dtype"])
            return spaces.MultiDiscrete(nvec, start=start, dtype=data["dtype"])
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
    raise ValueError(f"unknown space type {data['type']!r}")


def check_total_size(data: object) -> None:
    """Raise `ValueError` if the arrays that encoded specs describe are too large together to be decoded."""
    if _count_elements(data) > MAX_ELEMENTS:
        raise ValueError(f"they are past the size limit of {MAX_ELEMENTS} elements")


def _count_elements(data: object) -> float:
    if isinstance(data, list):
        return sum(_count_elements(item) for item in data if isinstance(item, Mapping))
    if not isinstance(data, Mapping):
        return 0
    if data.get("type") == "MultiBinary":
        shape = data["n"]
    elif "shape" in data:
        shape = data["shape"]
    else:
        shape = data.get("size", 0)  # An action mask has a size.
    # The product is a float, since an integer could overflow and look small.
    own_count = abs(float(np.prod(shape, dtype=float)))
    return own_count + sum(_count_elements(item) for item in data.values())
