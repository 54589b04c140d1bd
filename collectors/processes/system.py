"""Everything about worker processes that depends on the operating system. Linux is tested, and macOS should work."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import tempfile

import psutil

# macOS may lose a descriptor that its sender closes while it is on its way. There, the sender waits for an answer.
ACKNOWLEDGE = sys.platform == "darwin"

_PR_SET_CHILD_SUBREAPER = 36


def anonymous_file() -> int:
    """Return the descriptor of a file with no name. It cannot leak, and Docker's cap on /dev/shm does not apply."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("rollspec")
    descriptor, path = tempfile.mkstemp(prefix="rollspec-")
    os.unlink(path)
    return descriptor


def yield_on_waking() -> None:
    """Keep a worker that is woken from taking the caller's core before the caller has woken the other workers."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def adopt_orphans() -> None:
    """Become the parent of any process that a dead worker's envs had started, so that it can be found and ended."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_family(pid: int) -> None:
    """Kill a worker, which leads a process group, and whatever its envs have started."""
    # Some children may have left the group, so they are listed first, while their parent still lives.
    children = []
    with contextlib.suppress(psutil.Error):
        children = psutil.Process(pid).children(recursive=True)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    for child in children:
        with contextlib.suppress(psutil.Error):
            child.kill()
