"""The errors that an env can cause. Collectors raise them too."""

from __future__ import annotations

import traceback

from ..common.errors import WorkerError


class SpecMismatchError(RuntimeError):
    """Specs that should be equal are not. The message lists the differing fields."""


class BadDataError(ValueError):
    """An env broke its own contract. It is reported without a traceback, which would show only rollspec's frames."""


class EnvError(WorkerError):
    """An env raised, died, hung or returned bad data.

    The message has the env's index, the call, and the original traceback or the exit signal.

    Attributes:
        env_index: The env at fault, or None if that is not known.
    """

    def __init__(self, message: str, env_index: int | None = None) -> None:
        super().__init__(message)
        self.env_index = env_index


def env_error(index: int, label: str, call: str, cause: BaseException | str) -> EnvError:
    """Return the error for a fault in an env's `call`, such as `"step()"`.

    The cause is kept as text, so that the error can be sent between processes even if the cause cannot be pickled.
    """
    if isinstance(cause, BaseException) and not isinstance(cause, BadDataError):
        summary = traceback.format_exception_only(cause)[0].strip()
        trace = "".join(traceback.format_exception(cause))
        cause = f"{summary}\n\n{trace}"
    return EnvError(f"env {index} ({label}), {call}: {cause}", index)
