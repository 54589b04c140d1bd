"""Specs as a table for the terminal. `str(specs)` and `rollspec specs` show it."""

from __future__ import annotations

from collections.abc import Sequence

from ..common.text import format_table
from .leaves import Array, Leaf
from .spec_leaves import SpecLeaves

_MAX_LISTED_BOUNDS = 6


def spec_table(leaves: SpecLeaves) -> str:
    """Return a row for each key of a batch."""
    rows: list[Sequence[object]] = [("key", "kind", "shape", "dtype", "low", "high")]
    for leaf in (*leaves.observation, *leaves.action, *leaves.reward):
        rows.append(_row(leaf))
    return format_table(rows)


def _row(leaf: Leaf) -> Sequence[object]:
    kind: str = leaf.kind
    if len(set(leaf.choices)) == 1:
        kind += f" of {leaf.choices[0]}"
    if leaf.kind == "text":
        return leaf.name, kind, leaf.shape, "", "", ""
    return leaf.name, kind, leaf.shape, leaf.dtype, _format_bounds(leaf.low), _format_bounds(leaf.high)


def _format_bounds(bounds: Array) -> str:
    """Show one number if all are equal, every number if they are few, and otherwise their range."""
    if bounds.size == 0:
        return ""
    lowest = bounds.min()
    highest = bounds.max()
    if lowest == highest:
        return f"{lowest:.4g}"
    if bounds.size <= _MAX_LISTED_BOUNDS:
        numbers = " ".join(f"{bound:.4g}" for bound in bounds.ravel())
        return f"[{numbers}]"
    return f"{lowest:.4g} to {highest:.4g}"
