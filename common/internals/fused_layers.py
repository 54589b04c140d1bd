"""oneDNN's kernels for a layer and its ReLU in one call. The built-in encoders act with them."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn


def fused_relu(layer: nn.Conv2d | nn.Linear) -> Callable[[Tensor], Tensor]:
    """Return a function that applies the layer and then a ReLU, with no gradients.

    It holds only for the layer's present weights, and for one shape of input. On x86 it calls the oneDNN kernel that
    `torch.compile` would, on weights that are laid out for that kernel at the first call.
    """
    has_onednn = torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()
    if not (has_onednn and layer.weight.is_cpu and layer.weight.dtype is torch.float32):
        return lambda inputs: layer(inputs).relu_()
    if isinstance(layer, torch.nn.Conv2d):
        return _onednn_convolution_relu(layer)
    return _onednn_linear_relu(layer)


def _onednn_convolution_relu(layer: nn.Conv2d) -> Callable[[Tensor], Tensor]:
    onednn = torch.ops.mkldnn
    dilation = (1, 1)
    groups = 1
    geometry = (layer.padding, layer.stride, dilation, groups)
    packed_weight = None

    def convolve(inputs: Tensor) -> Tensor:
        nonlocal packed_weight
        if packed_weight is None:
            packed_weight = onednn._reorder_convolution_weight(layer.weight, *geometry, inputs.shape)
        outputs: Tensor = onednn._convolution_pointwise(inputs, packed_weight, layer.bias, *geometry, "relu", [], "")
        return outputs

    return convolve


def _onednn_linear_relu(layer: nn.Linear) -> Callable[[Tensor], Tensor]:
    onednn = torch.ops.mkldnn
    packed_weight = None

    def multiply(inputs: Tensor) -> Tensor:
        nonlocal packed_weight
        if packed_weight is None:
            packed_weight = onednn._reorder_linear_weight(layer.weight, len(inputs))
        outputs: Tensor = onednn._linear_pointwise(inputs, packed_weight, layer.bias, "relu", [], "")
        return outputs

    return multiply
