"""Reading one column of a run's `metrics.csv`, against the frames."""

from __future__ import annotations

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Curve(NamedTuple):
    """A metric's values, and the frame count at which each was logged."""

    frames: NDArray[np.float64]
    values: NDArray[np.float64]

    @property
    def is_empty(self) -> bool:
        return len(self.frames) == 0


def read_curve(run: Path, metric: str, *, required: bool) -> Curve:
    """A missing column raises `ValueError` if it is `required`, and otherwise gives an empty curve."""
    frames = []
    values = []
    with (run / "metrics.csv").open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file)
        columns = reader.fieldnames if reader.fieldnames else []
        if required and not (metric in columns and "frames" in columns):
            raise ValueError(f"{file.name} has no column {metric!r}; it has {', '.join(columns)}")
        try:
            for row in reader:
                is_whole = None not in row.values()  # A row without its last column is still being written.
                if is_whole and row.get(metric):
                    frames.append(float(row["frames"]))
                    values.append(float(row[metric]))
        except ValueError as error:
            raise ValueError(f"{file.name}: {error}") from None
    return Curve(np.array(frames), np.array(values))
