"""Every private name of torch and TensorDict that rollspec relies on. Each has a test that fails if it changes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def unchecked_tensordict(nested: Mapping[str, Any], shape: Any, names: Any = None, device: Any = None) -> Any:
    """A TensorDict of values that are known to fit, in a fifth of the constructor's time."""
    from tensordict import TensorDict  # not at the top: a worker with a built-in policy never needs it

    size = torch.Size(shape)

    def build(items: Mapping[str, Any]) -> Any:
        values = {key: build(value) if type(value) is dict else value for key, value in items.items()}
        return TensorDict._new_unsafe(values, size, device, names and list(names), nested=False)

    return build(nested)


def is_hooked(module: nn.Module, before_only: bool = False) -> bool:
    """Whether calling the module runs anything besides its class's `forward`."""
    return bool(module._forward_pre_hooks or "forward" in vars(module) or (module._forward_hooks and not before_only))


def has_hidden_options(module: Any) -> bool:
    """Whether a TensorDict module selects its outputs, passes keywords, or samples from a generator of its own."""
    return any(vars(module).get(name) for name in ("_select_before_return", "_kwargs", "_generator"))


def divide_gradients(optimizer: torch.optim.Optimizer, divisor: Tensor) -> None:
    """Have a fused optimiser divide each gradient as it reads it, as it does for a `GradScaler`."""
    vars(optimizer)["grad_scale"] = divisor


def fused_relu(layer: nn.Conv2d | nn.Linear) -> Callable[[Tensor], Tensor]:
    """The layer and a ReLU, for today's weights and one shape of input, with no gradients.

    On x86 it calls the oneDNN kernel that `torch.compile` would, on weights that are laid out for it once.
    """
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

    return convolve if isinstance(layer, nn.Conv2d) else multiply
