"""Copies in NumPy of a network's parts. On a small network they take less than half of torch's time.

`Network.inference_fn` chooses among them. Each is made for today's weights and a fixed number of rows, and has no
gradients. A policy with hooks, or with layers of the user's outside an `encoder`, never comes here.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...common.keys import Key, Values
from ...specs.leaves import MASK, Array
from ..interface import PolicyFn
from .body import Body
from .continuous_heads import GaussianHead
from .discrete_heads import ILLEGAL, CategoricalHead
from .encoders import VectorEncoder
from .heads import Head, NoiseBuffer
from .layers import MLP
from .normalizer import CLIP

# From a step's inputs, which are tensors, to an array with a row for each env.
ArrayFn = Callable[[Values], Array]
# It reads its first argument, and writes the result to its second.
_Activation = Callable[[Array, Array], object]

# For a layer with more weights than this, NumPy would start threads of its own.
_MAX_LAYER_WEIGHTS = 128 * 128
# From this many rows, the arithmetic outweighs the cost of a call, and torch's is the quicker.
_MANY_ROWS = 2048


def _relu(values: Array, out: Array) -> None:
    np.maximum(values, 0, out=out)


_ACTIVATIONS: dict[str, _Activation] = {"tanh": np.tanh, "relu": _relu}


def _repeat_for_rows(vector: Tensor, num_rows: int) -> Array:
    """NumPy's arithmetic is slower when it has to broadcast."""
    return np.tile(vector.numpy(force=True), (num_rows, 1))


class _InputArray:
    """Reads one input as an array. A rollout gives the same tensor at each step, so the array that views it is kept."""

    def __init__(self, key: Key) -> None:
        self._key = key
        self._tensor: Tensor | None = None
        self._array: Array = np.empty(0)

    def read(self, inputs: Values) -> Array:
        tensor = inputs[self._key]
        if tensor is not self._tensor:
            self._tensor = tensor
            self._array = tensor.numpy()
        return self._array


class NumpyBody:
    """A body that has no state, and reads one flat vector which it does not scale."""

    @staticmethod
    def supports(body: Body) -> bool:
        if len(body.encoders) != 1 or body.user_encoders or body.state_sizes:
            return False
        (encoder,) = body.encoders
        return type(encoder) is VectorEncoder and encoder.is_flat_and_unscaled

    def __init__(self, body: Body) -> None:
        (encoder,) = body.encoders
        assert isinstance(encoder, VectorEncoder)
        self._observation = _InputArray(body.observation_keys[0])
        self._mean: Array | None = None
        self._inverse_std: Array | None = None
        if encoder.normalizer is not None:
            self._mean = encoder.normalizer.mean.numpy()
            self._inverse_std = encoder.normalizer.inverse_std().numpy()

    def features(self, inputs: Values) -> Array:
        values = np.asarray(self._observation.read(inputs), np.float32)
        if self._mean is None or self._inverse_std is None:
            return values
        values = (values - self._mean) * self._inverse_std
        # These two are quicker than `np.clip`.
        np.maximum(values, -CLIP, out=values)
        np.minimum(values, CLIP, out=values)
        return values


@dataclass(slots=True)
class _Layer:
    """A linear layer, with its weight transposed and its bias repeated for each row."""

    weight: Array
    bias: Array
    activate: _Activation | None


