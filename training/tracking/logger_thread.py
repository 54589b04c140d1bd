"""A thread that writes to one logger, so that a slow or failing logger neither holds training up nor ends it."""

from __future__ import annotations

import os
import threading
import warnings
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

from ...common.secrets import mask
from .logger_adapters import LoggerAdapter, MetricsRow, Parameters, Summary

_GATHER_SECONDS = 2.0  # Rows wait for this long, since one write to a database costs about as much as fifty.


class ParametersMessage(NamedTuple):
    """The run's config."""

    parameters: Parameters


class FileMessage(NamedTuple):
    """A checkpoint or a video, and the frame count at which it was made."""

    frames: int
    path: Path


Message = MetricsRow | ParametersMessage | FileMessage


class LoggerThread:
    """Sends messages in order. What an outage holds up is sent after it, and what fails otherwise is dropped."""

    def __init__(self, adapter: LoggerAdapter) -> None:
        self._adapter = adapter
        self._queue: deque[Message] = deque()
        self._reported_errors: set[type[Exception]] = set()
        self._wake_up = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="rollspec logger", daemon=True)
        self._thread.start()

    def send(self, message: Message) -> None:
        """Return at once."""
        self._queue.append(message)
        if not isinstance(message, MetricsRow):
            self._wake_up.set()

    def close(self, summary: Summary | None) -> None:
        """Try once more to send what is left, and close the logger."""
        self._is_closing = True
        self._wake_up.set()
        self._thread.join()
        num_unsent = sum(isinstance(message, MetricsRow) for message in self._queue)
        if num_unsent:
            name = type(self._adapter.logger).__name__
            warnings.warn(
                f"{name} is still out of reach, so it lacks {num_unsent} rows. The CSV files have them.", stacklevel=1
            )
        try:
            self._adapter.close(summary)
        except Exception as error:
            self._report_once(error)

    def _run(self) -> None:
        while True:
            self._wake_up.wait(_GATHER_SECONDS)
            self._wake_up.clear()
            is_last_round = self._is_closing  # Read before sending, so that no message is queued after the last round.
            self._send_queued()
            if is_last_round:
                return

    def _send_queued(self) -> None:
        """Go on until the queue is empty, or the logger cannot be reached."""
        while self._queue:
            messages = self._take_next()
            try:
                self._deliver(messages)
            except Exception as error:
                self._report_once(error)
                if self._adapter.is_outage(error):
                    self._queue.extendleft(reversed(messages))
                    return

    def _take_next(self) -> list[Message]:
        """One message, or as many consecutive rows as the logger takes in one call."""
        messages = [self._queue.popleft()]
        if isinstance(messages[0], MetricsRow):
            while len(messages) < self._adapter.max_rows_per_call and self._row_is_next():
                messages.append(self._queue.popleft())
        return messages

    def _row_is_next(self) -> bool:
        return bool(self._queue) and isinstance(self._queue[0], MetricsRow)

    def _deliver(self, messages: list[Message]) -> None:
        match messages:
            case [ParametersMessage(parameters)]:
                self._adapter.log_parameters(parameters)
            case [FileMessage(frames, path)]:
                if os.path.exists(path):  # An old checkpoint may have been removed during an outage.
                    self._adapter.log_file(frames, path)
            case _:
                self._adapter.log_rows([message for message in messages if isinstance(message, MetricsRow)])

    def _report_once(self, error: Exception) -> None:
        if type(error) not in self._reported_errors:
            self._reported_errors.add(type(error))
            warn_of_failure(self._adapter.logger, error)


def warn_of_failure(logger_or_factory: Any, error: Exception) -> None:
    function = getattr(logger_or_factory, "func", logger_or_factory)
    name = getattr(function, "__name__", type(logger_or_factory).__name__)
    warnings.warn(f"{name} failed, and training goes on: {mask(repr(error))}", stacklevel=1)
