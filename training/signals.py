"""Putting off Ctrl-C, SIGTERM and SIGUSR1 until the end of a batch, so that the trainer can save first."""

from __future__ import annotations

import signal
import sys
import threading
from types import FrameType
from typing import Any, Self


def _signals_to_defer() -> list[int]:
    """SLURM warns of a job's end with SIGUSR1. If the program has a use of its own for that signal, it keeps it."""
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGUSR1") and signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL:
        numbers.append(signal.SIGUSR1)
    return numbers


class DeferredSignals:
    """Inside `with`, a signal only sets `first_signal`. Its `KeyboardInterrupt` or `SystemExit` is raised at the end.

    A Ctrl-C that follows another signal is raised at once. Outside the main thread, which alone can handle signals,
    this does nothing.
    """

    def __init__(self) -> None:
        self._first_signal: int | None = None
        self._previous_handlers: dict[int, Any] = {}

    @property
    def first_signal(self) -> int | None:
        return self._first_signal

    def adopt(self, number: int) -> None:
        """Act as if this process had been sent the signal that another rank was."""
        if self._first_signal is None:
            self._first_signal = number

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _signals_to_defer():
                self._previous_handlers[number] = signal.signal(number, self._handle)
        return self

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._first_signal is None:
            self._first_signal = number
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
        sys.stderr.write("\nSaving after this batch. Press Ctrl-C again to stop at once.\n")

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        if error_type is not None or self._first_signal is None:
            return
        if self._first_signal == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + self._first_signal)  # A shell reports this code for a process that the signal killed.
