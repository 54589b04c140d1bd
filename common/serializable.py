"""Converting what is to be stored into data that needs no pickle, and back.

`to_serializable` is for checkpoints and saved states, which must open with `torch.load(weights_only=True)`. `jsonable`
is for JSON files. `from_serializable` reads the results of both. A value that the format has no type for is stored as a
dict with a marker key, such as `{"rollspec.path": "runs/first"}`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .secrets import TEMPLATE, reveal

# These are the marker keys, besides the `TEMPLATE` of a concealed secret.
ARRAY = "rollspec.array"
_PATH = "rollspec.path"

_STORABLE_KINDS = "biufUO"  # As in `dtype.kind`: booleans, signed and unsigned integers, floats, text and objects.
_TENSOR_DTYPES = {np.dtype(name) for name in ("bool", "uint8", "int32", "int64", "float32", "float64")}


def to_serializable(value: Any, instead: Callable[[Any], Any] | None = None) -> Any:
    """Return a copy of nested data that holds only Python's own types, and tensors on the CPU.

    Args:
        value: The data.
        instead: It is given each object that only pickle could store, and returns what to store in its place.

    Raises:
        TypeError: There is such an object, and no `instead`.
    """
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Path):
        return {_PATH: str(value)}
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _STORABLE_KINDS:
        return _encode_array(value, instead)
    if isinstance(value, dict):
        return {to_serializable(key, instead): to_serializable(item, instead) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(to_serializable(item, instead) for item in value)
    if instead is not None:
        return instead(value)
    raise TypeError(f"a {type(value).__name__} is not plain data")


def _encode_array(value: NDArray[Any] | np.generic, instead: Callable[[Any], Any] | None) -> dict[str, Any]:
    """The elements are stored as a tensor where they can be, which loads far more quickly, and else as a flat list."""
    array = np.asarray(value)
    torch = sys.modules.get("torch")
    if torch is not None and array.dtype in _TENSOR_DTYPES:
        elements = torch.tensor(array.copy())  # The copy has no negative strides, which torch refuses.
    elif array.dtype.kind == "O":
        elements = to_serializable(array.ravel().tolist(), instead)
    else:
        elements = array.ravel().tolist()
    return {ARRAY: elements, "dtype": array.dtype.str, "shape": array.shape, "scalar": isinstance(value, np.generic)}


def from_serializable(value: Any) -> Any:
    """Bring back the arrays, paths and concealed secrets in stored data. Tensors are not copied."""
    if isinstance(value, list | tuple):
        return type(value)(from_serializable(item) for item in value)
    if not isinstance(value, dict):
        return value
    if ARRAY in value:
        return _decode_array(value)
    if TEMPLATE in value:
        return reveal(value[TEMPLATE])
    if _PATH in value:
        return Path(value[_PATH])
    return {key: from_serializable(item) for key, item in value.items()}


def _decode_array(encoded: Mapping[str, Any]) -> Any:
    """Return an array, or a NumPy scalar if that is what was stored."""
    elements = encoded[ARRAY]
    if hasattr(elements, "numpy"):  # `to_serializable` stored a tensor.
        array = elements.numpy(force=True).copy()
    elif "shape" in encoded:  # `to_serializable` stored a flat list.
        # Unlike `np.array`, this leaves a list that is an element of an array of objects as one element.
        flat = np.fromiter(from_serializable(elements), encoded["dtype"], count=len(elements))
        array = flat.reshape(encoded["shape"])
    else:  # `jsonable` stored nested lists.
        array = np.array(elements, encoded.get("dtype"))
    if encoded.get("scalar"):
        return array[()]
    return array


def jsonable(value: Any, keep_arrays: bool = False) -> Any:
    """Return a copy of nested data with strings for keys, and lists for tuples and arrays. Other objects stay.

    With `keep_arrays`, each array is marked, so that `from_serializable` brings it back with its dtype.
    """
    if isinstance(value, Mapping):
        return {_json_key(key): jsonable(item, keep_arrays) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [jsonable(item, keep_arrays) for item in value]
    if keep_arrays and isinstance(value, np.ndarray):
        return {ARRAY: value.tolist(), "dtype": str(value.dtype)}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value


def _json_key(key: Any) -> str:
    """A number becomes its text, and a tuple such as `("next", "reward")` becomes `"next.reward"`."""
    if isinstance(key, str):
        return key
    return ".".join(str(part) for part in np.ravel(key))
