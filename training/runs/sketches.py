"""Sketches: accounts of the functions and objects that a run was given, by which `rollspec report` tells runs apart.

Nothing can be built from a sketch. So unlike a recipe, there is one for a lambda, a callback or a ready-built network.
"""

from __future__ import annotations

import argparse
import contextlib
import datetime
import enum
import functools
import hashlib
import inspect
import numbers
import os
import re
import sysconfig
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ...common.callables import shortest_import_path
from ...common.secret_patterns import SECRET_NAME

_TARGET = "_target_"  # As in a config, this names the class or the function, and its arguments stand beside it.
_MAX_DEPTH = 8  # It also ends a value that refers to itself.
_SECRET_DIGITS = 4  # Enough to tell two secrets apart, and too few to confirm a guess at one.
_MAX_ITEMS = 64  # A longer collection is data, and only a digest of it is kept.
_KNOWN_BY_TEXT = (numbers.Number, range, slice, datetime.timedelta, np.dtype, torch.dtype)
_KEPT_ARGUMENT = re.compile(r"self\.(?P<attribute>\w+)(?::[^=\n]+)? = (?P<parameter>\w+)\s")


def sketch(value: Any, depth: int = 0) -> Any:
    """Return JSON data that is the same in every process for the same settings."""
    try:
        return _sketch(value, depth)
    except Exception:  # An object of the user's may raise when it is read, and that is no reason to end a run.
        return _name_of(type(value))


def _sketch(value: Any, depth: int) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, str | os.PathLike):
        text = str(value)
        return _digest(text.encode(errors="replace")) if "://" in text else text  # A whole URL may be a secret.
    if depth >= _MAX_DEPTH or value is os.environ:
        return _name_of(type(value))
    if isinstance(value, _KNOWN_BY_TEXT):
        return str(value)
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        return _sketch_collection(value, depth + 1)
    if isinstance(value, bytes):
        return _digest(value)
    if isinstance(value, torch.Tensor) and not value.requires_grad:  # A weight follows from the seed.
        value = value.double().numpy(force=True)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _digest(value.tobytes())
    return _sketch_object(value, depth + 1)


def _sketch_collection(values: Collection[Any], depth: int) -> Any:
    items: Collection[Any]
    if isinstance(values, Mapping):
        items = _sketch_named({str(sketch(key, depth)): item for key, item in values.items()}, depth)
    elif isinstance(values, set | frozenset):
        items = sorted((sketch(item, depth) for item in values), key=str)
    else:
        items = [sketch(item, depth) for item in values]
    return items if len(items) <= _MAX_ITEMS else _digest(repr(items).encode())


def _sketch_object(value: Any, depth: int) -> dict[str, Any]:
    if isinstance(value, functools.partial):
        positional = {f"argument_{position}": item for position, item in enumerate(value.args)}
        return {**_sketch_object(value.func, depth), **_sketch_named(positional | value.keywords, depth)}
    if isinstance(value, types.MethodType):
        return {**_sketch_object(value.__func__, depth), "self": sketch(value.__self__, depth)}
    if is_users_function(value):
        return {**_sketch_named(_values_read_by(value), depth), _TARGET: _name_of(value), "code": _code_digest(value)}
    if isinstance(value, type) or inspect.isroutine(value):
        return {_TARGET: _name_of(value)}
    if isinstance(value, torch.nn.Module):
        # Its weights follow from the seed, and are left out.
        layers = [(_name_of(type(layer)), layer.extra_repr()) for layer in value.modules()]
        return {_TARGET: _name_of(type(value)), "layers": _digest(repr(layers).encode())}
    return {_TARGET: _name_of(type(value)), **_sketch_named(_constructor_arguments(value), depth)}


def _sketch_named(values: Mapping[str, Any], depth: int) -> dict[str, Any]:
    sketches = {}
    for name, value in values.items():
        sketches[name] = sketch(value, depth)
        if SECRET_NAME.search(name):
            sketches[name] = _digest(repr(sketches[name]).encode())[:_SECRET_DIGITS]
    return sketches


