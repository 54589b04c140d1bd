"""Brings the envs' observations to the policy's device as tensors, and the policy's actions back to the envs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch

from ...common.keys import Key, Values
from ...specs.leaves import Array
from ..batches.actions import ActionWriter
from ..batches.layout import IS_INIT, Arrays, Layout, text_fields
from .device_action import DeviceAction

# torch can copy rows of these unsigned types only as the signed ones of the same size.
_SIGNED_DTYPES = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Staging(ABC):
    """Works on the `arrays` of some envs, the first of which has the index `start_index`.

    Attributes:
        staged_keys: The observations that a batch takes from here, through `inputs` and `next_observations`. It copies
            all else straight from the arrays.
    """

    def __init__(self, layout: Layout, arrays: Arrays, device: torch.device, start_index: int) -> None:
        self.layout = layout
        self.arrays = arrays
        self.device = device
        self.staged_keys: list[Key] = []
        self._writers = {leaf.key: ActionWriter(leaf, arrays[leaf.key], start_index) for leaf in layout.action}

    @abstractmethod
    def inputs(self) -> Values:
        """Return what the policy is to act on now. Values that are not staged are valid only until the next step."""

    @abstractmethod
    def next_observations(self) -> Values:
        """Return the staged values that the last step gave."""

    @abstractmethod
    def start_batch(self) -> None:
        """The arrays may have changed since the last step by other means, such as a reset."""

    def write_actions(self, values: Values) -> None:
        """Check the actions among a policy's outputs, and write them to the arrays. Raises `ValueError`."""
        for key in self._writers:
            if key not in values:
                written = [".".join(name) for name in values]
                raise ValueError(f"the policy did not write {'.'.join(key)!r}, which the env needs; it wrote {written}")
            self._write_action(key, values[key])

    def _write_action(self, key: Key, value: Any) -> None:
        self._writers[key].write(self._to_host(value))

    def _to_host(self, value: Any) -> Array:
        if isinstance(value, np.ndarray):
            return value
        if value.dtype is torch.bfloat16:
            value = value.float()
        array: Array = value.numpy(force=True)
        return array


class CpuStaging(Staging):
    """Its tensors are views of the arrays, or of a float32 copy. Only text is staged."""

    def __init__(self, layout: Layout, arrays: Arrays, device: torch.device, start_index: int) -> None:
        super().__init__(layout, arrays, device, start_index)
        self._text_inputs = list(text_fields(layout.before))
        self._next_texts = list(text_fields(layout.after))
        self.staged_keys = self._text_inputs + self._next_texts
        self._tensors: Values = {}
        self._casts: Arrays = {}  # For observations whose dtype in the batch is not the env's.
        for key, field in layout.before.items():
            if field.dtype == object:
                continue
            array = arrays[key]
            if array.dtype != field.dtype:
                array = np.empty(array.shape, field.dtype)
                self._casts[key] = array
            self._tensors[key] = torch.from_numpy(array)

    def inputs(self) -> Values:
        for key, cast in self._casts.items():
            cast[...] = self.arrays[key]
        if not self._text_inputs:
            return self._tensors
        return self._tensors | {key: self.arrays[key].copy() for key in self._text_inputs}

    def next_observations(self) -> Values:
        return {key: self.arrays[key].copy() for key in self._next_texts}

    def start_batch(self) -> None:
        """Nothing is kept from one step to the next."""


