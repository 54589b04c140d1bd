"""A built-in policy's weights, as the first release stored them. They lack some of today's buffers."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

# Each added buffer, by the end of its name, with the value at which an old policy acts as it did.
_ADDED_BUFFERS = {
    "units.center": 0,
    "units.size": 1,
    "normalizer.floor": 1e-8,
    "pixel_normalizer.mean": 0,
    "pixel_normalizer.variance": 1,
    "pixel_normalizer.count": -1,
}


def upgrade_weights(stored: Mapping[str, Tensor], current: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the stored weights, with a value for each of the `current` ones that the first release did not have."""
    upgraded = dict(stored)
    for name, tensor in current.items():
        if name in stored:
            continue
        for suffix, value in _ADDED_BUFFERS.items():
            if name.endswith(suffix):
                upgraded[name] = torch.full_like(tensor, value)
    return upgraded
