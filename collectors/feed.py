"""A group's arrays as tensors on the policy's device, and actions on their way back."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ..specs.leaves import Array, Key
from .layout import Arrays


class Feed:
    """On the CPU a tensor is a view of its array, valid until the next step."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._views = {key: torch.from_numpy(array) for key, array in arrays.items() if array.dtype != object}

    def read(self, key: Key) -> Any:
        return self._views[key] if key in self._views else self._arrays[key].copy()

    def fetch(self, value: Any) -> Array:
        if isinstance(value, np.ndarray):
            return value
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)  # type: ignore[no-any-return]


class StagedFeed(Feed):
    """Uploads through pinned buffers without waiting, each array in its own dtype: images stay uint8.

    Every tensor is new, so the batch can be built from them. A buffer is written again only after
    `fetch`, which waits for the device.
    """

    def __init__(self, arrays: Arrays, device: torch.device) -> None:
        super().__init__(arrays)
        self._device = device
        self._staging: dict[Key, torch.Tensor] = {}

    def read(self, key: Key) -> Any:
        if key not in self._views:
            return super().read(key)
        if key not in self._staging:
            self._staging[key] = torch.empty_like(self._views[key], pin_memory=self._device.type == "cuda")
        return self._staging[key].copy_(self._views[key]).to(self._device, non_blocking=True, copy=True)

    def fetch(self, value: Any) -> Array:
        if self._device.type == "cuda" and not getattr(value, "is_cuda", False):
            torch.cuda.current_stream(self._device).synchronize()  # copying from the device would have waited
        return super().fetch(value)
