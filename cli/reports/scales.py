"""Making the scores of different envs comparable, by naming for each env the score that counts as 0 and as 1."""

from __future__ import annotations

import csv
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple


class Scale(NamedTuple):
    """Two scores of one env, such as a random policy's and a human's."""

    low: float
    high: float

    def apply(self, scores: Sequence[float]) -> list[float]:
        if self.high == self.low:
            return [1.0] * len(scores)  # Every run is as good as the best.
        return [(score - self.low) / (self.high - self.low) for score in scores]


def scale_of_runs(scores: Sequence[float]) -> Scale:
    return Scale(min(scores), max(scores))


def read_scales(path: Path, envs: Iterable[str]) -> dict[str, Scale]:
    """Return these envs' scales from a CSV file, where a name needs no wrappers. Raises `ValueError` if one lacks."""
    in_file = _read_file(path)
    scales = {}
    for env in envs:
        bare_name, _, _ = env.partition(" + ")
        scale = in_file.get(env, in_file.get(bare_name))
        if scale is None:
            raise ValueError(f"{path} has no row for {bare_name}. Add one, or leave that env's runs out.")
        scales[env] = scale
    if len(scales) == 1:
        raise ValueError("--scales is for comparing across envs, and these runs are all on one")
    return scales


def _read_file(path: Path) -> dict[str, Scale]:
    scales = {}
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file, skipinitialspace=True)
        for row in reader:
            place = f"{path}, line {reader.line_num}"
            try:
                env = row["env"]
                scale = Scale(float(row["low"]), float(row["high"]))
            except (KeyError, TypeError, ValueError):
                raise ValueError(f"{place}: expected a name and two numbers, under the header env,low,high") from None
            if not 0 < scale.high - scale.low < math.inf:
                raise ValueError(f"{place}: low must be less than high, and both finite")
            if env in scales:
                raise ValueError(f"{place}: {env} has a row already")
            scales[env] = scale
    return scales
