"""Importing large packages in less time, optional ones with a clear error, and ours in a new process."""

from __future__ import annotations

import gc
import json
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from gymnasium.error import DependencyNotInstalled


def import_large(name: str, package: str | None = None) -> ModuleType:
    """Import with the garbage collector paused. It would walk the growing heap again and again, and find little."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return import_module(name, package)
    finally:
        if was_enabled:
            gc.enable()


def require(module: str, command: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise DependencyNotInstalled(f"cannot import {module} ({error}). Run: {command}") from None


def python_command(code: str, argument: Any) -> list[str]:
    """The command that runs `code`, which can read `argument`, with this process's import path and arguments.

    Unlike `multiprocessing`, it does not run the user's script again, so that needs no main guard.
    """
    code = f"import json, sys; argument, sys.path[:], sys.argv[:] = json.loads(sys.argv[1]); {code}"
    return [sys.executable, "-c", code, json.dumps([argument, sys.path, sys.argv], default=str)]
