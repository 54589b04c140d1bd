"""Config values that are Python objects, such as a class that `rollspec.train` was given for `policy.encoder`.

A config is plain data, which is stored with the run. So it has a placeholder for each object, and the objects travel
beside it. The placeholder of a class or a function has its import path, by which a later process finds it again.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from ...specs import EnvRecipe

PythonObjects = Mapping[str, Any]  # By the dotted key that each was given for.
NO_OBJECTS: PythonObjects = MappingProxyType({})

_KEY = "python_object"  # A dict with this key is a placeholder.


def placeholder_for(value: object, key: str) -> dict[str, str | None]:
    return {_KEY: key, "import_path": import_path_of(value)}


def import_path_of(value: Any) -> str | None:
    """None, unless the value is a class or a function at the top level of a module."""
    if not callable(value):
        return None
    try:
        return EnvRecipe(value).id  # A recipe names any such callable, whether or not it builds an env.
    except TypeError:
        return None


def is_placeholder(value: object) -> bool:
    return isinstance(value, Mapping) and _KEY in value


def with_objects(config: Any, objects: PythonObjects, wrap: Callable[[Any], Any] = lambda found: found) -> Any:
    """Copy a part of a config, with `wrap(object)` in the place of each placeholder.

    Raises:
        ValueError: An object was given in another process, and cannot be imported in this one.
    """
    if is_placeholder(config):
        return wrap(_find(config, objects))
    if isinstance(config, dict):
        return {key: with_objects(item, objects, wrap) for key, item in config.items()}
    if isinstance(config, list):
        return [with_objects(item, objects, wrap) for item in config]
    return config


def _find(placeholder: Mapping[str, Any], objects: PythonObjects) -> Any:
    key = placeholder[_KEY]
    if key in objects:
        return objects[key]
    message = f"this run's {key} was a Python object, which is not stored. Give it again, in Python."
    if placeholder["import_path"] is None:
        raise ValueError(message)
    try:
        return pkgutil.resolve_name(placeholder["import_path"])
    except (ImportError, AttributeError):
        raise ValueError(f"{message} ({placeholder['import_path']} cannot be imported here.)") from None


def as_target(value: object) -> dict[str, Any]:
    """Return a config from which Hydra's `instantiate` gives this very object. It would convert a bare dataclass."""
    return {"_target_": f"{__name__}.unwrap", "wrapped": lambda: value}


def unwrap(wrapped: Callable[[], Any]) -> Any:
    return wrapped()
