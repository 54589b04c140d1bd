"""The errors that an env can cause."""

from __future__ import annotations

import traceback

from ..common.errors import WorkerError


class SpecMismatchError(RuntimeError):
    """Specs that should be equal are not. The message lists the differing fields."""


class BadDataError(ValueError):
    """An env broke its own contract. Reported without a traceback, which would only show our frames."""


class EnvError(WorkerError):
    """An env raised, died, hung or returned bad data.

    The message has the env's index, the call, and the original traceback or the exit signal.
    """

    def __init__(self, message: str, env_index: int | None = None) -> None:
        super().__init__(message)
        self.env_index = env_index


def env_error(index: int, label: str, call: str, cause: BaseException | str) -> EnvError:
    """Describe a fault as text, so that it crosses processes even if the cause cannot be pickled."""
    if isinstance(cause, BaseException) and not isinstance(cause, BadDataError):
        trace = "".join(traceback.format_exception(cause))
        cause = f"{traceback.format_exception_only(cause)[0].strip()}\n\n{trace}"
    return EnvError(f"env {index} ({label}), {call}: {cause}", index)
