"""The packages that an env comes from, and their versions.

Cached specs and episode replays store these, so that an upgrade of the env's simulator is noticed.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Mapping
from importlib import metadata
from types import ModuleType
from typing import Any

from .import_paths import registering_paths, split_import_path, wrapper_paths
from .live_envs import layers
from .source import EnvSource

# Upgrading these changes no env.
_IGNORED_MODULES = {"__main__", "numpy", "rollspec", "torch", *sys.stdlib_module_names}


def modules_of(env: Any, source: EnvSource) -> set[str]:
    """Name the top-level modules that define a live env, and those that they import, such as its simulator."""
    defining_modules: set[str] = set()
    for layer in layers(env):
        defining_modules.update(cls.__module__ for cls in type(layer).__mro__)
    defining_modules.discard("__main__")

    paths = set(defining_modules)
    for module_name in defining_modules:
        paths.update(_modules_imported_by(module_name))
    recipe = source.recipe
    paths.update([recipe.id, *registering_paths(recipe), *wrapper_paths(recipe)])
    registration = getattr(env, "spec", None)
    paths.add(str(getattr(registration, "entry_point", "")))

    top_level_names = {split_import_path(path)[0] for path in paths}
    return {name for name in top_level_names if name in sys.modules and name not in _IGNORED_MODULES}


def _modules_imported_by(module_name: str) -> list[str]:
    if module_name not in sys.modules:
        return []
    members = vars(sys.modules[module_name]).values()
    return [member.__name__ for member in members if isinstance(member, ModuleType)]


def installed_version(package: str) -> str | None:
    """Return None if the package is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def versions_of(modules: Iterable[str]) -> dict[str, str]:
    """Map each installed package that provides one of these top-level modules to its version."""
    packages: set[str] = set()
    for module in modules:
        packages.update(_packages_providing(module))
    versions = {package: installed_version(package) for package in sorted(packages)}
    return {package: version for package, version in versions.items() if version}


def _packages_providing(module: str) -> list[str]:
    # Most packages are named as their module, and the full map takes a large part of a second to read.
    if installed_version(module) is not None:
        return [module]
    return _packages_by_module(_import_path_stamp()).get(module, [])


@functools.lru_cache(maxsize=1)
def _packages_by_module(stamp: tuple[str, ...]) -> Mapping[str, list[str]]:
    """The map is read again whenever `stamp` differs from the last one."""
    return metadata.packages_distributions()


def _import_path_stamp() -> tuple[str, ...]:
    """Return a value that changes when `sys.path` does, or when a package is installed in one of its folders."""
    stamp = []
    for folder in sys.path:
        with contextlib.suppress(OSError):
            modified = os.stat(os.path.abspath(folder)).st_mtime_ns
            stamp.append(f"{folder} {modified}")
    return tuple(stamp)
