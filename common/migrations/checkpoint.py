"""A run's checkpoint, as the first release wrote it."""

from __future__ import annotations

from typing import Any


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The first release counted the rows of each CSV file, but kept no checksum of them. None stands for any."""
    if "tables" in checkpoint or "rows" not in checkpoint:
        return checkpoint
    tables = {name: (num_rows, None) for name, num_rows in checkpoint["rows"].items()}
    return {**checkpoint, "tables": tables}
