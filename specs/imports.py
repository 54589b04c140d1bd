"""Importing torch and TorchRL in less time."""

from __future__ import annotations

import gc
from importlib import import_module
from types import ModuleType


def import_large(name: str, package: str | None = None) -> ModuleType:
    """Import with the garbage collector paused. It would walk the growing heap again and again, and find little."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return import_module(name, package)
    finally:
        if was_enabled:
            gc.enable()
