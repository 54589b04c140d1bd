"""The envs' arrays as tensors on the policy's device, and actions on their way back."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ...common.keys import Key, Values
from ...specs.leaves import Array
from ..batches.layout import IS_INIT, Arrays, Layout


def torch_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be such as 'cpu' or 'cuda:0', not {name!r}") from None
    if device.type == "mps":
        raise ValueError("device 'mps' has no float64, which batches and statistics use. Use device='cpu'.")
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError(f"device is {name!r}, but torch finds no CUDA device. Use device='cpu'.")
        torch.cuda.init()  # so that its generator is among the streams that are swapped
    return device


def device_of(policy: Any) -> torch.device | None:
    tensors = [*policy.parameters(), *policy.buffers()] if isinstance(policy, torch.nn.Module) else []
    return next((tensor.device for tensor in tensors if not tensor.is_meta), None)


def check_device(policy: Any, device: torch.device) -> None:
    """A function may move its inputs itself, but TensorDict modules do not."""
    if hasattr(policy, "in_keys") and (own := device_of(policy)) is not None and own.type != device.type:
        raise ValueError(f"the policy is on {own}, but device is '{device}'. Pass device='{own}'.")


def to_host(value: Any) -> Array:
    if isinstance(value, np.ndarray):
        return value
    return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)  # type: ignore[no-any-return]


class Staging:
    """For the CPU. What `inputs` gives is valid until the next step, so a batch copies the arrays themselves."""

    def __init__(self, layout: Layout, arrays: Arrays) -> None:
        self._arrays, self._fields = arrays, layout.before | layout.after  # type: ignore[operator]
        # The keys whose values a batch takes from `inputs` and `following`.
        self.kept = [key for key, field in self._fields.items() if field.dtype == object]
        self._before, self._casts, self._views = list(layout.before), [], {}
        for key in (key for key in layout.before if key not in self.kept):
            array = arrays[key].astype(layout.before[key].dtype, copy=False)
            self._views[key] = torch.from_numpy(array)
            self._casts += [] if array is arrays[key] else [(array, arrays[key])]

    def inputs(self) -> Values:
        for target, array in self._casts:
            target[...] = array
        if not self.kept:
            return self._views
        return self._views | {key: self._arrays[key].copy() for key in self.kept if key in self._before}

    def following(self) -> Values:
        return {key: self._arrays[key].copy() for key in self.kept if key[0] == "next"}

    def fetch(self, value: Any) -> Array:
        return to_host(value)

    def forget(self) -> None:
        """The arrays may have changed by other means than a step."""


class DeviceStaging(Staging):
    """Uploads through pinned buffers without waiting, each array in the batch's dtype: images stay uint8.

    Every tensor is new, so the batch is built from them. A buffer is written again only after `fetch`, which waits
    for the device. `resident` has the observations of an env that runs on a device itself.
    """

    def __init__(self, layout: Layout, arrays: Arrays, device: torch.device, resident: Values | None = None) -> None:
        super().__init__(layout, arrays)
        self._device, self._resident = device, resident
        self.kept = [key for leaf in layout.observation for key in (leaf.key, ("next", *leaf.key))]
        self._buffers: dict[Key, torch.Tensor] = {}
        self._boxes = [leaf.key for leaf in layout.observation if leaf.kind == "box" and resident is None]
        self._last: Values = {}

    def forget(self) -> None:
        self._last = {}

    def inputs(self) -> Values:
        """An observation went up as the last step's result, unless its env has been reset since."""
        known, self._last = self._last, {}
        if known and len(rows := np.flatnonzero(self._arrays[IS_INIT])):
            places = torch.from_numpy(rows).to(self._device, non_blocking=True)
            known = {key: value.index_copy(0, places, self._upload(key, rows)) for key, value in known.items()}
        return {key: known[key] if key in known else self._upload(key) for key in self._before}

    def following(self) -> Values:
        values = {key: self._upload(key) for key in self.kept if key[0] == "next"}
        self._last = {key: values["next", *key] for key in self._boxes}
        return values

    def _upload(self, key: Key, rows: Array | slice = slice(None)) -> Any:
        array = self._arrays[key]
        if self._resident is not None and key in self._resident:
            return self._resident[key] if array.dtype == object else self._resident[key].to(self._device)
        if array.dtype == object:
            return array.copy()
        if key not in self._buffers:
            with torch.inference_mode(False):  # the next policy may act outside it
                buffer = torch.from_numpy(np.empty(array.shape, self._fields[key].dtype))
                self._buffers[key] = buffer.pin_memory() if self._device.type == "cuda" else buffer
        buffer = self._buffers[key][: len(array := array[rows])]
        buffer.numpy()[...] = array
        return buffer.to(self._device, non_blocking=True, copy=True)

    def fetch(self, value: Any) -> Array:
        if self._device.type == "cuda" and not getattr(value, "is_cuda", False):
            torch.cuda.current_stream(self._device).synchronize()  # copying from the device would have waited
        return to_host(value)


def staging_for(layout: Layout, arrays: Arrays, device: torch.device, resident: Values | None = None) -> Staging:
    if device.type == "cpu" and resident is None:
        return Staging(layout, arrays)
    return DeviceStaging(layout, arrays, device, resident)
