"""Ending a command in good order when it is sent SIGTERM. The commands that write an output use this."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `SystemExit`, so that a half-written output is removed on the way out."""
    original_handler = signal.signal(signal.SIGTERM, _exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, original_handler)


def _exit(signal_number: int, frame: FrameType | None) -> None:
    sys.exit(128 + signal_number)  # A shell reports this code for a process that the signal has killed.
