"""Checks a policy's action on its device, and gives it the env's form there, as `ActionWriter` does on the host."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ...specs.leaves import Leaf
from ..batches.actions import env_bounds


class DeviceAction:
    """For one leaf of the actions of an env that runs on a device."""

    @staticmethod
    def supports(leaf: Leaf) -> bool:
        return leaf.kind == "index" or (leaf.kind == "box" and leaf.env_dtype.kind == "f")

    def __init__(self, leaf: Leaf, num_envs: int, device: torch.device) -> None:
        self._is_index = leaf.kind == "index"
        self._shape = (num_envs, *leaf.shape)
        self._dtype = getattr(torch, leaf.env_dtype.name)
        bounds = (leaf.low, leaf.high) if self._is_index else env_bounds(leaf)
        self._low, self._high, self._start = (torch.tensor(np.array(part)).to(device) for part in (*bounds, leaf.start))

    def to_env_form(self, value: Any) -> torch.Tensor | None:
        """Return a new tensor, or None if the action is on the host, or is not plainly right."""
        if not isinstance(value, torch.Tensor) or value.is_cpu or value.shape != self._shape:
            return None
        if value.is_floating_point() == self._is_index:
            return None
        if self._is_index:
            is_inside = (value >= self._low) & (value <= self._high)
            return (value + self._start).to(self._dtype) if is_inside.all() else None
        if not value.isfinite().all():
            return None
        return value.clamp(self._low, self._high).to(self._dtype)
