"""What a worker may be doing. It notes that in its heartbeat, and an error names it."""

from __future__ import annotations

from ...common.errors import WorkerCrashError
from ...specs.errors import EnvError, env_error
from ..processes.backend import Lost
from ..processes.heartbeat import FIRST_RUNNING_PHASE


class Phase:
    """These are plain numbers and no enum, since they are written at every step and reset."""

    STARTUP = 0
    CONSTRUCTOR = 1
    ATTRIBUTES = 2
    FIRST_RESET = 3
    RESET = FIRST_RUNNING_PHASE
    STEP = FIRST_RUNNING_PHASE + 1
    POLICY = FIRST_RUNNING_PHASE + 2
    COMMAND = FIRST_RUNNING_PHASE + 3


_WORDS = {
    Phase.STARTUP: "start-up",
    Phase.CONSTRUCTOR: "constructor",
    Phase.ATTRIBUTES: "setting its attributes",
    Phase.FIRST_RESET: "reset()",
    Phase.RESET: "reset()",
    Phase.STEP: "step()",
    Phase.POLICY: "the policy",
    Phase.COMMAND: "a call between steps",
}


def describe_phase(phase: int) -> str:
    return _WORDS[phase]


class CrashedEnvError(EnvError, WorkerCrashError):
    """The process that ran an env has died."""


def lost_worker_error(env_index: int, label: str, lost: Lost) -> EnvError:
    """The error for a worker that died or hung while it was busy with this env."""
    call = "its Ray actor" if lost.place is None else describe_phase(lost.place.phase)
    error = env_error(env_index, label, call, lost.cause)
    if not lost.died:
        return error
    crash = CrashedEnvError(str(error), env_index)
    crash.place = lost.place
    return crash