def _name_of(function: Any) -> str:
    import_path = shortest_import_path(function)
    if import_path is not None:
        return import_path
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"


def is_users_function(function: object) -> bool:
    """Whether its name says too little, since it is a closure or may have been edited since the last run."""
    if not isinstance(function, types.FunctionType):
        return False
    return not _is_installed(function) or "<locals>" in function.__qualname__


def _is_installed(function: types.FunctionType) -> bool:
    file = function.__code__.co_filename
    is_pythons_own = file.startswith((sysconfig.get_path("stdlib"), "<frozen "))
    is_in_package = "site-packages" in file or "dist-packages" in file
    return is_pythons_own or is_in_package or _name_of(function).startswith("rollspec.")


def _constructor_arguments(instance: object) -> dict[str, Any]:
    """The attributes that keep what its constructor was given. The others are taken for its state."""
    if isinstance(instance, argparse.Namespace | types.SimpleNamespace):
        return vars(instance)
    try:
        parameters = inspect.signature(type(instance)).parameters
    except (TypeError, ValueError):
        return {}
    attributes = _attributes_of(instance)
    by_parameter = {name.lstrip("_"): value for name, value in attributes.items()}
    for attribute, parameter in _KEPT_ARGUMENT.findall(_source_of(type(instance).__init__)):
        if attribute in attributes:
            by_parameter.setdefault(parameter, attributes[attribute])
    return {name: by_parameter[name] for name in parameters if name in by_parameter}


def _attributes_of(instance: object) -> dict[str, Any]:
    slots = inspect.getmembers_static(type(instance), inspect.ismemberdescriptor)
    in_slots = {name: getattr(instance, name, None) for name, _ in slots if not name.startswith("__")}
    return {**in_slots, **getattr(instance, "__dict__", {})}


def _source_of(function: Any) -> str:
    """Empty unless it is the user's own, and its source can be found."""
    if not is_users_function(function):
        return ""
    try:
        return inspect.getsource(function)
    except OSError:
        return ""


def _values_read_by(function: types.FunctionType) -> dict[str, Any]:
    """Its defaults, and the variables that it reads from outside itself."""
    names = {name for code in _nested_code(function.__code__) for name in code.co_names}
    variables = {name: function.__globals__[name] for name in sorted(names) if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has yet to be assigned.
            variables[name] = cell.cell_contents
    for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
        if parameter.default is not parameter.empty:
            variables[name] = parameter.default

    values = {}
    for name, value in variables.items():
        attributes = _attributes_named(value, names)
        if isinstance(value, types.ModuleType | type) and name in function.__globals__:
            # A module or a class may hold settings. The rest of it is code, which the function's own code names.
            values[name] = {key: item for key, item in attributes.items() if isinstance(item, int | float | str)}
            if isinstance(value, type) and value.__name__ != name:
                values[name][_TARGET] = _name_of(value)
        elif attributes and not callable(value):
            values[name] = attributes  # A function that reads `args.lr` does not depend on `args.folder`.
        else:
            values[name] = value
    return values


def _attributes_named(value: Any, names: Collection[str]) -> dict[str, Any]:
    is_config = isinstance(value, Mapping) and not isinstance(value, dict)  # Hydra's keys are read as attributes.
    attributes = value if is_config else _attributes_of(value)
    return {name: attributes[name] for name in sorted(names) if name in attributes}


def _code_digest(function: types.FunctionType) -> str:
    """It changes with what the function does, and not with where it is written."""
    parts = []
    for code in _nested_code(function.__code__):
        constants = [constant for constant in code.co_consts if not isinstance(constant, types.CodeType)]
        # The order of a set differs between processes.
        ordered = [sorted(map(repr, item)) if isinstance(item, frozenset) else item for item in constants]
        parts.append((code.co_code, code.co_names, ordered))
    return _digest(repr(parts).encode())


def _nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested_code(constant)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]
