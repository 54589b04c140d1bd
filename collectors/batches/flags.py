"""Questions about arrays of booleans that each step asks. On small arrays, NumPy's own functions take far longer."""

from __future__ import annotations

from ...specs.leaves import Array

# Above this size, copying the array costs more than NumPy's overhead.
_MAX_COPIED_SIZE = 4096


def all_true(flags: Array) -> bool:
    if flags.size > _MAX_COPIED_SIZE:
        return bool(flags.all())
    return 0 not in flags.tobytes()


def any_true(flags: Array) -> bool:
    if flags.size > _MAX_COPIED_SIZE:
        return bool(flags.any())
    return 1 in flags.tobytes()


def true_rows(flags: Array) -> list[int]:
    (rows,) = flags.nonzero()
    listed: list[int] = rows.tolist()
    return listed
