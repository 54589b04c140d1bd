"""Between flat dicts of arrays or tensors, and TensorDicts.

`tensordict` is imported inside the functions, since a worker with a built-in policy never needs it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...common.internals.tensordicts import unchecked_tensordict
from ...common.keys import Key, Values, nest
from ...specs.leaves import Array

if TYPE_CHECKING:
    from tensordict import NonTensorStack, TensorDict, TensorDictBase


def to_tensordict(
    values: Values, shape: Sequence[int], groups: Mapping[str, Sized], device: torch.device | None = None
) -> TensorDict:
    """Return the values as a TensorDict that shares their memory.

    Args:
        values: Arrays or tensors. An array of objects becomes non-tensor data.
        shape: `[envs]` or `[envs, steps]`. The second dimension is named "time".
        groups: Each group of agents gets one more batch dimension, for its agents.
        device: If given, everything is moved there.
    """
    import tensordict

    batch_size = torch.Size(shape)
    entries = {}
    has_text = False
    for key, value in values.items():
        if type(value) is not np.ndarray:
            if value.shape[: len(shape)] != batch_size:
                raise ValueError(f"{'.'.join(key)} has shape {tuple(value.shape)}, which does not begin with {shape}")
            entries[key] = value
        elif value.dtype.hasobject:
            entries[key] = _to_non_tensor(value)
            has_text = True
        else:
            entries[key] = torch.from_numpy(value)

    names = [None, "time"] if len(shape) == 2 else None
    if has_text or device is not None:
        data = tensordict.TensorDict(nest(entries), batch_size, device, names)
    else:
        data = unchecked_tensordict(nest(entries), batch_size, names)
    _add_agent_dimensions(data, groups)
    return data


def _add_agent_dimensions(data: TensorDict, groups: Mapping[str, Sized]) -> None:
    for group, agents in groups.items():
        for key in (group, ("next", group)):
            part = data.get(key, None)
            if part is not None:
                part.batch_size = [*data.batch_size, len(agents)]


def _to_non_tensor(values: Array) -> NonTensorStack:
    from tensordict import NonTensorData, NonTensorStack

    if values.ndim > 1:
        return NonTensorStack(*map(_to_non_tensor, values))
    return NonTensorStack(*map(NonTensorData, values))


def from_tensordict(data: TensorDictBase, prefix: Key = ()) -> Values:
    """Return the TensorDict's own tensors by flat key. Non-tensor data becomes an array of objects."""
    from tensordict.utils import is_non_tensor

    values: Values = {}
    for name, value in data.items():
        key = (*prefix, name)
        if isinstance(value, torch.Tensor):
            values[key] = value
        elif is_non_tensor(value):
            flat = value.reshape(-1) if value.ndim > 1 else value
            items = flat.tolist()
            values[key] = np.fromiter(items, object, len(items)).reshape(value.shape)
        else:
            values |= from_tensordict(value, key)
    return values


def as_arrays(values: Mapping[Key, Any]) -> Values:
    """For sending: arrays pickle several times more quickly than tensors. A bfloat16 tensor has to stay a tensor."""
    converted = {}
    for key, value in values.items():
        if isinstance(value, torch.Tensor):
            value = value.cpu() if value.dtype is torch.bfloat16 else value.numpy(force=True)
        converted[key] = value
    return converted
