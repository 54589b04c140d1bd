"""Python's `atexit`, for workers."""

from __future__ import annotations

import atexit


def run_exit_handlers() -> None:
    """Run what was registered with `atexit`, in a forked process that will end with `os._exit`."""
    atexit._run_exitfuncs()
