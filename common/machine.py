"""What rollspec asks of the operating system when it runs workers: how many fit, and how they end."""

from __future__ import annotations

import contextlib
import math
import os
import signal
from pathlib import Path

import psutil

from .launch import current_launch

# A container's limits are in these files. Each limit has one name in version 2 of cgroups, and another in version 1.
_CGROUP = Path("/sys/fs/cgroup")


def can_fork() -> bool:
    return hasattr(os, "fork")


def usable_cores() -> int:
    """Return the number of cores that this process may use, within its affinity and its container's quota."""
    cores = _visible_cores()
    cpu_limit = _read_cgroup_limit("cpu.max")
    if not cpu_limit:
        cpu_limit = _read_cgroup_limit("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if not cpu_limit:
        return cores
    quota, period = cpu_limit
    return min(cores, math.ceil(quota / period))


def cores_per_rank() -> int:
    """Return this process's share of the usable cores. It has them all, unless `torchrun` has started others here."""
    return max(1, usable_cores() // current_launch().local_world_size)


def _visible_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    count = os.cpu_count()
    return 1 if count is None else count


def usable_memory() -> int:
    """Return the bytes of memory that the machine has, or its container's limit if that is less."""
    limits = [psutil.virtual_memory().total]
    limits += _read_cgroup_limit("memory.max")
    limits += _read_cgroup_limit("memory/memory.limit_in_bytes")
    return min(limits)


def _read_cgroup_limit(*file_names: str) -> list[int]:
    """Return the numbers in these files. There are none if a file is missing, or says "max" or -1 for no limit."""
    numbers: list[int] = []
    for file_name in file_names:
        try:
            words = (_CGROUP / file_name).read_text().split()
            numbers += [int(word) for word in words]
        except (OSError, ValueError):
            return []
    if any(number <= 0 for number in numbers):
        return []
    return numbers


def end_children(process: psutil.Process) -> None:
    """Kill every descendant of a process. Any of them, and the process itself, may have ended already."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()


def describe_exit(code: int) -> str:
    """Put a process's return code into words for an error. As in `subprocess`, a negative code is a signal."""
    if code >= 0:
        return f"its process exited with code {code}"
    signal_number = -code
    try:
        name = signal.Signals(signal_number).name
    except ValueError:
        name = "unnamed"
    return f"its process was killed by signal {signal_number} ({name})"
