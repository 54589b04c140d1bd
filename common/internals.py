"""Every private detail of torch, TensorDict and NumPy that rollspec relies on. A test fails if any changes."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:  # many workers import this module and never torch
    import torch
    from torch import Tensor, nn

_MT19937_BYTES = 4 * 625  # its words, and its place among them
_global_generator = vars(np.random)["get_bit_generator"]  # which its type stubs leave out


@functools.lru_cache(maxsize=1)
def _numpy_memory(generator: Any) -> memoryview:
    return memoryview((ctypes.c_char * _MT19937_BYTES).from_address(generator.ctypes.state_address)).cast("B")


def numpy_snapshot() -> Any:
    """The state of `np.random`, which is then of no use until it is set. `get_state` takes thirty times as long."""
    if type(generator := _global_generator()) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    memory = _numpy_memory(generator)
    words = memory.tobytes()
    normal = np.random.standard_normal()  # which come in pairs, so one may be in store
    if memory.tobytes() == words:
        return words, normal
    np.random.standard_normal()
    return words, None


def numpy_restore(snapshot: Any) -> None:
    """Right after a `numpy_snapshot`."""
    if isinstance(snapshot, dict):
        return np.random.set_state(snapshot)
    words, normal = snapshot
    _numpy_memory(_global_generator())[:] = words
    if normal is not None:
        np.random.set_state(np.random.get_state(legacy=False) | {"has_gauss": 1, "gauss": normal})


def unchecked_tensordict(nested: dict[str, Any], size: torch.Size, names: Any = None, device: Any = None) -> Any:
    """A TensorDict made out of `nested`, whose values are known to fit, in a fifth of the constructor's time."""
    for key, value in nested.items():
        if type(value) is dict:
            nested[key] = unchecked_tensordict(value, size, names, device)
    return sys.modules["tensordict"].TensorDict._new_unsafe(nested, size, device, names and list(names), nested=False)


def is_hooked(module: nn.Module, before_only: bool = False) -> bool:
    """Whether calling the module runs anything besides its class's `forward`."""
    return bool(module._forward_pre_hooks or "forward" in vars(module) or (module._forward_hooks and not before_only))


def has_hidden_options(module: Any) -> bool:
    """Whether a TensorDict module selects its outputs, passes keywords, or samples from a generator of its own."""
    return any(vars(module).get(name) for name in ("_select_before_return", "_kwargs", "_generator"))


def fused_relu(layer: nn.Conv2d | nn.Linear) -> Callable[[Tensor], Tensor]:
    """The layer and a ReLU, for today's weights and one shape of input, with no gradients.

    On x86 it calls the oneDNN kernel that `torch.compile` would, on weights that are laid out for it once.
    """
    import torch

    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()
    if not (on_x86 and layer.weight.is_cpu and layer.weight.dtype is torch.float32):
        return lambda values: layer(values).relu_()
    ops: Any = torch.ops.mkldnn
    packed = None

    def convolve(values: Tensor) -> Any:
        nonlocal packed
        geometry = (layer.padding, layer.stride, (1, 1), 1)
        if packed is None:
            packed = ops._reorder_convolution_weight(layer.weight, *geometry, values.shape)
        return ops._convolution_pointwise(values, packed, layer.bias, *geometry, "relu", [], "")

    def multiply(values: Tensor) -> Any:
        nonlocal packed
        if packed is None:
            packed = ops._reorder_linear_weight(layer.weight, len(values))
        return ops._linear_pointwise(values, packed, layer.bias, "relu", [], "")

    return convolve if isinstance(layer, torch.nn.Conv2d) else multiply
