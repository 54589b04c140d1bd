"""Converting what is to be stored into data that needs no pickle, and back.

`to_serializable` is for checkpoints and saved states, which must open with `torch.load(weights_only=True)`. `jsonable`
is for JSON files, and `to_typed_json` for the parts of those whose types matter. `from_serializable` reads the results
of all three. A value that the format has no type for is stored as a dict with a marker key, such as
`{"rollspec.path": "runs/first"}`.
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
_TUPLE = "rollspec.tuple"
_ITEMS = "rollspec.items"  # A dict whose keys are not all strings, as a list of pairs.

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
    """Bring back the marked values in stored data, such as arrays and concealed secrets. Tensors are not copied."""
    if isinstance(value, list | tuple):
        return type(value)(from_serializable(item) for item in value)
    if not isinstance(value, dict):
        return value
    if ARRAY in value:
        return _decode_array(value)
    if TEMPLATE in value:
        return reveal(value)
    if _PATH in value:
        return Path(reveal(value[_PATH]))
    if _TUPLE in value:
        return tuple(from_serializable(value[_TUPLE]))
    if _ITEMS in value:
        return dict(from_serializable(value[_ITEMS]))
    return {key: from_serializable(item) for key, item in value.items()}


def is_marked(value: Mapping[Any, Any]) -> bool:
    """Whether this dict stands for an array or a path, as `to_serializable` stores those."""
    return ARRAY in value or _PATH in value


def _decode_array(encoded: Mapping[str, Any]) -> Any:
    """Return an array, or a NumPy scalar if that is what was stored."""
    elements = encoded[ARRAY]
    if hasattr(elements, "numpy"):  # `to_serializable` stored a tensor.
        array = elements.numpy(force=True).copy()
    elif "shape" in encoded:  # The elements are in a flat list.
        # Unlike `np.array`, this leaves a list that is an element of an array of objects as one element.
        flat = np.fromiter(from_serializable(elements), encoded["dtype"], count=len(elements))
        array = flat.reshape(encoded["shape"])
    else:  # They are in nested lists.
        array = np.array(reveal(elements), encoded.get("dtype"))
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


def to_typed_json(value: Any, where: str) -> Any:
    """Return JSON data from which `from_serializable` brings back tuples, keys, paths and NumPy's types as they were.

    An instance of a subclass, such as a named tuple, comes back as the plain type.

    Raises:
        TypeError: Some part cannot be stored. The message gives its place, starting from `where`.
    """
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _STORABLE_KINDS:
        return _array_as_json(value, where)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Path):
        return {_PATH: str(value)}
    if isinstance(value, list | tuple):
        items = [to_typed_json(item, f"{where}[{index}]") for index, item in enumerate(value)]
        return {_TUPLE: items} if isinstance(value, tuple) else items
    if isinstance(value, Mapping):
        entries = {key: to_typed_json(item, f"{where}[{key!r}]") for key, item in value.items()}
        if all(isinstance(key, str) for key in entries):
            return entries
        return {_ITEMS: [[to_typed_json(key, f"a key of {where}"), item] for key, item in entries.items()]}
    raise TypeError(
        f"{where} is a {type(value).__name__}, which cannot be stored. "
        "Use numbers, strings, paths, lists, tuples, dicts and NumPy arrays."
    )


def _array_as_json(value: NDArray[Any] | np.generic, where: str) -> dict[str, Any]:
    array = np.asarray(value)
    # Nested lists would not tell the shape of an empty array, or of one whose elements may be lists.
    if array.size == 0 or array.dtype.kind == "O":
        elements = to_typed_json(array.ravel().tolist(), where)
        return {ARRAY: elements, "dtype": str(array.dtype), "shape": list(array.shape)}
    encoded: dict[str, Any] = jsonable(array, keep_arrays=True)
    if isinstance(value, np.generic):
        encoded["scalar"] = True
    return encoded
