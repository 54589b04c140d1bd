"""Everything that depends on the operating system. Linux is tested; macOS should work."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import tempfile

import psutil

_PR_SET_CHILD_SUBREAPER = 36
# macOS may lose a descriptor that its sender closes while it is on its way, so there the sender waits to hear.
ACKNOWLEDGE = sys.platform == "darwin"


def anonymous_file() -> int:
    """Shareable memory with no name: nothing to leak, and no 64 MB cap on /dev/shm as in Docker."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("rollspec")
    descriptor, path = tempfile.mkstemp(prefix="rollspec-")
    os.unlink(path)
    return descriptor


def yield_on_waking() -> None:
    """A worker that is woken must not take the caller's core before the caller has woken the others."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def adopt_orphans() -> None:
    """Become the parent of what a dead worker's envs had started, so that it can still be found and ended."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_family(pid: int) -> None:
    """Kill a worker, which leads a process group, and whatever its envs started."""
    children = []
    with contextlib.suppress(psutil.Error):
        children = psutil.Process(pid).children(recursive=True)  # some have left the group
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    for child in children:
        with contextlib.suppress(psutil.Error):
            child.kill()
