"""The kind of error for which a worker is replaced."""

from __future__ import annotations

from typing import Any


class WorkerError(RuntimeError):
    """What a worker runs has failed, or the worker has. Its message says it all."""

    _death: Any = None  # if the process died, where: its work is then worth trying again
    _partial: Any = None  # what was done before the error
