"""Treating the tiniest floats as zero, since a processor is many times slower on them.

Adam's moments decay into that range for any unit that gets no gradient.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

import torch


def is_flushing_denormals() -> bool:
    """Whether this thread does. Torch can set that, but not tell it."""
    return sys.float_info.min / 2 == 0


@contextlib.contextmanager
def flushing_denormals() -> Iterator[None]:
    was_flushing = is_flushing_denormals()
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
