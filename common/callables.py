"""Storing the classes and functions among a factory's arguments, such as `encoder=MyEncoder`, by their import paths.

A class, a function, or a partial of one with only keywords is stored as `{"rollspec.callable": path, "kwargs": {...}}`.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_MARKER = "rollspec.callable"


def name_of(function: object) -> str:
    """Return a short name for a message."""
    function = _without_partial(function)
    return getattr(function, "__name__", type(function).__name__)


def encode_callables(value: Any) -> Any:
    """Copy nested data, with each callable in its stored form. One that has no import path stays as it is."""
    if isinstance(value, Mapping):
        return {key: encode_callables(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(encode_callables(item) for item in value)
    path = _import_path(value)
    if path is None:
        return value
    keywords = value.keywords if isinstance(value, functools.partial) else {}
    return {_MARKER: path, "kwargs": encode_callables(keywords)}


def decode_callables(value: Any) -> Any:
    """The reverse of `encode_callables`. Raises `ValueError` if something can no longer be imported."""
    return _replace_stored(value, _import_with_keywords)


def callables_as_targets(value: Any) -> Any:
    """Return encoded data with each callable in the form from which Hydra makes a partial."""
    return _replace_stored(value, lambda path, keywords: {"_target_": path, "_partial_": True, **keywords})


def import_callable(path: str) -> Callable[..., Any]:
    """Import `package.module.Name` or `package.module:Name`. Raises `ValueError` if it is not there."""
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import {path}: {error}") from None
    return function


def unimportable_callables(value: Any) -> Iterator[object]:
    """Yield the classes and functions in nested data that another process could not import."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if type(value) in (list, tuple):
        for item in value:
            yield from unimportable_callables(item)
    elif hasattr(_without_partial(value), "__qualname__"):
        path = _import_path(value)
        if path is None or path.startswith("__main__."):
            yield value
        if isinstance(value, functools.partial):
            yield from unimportable_callables(value.keywords)


def _without_partial(function: object) -> object:
    return function.func if isinstance(function, functools.partial) else function


def _import_path(value: object) -> str | None:
    """None, unless the value is a class or a function that its module holds, or a partial of one with only keywords."""
    if isinstance(value, functools.partial) and value.args:
        return None
    return shortest_import_path(_without_partial(value))


def shortest_import_path(function: object) -> str | None:
    """Return the path through the outermost package that has the name. Unlike a module's, that is meant to last."""
    module = getattr(function, "__module__", None)
    name = getattr(function, "__qualname__", None)
    if module is None or name is None:
        return None
    parts = module.split(".")
    for length in range(1, len(parts) + 1):
        package = ".".join(parts[:length])
        found = sys.modules.get(package)
        for attribute in name.split("."):
            found = getattr(found, attribute, None)
        if found is function:
            return f"{package}.{name}"
    return None


def _replace_stored(value: Any, replace: Callable[[str, dict[str, Any]], object]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_replace_stored(item, replace) for item in value)
    if not isinstance(value, Mapping):
        return value
    if _MARKER in value:
        return replace(value[_MARKER], _replace_stored(value["kwargs"], replace))
    return {key: _replace_stored(item, replace) for key, item in value.items()}


def _import_with_keywords(path: str, keywords: dict[str, Any]) -> Callable[..., Any]:
    function = import_callable(path)
    return functools.partial(function, **keywords) if keywords else function
