"""Sparing the command the garbage collections at the interpreter's exit, unless those have something to finish.

After torch has been imported they take about a second. They are also what flushes a file that was left open.
"""

from __future__ import annotations

import gc
import io

# An object of these modules has nothing to save in its `__del__`, unless it is an open file.
_HARMLESS_MODULES = frozenset(["_io", "builtins"])
_STDERR_DESCRIPTOR = 2


def skip_needless_collections() -> None:
    """Register this with `atexit`, before the user's code can register anything."""
    objects = gc.get_objects()
    classes = set(map(type, objects))
    if any(map(_may_save_when_deleted, classes)):
        return
    files = [item for item in objects if type(item) is io.FileIO]
    if any(map(_may_have_unwritten_data, files)):
        return
    gc.freeze()


def _may_save_when_deleted(kind: type) -> bool:
    has_finalizer = any("__del__" in vars(base) for base in kind.__mro__)
    return has_finalizer and kind.__module__ not in _HARMLESS_MODULES


def _may_have_unwritten_data(file: io.FileIO) -> bool:
    """Every file object of Python's has a `FileIO` beneath it. The interpreter flushes its standard streams anyway."""
    return not file.closed and file.writable() and file.fileno() > _STDERR_DESCRIPTOR
