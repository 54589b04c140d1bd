"""Three special ways to import: a large package quickly, an optional one with a clear error, and in a new process."""

from __future__ import annotations

import gc
import json
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from gymnasium.error import DependencyNotInstalled


def import_large(name: str, package: str | None = None) -> ModuleType:
    """Import a module that brings in torch or TorchRL, with the garbage collector paused.

    The garbage collector would walk the growing heap again and again, and find little.
    """
    was_enabled = gc.isenabled()
    num_modules = len(sys.modules)
    gc.disable()
    try:
        return import_module(name, package)
    finally:
        if len(sys.modules) > num_modules:
            _move_all_to_oldest_generation()
        if was_enabled:
            gc.enable()


def _move_all_to_oldest_generation() -> None:
    """Otherwise the next collection of each younger generation would walk all that has been imported."""
    if gc.get_freeze_count() == 0:  # What the program has frozen stays so.
        gc.freeze()
        gc.unfreeze()


def require(module: str, command: str) -> Any:
    """Import an optional module.

    Raises:
        DependencyNotInstalled: It cannot be imported. The message tells the user to run `command`.
    """
    try:
        return import_module(module)
    except ImportError as error:
        raise DependencyNotInstalled(f"cannot import {module} ({error}). Run: {command}") from None


def python_command(code: str, argument: object) -> list[str]:
    """Return the command line of a new Python process that runs `code` with this one's `sys.path` and `sys.argv`.

    The code finds `argument`, which travels as JSON, in a variable of that name. Unlike `multiprocessing`, the new
    process does not run the user's script again, so that script needs no `if __name__ == "__main__"`.
    """
    preamble = "import json, sys; argument, sys.path[:], sys.argv[:] = json.loads(sys.argv[1])"
    payload = json.dumps([argument, sys.path, sys.argv], default=str)
    return [sys.executable, "-c", f"{preamble}; {code}", payload]
