"""Encoders turn one leaf (one array) of an observation into features. `Body` calls `encoder_for` on each leaf."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...common.internals.fused_layers import fused_relu
from ...specs.leaves import Leaf
from .layers import init_orthogonal, module_list
from .normalizer import Normalizer

TensorFn = Callable[[Tensor], Tensor]


def encoder_for(leaf: Leaf, normalize: bool) -> Encoder:
    """Build the encoder that suits the leaf. `normalize` asks for real numbers to be standardised."""
    if leaf.kind == "index":
        return OneHotEncoder(leaf)
    axes = image_axes(leaf)
    if axes is None:
        return VectorEncoder(leaf, normalize)
    return ImageEncoder(leaf, axes, normalize)


def flatten_last(value: Tensor, ndim: int) -> Tensor:
    """Make one dimension of the last `ndim`."""
    if ndim == 1:
        return value
    if ndim == 0:
        return value.unsqueeze(-1)
    return value.flatten(-ndim)


def one_hot(indices: Tensor, choices: Sequence[int]) -> Tensor:
    """Encode each index along the last dimension, which has as many options as `choices` says, and join the codes.

    Unlike `functional.one_hot`, this works under `vmap`, which GAE calls critics with.
    """
    codes = []
    for position, num_options in enumerate(choices):
        options = torch.arange(num_options, device=indices.device)
        codes.append(indices[..., position, None] == options)
    if len(codes) == 1:
        return codes[0].float()
    return torch.cat(codes, -1).float()


class Encoder(nn.Module):
    """Maps a leaf's values, with any number of leading dimensions, to `output_size` features each."""

    output_size: int

    def inference_fn(self) -> TensorFn:
        """Return the quickest form of `forward` for today's weights and one leading dimension, with no gradients."""
        return self.forward

    def update_normalization(self, value: Tensor) -> None:
        """Add the values to the encoder's statistics, if it keeps any."""


class OneHotEncoder(Encoder):
    """For the indices of a `Discrete` or `MultiDiscrete` space."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.leaf_ndim = len(leaf.shape)
        self.choices = leaf.choices
        self.output_size = sum(leaf.choices)

    def forward(self, value: Tensor) -> Tensor:
        return one_hot(flatten_last(value, self.leaf_ndim), self.choices)


class VectorEncoder(Encoder):
    """Flattens numbers. It standardises them if asked to, and otherwise scales bytes to lie between 0 and 1."""

    def __init__(self, leaf: Leaf, normalize: bool) -> None:
        super().__init__()
        self.leaf_ndim = len(leaf.shape)
        self.output_size = leaf.size
        self.scale = 1.0
        self.normalizer: Normalizer | None = None
        if normalize and leaf.kind == "box":
            self.normalizer = Normalizer(leaf.size)
        elif leaf.dtype == np.uint8 and leaf.high.max() == 255:
            self.scale = 1 / 255

    @property
    def is_flat_and_unscaled(self) -> bool:
        return self.leaf_ndim == 1 and self.scale == 1

    def forward(self, value: Tensor) -> Tensor:
        features = flatten_last(value, self.leaf_ndim).float()
        if self.normalizer is not None:
            return self.normalizer.forward(features)
        if self.scale != 1:
            return features * self.scale
        return features

    def inference_fn(self) -> TensorFn:
        if self.is_flat_and_unscaled and self.normalizer is None:
            return Tensor.float
        return self.forward

    def update_normalization(self, value: Tensor) -> None:
        if self.normalizer is not None:
            self.normalizer.update(value)


class ImageAxes(NamedTuple):
    """Which axes of an image's shape are its height and its width. All the others count as channels."""

    height: int
    width: int


def image_axes(leaf: Leaf) -> ImageAxes | None:
    """Return the axes of height and width, or None if the leaf is no image."""
    if leaf.kind in ("index", "onehot"):
        return None
    ndim = len(leaf.shape)
    if ndim == 2 and leaf.dtype == np.uint8 and min(leaf.shape) >= 32:
        return ImageAxes(0, 1)
    if ndim not in (3, 4):
        return None

    # A fourth axis is a stack of frames, and comes first: (4, 84, 84, 3) or (4, 3, 84, 84).
    height_axis = ndim - 3 if _has_channels_last(leaf.shape[-3:]) else ndim - 2
    axes = ImageAxes(height_axis, height_axis + 1)
    if min(leaf.shape[axes.height], leaf.shape[axes.width]) < 3:
        return None
    return axes


def _has_channels_last(frame_shape: tuple[int, ...]) -> bool:
    """Two equal sides are taken for height and width. Otherwise the channels are on the shorter end."""
    first, middle, last = frame_shape
    if first == last:
        return last <= 4
    if first == middle:
        return True
    if middle == last:
        return False
    return last < first


