"""An encoder for each leaf of an observation. Each takes any number of leading dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ...common.internals import fused_relu
from ...common.weights import upgrade_on_loading
from ...specs.leaves import Leaf

CLIP = 10.0


def initialized(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def flat(value: Tensor, dims: int) -> Tensor:
    """Make the last `dims` dimensions one."""
    return value if dims == 1 else value.unsqueeze(-1) if dims == 0 else value.flatten(-dims)


def one_hot(indices: Tensor, choices: Sequence[int]) -> Tensor:
    """Unlike `functional.one_hot`, this works under `vmap`, which GAE calls critics with."""
    parts = [indices[..., i, None] == torch.arange(n, device=indices.device) for i, n in enumerate(choices)]
    return (parts[0] if len(parts) == 1 else torch.cat(parts, -1)).float()


class Normalizer(nn.Module):
    """Running mean and variance. They change only in `update`, never while acting."""

    mean: Tensor
    variance: Tensor
    count: Tensor
    floor: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("floor", torch.tensor(1e-30))  # under the variance of anything, in any unit
        self.register_load_state_dict_pre_hook(upgrade_on_loading)  # type: ignore[no-untyped-call]

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * self.factor()).clamp(-CLIP, CLIP)

    def factor(self) -> Tensor:
        return torch.rsqrt(self.variance + self.floor)

    def blind(self) -> None:
        """Until the first update, give zeros: any other guess at the statistics would depend on the units."""
        if self.count == 0:
            self.variance.fill_(math.inf)

    @torch.no_grad()
    def update(self, values: Tensor, robust: bool = True) -> None:
        if (count := int(self.count)) < 0:  # a stored policy that was trained without it
            return
        values = values.reshape(-1, len(self.mean)).to(self.mean.device, torch.float64)
        before = self.variance.double() if count else torch.zeros_like(values[0])
        variance, mean = torch.var_mean(_without_outliers(values, before.sqrt()) if robust else values, 0, correction=0)
        share = len(values) / (count + len(values))
        shift = mean - self.mean
        variance = (1 - share) * (before + share * shift**2) + share * variance
        # In place, since TorchRL's losses hold these very tensors.
        self.variance.copy_(variance.clamp(max=torch.finfo(torch.float32).max))
        self.mean.copy_(self.mean + share * shift)
        self.count.add_(len(values))


def _without_outliers(values: Tensor, spread: Tensor) -> Tensor:
    """Pull in what lies ten ranges beyond 98% of the rows. One such value would flatten all others for good."""
    if len(values) < 8:
        return values
    columns, tail = values.T.contiguous(), 2 + len(values) // 100
    low, high = (columns.topk(tail, largest=largest).values[:, -1] for largest in (False, True))
    reach = CLIP * torch.maximum(high - low, spread)
    reach[reach == 0] = math.inf
    return values.clamp(low - reach, high + reach)


class Vector(nn.Module):
    def __init__(self, leaf: Leaf, normalize: bool) -> None:
        super().__init__()
        self.dims, self.size = len(leaf.shape), leaf.size
        normalize = normalize and leaf.kind == "box"
        self.scale = 1 / 255 if leaf.dtype == np.uint8 and leaf.high.max() == 255 and not normalize else 1
        self.normalizer = Normalizer(leaf.size) if normalize else None

    def forward(self, value: Tensor) -> Tensor:
        value = flat(value, self.dims).float()
        if self.normalizer is not None:
            return self.normalizer.forward(value)
        return value if self.scale == 1 else value * self.scale

    def update(self, value: Tensor) -> None:
        if self.normalizer is not None:
            self.normalizer.update(value)


class OneHot(nn.Module):
    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.dims, self.choices, self.size = len(leaf.shape), leaf.choices, sum(leaf.choices)

    def forward(self, value: Tensor) -> Tensor:
        return one_hot(flat(value, self.dims), self.choices)


def image_axes(leaf: Leaf) -> tuple[int, int] | None:
    """Return the axes of height and width if the leaf is an image. All the others are channels."""
    shape = leaf.shape
    if leaf.kind == "index" or leaf.kind == "onehot":
        return None
    if len(shape) == 2 and leaf.dtype == np.uint8 and min(shape) >= 32:
        return 0, 1
    if len(shape) not in (3, 4):
        return None
    # Channels are on the shorter end. Frames are stacked in front: (4, 84, 84, 3) or (4, 3, 84, 84).
    channels_last = shape[-1] < shape[-3] or (shape[-1] == shape[-3] and shape[-1] <= 4)
    if shape[-3] == shape[-2] != shape[-1] or shape[-3] != shape[-2] == shape[-1]:
        channels_last = shape[-3] == shape[-2]  # a square says which two are height and width
    axes = (len(shape) - 3, len(shape) - 2) if channels_last else (len(shape) - 2, len(shape) - 1)
    return axes if min(shape[axis] for axis in axes) >= 3 else None


class Image(nn.Module):
    """The Nature DQN's convolutions, or two small ones for an image under 36 pixels a side."""

    def __init__(self, leaf: Leaf, axes: tuple[int, int], normalize: bool) -> None:
        super().__init__()
        self.shape, self.axes = leaf.shape, axes
        height, width = (leaf.shape[axis] for axis in axes)
        channels = leaf.size // (height * width)
        bound = float(max(abs(leaf.low.astype(float)).max(), abs(leaf.high.astype(float)).max()))
        self.scale = 1 / bound if 0 < bound <= 2**16 else 1.0
        self.pixel_normalizer = (
            Normalizer(leaf.size) if normalize and leaf.kind == "box" and leaf.dtype != np.uint8 else None
        )
        if min(height, width) >= 36:
            plan, self.size = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)], 512
        else:
            plan, self.size = [(16, 3, 1, 1), (32, 3, 1 if max(height, width) <= 12 else 2, 1)], 128
        self.convolutions = nn.ModuleList()
        for filters, kernel, stride, padding in plan:
            self.convolutions.append(initialized(nn.Conv2d(channels, filters, kernel, stride, padding)))
            height, width = ((side + 2 * padding - kernel) // stride + 1 for side in (height, width))
            channels = filters
        self.output = initialized(nn.Linear(channels * height * width, self.size))
        # The quicker layout for convolutions, on both CPUs and GPUs.
        self.convolutions.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _pixels(self, value: Tensor) -> Tensor:
        """Return `[images, channels, height, width]`, scaled, with channels last in memory."""
        if (normalizer := self.pixel_normalizer) is not None:
            value = value.reshape(-1, len(normalizer.mean)).float()
            value = torch.where(normalizer.count < 0, value, normalizer(value) / self.scale)
        value = value.reshape(-1, *self.shape).movedim((self.axes[0] + 1, self.axes[1] + 1), (1, 2))
        value = value.reshape(*value.shape[:3], -1)
        if value.stride(-1) != 1:
            value = torch.stack(value.unbind(-1), -1)  # twice as quick as `contiguous` for a few channels
        return value.permute(0, 3, 1, 2).to(torch.float32, copy=True).mul_(self.scale)

    def forward(self, value: Tensor) -> Tensor:
        hidden = self._pixels(value)
        for convolution in self.convolutions:
            hidden = convolution(hidden).relu_()
        features: Tensor = self.output(hidden.permute(0, 2, 3, 1).flatten(1)).relu_()
        return features.reshape(*value.shape[: value.ndim - len(self.shape)], self.size)

    def update(self, value: Tensor) -> None:
        if self.pixel_normalizer is not None:
            self.pixel_normalizer.update(value)

    def inference_fn(self) -> Callable[[Tensor], Tensor]:
        """`forward` for today's weights and a row of images, with no gradients."""
        *convolutions, output = (fused_relu(layer) for layer in (*self.convolutions, self.output))  # type: ignore[arg-type]

        def run(value: Tensor) -> Tensor:
            hidden = self._pixels(value)
            for convolution in convolutions:
                hidden = convolution(hidden)
            return output(hidden.permute(0, 2, 3, 1).flatten(1))

        return run


Encoder = Vector | OneHot | Image


def encoder_for(leaf: Leaf, normalize: bool) -> Encoder:
    if leaf.kind == "index":
        return OneHot(leaf)
    axes = image_axes(leaf)
    return Vector(leaf, normalize) if axes is None else Image(leaf, axes, normalize)
