"""The checks on the size of batch that a collector is asked for."""

from __future__ import annotations

from ...common.machine import usable_memory
from .layout import Layout


def steps_per_batch(frames_per_batch: int, num_envs: int) -> int:
    """Raises `ValueError` unless every env can take the same number."""
    num_steps, remainder = divmod(frames_per_batch, num_envs)
    if remainder:
        nearest = " or ".join(str(steps * num_envs) for steps in (num_steps, num_steps + 1) if steps > 0)
        raise ValueError(f"frames_per_batch={frames_per_batch} is not divisible by num_envs={num_envs}. Use {nearest}.")
    return num_steps


def check_batches_fit_in_memory(frames_per_batch: int, layout: Layout) -> None:
    """There must be room for two, since a loop holds one batch while it collects the next."""
    row_bytes = sum(field.nbytes for field in layout.row.values())
    needed = 2 * frames_per_batch * row_bytes
    available = usable_memory()
    if needed > available:
        raise MemoryError(
            f"two batches of {frames_per_batch:,} frames take {needed / 1e9:,.1f} GB, but there are "
            f"{available / 1e9:.1f} GB of memory. Lower frames_per_batch, or shrink the observations."
        )
