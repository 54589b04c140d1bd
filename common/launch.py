"""What `torchrun` has told this process, in environment variables. This imports no torch."""

from __future__ import annotations

import os
from typing import NamedTuple


class Launch(NamedTuple):
    """Where this process stands among those of one run.

    Attributes:
        rank, world_size: Its number, and how many there are on all hosts.
        local_rank, local_world_size: The same on its own host.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1


def current_launch() -> Launch:
    """A process that nobody has given both a rank and an address to meet at is alone."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return Launch()
    if _number("WORLD_SIZE", 1) <= 1:
        return Launch()
    return Launch(
        rank=_number("RANK", 0),
        world_size=_number("WORLD_SIZE", 1),
        local_rank=_number("LOCAL_RANK", 0),
        local_world_size=max(1, _number("LOCAL_WORLD_SIZE", 1)),
    )


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, str(default))
    if not text.isdecimal():
        raise ValueError(f"the environment variable {variable} must be a whole number, not {text!r}")
    return int(text)


def share_of(name: str, total: int, world_size: int) -> int:
    """Return one rank's part of a total. Raises `ValueError`, which names it, unless all ranks get the same."""
    share, remainder = divmod(total, world_size)
    if remainder:
        nearest = " or ".join(str(each * world_size) for each in (share, share + 1) if each > 0)
        raise ValueError(f"{name}={total} is a total, and does not divide among {world_size} ranks. Use {nearest}.")
    return share
