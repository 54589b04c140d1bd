"""The cores and memory that a process may use, and the processes that it has started."""

from __future__ import annotations

import contextlib
import math
import os
import signal
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def can_fork() -> bool:
    return hasattr(os, "fork")


def _limit(*files: str) -> list[int]:
    """The numbers in some cgroup files; none if a file is missing or says that there is no limit."""
    try:
        numbers = [int(word) for file in files for word in (_CGROUP / file).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if min(numbers, default=0) > 0 else []


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _limit("cpu.max") or _limit("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(quota[0] / quota[1])) if quota else cores


def usable_memory() -> int:
    return min([psutil.virtual_memory().total, *_limit("memory.max"), *_limit("memory/memory.limit_in_bytes")])


def end_children(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()


def describe_exit(code: int) -> str:
    """Word a return code as `subprocess` gives it: negative for a signal."""
    if code >= 0:
        return f"its process exited with code {code}"
    name = {sign.value: sign.name for sign in signal.Signals}.get(-code, "unnamed")
    return f"its process was killed by signal {-code} ({name})"
