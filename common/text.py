"""Tables of text: what commands print, the `repr` of specs, and the cells of CSV files."""

from __future__ import annotations

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Lay out rows of equal length in left-aligned columns."""
    widths = []
    for column in zip(*rows, strict=True):
        widths.append(max(len(str(cell)) for cell in column))

    lines = []
    for row in rows:
        cells = [str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def spreadsheet_text(value: str) -> str:
    """Return a CSV cell that a spreadsheet shows as text, and does not run as a formula."""
    text = value.encode(errors="backslashreplace").decode()
    if text.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{text}"
    return text