class DeviceStaging(Staging):
    """Uploads each observation once, through pinned buffers and without waiting. Images stay uint8.

    Every tensor is new, so all observations are staged, and the batch is built on the device. A buffer is written again
    only after `write_actions`, which waits for the device.

    Args:
        on_device: The observations of an env that itself runs on a device. They need no upload, and its actions go
            into the same dict.
    """

    def __init__(
        self, layout: Layout, arrays: Arrays, device: torch.device, start_index: int, on_device: Values | None = None
    ) -> None:
        super().__init__(layout, arrays, device, start_index)
        self._on_device = {} if on_device is None else on_device
        self._next_keys = [("next", *leaf.key) for leaf in layout.observation]
        self.staged_keys = [leaf.key for leaf in layout.observation] + self._next_keys
        self._buffers: dict[Key, torch.Tensor] = {}
        # A step's result is the next step's input, unless the env was reset. Only boxes are large enough to reuse.
        self._reusable_keys = [leaf.key for leaf in layout.observation if leaf.kind == "box" and on_device is None]
        self._reusable: Values = {}
        direct_leaves = [] if on_device is None else filter(DeviceAction.supports, layout.action)
        self._device_actions = {leaf.key: DeviceAction(leaf, len(arrays[leaf.key]), device) for leaf in direct_leaves}

    def _write_action(self, key: Key, value: Any) -> None:
        """An action that fails its check on the device goes to the host too, whose check says what is wrong."""
        action = self._device_actions[key].to_env_form(value) if key in self._device_actions else None
        if action is None:
            self._on_device.pop(key, None)
            super()._write_action(key, value)
        else:
            self._on_device[key] = action

    def start_batch(self) -> None:
        self._reusable = {}

    def inputs(self) -> Values:
        reusable = self._reusable
        self._reusable = {}
        reset_rows = np.flatnonzero(self.arrays[IS_INIT])
        inputs = {}
        for key in self.layout.before:
            if key not in reusable:
                inputs[key] = self._upload(key)
            elif len(reset_rows):
                inputs[key] = self._with_new_rows(reusable[key], key, reset_rows)
            else:
                inputs[key] = reusable[key]
        return inputs

    def _with_new_rows(self, tensor: torch.Tensor, key: Key, rows: Array) -> torch.Tensor:
        indices = torch.from_numpy(rows).to(self.device, non_blocking=True)
        new_rows = self._upload(key, rows)
        signed_dtype = _SIGNED_DTYPES.get(tensor.dtype)
        if signed_dtype is None:
            return tensor.index_copy(0, indices, new_rows)
        return tensor.view(signed_dtype).index_copy(0, indices, new_rows.view(signed_dtype)).view(tensor.dtype)

    def next_observations(self) -> Values:
        observations = {key: self._upload(key) for key in self._next_keys}
        self._reusable = {key: observations["next", *key] for key in self._reusable_keys}
        return observations

    def _upload(self, key: Key, rows: Array | slice = slice(None)) -> Any:
        is_text = self.arrays[key].dtype == object
        if key in self._on_device:
            return self._on_device[key].to(self.device)
        if is_text:
            return self.arrays[key].copy()
        values = self.arrays[key][rows]
        buffer = self._buffer_for(key)[: len(values)]
        buffer.numpy()[...] = values
        return buffer.to(self.device, non_blocking=True, copy=True)

    def _buffer_for(self, key: Key) -> torch.Tensor:
        if key not in self._buffers:
            # A later policy may act outside inference mode, and could not use a buffer that was made inside it.
            with torch.inference_mode(False):
                buffer = torch.from_numpy(np.empty(self.arrays[key].shape, self.layout.row[key].dtype))
                self._buffers[key] = buffer.pin_memory() if self.device.type == "cuda" else buffer
        return self._buffers[key]

    def _to_host(self, value: Any) -> Array:
        # A copy from the device waits for the uploads. An action that is on the host already has not waited.
        if self.device.type == "cuda" and not getattr(value, "is_cuda", False):
            torch.cuda.current_stream(self.device).synchronize()
        return super()._to_host(value)


def staging_for(
    layout: Layout, arrays: Arrays, device: torch.device, start_index: int = 0, on_device: Values | None = None
) -> Staging:
    if device.type == "cpu" and on_device is None:
        return CpuStaging(layout, arrays, device, start_index)
    return DeviceStaging(layout, arrays, device, start_index, on_device)