class _Convolution(NamedTuple):
    """The settings of one convolutional layer."""

    filters: int
    kernel: int
    stride: int
    padding: int

    def output_side(self, input_side: int) -> int:
        return (input_side + 2 * self.padding - self.kernel) // self.stride + 1


class _Architecture(NamedTuple):
    """The convolutions of an image encoder, and the width of the linear layer that follows them."""

    convolutions: list[_Convolution]
    output_size: int


def _architecture_for(height: int, width: int) -> _Architecture:
    """Return the Nature DQN's layers, or two small ones for an image that those would shrink to nothing."""
    if min(height, width) >= 36:
        convolutions = [
            _Convolution(filters=32, kernel=8, stride=4, padding=0),
            _Convolution(filters=64, kernel=4, stride=2, padding=0),
            _Convolution(filters=64, kernel=3, stride=1, padding=0),
        ]
        return _Architecture(convolutions, output_size=512)

    last_stride = 1 if max(height, width) <= 12 else 2
    convolutions = [
        _Convolution(filters=16, kernel=3, stride=1, padding=1),
        _Convolution(filters=32, kernel=3, stride=last_stride, padding=1),
    ]
    return _Architecture(convolutions, output_size=128)


def _pixel_scale(leaf: Leaf) -> float:
    """Return the factor that brings pixels within -1 and 1, or 1 if the leaf's bounds say nothing useful."""
    bounds = np.array([leaf.low, leaf.high], dtype=float)
    largest = float(np.abs(bounds).max())
    if 0 < largest <= 2**16:
        return 1 / largest
    return 1.0


class ImageEncoder(Encoder):
    """Convolutions and a linear layer, each with a ReLU. Pixels that are not bytes can be standardised first."""

    def __init__(self, leaf: Leaf, axes: ImageAxes, normalize: bool) -> None:
        super().__init__()
        self.shape = leaf.shape
        self.height_axis = axes.height
        self.width_axis = axes.width
        self.scale = _pixel_scale(leaf)
        self.pixel_normalizer: Normalizer | None = None
        if normalize and leaf.kind == "box" and leaf.dtype != np.uint8:
            self.pixel_normalizer = Normalizer(leaf.size)

        height = leaf.shape[axes.height]
        width = leaf.shape[axes.width]
        channels = leaf.size // (height * width)
        architecture = _architecture_for(height, width)
        layers = []
        for settings in architecture.convolutions:
            layer = nn.Conv2d(channels, settings.filters, settings.kernel, settings.stride, settings.padding)
            layers.append(init_orthogonal(layer))
            channels = settings.filters
            height = settings.output_side(height)
            width = settings.output_side(width)

        self.output_size = architecture.output_size
        self.convolutions = module_list(layers)
        self.output = init_orthogonal(nn.Linear(channels * height * width, self.output_size))
        # Convolutions are quicker with the channels last in memory, on both CPUs and GPUs.
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, value: Tensor) -> Tensor:
        hidden = self._to_images(value)
        for convolution in self.convolutions:
            hidden = convolution(hidden).relu_()
        features: Tensor = self.output(hidden.permute(0, 2, 3, 1).flatten(1)).relu_()
        batch_shape = value.shape[: -len(self.shape)]
        return features.reshape(*batch_shape, self.output_size)

    def inference_fn(self) -> TensorFn:
        convolutions = [fused_relu(layer) for layer in self.convolutions]
        output_layer = fused_relu(self.output)

        def encode(value: Tensor) -> Tensor:
            hidden = self._to_images(value)
            for convolution in convolutions:
                hidden = convolution(hidden)
            return output_layer(hidden.permute(0, 2, 3, 1).flatten(1))

        return encode

    def update_normalization(self, value: Tensor) -> None:
        if self.pixel_normalizer is not None:
            self.pixel_normalizer.update(value)

    def _to_images(self, value: Tensor) -> Tensor:
        """Return scaled floats of shape `[images, channels, height, width]`, with the channels last in memory."""
        normalizer = self.pixel_normalizer
        if normalizer is not None:
            value = value.reshape(-1, len(normalizer.mean)).float()
            trained_without_it = normalizer.count < 0
            # Standardised pixels need no scaling, so this division cancels the scaling below.
            value = torch.where(trained_without_it, value, normalizer(value) / self.scale)

        images = value.reshape(-1, *self.shape)
        images = images.movedim((self.height_axis + 1, self.width_axis + 1), (1, 2))
        images = images.reshape(*images.shape[:3], -1)
        if images.stride(-1) != 1:
            # For a few channels, this is twice as quick as `contiguous`.
            images = torch.stack(images.unbind(-1), -1)
        return images.permute(0, 3, 1, 2).to(torch.float32, copy=True).mul_(self.scale)
