"""The packages that an env comes from, and their versions."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Mapping
from importlib import metadata
from types import ModuleType
from typing import Any

from .live_envs import layers
from .source import EnvSource, registering_modules

# Upgrading these changes no env.
_NEUTRAL = {"__main__", "numpy", "rollspec", "torch", *sys.stdlib_module_names}


def modules_of(env: Any, source: EnvSource) -> set[str]:
    """Name the top-level modules that define an env, and those that they import, such as its simulator."""
    classes = [cls for layer in layers(env) for cls in type(layer).__mro__]
    names = {cls.__module__ for cls in classes} - {"__main__"}
    for module in [sys.modules[name] for name in names if name in sys.modules]:
        names |= {value.__name__ for value in vars(module).values() if isinstance(value, ModuleType)}
    names |= {*registering_modules(source), *(wrapper["id"] for wrapper in source.recipe.wrappers)}
    names |= {source.recipe.id.replace(":", "."), str(getattr(getattr(env, "spec", None), "entry_point", ""))}
    tops = {name.replace(":", ".").partition(".")[0] for name in names}
    return {top for top in tops if top in sys.modules} - _NEUTRAL


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@functools.cache
def _packages_by_module() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()


def versions_of(modules: Iterable[str]) -> dict[str, str]:
    # Most packages are named as their module, and the full map takes a large part of a second to read.
    packages = set(modules)
    if others := {module for module in packages if installed_version(module) is None}:
        providers = _packages_by_module()
        packages |= {package for module in others for package in providers.get(module, ())}
    return {package: version for package in sorted(packages) if (version := installed_version(package))}
