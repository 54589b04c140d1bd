"""The thread that a collector's `start()` collects in, and how it takes turns with the user's calls."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class BackgroundThread:
    """Runs an iterator to its end in a thread, and keeps any error for the user's next call."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._turn = threading.RLock()  # Whoever holds it may use the collector.
        self._next_in_line = threading.Lock()  # Whoever holds it gets the next turn.

    def start(self, batches: Iterator[object]) -> None:
        self._thread = threading.Thread(target=self._run, args=[batches], name="rollspec collector", daemon=True)
        self._thread.start()

    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def join(self, timeout: float | None) -> None:
        """Wait for the thread to end, unless there is none or it is the one that asks."""
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def raise_any_error(self) -> None:
        """Raise the error that ended the thread, once."""
        error = self._error
        if error is not None:
            self._error = None
            raise error

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Inside this block, no other thread uses the collector. Blocks may be nested."""
        self._wait_for_turn()
        try:
            yield
        finally:
            self._turn.release()

    def _wait_for_turn(self) -> None:
        # A user's call takes a turn that is free, or is already its own, without queueing. In a nested block it
        # would otherwise wait behind the background thread, which waits for it.
        is_background = threading.current_thread() is self._thread
        if not is_background and self._turn.acquire(blocking=False):
            return
        # With a bare lock, the background thread could take turn after turn while a user's call waits.
        with self._next_in_line:
            self._turn.acquire()

    def _run(self, batches: Iterator[object]) -> None:
        try:
            for _ in batches:
                pass
        except Exception as error:
            self._error = error
            # Raising prints it, which a script that only waits for the buffer to fill would otherwise never see.
            raise