class NumpyMLP:
    """A small `MLP` in float32 on the CPU."""

    @staticmethod
    def supports(mlp: MLP) -> bool:
        if type(mlp) is not MLP or mlp.activation not in _ACTIVATIONS:
            return False
        for weight in mlp.parameters():
            if not weight.is_cpu or weight.dtype is not torch.float32 or weight.numel() > _MAX_LAYER_WEIGHTS:
                return False
        return True

    def __init__(self, mlp: MLP) -> None:
        self._mlp = mlp
        self._layers: list[_Layer] = []  # They are made by the first call, which shows the number of rows.

    def forward(self, values: Array) -> Array:
        if len(values) >= _MANY_ROWS and values.ndim == 2:
            return self._forward_many(values)
        if not self._layers:
            self._copy_layers(num_rows=len(values))
        for layer in self._layers:
            values = values.dot(layer.weight)
            values += layer.bias
            if layer.activate is not None:
                layer.activate(values, values)
        return values

    @torch.no_grad()
    def _forward_many(self, values: Array) -> Array:
        """In torch, and in place. There `tanh(x)` is several times quicker as `2 * sigmoid(2 * x) - 1`."""
        features = torch.from_numpy(values)
        *hidden_layers, output_layer = self._mlp.layers
        for layer in hidden_layers:
            if self._mlp.activation == "tanh":
                features = torch.addmm(layer.bias, features, layer.weight.T, beta=2, alpha=2)
                features.sigmoid_().mul_(2).sub_(1)
            else:
                features = torch.addmm(layer.bias, features, layer.weight.T).relu_()
        return torch.addmm(output_layer.bias, features, output_layer.weight.T).numpy()

    def forward_tensor(self, features: Tensor) -> Tensor:
        return torch.from_numpy(self.forward(features.numpy()))

    def _copy_layers(self, num_rows: int) -> None:
        activate = _ACTIVATIONS[self._mlp.activation]
        for linear in self._mlp.layers:
            weight = linear.weight.numpy(force=True).T.copy()
            self._layers.append(_Layer(weight, _repeat_for_rows(linear.bias, num_rows), activate))
        self._layers[-1].activate = None


def has_numpy_form(head: Head) -> bool:
    """Whether the head's action is one index or one vector of numbers, which `numpy_policy_fn` can choose."""
    if type(head) is CategoricalHead:
        return head.action_shape == () and head.action_dtype is torch.int64
    return type(head) is GaussianHead and len(head.action_shape) == 1


def numpy_policy_fn(
    features_fn: ArrayFn, mlp: NumpyMLP, head: Head, masked: bool, noise: NoiseBuffer | None
) -> PolicyFn:
    """Return a function that takes tensors and gives arrays. With no `noise`, it takes the likeliest action."""
    if isinstance(head, GaussianHead):
        return _GaussianPolicy(features_fn, mlp, head, noise).act
    return _CategoricalPolicy(features_fn, mlp, head, masked, noise).act


class _CategoricalPolicy:
    """Acts as a network with a `CategoricalHead` does."""

    def __init__(
        self, features_fn: ArrayFn, mlp: NumpyMLP, head: Head, masked: bool, noise: NoiseBuffer | None
    ) -> None:
        self._features_fn = features_fn
        self._mlp = mlp
        self._action_key = head.action_key
        self._mask = _InputArray(MASK) if masked else None
        self._noise = noise

    def act(self, inputs: Values) -> Values:
        logits = self._mlp.forward(self._features_fn(inputs))
        if self._mask is not None:
            logits = np.where(self._mask.read(inputs), logits, ILLEGAL)
        scores = logits
        if self._noise is not None:
            scores = logits + self._noise.next_like(logits)
        return {("logits",): logits, self._action_key: scores.argmax(-1)}


@dataclass(slots=True)
class _GaussianConstants:
    """A `GaussianHead`'s scale, and its scaler's size and center, each repeated for every row."""

    scale: Array
    size: Array
    center: Array


class _GaussianPolicy:
    """Acts as a network with a `GaussianHead` does."""

    def __init__(self, features_fn: ArrayFn, mlp: NumpyMLP, head: GaussianHead, noise: NoiseBuffer | None) -> None:
        self._features_fn = features_fn
        self._mlp = mlp
        self._head = head
        self._action_key = head.action_key
        self._noise = noise
        self._constants: _GaussianConstants | None = None  # They are made by the first call.

    def act(self, inputs: Values) -> Values:
        loc = self._mlp.forward(self._features_fn(inputs))
        if self._constants is None:
            self._constants = self._copy_constants(num_rows=len(loc))
        constants = self._constants
        loc *= constants.size
        loc += constants.center
        action = loc
        if self._noise is not None:
            action = loc + constants.scale * self._noise.next_like(loc)
        return {("loc",): loc, ("scale",): constants.scale, self._action_key: action}

    def _copy_constants(self, num_rows: int) -> _GaussianConstants:
        scaler = self._head.units
        return _GaussianConstants(
            scale=_repeat_for_rows(self._head.scale(), num_rows),
            size=_repeat_for_rows(scaler.size, num_rows),
            center=_repeat_for_rows(scaler.center, num_rows),
        )
