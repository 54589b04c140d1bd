"""Acting in NumPy, which on a small network takes less than half of torch's time.

Each function here is for today's weights, has no gradients, and is None where it does not apply.
A policy with hooks or layers of the user's never comes here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ...specs.leaves import MASK, Array, Key
from .encoders import CLIP, Vector
from .heads import ILLEGAL, Categorical, Gaussian

_ACTIVATIONS: dict[str, Callable[[Array], Any]] = {
    "tanh": lambda values: np.tanh(values, values),
    "relu": lambda values: np.maximum(values, 0, out=values),
}
_SMALL = 128 * 128  # weights in a layer; past this NumPy would start threads of its own
NOISE_STEPS = 32  # how far ahead a collector draws noise


def layers_function(mlp: Any) -> Callable[[Array], Array] | None:
    """An MLP, for a fixed number of rows."""
    if mlp.activation not in _ACTIVATIONS or not all(
        weight.is_cpu and weight.dtype is torch.float32 and weight.numel() <= _SMALL for weight in mlp.parameters()
    ):
        return None
    activation, last = _ACTIVATIONS[mlp.activation], len(mlp.layers) - 1
    layers: list[tuple[Array, Array, bool]] = []

    def run(values: Array) -> Array:
        if not layers:
            for depth, layer in enumerate(mlp.layers):
                bias = np.tile(layer.bias.numpy(force=True), (len(values), 1))  # adding is slower if it broadcasts
                layers.append((layer.weight.numpy(force=True).T.copy(), bias, depth < last))
        for weight, bias, hidden in layers:
            values = values.dot(weight)
            values += bias
            if hidden:
                activation(values)
        return values

    return run


def _reader(key: Key) -> Callable[[Any], Array]:
    """A rollout gives the same tensor at each step, so its view as an array is kept."""
    tensor: Any = None
    view: Array = np.empty(0)

    def read(inputs: Any) -> Array:
        nonlocal tensor, view
        if inputs[key] is not tensor:
            tensor = inputs[key]
            view = tensor.numpy()
        return view

    return read


def _features_function(body: Any) -> Callable[[Any], Array]:
    encoder, read = body.encoders[0], _reader(body.keys[0])
    if len(body.keys) > 1 or type(encoder) is not Vector or encoder.dims != 1 or encoder.scale != 1:
        encode = body.inference_fn()
        return lambda inputs: encode(inputs)[0].numpy()
    if (normalizer := encoder.normalizer) is None:
        return lambda inputs: read(inputs).astype(np.float32, copy=False)
    mean, factor = normalizer.mean.numpy(), normalizer.factor().numpy()

    def normalized(inputs: Any) -> Array:
        values: Array = (read(inputs).astype(np.float32, copy=False) - mean) * factor
        return np.minimum(np.maximum(values, -CLIP, out=values), CLIP, out=values)

    return normalized


def act_function(network: Any, layers: Callable[[Array], Array], greedy: bool) -> Callable[[Any], Any] | None:
    """A whole network without memory, for one choice or a vector of numbers. It takes tensors and gives arrays."""
    head, masked = network.head, network.masked
    discrete = type(head) is Categorical and not head.shape and head.dtype is torch.int64
    if network.body.state_sizes or not (discrete or (type(head) is Gaussian and len(head.shape) == 1)):
        return None
    features, mask, key = _features_function(network.body), _reader(MASK), head.key
    ahead: Iterator[Array] = iter(())
    constants: list[Array] = []

    def noise(shape: tuple[int, ...]) -> Array:
        nonlocal ahead
        if (drawn := next(ahead, None)) is None:
            ahead = iter(head.noise((NOISE_STEPS, *shape), "cpu").numpy())
            drawn = next(ahead)
        return drawn

    def choose(inputs: Any) -> dict[Key, Array]:
        logits = layers(features(inputs))
        if masked:
            logits = np.where(mask(inputs), logits, ILLEGAL)
        return {("logits",): logits, key: (logits if greedy else logits + noise(logits.shape)).argmax(-1)}

    def sample(inputs: Any) -> dict[Key, Array]:
        loc = layers(features(inputs))
        if not constants:
            tensors = head.scale(), head.units.size, head.units.center
            constants.extend(np.tile(tensor.numpy(force=True), (len(loc), 1)) for tensor in tensors)
        scale, size, center = constants
        loc *= size
        loc += center
        return {("loc",): loc, ("scale",): scale, key: loc if greedy else loc + scale * noise(loc.shape)}

    return choose if discrete else sample
